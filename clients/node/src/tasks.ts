// Turns one client's tasks into promises, on this thread's event loop.

import { Socket } from "node:net";

import type { Core, TaskId } from "./addon.js";
import { type Failure, toError } from "./errors.js";
import { fromRust } from "./json.js";

/** The application's functions that the client may ask for, by their options' names. */
export type Functions = Record<string, unknown>;

interface Message {
  warning?: string;
  question: number;
  call: string;
  arguments: unknown[];
}

export interface Running<T> {
  /** It keeps the client from being collected while the task is under way. */
  readonly core: Core;
  /** It only watches for a loss, and so doesn't keep the process alive. */
  readonly isWatch?: boolean;
  resolve(value: T): void;
  reject(reason: unknown): void;
}

export class Tasks {
  readonly #running = new Map<number, Running<never>>();
  /** The event loop keeps this object for as long as the pipe is open, which must not keep the client. */
  readonly #core: WeakRef<Core>;
  readonly #functions: Functions;
  readonly #pipe: Socket;
  #awaited = 0;

  constructor(core: Core, functions: Functions) {
    this.#core = new WeakRef(core);
    this.#functions = functions;
    const onread = { buffer: Buffer.alloc(16), callback: () => (this.#collect(), true) };
    this.#pipe = new Socket({ fd: core.pipe(), readable: true, writable: false, onread } as object);
    this.#pipe.unref().resume();
  }

  add<T>(task: TaskId<T>, running: Running<T>): void {
    this.#running.set(task, running);
    if (!running.isWatch && this.#awaited++ === 0) this.#pipe.ref();
  }

  /** Cancels the task, and leaves its promise as it is. Says whether it was still under way. */
  cancel(task: TaskId<unknown>): boolean {
    const running = this.#take(task);
    running?.core.cancel(task);
    return running !== undefined;
  }

  /** Fails what is still under way, but for the watches. */
  close(reason: unknown): void {
    for (const [task, running] of this.#running) {
      if (this.cancel(task) && !running.isWatch) running.reject(reason);
    }
    this.#pipe.destroy();
  }

  #take(task: number): Running<unknown> | undefined {
    const running = this.#running.get(task);
    this.#running.delete(task);
    if (running && !running.isWatch && --this.#awaited === 0) this.#pipe.unref();
    return running as Running<unknown> | undefined;
  }

  #collect(): void {
    const results = this.#core.deref()?.collect() ?? [];
    for (let index = 0; index < results.length; index += 2) {
      const [task, result] = [results[index] as number, results[index + 1] as number | string];
      if (task === 0) {
        void this.#read(JSON.parse(result as string));
      } else if (typeof result === "number") {
        this.#take(task)?.resolve(result);
      } else {
        const { value, failure } = fromRust<{ value: unknown; failure?: Failure }>(result);
        if (failure) this.#take(task)?.reject(toError(failure));
        else this.#take(task)?.resolve(value ?? undefined);
      }
    }
  }

  async #read(message: Message): Promise<void> {
    if (message.warning) return process.emitWarning(message.warning, "SemaphoreWarning");
    let answer: string;
    try {
      const call = this.#functions[message.call] as (...given: unknown[]) => unknown;
      answer = JSON.stringify({ value: await call(...message.arguments) });
    } catch (error) {
      answer = JSON.stringify({ error: String(error) });
    }
    this.#core.deref()?.answer(message.question, answer);
  }
}
