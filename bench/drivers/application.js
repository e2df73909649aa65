// Uses a whole client as an application does. application.py is its twin, and describes the kinds.

import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";

import Redis from "ioredis";
import { Semaphore } from "redis-semaphore";

import ours from "../../clients/node/build/index.js";

const { kind, lease, port, name, limit, count, ttl_ms, hold_ms } = JSON.parse(process.argv[2]);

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

async function cycle() {
  async function pairs() {
    for (let done = 0; done < count; done++) await (await acquire()).release();
  }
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

const work = await { cycle, crowd, keep }[kind]();
process.stdin.on("end", () => process.exit());
console.log("connected");
await once(process.stdin, "data");
const before = process.cpuUsage();
const result = await work();
const { user, system } = process.cpuUsage(before);
console.log(JSON.stringify([user + system, result]));
