// Turns the addon's tasks into promises, on this thread's event loop.

import { setInterval } from "node:timers";

import { addon, type TaskId } from "./addon.js";
import { type Failure, toError } from "./errors.js";

const running = new Map<number, Pick<RunningTask<unknown>, "poll">>();
const waker = new addon.LoopWaker((id) => running.get(id)?.poll());
// The event loop knows nothing of the addon's sockets, so this timer keeps the process alive while
// a task is awaited.
const processHold = setInterval(() => {}, 2 ** 31 - 1).unref();
let awaited = 0;

/** A task under way. It keeps the process alive, unless it only watches for a loss. */
export class RunningTask<T> {
  readonly result: Promise<T>;
  private resolve!: (value: T) => void;
  private reject!: (reason: unknown) => void;

  constructor(
    private readonly task: TaskId<T>,
    private readonly isWatch = false,
  ) {
    this.result = new Promise((resolve, reject) => {
      this.resolve = resolve;
      this.reject = reject;
    });
    running.set(task, this);
    if (!isWatch && awaited++ === 0) processHold.ref();
    this.poll();
  }

  poll(): void {
    try {
      const value = waker.poll(this.task);
      if (value === null) return;
      this.forget();
      this.resolve(value);
    } catch (error) {
      this.fail("kind" in Object(error) ? toError(error as Failure) : error);
    }
  }

  /** Cancels the task and rejects its result, unless that is settled. */
  fail(reason: unknown): void {
    this.stop();
    this.reject(reason);
  }

  /** Cancels the task, and leaves its result as it is. */
  stop(): void {
    addon.cancel(this.task);
    this.forget();
  }

  private forget(): void {
    if (running.delete(this.task) && !this.isWatch && --awaited === 0) processHold.unref();
  }
}

/** Blocks the thread until the task is done, or `performance.now()` passes the deadline. */
export function block(task: TaskId<unknown>, deadline: number): void {
  const never = new Int32Array(new SharedArrayBuffer(4));
  while (waker.poll(task) === null && performance.now() < deadline) Atomics.wait(never, 0, 0, 1);
}
