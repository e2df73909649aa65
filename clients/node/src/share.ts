import type { Core, PermitId, TaskId } from "./addon.js";
import { natural, signed } from "./options.js";
import type { Session } from "./session.js";

/** @internal What a lease and its shares have in common. */
export interface Permit {
  readonly session: Session;
  readonly id: PermitId;
}

/** @internal One name in a wait, as the Rust client reads it. */
export interface Part {
  name: string;
  kind?: "mutex" | "rate";
  limit?: number | undefined;
  ttl?: number | undefined;
  refresh_every?: number | undefined;
  retry_refresh_within?: number | undefined;
  permits?: number | undefined;
  slot?: boolean | undefined;
}

/** What a lease holds of one semaphore or rate limiter. */
export class Share {
  readonly name: string;
  /** The fencing token: greater than that of every earlier grant for this name. */
  readonly token: number;
  /** The numbers that no other live lease has, ascending: one for each permit, if asked for. */
  readonly slots: readonly number[];
  /** The first of the slots. */
  readonly slot: number | undefined;

  readonly #permit: Permit;
  readonly #index: number;

  /** @internal */
  constructor(permit: Permit, index: number, part: Part) {
    this.name = part.name;
    this.token = permit.session.core.token(permit.id, index);
    this.slots = part.slot ? permit.session.core.slots(permit.id, index) : [];
    this.slot = this.slots[0];
    this.#permit = permit;
    this.#index = index;
  }

  /** The weight, or a call's cost, after any change. A semaphore's is 0 once it is released. */
  get permits(): number {
    return this.#permit.session.core.permits(this.#permit.id, this.#index);
  }

  /**
   * Records a rate call's true cost, lower or higher, and gives it. It works after the release too.
   * If the server can't be told, that is only a process warning.
   */
  settle(actual: number): Promise<number> {
    return this.#change((core, id) => core.settle(id, this.#index, natural(actual, "actual")));
  }

  /**
   * Changes a lease's weight, and gives the permits now held. Fewer always works. More works only if
   * they fit at once and nobody waits; otherwise the old number comes back. A lease keeps at least
   * one permit, and one with slots can't be resized. On a rate it settles.
   */
  resize(permits: number): Promise<number> {
    return this.#change((core, id) => core.resize(id, this.#index, natural(permits, "permits")));
  }

  /** Resizes to this many fewer. On a rate, a negative number adds to the cost. */
  refund(permits: number): Promise<number> {
    return this.#change((core, id) => core.refund(id, this.#index, signed(permits, "permits")));
  }

  #change(start: (core: Core, id: PermitId) => TaskId<number>): Promise<number> {
    const { session, id } = this.#permit;
    return session.change(
      (core) => start(core, id),
      () => this.permits,
    );
  }
}
