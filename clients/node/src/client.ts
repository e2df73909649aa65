import {
  invalid,
  readClientOptions,
  type ClientOptions,
  readMutexOptions,
  readRateOptions,
  readSemaphoreOptions,
  text,
  type MutexOptions,
  type RateOptions,
  type SemaphoreOptions,
} from "./options.js";
import { Semaphore } from "./semaphore.js";
import { Session } from "./session.js";
import type { Part } from "./share.js";
import type { Status } from "./status.js";

/** The way to one server, Sentinel service or cluster. One is enough for a thread. */
export class Client implements AsyncDisposable {
  readonly #session: Session;

  /** Reads a URL such as `redis://user:password@host:6379/0`, or `memory://`. Nothing connects until it is used. */
  constructor(url: string | URL, options?: ClientOptions) {
    // The message doesn't show what was given, which may hold a password.
    if (typeof url !== "string" && !(url instanceof URL)) {
      throw invalid(`a Client takes a URL such as "redis://127.0.0.1:6379", not ${typeof url}`);
    }
    this.#session = new Session(String(url), readClientOptions(options));
  }

  /** The semaphore with this name. In a cluster the name needs a hash tag, as in `{payments}`. */
  semaphore(name: string, options?: SemaphoreOptions): Semaphore {
    return new Semaphore(this.#session, leasePart(name, readSemaphoreOptions(options)));
  }

  /** A semaphore for one holder at a time. It is not reentrant, and refuses a set limit above 1. */
  mutex(name: string, options?: MutexOptions): Semaphore {
    return new Semaphore(this.#session, {
      ...leasePart(name, readMutexOptions(options)),
      kind: "mutex",
    });
  }

  /**
   * A limit on the cost of all calls within any window. A call's cost is its `permits`. It
   * counts until its window ends, needs no release, and can be settled once its true cost is known.
   */
  rateLimiter(name: string, options: RateOptions): Semaphore {
    const { limit, window } = readRateOptions(options);
    if (limit === undefined || window === undefined) {
      throw invalid("a rate limiter needs the options limit and window");
    }
    return new Semaphore(this.#session, {
      name: text(name, "name"),
      kind: "rate",
      limit,
      ttl: window,
    });
  }

  /** The semaphores whose names match a `SCAN` pattern, by name. It walks the whole keyspace. */
  list(pattern = "*"): Promise<{ name: string; status: Status }[]> {
    return this.#session.perform("list", pattern, () => ({ name: text(pattern, "pattern") }));
  }

  /** Cancels the waits, refuses new ones, waits until every lease is released, and disconnects. */
  close(): Promise<void> {
    return this.#session.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

function leasePart(
  name: string,
  { limit, ttl, refreshEvery, retryRefreshWithin }: SemaphoreOptions,
): Part {
  return {
    name: text(name, "name"),
    limit,
    ttl,
    refresh_every: refreshEvery,
    retry_refresh_within: retryRefreshWithin,
  };
}
