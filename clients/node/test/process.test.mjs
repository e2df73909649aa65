// How leases and waits bear on the life of a process, and of a worker thread.

import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { Worker } from "node:worker_threads";

import { ask, NAME, PACKAGE, TIMEOUT_MS, run, script, server, untilStatus } from "./support.mjs";

const used = async (client) => (await client.semaphore(NAME).status()).used;

test("an idle client lets the process end, and a wait doesn't", async (t) => {
  const { client, url } = await server(t);
  const mutex = client.mutex(NAME);
  const lease = await mutex.acquire();
  const child = script(url, "semaphore.hold(({ signal }) => console.log(signal.aborted))");
  await untilStatus(mutex, "waiters", 1);
  await lease.release();
  assert.deepEqual(await child, { stdout: "false\n", stderr: "" });
});

test("a process releases its leases however it exits", async (t) => {
  const { client, url } = await server(t);
  const endings = { "": 0, "process.exit(3)": 3, "throw new Error()": 1, "client.close()": 0 };
  for (const [ending, status] of Object.entries(endings)) {
    const code = `(await semaphore.acquire()).signal; ${ending}`;
    assert.equal((await script(url, code).catch((error) => error)).code ?? 0, status);
    assert.equal(await used(client), 0, ending);
  }
});

test("a persistent lease outlasts its process", async (t) => {
  const { client, url } = await server(t);
  await script(url, "await semaphore.acquire({ persist: true })");
  assert.equal(await used(client), 1);
});

test("a silent server doesn't keep a process from ending", async (t) => {
  const { port, url } = await server(t);
  const [pid] = await ask("pid", port);
  const code = `await semaphore.acquire(); process.kill(${pid}, "SIGSTOP"); console.log("held")`;
  assert.equal((await script(url, code)).stdout, "held\n");
  await ask("thaw", port);
});

test("a lease that nothing refers to is still held", async (t) => {
  const code = `
    await semaphore.acquire();
    for (let round = 0; round < 20; round++) await semaphore.status().then(() => gc());
    console.log((await semaphore.status()).used);`;
  assert.equal((await script((await server(t)).url, code)).stdout, "1\n");
});

function workerSource(url, code) {
  return `
    const { parentPort, workerData } = require("node:worker_threads");
    const { Client } = require("redis-semaphore-native");
    const semaphore = new Client("${url}").semaphore("${NAME}", { limit: 2, ttl: 600_000 });
    (async () => { ${code} })();`;
}

test("worker threads share a limit", async (t) => {
  const { url } = await server(t);
  const counts = new Int32Array(new SharedArrayBuffer(12));
  const code = `
    const [INSIDE, TOO_MANY, DONE] = [0, 1, 2];
    for (let round = 0; round < 50; round++) await semaphore.hold(() => {
      if (Atomics.add(workerData, INSIDE, 1) >= 2) Atomics.add(workerData, TOO_MANY, 1);
      Atomics.wait(workerData, TOO_MANY, 0, 2);
      Atomics.sub(workerData, INSIDE, 1);
      Atomics.add(workerData, DONE, 1);
    });`;
  const start = () => new Worker(workerSource(url, code), { eval: true, workerData: counts });
  await Promise.all([1, 2, 3, 4].map(() => once(start(), "exit")));
  assert.deepEqual([...counts], [0, 0, 200]);
});

test("a worker that is terminated leaves no lease and no wait", async (t) => {
  const { client, url } = await server(t);
  const semaphore = client.semaphore(NAME);
  const code = "for (let n = 0; n < 5; n++) semaphore.acquire().then((lease) => lease.signal)";
  const worker = new Worker(workerSource(url, code), { eval: true });
  await untilStatus(semaphore, "waiters", 3);
  await worker.terminate();
  await untilStatus(semaphore, "waiters", 0);
  await untilStatus(semaphore, "used", 0);
});

test("the addon outlives the only thread that loaded it", async (t) => {
  const { url } = await server(t);
  const busy = `
    for (let n = 0; n < 8; n++) (async () => { for (;;) await semaphore.hold(() => {}); })();
    await semaphore.hold(() => parentPort.postMessage("working"));`;
  const source = `
    const { Worker } = require("node:worker_threads");
    const { once } = require("node:events");
    (async () => {
      for (let round = 0; round < 10; round++) {
        const worker = new Worker(${JSON.stringify(workerSource(url, busy))}, { eval: true });
        await once(worker, "message");
        await worker.terminate();
      }
      console.log("survived");
    })();`;
  const options = { cwd: PACKAGE, timeout: TIMEOUT_MS };
  assert.equal((await run(process.execPath, ["-e", source], options)).stdout, "survived\n");
});
