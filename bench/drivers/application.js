// Uses a whole client as an application does. application.py is its twin, and describes most kinds.

import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";

import Redis from "ioredis";
import { RateLimiterRedis } from "rate-limiter-flexible";
import { Semaphore } from "redis-semaphore";

import ours from "../../clients/node/build/index.js";

const scenario = JSON.parse(process.argv[2]);
const { kind, lease, port, name, limit, count, ttl_ms, hold_ms, at_once = 1 } = scenario;

// Each gives a function that acquires, and resolves to something with a release().
const connect = {
  ours() {
    const client = new ours.Client(`redis://127.0.0.1:${port}`);
    const semaphore = client.semaphore(`semaphore:${name}`, { limit, ttl: ttl_ms });
    return () => semaphore.acquire();
  },

  peer() {
    const client = new Redis(port, "127.0.0.1");
    const options = { lockTimeout: ttl_ms, refreshInterval: ttl_ms / 3, acquireTimeout: Infinity };
    return async () => {
      const semaphore = new Semaphore(client, name, limit, options);
      await semaphore.acquire();
      return semaphore;
    };
  },
};
const acquire = connect[lease]();

const cycle = () => repeating(async () => (await acquire()).release());

function rates(...names) {
  if (lease === "ours") {
    const client = new ours.Client(`redis://127.0.0.1:${port}`);
    const rates = names.map((each) => client.rateLimiter(each, { limit, window: 60_000 }));
    return [client.semaphore("calls", { limit: 20 }), ...rates];
  }
  const storeClient = new Redis(port, "127.0.0.1");
  const rate = (keyPrefix) => new RateLimiterRedis({ storeClient, keyPrefix, points: limit, duration: 60 });
  return [null, ...names.map(rate)];
}

function rate() {
  const [, requests] = rates("requests");
  return repeating(lease === "ours" ? () => requests.acquire() : () => requests.consume("all"));
}

// The README's call. The peers' is less: it has no tenants, and doesn't take all three or none.
function three() {
  const [calls, requests, tokens] = rates("requests", "tokens");
  const options = { group: "acme", groupLimit: 5, and: [requests, { of: tokens, permits: 1200 }] };
  if (lease === "ours") return repeating(() => calls.hold(options, (it) => it.share(tokens).settle(450)));
  return repeating(async () => {
    const held = await acquire();
    await requests.consume("all");
    await tokens.consume("all", 1200);
    await tokens.reward("all", 750);
    await held.release();
  });
}

async function repeating(call) {
  async function task() {
    for (let done = 0; done < count / at_once; done++) await call();
  }
  const pairs = () => Promise.all(Array.from({ length: at_once }, task));
  // The compiler needs a while to warm up.
  for (let round = 0; round < 3; round++) await pairs();
  return pairs;
}

async function crowd() {
  await (await acquire()).release();
  async function task() {
    const held = await acquire();
    const granted = performance.now();
    await sleep(hold_ms);
    const done = performance.now();
    await held.release();
    return [granted, done];
  }
  return () => Promise.all(Array.from({ length: count }, task));
}

const held = [];

async function keep() {
  const started = performance.now();
  while (held.length < count) {
    const earlyMs = started + (held.length * ttl_ms) / 3 / count - performance.now();
    if (earlyMs > 0) await sleep(earlyMs);
    held.push(await acquire());
  }
  return () => sleep(hold_ms);
}

// Many tasks acquire and release for a while. Gives the pairs a second.
async function tasks() {
  async function run(forMs) {
    let pairs = 0;
    const started = performance.now();
    async function task() {
      for (; performance.now() - started < forMs; pairs++) await (await acquire()).release();
    }
    await Promise.all(Array.from({ length: count }, task));
    return (pairs * 1000) / (performance.now() - started);
  }
  await run(hold_ms / 2);
  return () => run(hold_ms);
}

// Takes all the leases at once, and holds them. Gives how many were lost.
async function many() {
  const leases = await Promise.all(Array.from({ length: count }, acquire));
  return async () => {
    await sleep(hold_ms);
    return leases.filter((lease) => lease.signal.aborted).length;
  };
}

const work = await { cycle, rate, three, crowd, keep, tasks, many }[kind]();
process.stdin.on("end", () => process.exit());
console.log("connected");
await once(process.stdin, "data");
const before = process.cpuUsage();
const result = await work();
const { user, system } = process.cpuUsage(before);
console.log(JSON.stringify([user + system, result]));
