// Runs one scenario through ioredis. It is the twin of driver.py, which describes the protocol.

import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";

import Redis from "ioredis";
import { Semaphore } from "redis-semaphore";

const scenario = JSON.parse(process.argv[2]);

class ModuleLease {
  constructor(client, name, ttlMs) {
    this.client = client;
    this.name = `semaphore:${name}`;
    this.options = ["LIMIT", scenario.limit, "TTL", ttlMs, "BLOCK", 0];
  }

  async acquire() {
    this.owner = randomUUID();
    const grant = await this.client.call("SEM.ACQUIRE", this.name, "OWNER", this.owner, ...this.options);
    [, , , this.token, , this.expiresAt] = grant;
  }

  async endsMs() {
    return this.expiresAt;
  }

  async release() {
    if ((await this.client.call("SEM.RELEASE", this.name, this.owner)) !== 1) {
      throw new Error("a lease was lost");
    }
  }
}

class PeerLease {
  token = null;

  constructor(client, name, ttlMs) {
    Object.assign(this, { client, name, ttlMs });
  }

  async acquire() {
    // The plain commands have no heartbeat, so the peer is spared its own.
    const options = { lockTimeout: this.ttlMs, acquireTimeout: Infinity, refreshInterval: 0 };
    this.semaphore = new Semaphore(this.client, this.name, scenario.limit, options);
    this.owner = this.semaphore.identifier;
    await this.semaphore.acquire();
  }

  async endsMs() {
    return Number(await this.client.zscore(`semaphore:${this.name}`, this.owner)) + this.ttlMs;
  }

  release() {
    return this.semaphore.release();
  }
}

// Date.now() has only whole milliseconds.
const nowMs = () => performance.timeOrigin + performance.now();

function newLease(client, worker, suffix = "") {
  const Lease = scenario.lease === "peer" ? PeerLease : ModuleLease;
  return new Lease(client, scenario.name + suffix, scenario.ttls_ms[worker]);
}

async function contend(client, worker, startedMs) {
  const lease = newLease(client, worker);
  const grants = [];
  for (let asked; (asked = nowMs() - startedMs) < scenario.duration_ms; ) {
    await lease.acquire();
    const granted = nowMs() - startedMs;
    await sleep(scenario.hold_ms);
    grants.push([lease.owner, lease.token, asked, granted, nowMs() - startedMs]);
    await lease.release();
  }
  return grants;
}

async function succeed(client, worker) {
  const dead = newLease(client, worker, worker);
  await dead.acquire();
  const endsMs = await dead.endsMs();
  await newLease(client, worker, worker).acquire();
  return nowMs() - endsMs;
}

const hold = (client, worker) => newLease(client, worker).acquire();

const work = { contend, succeed, hold }[scenario.kind];
const clients = scenario.ttls_ms.map(() => new Redis(scenario.port, "127.0.0.1"));
await Promise.all(clients.map((client) => client.ping()));
process.stdin.on("end", () => process.exit());
console.log("connected");
await once(process.stdin, "data");
const startedMs = nowMs();
const results = await Promise.all(clients.map((client, worker) => work(client, worker, startedMs)));
console.log(JSON.stringify(results));
