import assert from "node:assert/strict";
import { test } from "node:test";

import { Client } from "redis-semaphore-native";
import { ask, command, NAME, start, until, untilStatus } from "./support.mjs";

test("a lease and a wait carry on through a Sentinel failover", async (t) => {
  const ports = await start(t, "sentinels", "semaphore.failover-grace 1000");
  const [primary, replicas, [first, ...others]] = [ports[0], ports.slice(1, 3), ports.slice(3)];
  const nodes = others.map((port) => `&node=127.0.0.1:${port}`).join("");
  const client = new Client(`redis://127.0.0.1:${first}?sentinel=semaphores${nodes}`);
  const mutex = client.mutex(NAME, { ttl: 60_000 });
  const lease = await mutex.acquire();
  const { signal } = lease;
  const next = mutex.hold(({ token }) => token);
  await untilStatus(mutex, "waiters", 1);
  for (const replica of replicas) await ask("catch-up", replica, primary);

  await ask("kill", primary);
  await until("a replica is promoted", async () => (await ask("primary", primary))[0] !== "0");
  await untilStatus(mutex, "waiters", 1);
  await lease.release();
  assert.ok((await next) > lease.token);
  assert.ok(!signal.aborted);
});

test("a cluster is found from one node, and each name from its slot", async (t) => {
  const ports = await start(t, "cluster");
  const client = new Client(`redis://127.0.0.1:${ports[0]}`);
  const [names, primaries] = [["{a}", "{b}", "{c}"], new Set()];
  for (const name of names) {
    const port = ports[(await ask("primary", ports[0], name))[0]];
    primaries.add(port);
    await client.mutex(name).hold(({ owner, token }) => {
      assert.equal(command(port, "SEM.CHECK", name, owner, String(token)), "1");
    });
  }
  assert.equal(primaries.size, 3);
  await assert.rejects(client.mutex("untagged").acquire(), { code: "CROSSSLOT" });
  const [first, near, far] = ["{a}:1", "{a}:2", "{b}:2"].map((name) => client.mutex(name));
  await first.hold({ and: [near] }, async () => assert.equal((await near.status()).used, 1));
  await assert.rejects(first.acquire({ and: [far] }), { code: "CROSSSLOT" });
  await client.close();
});
