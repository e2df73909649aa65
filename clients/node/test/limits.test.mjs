// Several limits in one wait, groups, resizing and several slots.

import assert from "node:assert/strict";
import { test } from "node:test";

import { Client } from "redis-semaphore-native";
import { NAME, server, untilLost, untilStatus, used } from "./support.mjs";

test("one wait takes every name, each with its own options", async (t) => {
  const { client } = await server(t);
  const [gpus, ports] = ["gpus", "ports"].map((name) => client.semaphore(name, { limit: 4 }));
  const licence = client.mutex("licence");
  const rival = await licence.acquire();
  const options = { permits: 2, slot: true, and: [licence, { of: ports, permits: 3, slot: true }] };
  assert.equal(await gpus.tryAcquire(options), null);
  const wait = gpus.acquire(options);
  await untilStatus(licence, "waiters", 1);
  assert.deepEqual(await used(gpus, licence, ports), [0, 1, 0]);

  await rival.release();
  const lease = await wait;
  assert.deepEqual(await used(gpus, licence, ports), [2, 1, 3]);
  const slots = [gpus, licence, ports].map((one) => lease.share(one).slots);
  assert.deepEqual(slots, [[0, 1], [], [0, 1, 2]]);
  assert.ok(await licence.check(lease.owner, lease.share(licence).token));
  assert.throws(
    () => lease.share(client.mutex("other")),
    /of gpus or licence or ports, not 'other'/,
  );
  await lease.release();
  assert.deepEqual(await used(gpus, licence, ports), [0, 0, 0]);
});

test("the loss of any name aborts the lease's signal", async (t) => {
  const { client } = await server(t);
  const [first, second] = [client.mutex("first"), client.mutex("second")];
  const held = first.hold({ and: [second] }, async (lease) => {
    await second.revoke(lease.owner);
    await untilLost(lease);
  });
  await assert.rejects(held, { reason: "revoked" });
  assert.deepEqual(await used(first, second), [0, 0]);
});

test("a wrong further name is refused", async (t) => {
  const { client, url } = await server(t);
  const [first, second] = [client.mutex("first"), client.mutex("second")];
  const cases = [
    [second, /and must be an array/],
    [[new Client(url).mutex("second")], /this client's semaphores/],
    [[{ permits: 2 }], /this client's semaphores/],
    [["second"], /an object with any of of, permits, slot, not 'second'/],
    [[{ of: second, cost: 2 }], /unknown option cost/],
  ];
  for (const [and, message] of cases) {
    await assert.rejects(first.acquire({ and }), { code: "INVALID", message });
  }
  assert.throws(
    () => client.rateLimiter("rate", { limit: 5 }),
    /needs the options limit and window/,
  );
});

test("a group has its own limit and status", async (t) => {
  const semaphore = (await server(t)).client.semaphore(NAME, { limit: 5 });
  const [acme, options] = [semaphore.group("acme"), { group: "acme", groupLimit: 1 }];
  await semaphore.acquire(options);
  const held = semaphore.acquire(options);
  await untilStatus(semaphore, "waiters", 1);
  assert.ok(await semaphore.tryAcquire({ ...options, group: "other" }));
  const { status, leases, queue } = await semaphore.details();
  assert.deepEqual(await acme.status(), { status, used: 1, waiters: 1, limit: 1, paused: 0 });
  const groups = [...leases, ...queue].map(({ group }) => group);
  assert.deepEqual(groups.sort(), ["acme", "acme", "other"]);

  await acme.setLimit(2);
  await held;
  assert.deepEqual([await acme.unsetLimit(), await acme.unsetLimit()], [true, false]);
});

test("a lease is resized until its release", async (t) => {
  const semaphore = (await server(t)).client.semaphore(NAME, { limit: 5 });
  const lease = await semaphore.acquire({ permits: 3 });
  const sizes = [await lease.resize(5), await lease.resize(6), await lease.refund(3)];
  assert.deepEqual(sizes, [5, 5, 2]);
  assert.deepEqual([lease.permits, ...(await used(semaphore))], [2, 2]);
  await assert.rejects(lease.refund(-1), { code: "INVALID" });
  await lease.release();
  assert.equal(lease.permits, 0);
  await assert.rejects(lease.resize(1), { code: "INVALID", message: /released/ });
});

test("groups share by their weights", async (t) => {
  const semaphore = (await server(t)).client.semaphore(NAME);
  await semaphore.setLimit(0);
  const stop = new AbortController();
  for (const [group, groupWeight] of Object.entries({ large: 3, small: 1 })) {
    const wait = () => semaphore.acquire({ group, groupWeight, signal: stop.signal });
    for (let call = 0; call < 8; call++) wait().catch(() => {});
  }
  await untilStatus(semaphore, "waiters", 16);
  await semaphore.setLimit(8);
  assert.deepEqual(await used(semaphore.group("large"), semaphore.group("small")), [6, 2]);
  stop.abort();
});

test("a refusal says what is in the way", async (t) => {
  const { client } = await server(t);
  const [mutex, rate] = [client.mutex("m"), client.rateLimiter("r", { limit: 1, window: 60_000 })];
  const refusal = (wait) => wait.then(assert.fail, (error) => error);
  const lease = await mutex.acquire({ and: [rate] });
  const full = await refusal(mutex.acquire({ timeout: 0 }));
  assert.deepEqual([full.semaphore, full.reason, full.retryAfter], ["m", "limit", null]);
  const crowded = await refusal(mutex.acquire({ maxWaiters: 0 }));
  assert.deepEqual([crowded.name, crowded.reason], ["BusyError", "max_waiters"]);
  await lease.release();
  const spent = await refusal(mutex.acquire({ timeout: 10, and: [rate] }));
  assert.equal(spent.semaphore, "r");
  assert.ok(spent.retryAfter > 1000 && spent.retryAfter <= 61_000, spent.retryAfter);

  for (const paused of [mutex, mutex.group("acme")]) {
    assert.ok((await paused.pause(600_000)) > 500_000);
    const { reason, retryAfter } = await refusal(mutex.acquire({ timeout: 0, group: "acme" }));
    assert.ok(reason === "paused" && retryAfter > 500_000);
    await paused.resume();
  }
  assert.ok(await mutex.tryAcquire({ group: "acme" }));
});
