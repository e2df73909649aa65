// What ../addon exports.

import type { Failure } from "./errors.js";
import type { PartOptions, SemaphoreOptions, WaitOptions } from "./options.js";
import type { Details, GroupStatus, Standing, Status } from "./status.js";

/** The id of work that begins with its first poll. It must be polled to its end, or cancelled. */
export type TaskId<T> = number & { readonly value?: T };

interface LoopWaker {
  /** Gives the result or throws a `Failure`, once. Until then it gives null, and wakes later. */
  poll<T>(task: TaskId<T>): T | null;
}

export interface Permit {
  owner(): string;
  needsRelease(): boolean;
  token(share: number): number;
  slots(share: number): number[] | null;
  loss(): Failure | null;
  lost(): TaskId<never> | null;
  timeLeft(): number;
  permits(share: number): number;
  resize(share: number, permits: number): TaskId<number>;
  refund(share: number, permits: number): TaskId<number>;
  release(after: number): TaskId<void>;
  abandon(): void;
}

/** One name in a wait. */
export interface Part extends SemaphoreOptions, PartOptions {
  name: string;
  mutex?: boolean;
  window?: number;
}

export interface Core {
  acquire(first: Part, others: Part[], wait: WaitOptions | undefined): TaskId<Permit>;
  status(name: string): TaskId<Status>;
  details(name: string, count: number): TaskId<Details>;
  standing(name: string, owner: string): TaskId<Standing>;
  check(name: string, owner: string, token: number): TaskId<boolean>;
  setLimit(name: string, limit: number): TaskId<void>;
  setLimitIfUnset(name: string, limit: number): TaskId<boolean>;
  addToLimit(name: string, delta: number): TaskId<number>;
  unsetLimit(name: string): TaskId<boolean>;
  groupStatus(name: string, group: string): TaskId<GroupStatus>;
  setGroupLimit(name: string, group: string, limit: number): TaskId<void>;
  unsetGroupLimit(name: string, group: string): TaskId<boolean>;
  revoke(name: string, owner: string): TaskId<boolean>;
  evict(name: string, owner: string): TaskId<boolean>;
  reset(name: string): TaskId<number>;
  list(pattern: string): TaskId<{ name: string; status: Status }[]>;
  idle(): TaskId<void>;
  close(): void;
}

interface Addon {
  LoopWaker: new (wake: (id: number) => void) => LoopWaker;
  cancel(task: TaskId<unknown>): void;
  open(url: string): Core | Failure;
}

function load(): Addon {
  const platform = `${process.platform}-${process.arch}`;
  try {
    return require(`./${platform}.node`);
  } catch (cause) {
    const advice = "run `make dist-node` in a checkout of redis-semaphore on this system";
    throw new Error(`this package has no addon that loads on ${platform}: ${advice}`, { cause });
  }
}

export const addon = load();
