import type { Permit } from "./addon.js";
import { natural } from "./options.js";
import type { Session } from "./session.js";

/** What a lease holds of one semaphore or rate limiter. */
export class Share {
  readonly name: string;
  /** The fencing token: greater than that of every earlier grant for this name. */
  readonly token: number;
  /** The numbers that no other live lease has, ascending: one for each permit, if asked for. */
  readonly slots: readonly number[];
  /** The first of the slots. */
  readonly slot: number | undefined;

  readonly #session: Session;
  readonly #permit: Permit;
  readonly #index: number;

  /** @internal */
  constructor(session: Session, permit: Permit, index: number, name: string) {
    this.name = name;
    this.token = permit.token(index);
    this.slots = permit.slots(index) ?? [];
    this.slot = this.slots[0];
    this.#session = session;
    this.#permit = permit;
    this.#index = index;
  }

  /** The weight, or a call's cost, after any resize. A semaphore's is 0 once it is released. */
  get permits(): number {
    return this.#permit.permits(this.#index);
  }

  /**
   * Changes the weight, and gives the permits now held. Fewer always works. More works only if they
   * fit at once and nobody waits; otherwise the old number comes back. Only a rate limiter's share
   * can go down to 0, and none with slots can be resized.
   */
  resize(permits: number): Promise<number> {
    return this.#session.ask(() => this.#permit.resize(this.#index, natural(permits, "permits")));
  }

  /** Resizes to this many fewer. Don't repeat it after an error: it has been subtracted already. */
  refund(permits: number): Promise<number> {
    return this.#session.ask(() => this.#permit.refund(this.#index, natural(permits, "permits")));
  }
}
