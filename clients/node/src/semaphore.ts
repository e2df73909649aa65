import { BusyError, LeaseLostError } from "./errors.js";
import { Group } from "./group.js";
import { Lease, type SlotLease } from "./lease.js";
import {
  integer,
  invalid,
  milliseconds,
  natural,
  readEvictOptions,
  signed,
  PART_CHECKS,
  reader,
  refuse,
  text,
  WAIT_CHECKS,
} from "./options.js";
import type { EvictOptions, PartOptions, WaitOptions } from "./options.js";
import type { Session } from "./session.js";
import type { Part } from "./share.js";
import type { Details, Standing, Status } from "./status.js";

export interface AcquireOptions extends PartOptions, WaitOptions {
  /**
   * Up to 15 more semaphores and rate limiters to take in the same wait, all or none. In a cluster
   * they share a hash tag. `permits`, `slot`, `groupLimit` and `maxWaiters` are about the first name alone.
   */
  and?: readonly (Semaphore | Also)[] | undefined;
}

/** A further name in a wait, with options of its own. */
export interface Also extends PartOptions {
  of: Semaphore;
}

type Work<L, T> = (lease: L) => T | PromiseLike<T>;
type WithSlot = AcquireOptions & { slot: true };

const readAcquireOptions = reader<AcquireOptions>({
  ...WAIT_CHECKS,
  ...PART_CHECKS,
  and: (value, name) => (Array.isArray(value) ? value : refuse(name, "an array", value)),
});
const readAlso = reader<Partial<Also>>({ of: (value) => value as Semaphore, ...PART_CHECKS });

/** A semaphore, mutex or rate limiter. Each call has a lease of its own, so callers can share it. */
export class Semaphore {
  readonly name: string;
  readonly #session: Session;
  readonly #part: Part;
  /** What an acquire without options asks for, for the Rust client. */
  readonly #plain: string;

  /** @internal */
  constructor(session: Session, part: Part) {
    this.name = part.name;
    this.#session = session;
    this.#part = part;
    this.#plain = JSON.stringify({ parts: [part] });
  }

  /**
   * Waits for a lease, through outages, failovers and grace periods. At the `timeout` it rejects
   * with a `BusyError`, a `GraceError` or a `ConnectionError`.
   */
  acquire(options: WithSlot): Promise<SlotLease>;
  acquire(options?: AcquireOptions): Promise<Lease>;
  acquire(options?: AcquireOptions): Promise<Lease> {
    let signal: AbortSignal | undefined;
    const granted = new Promise<Lease>((resolve, reject) => {
      const [session, wait] = [
        this.#session,
        options === undefined ? undefined : readAcquireOptions(options),
      ];
      const parts = this.#partsFor(wait);
      const take = (id: number) => resolve(new Lease({ session, id }, parts));
      signal = wait?.signal;
      session.acquire(
        wait ? forRust(wait, parts) : this.#plain,
        wait?.timeout,
        signal,
        take,
        reject,
      );
    });
    return signal ? granted.then((lease) => unlessAborted(lease, signal)) : granted;
  }

  /** Like `acquire`, but gives null if the semaphore is busy. The default `timeout` is 0. */
  tryAcquire(options: WithSlot): Promise<SlotLease | null>;
  tryAcquire(options?: AcquireOptions): Promise<Lease | null>;
  async tryAcquire(options?: AcquireOptions): Promise<Lease | null> {
    try {
      return await this.acquire({ timeout: 0, ...readAcquireOptions(options) });
    } catch (error) {
      if (error instanceof BusyError) return null;
      throw error;
    }
  }

  /**
   * Acquires, does the work, and releases once its promise has settled. It rejects with the work's
   * own error, or else with a `LeaseLostError` if the lease was lost on the way.
   */
  hold<T>(work: Work<Lease, T>): Promise<T>;
  hold<T>(options: WithSlot, work: Work<SlotLease, T>): Promise<T>;
  hold<T>(options: AcquireOptions | undefined, work: Work<Lease, T>): Promise<T>;
  async hold<T>(...given: unknown[]): Promise<T> {
    const work = given.pop();
    if (typeof work !== "function") throw invalid("the last argument of hold must be a function");
    const lease = await this.acquire(given[0] as AcquireOptions | undefined);
    let result: T;
    // `close()` waits for the work, even if that has only a rate and so no lease.
    this.#session.held();
    try {
      result = await work(lease);
    } catch (error) {
      await lease[Symbol.asyncDispose]().catch(() => {});
      throw lossBehind(error) ?? error;
    } finally {
      this.#session.released();
    }
    await lease[Symbol.asyncDispose]();
    return result;
  }

  /** One tenant, to inspect it or to set its limit. Callers join it with the option `group`. */
  group(id: string): Group {
    return new Group(this.#session, this.name, text(id, "id"));
  }

  /** The limit and how much of it is in use. */
  status(): Promise<Status> {
    return this.#perform("status");
  }

  /** The status, with up to `count` holders and as many waiters. */
  details(count = 100): Promise<Details> {
    return this.#perform("details", () => ({ count: integer(1, 10_000)(count, "count") }));
  }

  /** The status, with one owner's lease or place in the queue. */
  standing(owner: string): Promise<Standing> {
    return this.#perform("standing", () => ({ owner: text(owner, "owner") }));
  }

  /** Whether the lease with this owner and token is live. */
  check(owner: string, token: number): Promise<boolean> {
    return this.#perform("check", () => ({
      owner: text(owner, "owner"),
      token: natural(token, "token"),
    }));
  }

  /** Restarts a lease that no `Lease` keeps alive, for `ttl` or else for its last length, and says whether it was live. */
  refresh(owner: string, ttl?: number): Promise<boolean> {
    const length = () => (ttl === undefined ? undefined : milliseconds(ttl, "ttl"));
    return this.#perform("refresh", () => ({ owner: text(owner, "owner"), ttl: length() }));
  }

  /** Sets a lasting limit over every caller's own. 0 shuts everyone out; lowering evicts nobody. */
  setLimit(limit: number): Promise<void> {
    return this.#perform("set_limit", () => ({ limit: natural(limit, "limit") }));
  }

  /** Sets a lasting limit unless one is set, and says whether it did. */
  setLimitIfUnset(limit: number): Promise<boolean> {
    return this.#perform("set_limit_if_unset", () => ({ limit: natural(limit, "limit") }));
  }

  /** Adds to the set limit, and gives the result. After a `ConnectionError` it may have been added. */
  addToLimit(delta: number): Promise<number> {
    return this.#perform("add_to_limit", () => ({ delta: signed(delta, "delta") }));
  }

  /** Returns to the callers' own limits, and says whether one was set. */
  unsetLimit(): Promise<boolean> {
    return this.#perform("unset_limit");
  }

  /**
   * Grants nothing for so many milliseconds, as after an upstream's 429, and then resumes by itself.
   * It never shortens a pause, and gives what is left of it.
   */
  pause(length: number): Promise<number> {
    return this.#perform("pause", () => ({ length: milliseconds(length, "length") }));
  }

  /** Ends a pause. */
  resume(): Promise<void> {
    return this.#perform("resume");
  }

  /** Asks a holder to leave, and says whether it held. Nobody gets in until it has left. */
  revoke(owner: string): Promise<boolean> {
    return this.#perform("revoke", () => ({ owner: text(owner, "owner") }));
  }

  /** Revokes, and waits until the holder has left. It says whether the owner held. */
  async evict(owner: string, options?: EvictOptions): Promise<boolean> {
    const { timeout, signal } = readEvictOptions(options);
    return await this.#perform("evict", () => ({ owner: text(owner, "owner"), timeout }), signal);
  }

  /**
   * Ends any owner's lease or wait at once, and says whether a lease ended. The next holder may
   * start while this one is still at work, so for a live holder `evict` is the safe way.
   */
  forceRelease(owner: string): Promise<boolean> {
    return this.#perform("force_release", () => ({ owner: text(owner, "owner") }));
  }

  /** Purges the lapsed leases now, and gives their number. Nothing depends on it. */
  cleanup(): Promise<number> {
    return this.#perform("cleanup");
  }

  /** Ends every lease, wait and pause, empties the windows, and gives the number of leases that ended. */
  reset(): Promise<number> {
    return this.#perform("reset");
  }

  #perform<T>(operation: string, given?: () => object, signal?: AbortSignal): Promise<T> {
    return this.#session.perform(operation, this.name, given, signal);
  }

  #partsFor(wait: AcquireOptions | undefined): [Part, ...Part[]] {
    if (!wait) return [this.#part];
    const parts: [Part, ...Part[]] = [this.#partWith(wait)];
    for (const other of wait.and ?? []) {
      const also: Partial<Also> = other instanceof Semaphore ? { of: other } : readAlso(other);
      if (!(also.of instanceof Semaphore) || also.of.#session !== this.#session) {
        throw invalid("and takes this client's semaphores, alone or as { of: semaphore, permits }");
      }
      parts.push(also.of.#partWith(also));
    }
    return parts;
  }

  /** It spreads no object, which V8 does slowly enough to show in every call with options. */
  #partWith({ permits, slot }: PartOptions): Part {
    if (permits === undefined && slot === undefined) return this.#part;
    return Object.assign({ permits, slot }, this.#part);
  }
}

function forRust(wait: AcquireOptions, parts: Part[]): string {
  return JSON.stringify({
    parts,
    owner: wait.owner,
    label: wait.label,
    priority: wait.priority,
    seniority: wait.seniority,
    bind: wait.bind,
    persist: wait.persist,
    group: wait.group,
    new_owner: wait.newOwner,
    group_limit: wait.groupLimit,
    group_weight: wait.groupWeight,
    max_waiters: wait.maxWaiters,
  });
}

/** Other callers' code may have run since the grant, and aborted the wait. */
function unlessAborted(lease: Lease, signal: AbortSignal | undefined): Lease {
  if (!signal?.aborted) return lease;
  lease.giveBack();
  throw signal.reason;
}

/** Node's own functions wrap the reason of an aborted signal. */
function lossBehind(error: unknown): LeaseLostError | undefined {
  const { name, cause } = Object(error) as Partial<Error>;
  return name === "AbortError" && cause instanceof LeaseLostError ? cause : undefined;
}
