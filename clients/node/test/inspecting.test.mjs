import assert from "node:assert/strict";
import { test } from "node:test";

import { NAME, server, untilStatus } from "./support.mjs";

test("limits are set, changed and unset", async (t) => {
  const semaphore = (await server(t)).client.semaphore(NAME);
  assert.equal(await semaphore.setLimitIfUnset(2 ** 48 - 1), true);
  assert.equal(await semaphore.setLimitIfUnset(9), false);
  assert.equal(await semaphore.addToLimit(-1), 2 ** 48 - 2);
  assert.equal(await semaphore.setLimit(5), undefined);
  assert.deepEqual(await semaphore.status(), {
    limit: 5,
    limitIsSet: true,
    used: 0,
    available: 5,
    holders: 0,
    waiters: 0,
    token: null,
    grace: 0,
    graceReason: null,
    reserved: 0,
    paused: 0,
  });
  assert.deepEqual([await semaphore.unsetLimit(), await semaphore.unsetLimit()], [true, false]);
});

test("holders and waiters are plain data", async (t) => {
  const { client } = await server(t);
  const semaphore = client.semaphore(NAME, { limit: 2, ttl: 600_000 });
  const lease = await semaphore.acquire({ owner: "holder", slot: true });
  const wait = semaphore.acquire({ owner: "waiter", permits: 2, priority: -3 });
  const ended = assert.rejects(wait, { code: "UNBLOCKED" });
  await untilStatus(semaphore, "waiters", 1);

  const details = await semaphore.details();
  assert.deepEqual(JSON.parse(JSON.stringify(details)), details);
  const [[holder], [waiter]] = [details.leases, details.queue];
  assert.deepEqual([holder.token, holder.slots, holder.revoked], [lease.token, [0], false]);
  assert.equal(holder.expiresAt - holder.acquiredAt, 600_000);
  assert.ok(Math.abs(details.serverTime - Date.now()) < 60_000);
  assert.deepEqual([waiter.permits, waiter.priority, waiter.limit], [2, -3, 2]);
  const { status } = details;
  assert.deepEqual(await semaphore.standing("waiter"), { status, lease: null, position: 1 });
  assert.deepEqual(await client.list("semaphore:*"), [{ name: NAME, status }]);

  assert.equal(await semaphore.reset(), 1);
  assert.equal(await semaphore.check("holder", lease.token), false);
  await ended;
});
