import { LeaseLostError, toError } from "./errors.js";
import { fromRust } from "./json.js";
import { readReleaseOptions, refuse, type ReleaseOptions } from "./options.js";
import { type Part, type Permit, Share } from "./share.js";
import type { Running } from "./tasks.js";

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
  readonly #permit: Permit;
  /** False if all its names are rates, which leaves nothing to release. */
  readonly #hasLease: boolean;
  #loss: LeaseLostError | undefined;
  #controller: AbortController | undefined;
  #watch: Running<never> | undefined;
  #released: Promise<void> | undefined;

  /** @internal */
  constructor(permit: Permit, parts: readonly [Part, ...Part[]]) {
    super(permit, 0, parts[0]);
    const { session, id } = permit;
    this.owner = session.core.owner(id);
    this.#others = parts.slice(1).map((part, index) => new Share(permit, index + 1, part));
    this.#permit = permit;
    this.#hasLease = parts.some(({ kind }) => kind !== "rate");
    if (this.#hasLease) session.held();
    if (parts.some(({ kind }) => kind === "rate")) session.keepWhileReachable(permit, id);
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
    const failure = this.#loss ? null : this.#permit.session.core.loss(this.#permit.id);
    if (failure) this.#lose(toError(fromRust(failure)));
    return this.#loss;
  }

  /** Aborts with a {@link LeaseLostError} when the lease is lost. A release doesn't abort it. */
  get signal(): AbortSignal {
    const loss = this.loss;
    // Made on demand, since most leases never need one.
    if (!this.#controller) {
      this.#controller = new AbortController();
      if (loss) this.#controller.abort(loss);
      const { core, tasks } = this.#permit.session;
      const id = loss || !this.#hasLease ? null : core.lost(this.#permit.id);
      const reject = (error: unknown) => this.#lose(error);
      if (id !== null) this.#watch = tasks.add(core, { id, kind: "watch", resolve() {}, reject });
    }
    return this.#controller.signal;
  }

  /**
   * The milliseconds for which the lease surely counts, even if no refresh succeeds. After a
   * revocation, that is the time left to stop in.
   */
  get timeLeft(): number {
    return this.#permit.session.core.timeLeft(this.#permit.id);
  }

  /** Refreshes now, which shows that the server still counts the lease. It needn't be called to keep it. */
  async refresh(): Promise<void> {
    await this.#permit.session.run((core) => core.refresh(this.#permit.id));
  }

  /** Refreshes now, and takes a new `token`. It is only for an unbound lease of one semaphore. */
  async renew(): Promise<void> {
    const { session, id } = this.#permit;
    await session.run((core) => core.renew(id));
    (this as { token: number }).token = session.core.token(id, 0) || this.token;
  }

  /**
   * Ends the lease. It rejects only with a {@link LeaseLostError}, which means that some of the work
   * may have run without it, or that it was revoked. A release that fails is a process warning, and
   * is retried in the background. A second call gives the outcome of the first.
   */
  release(options?: ReleaseOptions): Promise<void> {
    try {
      return (this.#released ??= this.#end(
        options === undefined ? 0 : readReleaseOptions(options).after,
      ));
    } catch (error) {
      return Promise.reject(error);
    }
  }

  /** Releases the lease, unless that has been done, and throws only if it was lost. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.#released ? this.#released.catch(() => {}) : this.release();
  }

  /** @internal For work that never began. */
  giveBack(): void {
    this.#permit.session.core.giveBack(this.#permit.id);
    if (this.#hasLease) this.#permit.session.released();
  }

  #end(after = 0): Promise<void> {
    if (!this.#hasLease) return Promise.resolve();
    const { session, id } = this.#permit;
    const { core, tasks } = session;
    if (this.#watch) tasks.cancel(this.#watch);
    return new Promise((resolve, reject) =>
      tasks.add(core, {
        id: core.release(id, after),
        kind: "call",
        resolve: () => (session.released(), resolve()),
        reject: (error) => (session.released(), reject(this.#lose(error))),
      }),
    );
  }

  #lose(error: unknown): LeaseLostError {
    this.#loss ??= error as LeaseLostError;
    this.#controller?.abort(this.#loss);
    return this.#loss;
  }
}
