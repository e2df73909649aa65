// Several limits in one wait, groups, resizing, several slots and rates.

import assert from "node:assert/strict";
import { test } from "node:test";

import { Client } from "redis-semaphore-native";
import { NAME, script, server, untilLost, untilStatus } from "./support.mjs";

const LONG = 600_000;
const used = (...all) => Promise.all(all.map(async (one) => (await one.status()).used));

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
  assert.deepEqual(await acme.status(), { status, used: 1, waiters: 1, limit: 1 });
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

test("a rate's cost outlasts the release, and can be refunded after it", async (t) => {
  const { client } = await server(t);
  const [calls, tokens] = [
    client.mutex("calls"),
    client.rateLimiter("tokens", { limit: 100, window: LONG }),
  ];
  const options = { persist: true, and: [{ of: tokens, permits: 80 }] };
  const share = await calls.hold(options, (lease) => lease.share(tokens));
  assert.deepEqual(await used(calls, tokens), [0, 80]);
  const next = tokens.acquire({ permits: 50 });
  await untilStatus(tokens, "waiters", 1);
  assert.equal(await share.refund(30), 50);
  assert.equal((await next).permits, 50);
});

test("a rate admits again once its window has passed", async (t) => {
  const rate = (await server(t)).client.rateLimiter(NAME, { limit: 1, window: 300 });
  const started = performance.now();
  for (let call = 0; call < 3; call++) await rate.hold(({ signal }) => signal.throwIfAborted());
  assert.ok(performance.now() - started > 590);
});

test("a rate's lease holds up no close, and outlasts its process", async (t) => {
  const { client, url } = await server(t);
  const code = `
    await client.rateLimiter("rate", { limit: 9, window: ${LONG} }).acquire({ permits: 4 });
    await client.close();
    console.log("closed");`;
  assert.equal((await script(url, code)).stdout, "closed\n");
  assert.deepEqual(await used(client.semaphore("rate")), [4]);
});
