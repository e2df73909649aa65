import {
  invalid,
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
import type { Status } from "./status.js";

/** The way to one server, Sentinel service or cluster. One is enough for a thread. */
export class Client implements AsyncDisposable {
  readonly #session: Session;

  /** Reads a URL such as `redis://user:password@host:6379/0`. Nothing connects until it is used. */
  constructor(url: string | URL) {
    // The message doesn't show what was given, which may hold a password.
    if (typeof url !== "string" && !(url instanceof URL)) {
      throw invalid(`a Client takes a URL such as "redis://127.0.0.1:6379", not ${typeof url}`);
    }
    this.#session = new Session(String(url));
  }

  /** The semaphore with this name. In a cluster the name needs a hash tag, as in `{payments}`. */
  semaphore(name: string, options?: SemaphoreOptions): Semaphore {
    const part = { name: text(name, "name"), ...readSemaphoreOptions(options) };
    return new Semaphore(this.#session, part);
  }

  /** A semaphore for one holder at a time. It is not reentrant, and refuses a set limit above 1. */
  mutex(name: string, options?: MutexOptions): Semaphore {
    const part = { name: text(name, "name"), mutex: true, ...readMutexOptions(options) };
    return new Semaphore(this.#session, part);
  }

  /**
   * A limit on the cost of all calls within any window. A call's cost is its `permits`. Its lease
   * needs no release: it stays until its window ends, and only a refund gives anything back.
   */
  rateLimiter(name: string, options: RateOptions): Semaphore {
    const part = { name: text(name, "name"), ...readRateOptions(options) };
    if (part.limit === undefined || part.window === undefined) {
      throw invalid("a rate limiter needs the options limit and window");
    }
    return new Semaphore(this.#session, part);
  }

  /** The semaphores whose names match a `SCAN` pattern, by name. It walks the whole keyspace. */
  list(pattern = "*"): Promise<{ name: string; status: Status }[]> {
    return this.#session.ask((core) => core.list(text(pattern, "pattern")));
  }

  /** Cancels the waits, refuses new ones, waits until every lease is released, and disconnects. */
  close(): Promise<void> {
    return this.#session.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
