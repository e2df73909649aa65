import type { Permit } from "./addon.js";
import { RunningTask } from "./tasks.js";
import { LeaseLostError, toError } from "./errors.js";
import { readReleaseOptions, refuse, type ReleaseOptions } from "./options.js";
import type { Session } from "./session.js";
import { Share } from "./share.js";

/** A lease that was asked for with `slot: true`. */
export type SlotLease = Lease & { readonly slot: number };

/**
 * A held lease. Another thread refreshes it until it is released or lost.
 *
 * After a wait for several names it is the first one's share, and is lost as soon as any is.
 */
export class Lease extends Share implements AsyncDisposable {
  /** The lease's id. */
  readonly owner: string;

  readonly #others: Share[];
  readonly #session: Session;
  readonly #permit: Permit;
  #loss: LeaseLostError | undefined;
  #controller: AbortController | undefined;
  #watch: RunningTask<never> | undefined;
  #released: Promise<void> | undefined;

  /** @internal */
  constructor(session: Session, permit: Permit, name: string, otherNames: string[]) {
    super(session, permit, 0, name);
    this.owner = permit.owner();
    this.#others = otherNames.map((name, index) => new Share(session, permit, index + 1, name));
    this.#session = session;
    this.#permit = permit;
  }

  /** What it holds of one of the semaphores and rate limiters that it waited for. */
  share(of: { readonly name: string }): Share {
    const shares = [this, ...this.#others];
    const share = shares.find(({ name }) => name === of?.name);
    return (
      share ??
      refuse("a share", `of ${shares.map(({ name }) => name).join(" or ")}`, of?.name ?? of)
    );
  }

  /** Why the lease is lost, if it is. It asks no server, and works while the event loop is blocked. */
  get loss(): LeaseLostError | undefined {
    const failure = this.#loss ? null : this.#permit.loss();
    if (failure) this.#lose(toError(failure));
    return this.#loss;
  }

  /** Aborts with a {@link LeaseLostError} when the lease is lost. A release doesn't abort it. */
  get signal(): AbortSignal {
    const loss = this.loss;
    // Made on demand, since most leases never need one.
    if (!this.#controller) {
      this.#controller = new AbortController();
      if (loss) this.#controller.abort(loss);
      const lost = !loss && this.#permit.lost();
      if (lost) this.#watch = new RunningTask(lost, true);
      this.#watch?.result.catch((error) => this.#lose(error));
    }
    return this.#controller.signal;
  }

  /**
   * The milliseconds for which the lease surely counts, even if no refresh succeeds. After a
   * revocation, that is the time left to stop in.
   */
  get timeLeft(): number {
    return this.#permit.timeLeft();
  }

  /**
   * Ends the lease. A {@link LeaseLostError} means that some of the work may have run without it,
   * or that it was revoked. After any other error the work was covered, and the lease ends with its
   * TTL. A second call gives the outcome of the first.
   */
  async release(options?: ReleaseOptions): Promise<void> {
    await (this.#released ??= this.#end(readReleaseOptions(options).after ?? 0));
  }

  /** Releases the lease, unless that has been done, and throws only if it was lost. */
  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#released) return await this.#released.catch(() => {});
    try {
      await this.release();
    } catch (error) {
      if (error instanceof LeaseLostError) throw error;
      // The work is done and was covered, so an exception would only have it done twice.
      process.emitWarning(`a lease is left to end with its TTL: ${error}`, "SemaphoreWarning");
    }
  }

  async #end(after: number): Promise<void> {
    this.#watch?.stop();
    try {
      await new RunningTask(this.#permit.release(after)).result;
    } catch (error) {
      throw error instanceof LeaseLostError ? this.#lose(error) : error;
    } finally {
      this.#session.forget(this.#permit);
    }
  }

  #lose(error: unknown): LeaseLostError {
    this.#loss ??= error as LeaseLostError;
    this.#controller?.abort(this.#loss);
    return this.#loss;
  }
}
