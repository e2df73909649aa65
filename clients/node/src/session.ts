// What one client has under way, and how that ends: by `close()`, by the collector, or with the thread.

import { setTimeout } from "node:timers/promises";

import { abortWith } from "./aborts.js";
import { addon, type Core, type PermitId, type TaskId } from "./addon.js";
import { CancelledError, toError } from "./errors.js";
import { fromRust } from "./json.js";
import type { ClientOptions } from "./options.js";
import { Tasks } from "./tasks.js";

/** How long an exit waits for the last releases to reach the server. */
const EXIT_TIMEOUT_MS = 1000;
const CLOSE_TIMEOUT_MS = 6000;

const open = new Set<WeakRef<Core>>();
const collected = new FinalizationRegistry<WeakRef<Core>>((core) => open.delete(core));
/** The sessions that hold a lease. They are kept from the collector, because only a release may end one. */
const holding = new Set<Session>();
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
  readonly #waits = new Map<TaskId<unknown>, (reason: unknown) => void>();
  #leases = 0;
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
    const { core, tasks } = this;
    return new Promise((resolve, reject) => {
      if (!open.has(this.#reference)) throw closed();
      if (!signal) return tasks.add(start(core), { core, resolve, reject });
      if (signal.aborted) throw signal.reason;
      const task = start(core);
      const unlisten = abortWith(signal, { fail: (reason) => tasks.cancel(task) && fail(reason) });
      const fail = (reason: unknown) => (unlisten(), reject(reason));
      tasks.add(task, { core, resolve: (value) => (unlisten(), resolve(value)), reject: fail });
    });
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
    take: (permit: PermitId, token: number) => void,
    reject: (reason: unknown) => void,
  ): void {
    if (signal?.aborted) throw signal.reason;
    if (this.#closing) throw closed();
    const { core, tasks } = this;
    const task = core.acquire(options, timeout);
    const end = () => {
      unlisten?.();
      this.#waits.delete(task);
      this.#checkIdle();
    };
    const fail = (reason: unknown) => (tasks.cancel(task), end(), reject(reason));
    const unlisten = signal && abortWith(signal, { fail });
    this.#waits.set(task, fail);
    tasks.add(task, { core, resolve: (token) => (take(task, token), end()), reject: fail });
  }

  held(): void {
    if (this.#leases++ === 0) holding.add(this);
  }

  released(): void {
    if (--this.#leases === 0) holding.delete(this);
    this.#checkIdle();
  }

  /** The addon forgets the permit once nothing refers to `holder`. */
  keepWhileReachable(holder: object, permit: PermitId): void {
    unreachable.register(holder, [this.core, permit]);
  }

  close(): Promise<void> {
    return (this.#closing ??= this.#drain());
  }

  async #drain(): Promise<void> {
    for (const fail of this.#waits.values()) fail(closed());
    // This doesn't keep the process alive, so a lease that nobody releases can't make it hang.
    await new Promise<void>((resolve) => {
      this.#onIdle = resolve;
      this.#checkIdle();
    });
    // A release that has met an outage is retried for as long as its lease lasts, and goes on after this.
    const patience = new AbortController();
    const idle = this.run((core) => core.idle(), patience.signal);
    await Promise.race([idle, setTimeout(CLOSE_TIMEOUT_MS, 0, patience)]);
    patience.abort();
    open.delete(this.#reference);
    this.core.close();
    this.tasks.close(closed());
  }

  #checkIdle(): void {
    if (this.#waits.size + this.#leases === 0) this.#onIdle?.();
  }
}

function closed(): CancelledError {
  return new CancelledError("the client is closed", "CLOSED");
}
