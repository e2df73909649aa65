// Turns the addon's calls into promises, on this thread's event loop.

import { setInterval } from "node:timers";

import { addon, type Call } from "./addon.js";
import { type Failure, toError } from "./errors.js";

const running = new Map<number, Pick<Running<unknown>, "poll">>();
const bell = new addon.Bell((id) => running.get(id)?.poll());
// The event loop knows nothing of the addon's sockets, so this stands in for them.
const keepAlive = setInterval(() => {}, 2 ** 31 - 1).unref();
let awaited = 0;

/** A call under way. It keeps the process alive, unless it is only a watch. */
export class Running<T> {
  readonly result: Promise<T>;
  private resolve!: (value: T) => void;
  private reject!: (reason: unknown) => void;

  constructor(
    private readonly call: Call<T>,
    private readonly isWatch = false,
  ) {
    this.result = new Promise((resolve, reject) => {
      this.resolve = resolve;
      this.reject = reject;
    });
    running.set(call, this);
    if (!isWatch && awaited++ === 0) keepAlive.ref();
    this.poll();
  }

  poll(): void {
    try {
      const answer = bell.poll(this.call);
      if (answer === null) return;
      this.forget();
      this.resolve(answer);
    } catch (error) {
      this.fail("kind" in Object(error) ? toError(error as Failure) : error);
    }
  }

  /** Cancels the call and rejects its result, unless that is settled. */
  fail(reason: unknown): void {
    this.stop();
    this.reject(reason);
  }

  /** Cancels the call, and leaves its result as it is. */
  stop(): void {
    addon.cancel(this.call);
    this.forget();
  }

  private forget(): void {
    if (running.delete(this.call) && !this.isWatch && --awaited === 0) keepAlive.unref();
  }
}

/** Blocks the thread until the call is done, or `performance.now()` passes the deadline. */
export function block(call: Call<unknown>, deadline: number): void {
  const never = new Int32Array(new SharedArrayBuffer(4));
  while (bell.poll(call) === null && performance.now() < deadline) Atomics.wait(never, 0, 0, 1);
}
