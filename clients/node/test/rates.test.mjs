import assert from "node:assert/strict";
import { test } from "node:test";

import { Client } from "redis-semaphore-native";
import {
  blockEventLoop,
  blockUntil,
  command,
  NAME,
  script,
  server,
  untilStatus,
  used,
} from "./support.mjs";

const LONG = 600_000;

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

test("a true cost is counted, lower or higher, however it is given", async (t) => {
  const tokens = (await server(t)).client.rateLimiter(NAME, { limit: 1000, window: LONG });
  const ways = [
    (call) => call.settle(900),
    (call) => call.resize(900),
    (call) => call.refund(-800),
  ];
  for (const settle of ways) {
    assert.equal(await settle(await tokens.acquire({ permits: 100 })), 900);
    assert.equal(await tokens.tryAcquire({ permits: 101 }), null);
    await tokens.reset();
  }
  await (await tokens.acquire({ permits: 100 })).settle(0);
  assert.deepEqual(await used(tokens), [0]);
});

test("a cost of 0 passes a full window, and can be settled", async (t) => {
  const tokens = (await server(t)).client.rateLimiter(NAME, { limit: 10, window: LONG });
  await tokens.acquire({ permits: 10 });
  await (await tokens.acquire({ permits: 0, timeout: 0 })).settle(5);
  assert.deepEqual(await used(tokens), [15]);
});

test("an abort just after the grant gives the cost back", async (t) => {
  const { client, port } = await server(t);
  const [tokens, abort] = [
    client.rateLimiter(NAME, { limit: 1000, window: LONG }),
    new AbortController(),
  ];
  const held = tokens.hold({ permits: 900, signal: abort.signal }, assert.fail);
  blockUntil("it is granted", () => /used\n900/.test(command(port, "SEM.STATUS", NAME)));
  abort.abort();
  await assert.rejects(held, { name: "AbortError" });
  await untilStatus(tokens, "used", 0);
});

test("grants that lay behind a stalled event loop don't start in a burst", async (t) => {
  const rate = (await server(t)).client.rateLimiter(NAME, { limit: 5, window: 1000 });
  const calls = Array.from({ length: 20 }, () => rate.hold(() => performance.now()));
  blockEventLoop(3200);
  const starts = (await Promise.all(calls)).sort((one, other) => one - other);
  assert.ok(
    starts.slice(5).every((start, index) => start - starts[index] > 500),
    `${starts}`,
  );
});

test("nor do those that came together with a call that stalls it", async (t) => {
  const rate = (await server(t)).client.rateLimiter(NAME, { limit: 5, window: 1000 });
  const starts = [];
  const work = () => starts.push(performance.now()) === 6 && blockEventLoop(2000);
  await Promise.all(Array.from({ length: 15 }, () => rate.hold(work)));
  assert.ok(
    starts.slice(5).every((start, index) => start - starts[index] > 500),
    `${starts}`,
  );
});

test("a cost is settled during a close, and after it", async (t) => {
  const { client, url } = await server(t);
  const rate = client.rateLimiter(NAME, { limit: 1000, window: LONG });
  const earlier = await rate.acquire({ permits: 10 });
  const work = async (call) => {
    client.close();
    await rate.status();
    return await call.settle(900);
  };
  assert.equal(await rate.hold({ permits: 100 }, work), 900);
  await client.close();
  assert.equal(await earlier.settle(50), 50);
  await untilStatus(new Client(url).semaphore(NAME), "used", 950);
});
