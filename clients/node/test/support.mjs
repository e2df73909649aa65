// Real servers on loopback, started by the Rust harness in crates/testbed.

import assert from "node:assert/strict";
import { execFile, execFileSync, spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import { Client } from "redis-semaphore-native";

export const PACKAGE = fileURLToPath(new URL("..", import.meta.url));
export const NAME = "semaphore:{test}";
export const TIMEOUT_MS = 60_000;
export const run = promisify(execFile);

const harness = spawn(`${PACKAGE}/../../target/debug/testbed`, { stdio: ["pipe", "pipe", 2] });
const answers = createInterface(harness.stdout)[Symbol.asyncIterator]();
after(() => harness.stdin.end());
// A test that fails may leave a wait behind, which would keep this process alive for ever.
harness.on("exit", () => setTimeout(() => process.exit(1), TIMEOUT_MS).unref());

/** Sends a request of the harness's line protocol. */
export async function ask(...words) {
  harness.stdin.write(`${words.join("\t")}\n`);
  const [status, ...answer] = (await answers.next()).value.split("\t");
  assert.equal(status, "ok", `the harness failed at: ${words.join(" ")}`);
  return answer;
}

/** Starts a deployment for the length of a test, and gives its ports. */
export async function start(t, kind, ...config) {
  const ports = await ask("start", kind, ...config.map((line) => `config=${line}`));
  t.after(() => ask("stop", ports[0]));
  return ports;
}

export async function server(t, ...config) {
  const [port] = await start(t, "server", ...config);
  const url = `redis://127.0.0.1:${port}`;
  return { port, url, client: new Client(url) };
}

const [cli] = await ask("path", "cli");

/** Runs a command with redis-cli, and gives the event loop no turn. */
export function command(port, ...words) {
  return execFileSync(cli, ["-h", "127.0.0.1", "-p", port, ...words], { encoding: "utf8" }).trim();
}

export async function until(what, condition) {
  const deadline = performance.now() + TIMEOUT_MS;
  while (!(await condition())) {
    assert.ok(performance.now() < deadline, `still waiting until ${what}`);
    await sleep(10);
  }
}

export function untilStatus(semaphore, field, value) {
  return until(`${field} is ${value}`, async () => (await semaphore.status())[field] === value);
}

export function untilLost(lease) {
  const { signal } = lease;
  return until("the lease's signal aborts", () => signal.aborted);
}

export function blockEventLoop(ms) {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
}

export function blockUntil(what, condition) {
  const deadline = performance.now() + TIMEOUT_MS;
  while (!condition()) {
    assert.ok(performance.now() < deadline, `still waiting until ${what}`);
    blockEventLoop(10);
  }
}

/** Runs the code in a process of its own, with `client` and a `semaphore` of limit 1 in scope. */
export function script(url, code) {
  const source = `
    import { Client } from "redis-semaphore-native";
    const client = new Client(${JSON.stringify(url)});
    const semaphore = client.semaphore("${NAME}", { limit: 1, ttl: 600_000 });
    ${code}`;
  const flags = ["--expose-gc", "--input-type=module", "-e", source];
  return run(process.execPath, flags, { cwd: PACKAGE, timeout: TIMEOUT_MS });
}

export const used = (...all) => Promise.all(all.map(async (one) => (await one.status()).used));

export function connections(port) {
  return Number(/^connected_clients:(\d+)/m.exec(command(port, "INFO", "clients"))[1]) - 1;
}
