// What ../addon exports.

import type { Failure } from "./errors.js";
import type { PartOptions, SemaphoreOptions, WaitOptions } from "./options.js";
import type { Details, GroupStatus, Standing, Status } from "./status.js";

/** The id of work that begins with its first poll. It must be polled to its end, or cancelled. */
export type Call<T> = number & { readonly answer?: T };

interface Bell {
  /** Gives the answer or throws a `Failure`, once. Until then it gives null, and rings later. */
  poll<T>(call: Call<T>): T | null;
}

export interface Permit {
  owner(): string;
  needsRelease(): boolean;
  token(share: number): number;
  slots(share: number): number[] | null;
  loss(): Failure | null;
  lost(): Call<never> | null;
  timeLeft(): number;
  permits(share: number): number;
  resize(share: number, permits: number): Call<number>;
  refund(share: number, permits: number): Call<number>;
  release(after: number): Call<void>;
  abandon(): void;
}

/** One name in a wait. */
export interface Part extends SemaphoreOptions, PartOptions {
  name: string;
  mutex?: boolean;
  window?: number;
}

export interface Core {
  acquire(first: Part, others: Part[], wait: WaitOptions | undefined): Call<Permit>;
  status(name: string): Call<Status>;
  details(name: string, count: number): Call<Details>;
  standing(name: string, owner: string): Call<Standing>;
  check(name: string, owner: string, token: number): Call<boolean>;
  setLimit(name: string, limit: number): Call<void>;
  setLimitIfUnset(name: string, limit: number): Call<boolean>;
  addToLimit(name: string, delta: number): Call<number>;
  unsetLimit(name: string): Call<boolean>;
  groupStatus(name: string, group: string): Call<GroupStatus>;
  setGroupLimit(name: string, group: string, limit: number): Call<void>;
  unsetGroupLimit(name: string, group: string): Call<boolean>;
  revoke(name: string, owner: string): Call<boolean>;
  evict(name: string, owner: string): Call<boolean>;
  reset(name: string): Call<number>;
  list(pattern: string): Call<{ name: string; status: Status }[]>;
  idle(): Call<void>;
  close(): void;
}

interface Addon {
  Bell: new (ring: (id: number) => void) => Bell;
  cancel(call: Call<unknown>): void;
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
