import assert from "node:assert/strict";
import { test } from "node:test";

import * as api from "redis-semaphore-native";
import { ask, command, NAME, server, start } from "./support.mjs";

const { Client, ConfigError, ConnectionError, GraceError, SemaphoreError, ServerError } = api;

const is = (Class, code, message) => (error) => {
  assert.ok(error instanceof Class && error instanceof SemaphoreError, error);
  assert.deepEqual([error.name, error.code], [Class.name, code]);
  assert.match(error.message, message);
  return true;
};

test("a wrong argument is named, and nothing is acquired", async (t) => {
  const { client } = await server(t);
  const semaphore = client.semaphore(NAME, { limit: 1 });
  const invalid = (message) => is(ConfigError, "INVALID", message);
  const acquires = [
    [{ acquireTimeout: 5 }, /unknown option acquireTimeout: use timeout, signal/],
    [{ toString: 5 }, /unknown option toString/],
    [{ timeout: "5s" }, /timeout must be a number of milliseconds from 0 up, not '5s'/],
    [{ timeout: NaN }, /timeout must be .* not NaN/],
    [{ timeout: -1 }, /timeout must be .* not -1/],
    [{ permits: 0 }, /permits must be from 1/],
    [{ signal: { aborted: false } }, /signal must be an AbortSignal/],
    [{ permits: 1.5 }, /permits must be a whole number .* not 1.5/],
    [{ priority: 2 ** 31 }, /priority must be a whole number from -2147483648 to 2147483647/],
    [{ slot: "false" }, /slot must be true or false/],
    [{ owner: 7 }, /owner must be a non-empty string, not 7/],
    [{ owner: "ann", label: "export" }, /an owner id of your own takes no label/],
    [{ signal: new AbortController() }, /signal must be an AbortSignal/],
    [new AbortController().signal, /the options must be an object with any of timeout, signal/],
    [5000, /the options must be an object/],
    [() => {}, /the options must be an object/],
  ];
  for (const [options, message] of acquires) {
    await assert.rejects(semaphore.acquire(options), invalid(message));
  }
  await assert.rejects(semaphore.hold(assert.fail, {}), invalid(/last argument of hold/));
  await assert.rejects(semaphore.setLimit("3"), invalid(/limit must be a whole number/));
  await assert.rejects(client.mutex(NAME, { ttl: 30 }).acquire(), invalid(/at least 100ms/));
  assert.throws(() => client.semaphore(undefined), invalid(/name must be a non-empty string/));
  assert.throws(() => client.semaphore(NAME, 3), invalid(/an object with any of limit, ttl/));
  assert.throws(() => client.mutex(NAME, { limit: 2 }), invalid(/unknown option limit/));
  assert.equal((await semaphore.status()).token, null);
  await semaphore.hold({ timeout: undefined, signal: null }, () => {});
});

test("a wrong URL is refused without showing its password", () => {
  for (const url of [
    "http://:secret@127.0.0.1",
    "redis://:secret@127.0.0.1/x",
    { password: "secret" },
  ]) {
    assert.throws(() => new Client(url), is(ConfigError, "INVALID", /^(?!.*secret).*URL/));
  }
});

test("the server's faults have classes and codes", async (t) => {
  const { client, port, url } = await server(t);
  const noLimit = client.semaphore(NAME).acquire();
  await assert.rejects(noLimit, is(ServerError, "SEMNOLIMIT", /LIMIT/));
  await assert.rejects(noLimit, { transient: false });

  const [bare] = await start(t, "bare");
  const noModule = new Client(new URL(`redis://127.0.0.1:${bare}`)).mutex(NAME).acquire();
  await assert.rejects(noModule, is(ConfigError, "NO_MODULE", /loadmodule/));

  await ask("kill", port);
  const unreachable = new Client(url).mutex(NAME).acquire();
  await assert.rejects(unreachable, is(ConnectionError, "UNREACHABLE", new RegExp(port)));
  await assert.rejects(unreachable, { transient: true });
});

test("a grace period is not busy", async (t) => {
  const { client, port } = await server(t, "semaphore.failover-grace 600000");
  command(port, "SEM.ACQUIRE", "forgotten", "LIMIT", "1");
  await ask("kill", port);
  await ask("restart", port);
  await assert.rejects(client.mutex(NAME).tryAcquire(), (error) => {
    assert.ok(error.left > 400_000 && error.transient);
    assert.match(error.reason, /start/);
    return is(GraceError, "SEMGRACE", /grace period/)(error);
  });
});
