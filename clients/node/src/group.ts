import { milliseconds, natural } from "./options.js";
import type { Session } from "./session.js";
import type { GroupStatus } from "./status.js";

/** One tenant of a semaphore. */
export class Group {
  readonly id: string;
  readonly #session: Session;
  readonly #name: string;

  /** @internal */
  constructor(session: Session, name: string, id: string) {
    this.id = id;
    this.#session = session;
    this.#name = name;
  }

  /** The group's limit and use, with the semaphore's. */
  status(): Promise<GroupStatus> {
    return this.#perform("status");
  }

  /** Sets a lasting limit over its callers' own. 0 shuts the group out; lowering evicts nobody. */
  setLimit(limit: number): Promise<void> {
    return this.#perform("set_limit", () => ({ limit: natural(limit, "limit") }));
  }

  /** Returns to its callers' own limits, and says whether one was set. */
  unsetLimit(): Promise<boolean> {
    return this.#perform("unset_limit");
  }

  /** Grants this group nothing for so many milliseconds, and gives what is left of its pause. */
  pause(length: number): Promise<number> {
    return this.#perform("pause", () => ({ length: milliseconds(length, "length") }));
  }

  /** Ends the group's pause. */
  resume(): Promise<void> {
    return this.#perform("resume");
  }

  #perform<T>(operation: string, given?: () => object): Promise<T> {
    return this.#session.perform(operation, this.#name, () => ({ group: this.id, ...given?.() }));
  }
}
