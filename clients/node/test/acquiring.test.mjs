import assert from "node:assert/strict";
import { AsyncLocalStorage } from "node:async_hooks";
import { getEventListeners } from "node:events";
import { test } from "node:test";
import { setImmediate } from "node:timers/promises";

import { BusyError, CancelledError, ConfigError } from "redis-semaphore-native";
import { blockUntil, command, connections, NAME, server, until, untilStatus } from "./support.mjs";

test("callers that share one object stay within its limit", async (t) => {
  const semaphore = (await server(t)).client.semaphore(NAME, { limit: 3 });
  let [inside, most] = [0, 0];
  const work = async (lease) => {
    most = Math.max(most, ++inside);
    await until("the semaphore has been full", () => most >= 3);
    await setImmediate();
    inside--;
    return lease.token;
  };
  const tokens = await Promise.all(Array.from({ length: 500 }, () => semaphore.hold(work)));
  assert.equal(most, 3);
  assert.equal(new Set(tokens).size, 500);
  assert.ok(tokens.every(Number.isSafeInteger));
  assert.equal((await semaphore.status()).used, 0);
});

test("a busy semaphore gives null to a try, and a BusyError at a timeout", async (t) => {
  const mutex = (await server(t)).client.mutex(NAME);
  const lease = await mutex.tryAcquire();
  assert.equal(await mutex.tryAcquire(), null);
  assert.equal(await mutex.tryAcquire({ timeout: 20 }), null);
  await assert.rejects(mutex.acquire({ timeout: 0.5 }), BusyError);
  await assert.rejects(mutex.hold({ timeout: 0 }, assert.fail), { name: "BusyError" });
  const endless = mutex.acquire({ timeout: Infinity });
  await untilStatus(mutex, "waiters", 1);
  await lease.release();
  assert.ok((await endless).token > lease.token);
  await (await endless).release();
});

test("each option reaches the server", async (t) => {
  const { client, port } = await server(t);
  const semaphore = client.semaphore(NAME, { limit: 4, ttl: 7000 });
  const heavy = await semaphore.acquire({ permits: 2, owner: "zoë ✓" });
  const lasting = await semaphore.acquire({ slot: true, persist: true, label: "export 7" });
  assert.ok(lasting.owner.endsWith(":export 7"));
  const bound = await semaphore.acquire({ slot: true, bind: true, newOwner: "bound" });
  assert.deepEqual([heavy.slot, lasting.slot, bound.slot], [undefined, 0, 1]);
  await assert.rejects(semaphore.acquire({ newOwner: "bound" }), { code: "SEMHELD" });
  const held = (await semaphore.standing("zoë ✓")).lease;
  assert.deepEqual([held.owner, held.token, held.permits], [heavy.owner, heavy.token, 2]);
  assert.ok(heavy.timeLeft > 0 && heavy.timeLeft <= 6300);
  assert.equal((await semaphore.standing(lasting.owner)).lease.expiresAt, null);
  assert.equal(lasting.timeLeft, Infinity);

  const order = [];
  const waits = [{}, { seniority: 600_000 }, { priority: 5 }].map((options, index) =>
    semaphore.hold({ ...options, permits: 4 }, () => order.push(index)),
  );
  await untilStatus(semaphore, "waiters", 3);
  await Promise.all([heavy, lasting, bound].map((lease) => lease.release()));
  await Promise.all(waits);
  assert.deepEqual(order, [2, 1, 0]);

  const tied = await semaphore.acquire({ bind: true });
  command(port, "CLIENT", "KILL", "TYPE", "normal");
  await until("the bound lease is lost", () => tied.loss);
  assert.equal(tied.loss.reason, "disconnected");
});

test("a mutex refuses a set limit that would let others in", async (t) => {
  const mutex = (await server(t)).client.mutex(NAME);
  await mutex.setLimit(2);
  for (const options of [{}, { timeout: 0, priority: 1 }]) {
    await assert.rejects(mutex.acquire(options), { name: ConfigError.name, code: "NOT_EXCLUSIVE" });
  }
  await untilStatus(mutex, "used", 0);
});

test("one signal cancels many waits, with its reason and one listener", async (t) => {
  const mutex = (await server(t)).client.mutex(NAME);
  const [controller, reason] = [new AbortController(), new Error("shutting down")];
  const { signal } = controller;
  const lease = await mutex.acquire({ signal });
  assert.equal(getEventListeners(signal, "abort").length, 0);
  const waits = Array.from({ length: 50 }, () => mutex.acquire({ signal }).catch((error) => error));
  await untilStatus(mutex, "waiters", 50);
  assert.equal(getEventListeners(signal, "abort").length, 1);

  controller.abort(reason);
  assert.deepEqual(new Set(await Promise.all(waits)), new Set([reason]));
  assert.equal(getEventListeners(signal, "abort").length, 0);
  await assert.rejects(mutex.tryAcquire({ signal }), reason);
  await untilStatus(mutex, "waiters", 0);
  await lease.release();
});

test("a grant that arrives as the wait is cancelled is given back", async (t) => {
  const { client, port } = await server(t);
  const [semaphore, controller] = [client.mutex(NAME, { ttl: 600_000 }), new AbortController()];
  const wait = semaphore.acquire({ signal: controller.signal });
  blockUntil("it is granted", () => command(port, "ZCARD", `${NAME}:owners`) === "1");
  controller.abort();
  await assert.rejects(wait, { name: "AbortError" });
  await untilStatus(semaphore, "used", 0);
});

test("a wait that someone ends on the server is a CancelledError", async (t) => {
  const semaphore = (await server(t)).client.semaphore(NAME);
  await semaphore.setLimit(0);
  const refused = assert.rejects(semaphore.acquire({ owner: "job" }), CancelledError);
  await untilStatus(semaphore, "waiters", 1);
  await semaphore.forceRelease("job");
  await refused;
});

test("the work runs in its caller's async context", async (t) => {
  const [mutex, storage] = [(await server(t)).client.mutex(NAME), new AsyncLocalStorage()];
  const seen = [1, 2, 3].map((id) => storage.run(id, () => mutex.hold(() => storage.getStore())));
  assert.deepEqual(await Promise.all(seen), [1, 2, 3]);
});

test("close cancels the waits, lets holders finish, and disconnects", async (t) => {
  const { client, port } = await server(t);
  const mutex = client.mutex(NAME);
  const lease = await mutex.acquire();
  const refused = assert.rejects(mutex.acquire(), { name: "CancelledError", code: "CLOSED" });
  await untilStatus(mutex, "waiters", 1);
  let isClosed = false;
  const closing = client[Symbol.asyncDispose]().then(() => (isClosed = true));
  await refused;
  await assert.rejects(mutex.tryAcquire(), { code: "CLOSED" });
  await untilStatus(mutex, "waiters", 0);
  assert.ok(!isClosed && (await mutex.check(lease.owner, lease.token)));

  await lease.release();
  await Promise.all([closing, client.close()]);
  await assert.rejects(mutex.status(), { code: "CLOSED" });
  await until("it has disconnected", () => connections(port) === 0);
});
