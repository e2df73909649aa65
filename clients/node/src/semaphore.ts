import type { Part } from "./addon.js";
import { BusyError, LeaseLostError } from "./errors.js";
import { Group } from "./group.js";
import { Lease, type SlotLease } from "./lease.js";
import {
  integer,
  invalid,
  natural,
  PART_CHECKS,
  reader,
  refuse,
  text,
  WAIT_CHECKS,
} from "./options.js";
import type { PartOptions, WaitOptions } from "./options.js";
import type { Session } from "./session.js";
import type { Details, Standing, Status } from "./status.js";

export interface AcquireOptions extends PartOptions, WaitOptions {
  /**
   * Up to 15 more semaphores and rate limiters to take in the same wait, all or none. In a cluster
   * they share a hash tag. `permits`, `slot` and the group are about the first name alone.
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

  /** @internal */
  constructor(session: Session, part: Part) {
    this.name = part.name;
    this.#session = session;
    this.#part = part;
  }

  /**
   * Waits for a lease, through outages, failovers and grace periods. At the `timeout` it rejects
   * with a `BusyError`, a `GraceError` or a `ConnectionError`.
   */
  acquire(options: WithSlot): Promise<SlotLease>;
  acquire(options?: AcquireOptions): Promise<Lease>;
  async acquire(options?: AcquireOptions): Promise<Lease> {
    const wait = options === undefined ? undefined : readAcquireOptions(options);
    const { and = [], permits, slot, signal } = wait ?? {};
    const first = permits || slot ? { ...this.#part, permits, slot } : this.#part;
    const others = and.map((other) => this.#partFor(other));
    const permit = await this.#session.acquire((core) => core.acquire(first, others, wait), signal);
    const lease = new Lease(
      this.#session,
      permit,
      this.name,
      others.map(({ name }) => name),
    );
    // The grant may have lain behind a blocked event loop.
    if (lease.loss) await lease.release();
    return lease;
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
    try {
      result = await work(lease);
    } catch (error) {
      await lease[Symbol.asyncDispose]().catch(() => {});
      throw lossBehind(error) ?? error;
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
    return this.#session.ask((core) => core.status(this.name));
  }

  /** The status, with up to `count` holders and as many waiters. */
  details(count = 100): Promise<Details> {
    return this.#session.ask((core) => core.details(this.name, integer(1, 10_000)(count, "count")));
  }

  /** The status, with one owner's lease or place in the queue. */
  standing(owner: string): Promise<Standing> {
    return this.#session.ask((core) => core.standing(this.name, text(owner, "owner")));
  }

  /** Whether the lease with this owner and token is live. */
  check(owner: string, token: number): Promise<boolean> {
    return this.#session.ask((core) =>
      core.check(this.name, text(owner, "owner"), natural(token, "token")),
    );
  }

  /** Sets a lasting limit over every caller's own. 0 pauses; lowering evicts nobody. */
  setLimit(limit: number): Promise<void> {
    return this.#session.ask((core) => core.setLimit(this.name, natural(limit, "limit")));
  }

  /** Sets a lasting limit unless one is set, and says whether it did. */
  setLimitIfUnset(limit: number): Promise<boolean> {
    return this.#session.ask((core) => core.setLimitIfUnset(this.name, natural(limit, "limit")));
  }

  /** Adds to the set limit, and gives the result. After a `ConnectionError` it may have been added. */
  addToLimit(delta: number): Promise<number> {
    const signed = integer(Number.MIN_SAFE_INTEGER);
    return this.#session.ask((core) => core.addToLimit(this.name, signed(delta, "delta")));
  }

  /** Returns to the callers' own limits, and says whether one was set. */
  unsetLimit(): Promise<boolean> {
    return this.#session.ask((core) => core.unsetLimit(this.name));
  }

  /** Asks a holder to leave, and says whether it held. Nobody gets in until it has left. */
  revoke(owner: string): Promise<boolean> {
    return this.#session.ask((core) => core.revoke(this.name, text(owner, "owner")));
  }

  /** Ends any owner's lease or wait at once, and says whether a lease ended. */
  evict(owner: string): Promise<boolean> {
    return this.#session.ask((core) => core.evict(this.name, text(owner, "owner")));
  }

  /** Ends every lease and every wait, and gives the number of leases that ended. */
  reset(): Promise<number> {
    return this.#session.ask((core) => core.reset(this.name));
  }

  #partFor(other: Semaphore | Also): Part {
    const { of, ...options } = other instanceof Semaphore ? { of: other } : readAlso(other);
    if (!(of instanceof Semaphore) || of.#session !== this.#session) {
      throw invalid("and takes this client's semaphores, alone or as { of: semaphore, permits }");
    }
    return { ...of.#part, ...options };
  }
}

/** Node's own functions wrap the reason of an aborted signal. */
function lossBehind(error: unknown): LeaseLostError | undefined {
  const { name, cause } = Object(error) as Partial<Error>;
  return name === "AbortError" && cause instanceof LeaseLostError ? cause : undefined;
}
