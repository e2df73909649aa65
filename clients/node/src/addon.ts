// What ../addon exports.

import type { Failure } from "./errors.js";
import type { PartOptions, SemaphoreOptions, WaitOptions } from "./options.js";
import type { Details, GroupStatus, Standing, Status } from "./status.js";

export type Bell = object;

/** Work that begins with its first poll. */
export interface Call<T> {
  poll(bell: Bell, id: number): { value: T; failure?: Failure } | null;
  cancel(): void;
}

export interface Permit {
  loss(): Failure | null;
  lost(): Call<never> | null;
  timeLeft(): number;
  permits(share: number): number;
  resize(share: number, permits: number): Call<number>;
  refund(share: number, permits: number): Call<number>;
  release(after: number): Call<void>;
  abandon(): void;
}

export interface Grant {
  permit: Permit;
  owner: string;
  shares: { token: number; slots?: number[] }[];
  needsRelease: boolean;
}

/** One name in a wait. */
export interface Part extends SemaphoreOptions, PartOptions {
  name: string;
  mutex?: boolean;
  window?: number;
}

export interface Core {
  acquire(first: Part, others: Part[], wait: WaitOptions): Call<Grant>;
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
