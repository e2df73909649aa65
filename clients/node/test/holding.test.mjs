import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { LeaseLostError } from "redis-semaphore-native";
import { ask, blockEventLoop, blockUntil, command, NAME, server, untilLost } from "./support.mjs";

test("a blocked event loop keeps its lease", async (t) => {
  const mutex = (await server(t)).client.mutex(NAME, { ttl: 2000 });
  await mutex.hold(async (lease) => {
    blockEventLoop(4500);
    assert.equal(lease.loss, undefined);
    assert.ok(await mutex.check(lease.owner, lease.token));
  });
});

test("a blocked event loop can see a loss, and its signal follows", async (t) => {
  const { client, port } = await server(t);
  const lease = await client.mutex(NAME, { ttl: 2000 }).acquire();
  const { signal } = lease;
  await ask("kill", port);
  blockUntil("the lease is lost", () => lease.loss);
  assert.equal(lease.loss.reason, "deadline");
  assert.equal(signal.reason, lease.loss);
  assert.equal(lease.timeLeft, 0);
  await assert.rejects(lease.release(), (error) => error === lease.loss);
});

test("a grant that was lost behind a blocked event loop starts no work", async (t) => {
  const { client, port } = await server(t);
  const semaphore = client.semaphore(NAME, { limit: 2 });
  const other = await semaphore.acquire();
  const held = semaphore.hold({ owner: "job" }, assert.fail);
  blockUntil("the job is released", () => command(port, "SEM.RELEASE", NAME, "job") === "1");
  // Notices arrive in order, so the other lease's shows that the job's has arrived.
  command(port, "SEM.RELEASE", NAME, other.owner);
  blockUntil("the other lease is told", () => other.loss);
  await assert.rejects(held, LeaseLostError);
});

test("the signal aborts at a forced release, whenever it is first read", async (t) => {
  const semaphore = (await server(t)).client.semaphore(NAME, { limit: 3 });
  const [early, late, kept] = await Promise.all([1, 2, 3].map(() => semaphore.acquire()));
  const signals = [early.signal, kept.signal];
  await semaphore.forceRelease(late.owner);
  await semaphore.forceRelease(early.owner);
  await untilLost(early);
  assert.ok(early.signal.reason instanceof LeaseLostError);
  assert.equal(early.signal.reason.reason, "ended");
  assert.ok(late.signal.aborted);
  await kept.release();
  assert.deepEqual([signals[0].aborted, signals[1].aborted, kept.loss], [true, false, undefined]);
});

test("a revoked holder has time to stop, and hold then rejects", async (t) => {
  const mutex = (await server(t)).client.mutex(NAME);
  const held = mutex.hold(async (lease) => {
    await mutex.revoke(lease.owner);
    await untilLost(lease);
    assert.ok(lease.timeLeft > 0);
    assert.equal(await mutex.tryAcquire(), null);
  });
  await assert.rejects(held, { name: "LeaseLostError", code: "LOST", reason: "revoked" });
  assert.equal((await mutex.status()).used, 0);
});

test("hold releases after an error, and passes it on", async (t) => {
  const [mutex, own] = [(await server(t)).client.mutex(NAME), new Error("the work failed")];
  const throwing = () => {
    throw own;
  };
  await assert.rejects(mutex.hold(throwing), own);
  assert.equal((await mutex.status()).used, 0);
  await assert.rejects(
    mutex.hold((lease) => mutex.forceRelease(lease.owner).then(throwing)),
    own,
  );
  const aborted = mutex.hold(({ owner, signal }) =>
    Promise.all([sleep(60_000, null, { signal }), mutex.forceRelease(owner)]),
  );
  await assert.rejects(aborted, LeaseLostError);
});

test("a lease is released once, however often it is asked", async (t) => {
  const mutex = (await server(t)).client.mutex(NAME);
  const first = await mutex.acquire({ owner: "job" });
  await Promise.all([first.release(), first.release()]);
  const second = await mutex.acquire({ owner: "job" });
  await first[Symbol.asyncDispose]();
  assert.ok(await mutex.check("job", second.token));

  await mutex.forceRelease("job");
  await assert.rejects(second[Symbol.asyncDispose](), LeaseLostError);
  await second[Symbol.asyncDispose]();
});

test("a release can leave the lease to lapse later", async (t) => {
  const mutex = (await server(t)).client.mutex(NAME, { ttl: 10_000 });
  await mutex.hold((lease) => lease.release({ after: 600_000 }));
  const { leases, serverTime } = await mutex.details();
  assert.ok(leases[0].expiresAt - serverTime > 500_000);
});

test("finished work keeps its result if only the release fails", async (t) => {
  const { client, port } = await server(t);
  const semaphore = client.semaphore(NAME, { limit: 2 });
  command(port, "ACL", "SETUSER", "default", "-sem.release");
  const warned = once(process, "warning");
  assert.equal(await semaphore.hold(() => "done"), "done");
  assert.match((await warned)[0].message, /ends with its TTL.*NOPERM/);
  await (await semaphore.acquire()).release();
});

test("an eviction returns once the holder has left", async (t) => {
  const mutex = (await server(t)).client.mutex(NAME);
  const lease = await mutex.acquire();
  const evicted = mutex.evict(lease.owner);
  await untilLost(lease);
  await assert.rejects(mutex.evict(lease.owner, { timeout: 50 }), { code: "STILL_HELD" });
  assert.equal(await mutex.tryAcquire(), null);
  await assert.rejects(lease.release(), { reason: "revoked" });
  assert.deepEqual([await evicted, await mutex.evict(lease.owner)], [true, false]);
});

test("a lease is refreshed and renewed on demand", async (t) => {
  const mutex = (await server(t)).client.mutex(NAME);
  const lease = await mutex.acquire();
  const first = lease.token;
  await lease.refresh();
  await lease.renew();
  assert.ok(lease.token > first && (await mutex.check(lease.owner, lease.token)));
  await mutex.forceRelease(lease.owner);
  await assert.rejects(lease.refresh(), LeaseLostError);
});
