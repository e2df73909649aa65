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
  readonly id: TaskId<T>;
  /** A watch only looks out for a loss, and so doesn't keep the process alive. */
  readonly kind: "wait" | "watch" | "call";
  resolve(value: T): void;
  reject(reason: unknown): void;
}

/** What the addon's `collect` gives in place of a task's id. */
const MESSAGE = -1;
const MORE_TO_COLLECT = -2;

/** A function may refer to the client, so only the client may keep it. */
const functionsOf = new WeakMap<Core, Functions>();

export class Tasks {
  /** By id. A `Map` that changes this often keeps its old tables alive, which doubles the collector's work. */
  readonly #running: (Running<unknown> | undefined)[] = [];
  /** The event loop keeps this object for as long as the pipe is open, which must not keep the client... */
  readonly #weakCore: WeakRef<Core>;
  /** ...unless a task is under way or a lease is held. */
  #core: Core | undefined;
  #uses = 0;
  #awaited = 0;
  readonly #pipe: Socket;

  constructor(core: Core, functions: Functions) {
    this.#weakCore = new WeakRef(core);
    functionsOf.set(core, functions);
    const onread = { buffer: Buffer.alloc(16), callback: () => (this.#collect(), true) };
    this.#pipe = new Socket({ fd: core.pipe(), readable: true, writable: false, onread } as object);
    this.#pipe.unref().resume();
  }

  /** Keeps the client from the collector until as many calls of `letGo`. */
  keep(core: Core): void {
    this.#uses++;
    this.#core = core;
  }

  letGo(): void {
    if (--this.#uses === 0) this.#core = undefined;
  }

  add<T>(core: Core, running: Running<T>): Running<T> {
    this.keep(core);
    this.#running[running.id] = running;
    if (running.kind !== "watch" && this.#awaited++ === 0) this.#pipe.ref();
    return running;
  }

  /** Cancels the task, and leaves its promise as it is. Says whether it was still under way. */
  cancel(running: Running<unknown>): boolean {
    if (this.#running[running.id] !== running) return false;
    this.#core?.cancel(running.id);
    return this.#take(running.id) !== undefined;
  }

  /** Cancels and rejects all that are of this kind. */
  fail(kind: Running<unknown>["kind"], reason: unknown): void {
    for (const running of this.#running) {
      if (running?.kind === kind && this.cancel(running)) running.reject(reason);
    }
  }

  close(reason: unknown): void {
    this.fail("call", reason);
    this.#pipe.destroy();
  }

  #take(id: number): Running<unknown> | undefined {
    const running = this.#running[id];
    if (!running) return undefined;
    this.#running[id] = undefined;
    this.letGo();
    if (running.kind !== "watch" && --this.#awaited === 0) this.#pipe.unref();
    return running;
  }

  #collect(): void {
    const results = (this.#core ?? this.#weakCore.deref())?.collect() ?? [];
    // The addon may give these ids out again, so all are taken before any of the application's code can run.
    const ended = [];
    for (let index = 0; index < results.length; index += 2) {
      ended.push(this.#take(results[index] as number));
    }
    ended.forEach((running, index) => {
      const result = results[2 * index + 1] as number | string;
      // The next tick comes after all the microtasks, in which the application goes on.
      if (results[2 * index] === MORE_TO_COLLECT)
        return void Promise.resolve().then(() => process.nextTick(() => this.#collect()));
      if (typeof result === "number") return running?.resolve(result);
      if (results[2 * index] === MESSAGE) return void this.#read(JSON.parse(result));
      const { value, failure } = fromRust<{ value: unknown; failure?: Failure }>(result);
      if (failure) running?.reject(toError(failure));
      else running?.resolve(value ?? undefined);
    });
  }

  async #read(message: Message): Promise<void> {
    if (message.warning) return process.emitWarning(message.warning, "SemaphoreWarning");
    let answer: string;
    try {
      const call = functionsOf.get(this.#weakCore.deref()!)?.[message.call] as (
        ...given: unknown[]
      ) => unknown;
      answer = JSON.stringify({ value: await call(...message.arguments) });
    } catch (error) {
      answer = JSON.stringify({ error: String(error) });
    }
    this.#weakCore.deref()?.answer(message.question, answer);
  }
}
