// What one client has under way, and how that ends: by `close()`, by the collector, or with the thread.

import { setTimeout } from "node:timers/promises";

import { abortWith } from "./aborts.js";
import { addon, type Core, type PermitId, type TaskId } from "./addon.js";
import { CancelledError, toError } from "./errors.js";
import { fromRust } from "./json.js";
import type { ClientOptions } from "./options.js";
import { type Running, Tasks } from "./tasks.js";

/** How long an exit waits for the last releases to reach the server. */
const EXIT_TIMEOUT_MS = 1000;
const CLOSE_TIMEOUT_MS = 6000;

const open = new Set<WeakRef<Core>>();
const collected = new FinalizationRegistry<WeakRef<Core>>((core) => open.delete(core));
/** A rate can be settled for as long as the application has its share. */
const unreachable = new FinalizationRegistry<[Core, PermitId]>(([core, id]) => core.forget(id));

process.on("exit", () => {
  const cores = [...open].map((core) => core.deref());
  for (const core of cores) core?.abandon();
  const deadline = performance.now() + EXIT_TIMEOUT_MS;
  for (const core of cores) core?.blockUntilIdle(deadline - performance.now());
});

export class Session {
  readonly core: Core;
  readonly tasks: Tasks;
  readonly #reference: WeakRef<Core>;
  /** The waits and the leases. */
  #inUse = 0;
  #closing: Promise<void> | undefined;
  #onIdle: (() => void) | undefined;

  constructor(url: string, options: ClientOptions) {
    const settings = JSON.stringify(options, (_, value) =>
      typeof value === "function" ? true : value,
    );
    const opened = addon.open(url, settings);
    if (typeof opened === "string") throw toError(fromRust(opened));
    this.core = opened;
    this.tasks = new Tasks(opened, { ...options });
    this.#reference = new WeakRef(opened);
    open.add(this.#reference);
    collected.register(opened, this.#reference);
  }

  /** Starts a task, and gives its result. What `start` throws rejects it. */
  run<T>(start: (core: Core) => TaskId<T>, signal?: AbortSignal): Promise<T> {
    const { core } = this;
    return new Promise((resolve, reject) => {
      if (!open.has(this.#reference)) throw closed();
      if (signal?.aborted) throw signal.reason;
      this.#add({ id: start(core), kind: "call", resolve, reject }, signal);
    });
  }

  /** A change of a weight or a cost. Once the client is closed it is still sent, but nobody waits for it. */
  change(start: (core: Core) => TaskId<number>, now: () => number): Promise<number> {
    if (open.has(this.#reference)) return this.run(start);
    return new Promise((resolve) => (this.core.cancel(start(this.core)), resolve(now())));
  }

  /** One of the Rust client's calls that need no lease. Its arguments are checked when it starts. */
  perform<T>(
    operation: string,
    name: string,
    given?: () => object,
    signal?: AbortSignal,
  ): Promise<T> {
    return this.run(
      (core) => core.perform(JSON.stringify({ operation, name, ...given?.() })),
      signal,
    );
  }

  /** Starts a wait. `take` gets its permit, and must see to a `released` if that has a lease. */
  acquire(
    options: string,
    timeout: number | undefined,
    signal: AbortSignal | undefined,
    take: (permit: PermitId) => void,
    reject: (reason: unknown) => void,
  ): void {
    if (signal?.aborted) throw signal.reason;
    if (this.#closing) throw closed();
    const id = this.core.acquire(options, timeout);
    this.#inUse++;
    const resolve = (permit: PermitId) => (take(permit), this.#done());
    this.#add({ id, kind: "wait", resolve, reject: (why) => (this.#done(), reject(why)) }, signal);
  }

  /** Only a release may end a lease, so the collector must leave the client alone until then. */
  held(): void {
    this.#inUse++;
    this.tasks.keep(this.core);
  }

  released(): void {
    this.tasks.letGo();
    this.#done();
  }

  /** The addon forgets the permit once nothing refers to `holder`. */
  keepWhileReachable(holder: object, permit: PermitId): void {
    unreachable.register(holder, [this.core, permit]);
  }

  close(): Promise<void> {
    return (this.#closing ??= this.#drain());
  }

  async #drain(): Promise<void> {
    this.tasks.fail("wait", closed());
    // This doesn't keep the process alive, so a lease that nobody releases can't make it hang.
    if (this.#inUse > 0) await new Promise<void>((resolve) => (this.#onIdle = resolve));
    // A release that has met an outage is retried for as long as its lease lasts, and goes on after this.
    const patience = new AbortController();
    const idle = this.run((core) => core.idle(), patience.signal);
    await Promise.race([idle, setTimeout(CLOSE_TIMEOUT_MS, 0, patience)]);
    patience.abort();
    open.delete(this.#reference);
    this.core.close();
    this.tasks.close(closed());
  }

  #add<T>(task: Running<T>, signal: AbortSignal | undefined): void {
    if (!signal) return void this.tasks.add(this.core, task);
    const running: Running<T> = this.tasks.add(this.core, {
      ...task,
      resolve: (value) => (unlisten(), task.resolve(value)),
      reject: (reason) => (unlisten(), task.reject(reason)),
    });
    const fail = (reason: unknown) => this.tasks.cancel(running) && running.reject(reason);
    const unlisten = abortWith(signal, { fail });
  }

  #done(): void {
    if (--this.#inUse === 0) this.#onIdle?.();
  }
}

function closed(): CancelledError {
  return new CancelledError("the client is closed", "CLOSED");
}
