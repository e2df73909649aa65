// Acquire with a wait, refresh and release, with ioredis alone.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import Redis from "ioredis";

const NAME = "semaphore:reports";
const WAIT_MS = 60_000;

const calls = new Redis(process.env.REDIS_URL ?? "redis://127.0.0.1:6379", { commandTimeout: 5000 });
// ioredis sends everything down one connection, where a wait would hold up refreshes and releases.
// So each wait gets its own, with a timeout that outlasts it. That one never reconnects, since ioredis
// would then send the acquire again, even if it had been cancelled meanwhile.
const waits = calls.duplicate({ commandTimeout: WAIT_MS + 5000, retryStrategy: null });

// With an owner id of our own, the release works even if the grant never reaches us.
const owner = randomUUID();
try {
  const grant = await waits.call(
    "SEM.ACQUIRE", NAME, "LIMIT", 2, "OWNER", owner, "TTL", 30_000, "BLOCK", WAIT_MS,
  );
  if (grant === null) throw new Error("still busy after a minute");
  // The reply is a flat list of fields and values.
  console.log(`acquired with token ${grant[grant.indexOf("token") + 1]}`);

  for (const step of [1, 2, 3]) {
    await sleep(100); // The work, in steps that are much shorter than the TTL.
    if ((await calls.call("SEM.REFRESH", NAME, owner)) === null) throw new Error("the lease is lost");
    console.log(`refreshed after step ${step}`);
  }
} finally {
  waits.disconnect();
  await calls.call("SEM.RELEASE", NAME, owner).finally(() => calls.disconnect());
}
