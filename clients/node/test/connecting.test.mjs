// URLs, logins, the life of the connections, and outages.

import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";

import { Client } from "redis-semaphore-native";
import { ask, NAME, script, server, start, untilStatus } from "./support.mjs";

test("the URL that an application has for ioredis works", async (t) => {
  const { port } = await server(t, "requirepass secret");
  const urls = [`redis://127.0.0.1:${port}?db=3&password=secret`, `:secret@127.0.0.1:${port}/3`];
  const [one, other] = urls.map((url) => new Client(url).mutex(NAME));
  await one.hold(async () => assert.equal(await other.tryAcquire(), null));
  assert.throws(() => new Client(`${urls[0]}&pasword=x`), /pasword/);
});

test("a function gives each connection its login", async (t) => {
  const { url } = await server(t, "requirepass secret");
  const credentials = async () => ({ password: "secret" });
  assert.equal(await new Client(url, { credentials }).mutex(NAME).hold(() => "in"), "in");
  const failing = new Client(url, { credentials: () => Promise.reject(new Error("sealed")) });
  await assert.rejects(failing.mutex(NAME).tryAcquire(), /sealed/);
});

test("a function maps the addresses that a cluster announces", async (t) => {
  const [ports, asked] = [await start(t, "cluster"), new Set()];
  const mapAddresses = (address) => (asked.add(String(address.port)), address);
  const client = new Client(`redis://127.0.0.1:${ports[0]}`, { mapAddresses });
  for (const name of ["{a}", "{b}", "{c}"]) await client.mutex(name).hold(() => {});
  assert.ok(asked.size >= 2 && [...asked].every((port) => ports.includes(port)));
});

test("memory:// is a server in the process, one for each URL", async () => {
  const [one, same, other] = ["memory://", "memory://", "memory://other"].map((url) =>
    new Client(url).mutex(NAME),
  );
  const lease = await one.acquire();
  assert.equal(await same.tryAcquire(), null);
  assert.ok(await other.tryAcquire());
  const next = same.hold(({ token }) => token);
  await untilStatus(one, "waiters", 1);
  await lease.release();
  assert.ok((await next) > lease.token);
});

test("a wait and a try end although the server is frozen, and the work keeps its result", async (t) => {
  const { client, port } = await server(t);
  const mutex = client.mutex(NAME, { ttl: 600_000 });
  const warned = once(process, "warning");
  assert.equal(await mutex.hold(() => ask("freeze", port).then(() => "done")), "done");
  assert.match((await warned)[0].message, /release failed.*background/);
  await assert.rejects(mutex.tryAcquire(), { name: "ConnectionError" });
  await assert.rejects(mutex.acquire({ timeout: 100 }), { name: "ConnectionError" });
  await ask("thaw", port);
  await untilStatus(mutex, "used", 0);
});

test("clients that are collected close their connections", async (t) => {
  const { url } = await server(t);
  const [cli] = await ask("path", "cli");
  const code = `
    const { execFileSync } = await import("node:child_process");
    const { setTimeout } = await import("node:timers/promises");
    const list = () => execFileSync("${cli}", ["-u", "${url}", "CLIENT", "LIST"], { encoding: "utf8" });
    const count = () => list().trim().split("\\n").length - 1;
    let clients = Array.from({ length: 100 }, () => {
      const owner = { client: new Client("${url}", { credentials: () => owner.login }), login: {} };
      return owner.client;
    });
    await Promise.all(clients.map((one, n) => one.mutex("m" + n).hold(() => {})));
    console.log(count());
    clients = null;
    while (count() > 0) await setTimeout(10).then(() => gc());`;
  assert.equal((await script(url, code)).stdout, "300\n");
});

// This is how jest's --detectOpenHandles looks for them.
test("a closed client leaves no open handle", async (t) => {
  const { url } = await server(t);
  const code = `
    const { createHook } = await import("node:async_hooks");
    const { setTimeout } = await import("node:timers/promises");
    // Node.js would open this of its own when the first socket closes.
    process.stderr;
    const open = new Map();
    const init = (id, type, _, resource) => type === "PROMISE" || open.set(id, { type, resource });
    const hook = createHook({ init, destroy: (id) => open.delete(id) }).enable();
    const own = new Client("${url}");
    await own.mutex("m").hold(({ signal }) => signal);
    const types = () => [...open.values()].map(({ type }) => type).filter((type) => type !== "Timeout");
    const before = types();
    await own.close();
    for (let round = 0; round < 100 && types().length > 0; round++) await setTimeout(10);
    const after = types();
    hook.disable();
    console.log(before.length > 0, after);`;
  assert.equal((await script(url, code)).stdout, "true []\n");
});
