// The options that callers give, and the checks that JavaScript's lack of types calls for.

import { inspect } from "node:util";

import { ConfigError } from "./errors.js";

export interface Credentials {
  username?: string | undefined;
  password?: string | undefined;
}

export interface Address {
  host: string;
  port: number;
}

/** What a URL can't say. */
export interface ClientOptions {
  /** Gives each new connection its login. While it is slow or fails, its last answer is tried. */
  credentials?: (() => Credentials | PromiseLike<Credentials>) | undefined;
  /** The same for the Sentinels. */
  sentinelCredentials?: (() => Credentials | PromiseLike<Credentials>) | undefined;
  /** Turns an address that a cluster or a Sentinel announces into one that reaches it. */
  mapAddresses?: ((announced: Address) => Address | PromiseLike<Address>) | undefined;
  /** Retries for this many milliseconds while no server has ever answered. */
  firstContact?: number | undefined;
  /** How many milliseconds a try, a release or a status bears with a silent server. */
  socketTimeout?: number | undefined;
}

export interface MutexOptions {
  /**
   * How many milliseconds a lease outlives its last refresh, which is how long a crashed holder
   * keeps others out. At least 100; by default the server's `semaphore.default-ttl`.
   */
  ttl?: number | undefined;
  /** The milliseconds between refreshes, in place of a third of the TTL. */
  refreshEvery?: number | undefined;
  /** The longest pause after a failed refresh, in place of a quarter of that. */
  retryRefreshWithin?: number | undefined;
}

export interface SemaphoreOptions extends MutexOptions {
  /** The most permits in use at once. A set limit overrides it, and one of the two is needed. */
  limit?: number | undefined;
}

export interface RateOptions {
  /** The most that all calls within any window may cost. */
  limit: number;
  /** In milliseconds. */
  window: number;
}

/** What a wait asks of one name. */
export interface PartOptions {
  /** The lease's weight, or the call's cost to a rate limiter: all or none. The default is 1. */
  permits?: number | undefined;
  /** Also takes the lowest numbers that no other lease has, one for each of up to 64 permits. */
  slot?: boolean | undefined;
}

/** What applies to a wait as a whole. */
export interface WaitOptions {
  /** The most milliseconds to wait. 0 tries once. */
  timeout?: number | undefined;
  /** Cancels the wait. It has no effect on a lease that is already held. */
  signal?: AbortSignal | undefined;
  /** Higher is served first. The default is 0. */
  priority?: number | undefined;
  /** Queues as though it had already waited this many milliseconds. */
  seniority?: number | undefined;
  /** The caller's tenant. The next turn goes to the waiting group that has the fewest permits for its weight. */
  group?: string | undefined;
  /** Enters only if the group would then use at most this many permits. */
  groupLimit?: number | undefined;
  /** The group's share while others wait too, from 1 to 1,000. The default is 1. */
  groupWeight?: number | undefined;
  /** Is refused at once if this many of its group wait for the first name already. */
  maxWaiters?: number | undefined;
  /** Ends the lease's id, so that operators can tell what it is for. */
  label?: string | undefined;
  /** The lease's id, in place of `host:pid:random`. It takes over a lease with the same id. */
  owner?: string | undefined;
  /** Like `owner`, but fails with `SEMHELD` if that owner already holds or waits. */
  newOwner?: string | undefined;
  /** Ties the lease to the client's connection, so that a crash frees it at once. */
  bind?: boolean | undefined;
  /** Takes a lease that never lapses, and that stays if the process ends without releasing it. */
  persist?: boolean | undefined;
}

export interface EvictOptions {
  /** The most milliseconds to wait for the holder to leave. It stays revoked. */
  timeout?: number | undefined;
  signal?: AbortSignal | undefined;
}

export interface ReleaseOptions {
  /** Leaves the lease to lapse after this many milliseconds, even if the process has exited. */
  after?: number | undefined;
}

/** @internal Gives a value in the form that the addon takes, or throws. */
export type Check<T> = (value: unknown, name: string) => T;
/** @internal */
export type Checks<Options> = { [Name in keyof Options]-?: Check<Options[Name]> };

/** @internal */
export function invalid(message: string): ConfigError {
  return new ConfigError(message, "INVALID");
}

/** @internal */
export function refuse(name: string, expected: string, value: unknown): never {
  throw invalid(`${name} must be ${expected}, not ${inspect(value, { depth: -1 })}`);
}

/** @internal */
export function integer(least: number, most = Number.MAX_SAFE_INTEGER): Check<number> {
  return (value, name) =>
    typeof value === "number" && Number.isInteger(value) && value >= least && value <= most
      ? value
      : refuse(name, `a whole number from ${least} to ${most}`, value);
}

/** @internal */
export const natural = integer(0);

/** @internal */
export const signed = integer(Number.MIN_SAFE_INTEGER);

/** @internal */
export const text: Check<string> = (value, name) =>
  typeof value === "string" && value !== "" ? value : refuse(name, "a non-empty string", value);

const flag: Check<boolean> = (value, name) =>
  typeof value === "boolean" ? value : refuse(name, "true or false", value);

/** @internal */
export const milliseconds: Check<number> = (value, name) =>
  typeof value === "number" && value >= 0 && value <= Number.MAX_SAFE_INTEGER
    ? Math.ceil(value)
    : refuse(name, "a number of milliseconds from 0 up", value);

const timeout: Check<number> = (value, name) =>
  value === Infinity ? Number.MAX_SAFE_INTEGER : milliseconds(value, name);

// By its shape, since test runners and `vm` contexts bring classes of their own.
const signal: Check<AbortSignal> = (value, name) =>
  typeof value === "object" && value !== null && "aborted" in value && "addEventListener" in value
    ? (value as AbortSignal)
    : refuse(name, "an AbortSignal", value);

/** @internal An option that is null or undefined is left out; one that is unknown is an error. */
export function reader<Options>(checks: Checks<Options>): (options: unknown) => Options {
  const known = new Map<string, Check<unknown>>(Object.entries(checks));
  return (options) => {
    const read: Record<string, unknown> = {};
    if (options === undefined) return read as Options;
    if (Object.prototype.toString.call(options) !== "[object Object]") {
      refuse("the options", `an object with any of ${[...known.keys()].join(", ")}`, options);
    }
    for (const name of Object.keys(options as object)) {
      const value = (options as Record<string, unknown>)[name];
      const check = known.get(name);
      if (!check) throw invalid(`unknown option ${name}: use ${[...known.keys()].join(", ")}`);
      if (value !== undefined && value !== null) read[name] = check(value, name);
    }
    return read as Options;
  };
}

const callable = <T>(value: unknown, name: string) =>
  typeof value === "function" ? (value as T) : refuse(name, "a function", value);

/** @internal */
export const readClientOptions = reader<ClientOptions>({
  credentials: callable,
  sentinelCredentials: callable,
  mapAddresses: callable,
  firstContact: milliseconds,
  socketTimeout: integer(1),
});

const MUTEX_CHECKS = {
  ttl: milliseconds,
  refreshEvery: milliseconds,
  retryRefreshWithin: milliseconds,
};

/** @internal */
export const readMutexOptions = reader<MutexOptions>(MUTEX_CHECKS);

/** @internal */
export const readSemaphoreOptions = reader<SemaphoreOptions>({
  limit: integer(1),
  ...MUTEX_CHECKS,
});

/** @internal */
export const readRateOptions = reader<RateOptions>({ limit: integer(1), window: milliseconds });

/** @internal */
export const PART_CHECKS: Checks<PartOptions> = { permits: natural, slot: flag };

/** @internal */
export const WAIT_CHECKS: Checks<WaitOptions> = {
  timeout,
  signal,
  priority: integer(-(2 ** 31), 2 ** 31 - 1),
  seniority: milliseconds,
  group: text,
  groupLimit: natural,
  groupWeight: integer(1, 1000),
  maxWaiters: natural,
  label: text,
  owner: text,
  newOwner: text,
  bind: flag,
  persist: flag,
};

/** @internal */
export const readReleaseOptions = reader<ReleaseOptions>({ after: milliseconds });

/** @internal */
export const readEvictOptions = reader<EvictOptions>({ timeout, signal });
