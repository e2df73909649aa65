// What one client has under way, and how that ends: by `close()`, or with the thread.

import { setTimeout } from "node:timers/promises";

import { abortWith } from "./aborts.js";
import { addon, type TaskId, type Core, type Permit } from "./addon.js";
import { block, RunningTask } from "./tasks.js";
import { CancelledError, toError } from "./errors.js";

/** How long an exit waits for the last releases to reach the server. */
const EXIT_TIMEOUT_MS = 1000;
const CLOSE_TIMEOUT_MS = 6000;

export class Session {
  private static readonly open = new Set<Session>();

  static {
    process.on("exit", () => {
      for (const session of Session.open) session.abandon();
      const deadline = performance.now() + EXIT_TIMEOUT_MS;
      for (const session of Session.open) block(session.core.idle(), deadline);
    });
  }

  private readonly core: Core;
  private readonly waits = new Set<RunningTask<Permit>>();
  /** Held permits are kept from the garbage collector, because only a release may end a lease. */
  private readonly permits = new Set<Permit>();
  private closing: Promise<void> | undefined;
  private onIdle: (() => void) | undefined;

  constructor(url: string) {
    const opened = addon.open(url);
    if ("kind" in opened) throw toError(opened);
    this.core = opened;
    Session.open.add(this);
  }

  async ask<T>(start: (core: Core) => TaskId<T>): Promise<T> {
    if (!Session.open.has(this)) throw closed();
    return await new RunningTask(start(this.core)).result;
  }

  /** The caller must `forget` the permit once it is released. */
  async acquire(
    start: (core: Core) => TaskId<Permit>,
    signal: AbortSignal | undefined,
  ): Promise<Permit> {
    if (signal?.aborted) throw signal.reason;
    if (this.closing) throw closed();
    const wait = new RunningTask(start(this.core));
    const unlisten = signal && abortWith(signal, wait);
    this.waits.add(wait);
    try {
      const permit = await wait.result;
      if (permit.needsRelease()) this.permits.add(permit);
      return permit;
    } finally {
      unlisten?.();
      this.waits.delete(wait);
      this.checkIdle();
    }
  }

  forget(permit: Permit): void {
    this.permits.delete(permit);
    this.checkIdle();
  }

  close(): Promise<void> {
    return (this.closing ??= this.drain());
  }

  private async drain(): Promise<void> {
    for (const wait of this.waits) wait.fail(closed());
    // This doesn't keep the process alive, so a lease that nobody releases can't make it hang.
    await new Promise<void>((resolve) => {
      this.onIdle = resolve;
      this.checkIdle();
    });
    // A release that has met an outage is retried for as long as its lease lasts, and goes on after this.
    const idle = new RunningTask(this.core.idle());
    await Promise.race([idle.result, setTimeout(CLOSE_TIMEOUT_MS, undefined, { ref: false })]);
    idle.stop();
    Session.open.delete(this);
    this.core.close();
  }

  private checkIdle(): void {
    if (this.waits.size + this.permits.size === 0) this.onIdle?.();
  }

  private abandon(): void {
    for (const wait of this.waits) wait.stop();
    for (const permit of this.permits) permit.abandon();
  }
}

function closed(): CancelledError {
  return new CancelledError("the client is closed", "CLOSED");
}
