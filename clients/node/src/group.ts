import { natural } from "./options.js";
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
    return this.#session.ask((core) => core.groupStatus(this.#name, this.id));
  }

  /** Sets a lasting limit over its callers' own. 0 pauses the group; lowering evicts nobody. */
  setLimit(limit: number): Promise<void> {
    return this.#session.ask((core) =>
      core.setGroupLimit(this.#name, this.id, natural(limit, "limit")),
    );
  }

  /** Returns to its callers' own limits, and says whether one was set. */
  unsetLimit(): Promise<boolean> {
    return this.#session.ask((core) => core.unsetGroupLimit(this.#name, this.id));
  }
}
