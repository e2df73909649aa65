/** What every error of this package extends. No message holds a password. */
export class SemaphoreError extends Error {
  constructor(
    message: string,
    /** The server's code, such as `NOPERM`, or the client's, such as `UNREACHABLE`. */
    readonly code: string,
    /** Whether the same call may succeed later with nothing changed. */
    readonly transient = false,
  ) {
    super(message);
    this.name = new.target.name;
  }
}

/** What holds a call up. */
export type Reason = "limit" | "group_limit" | "queue" | "paused" | "grace" | "max_waiters";

/** The semaphore stayed busy until the timeout, or too many wait for it already. */
export class BusyError extends SemaphoreError {
  /** The name that said so. Of several, it is the one that is likely to hold the call up longest. */
  declare readonly semaphore: string;
  declare readonly reason: Reason;
  /** In how many milliseconds the call could fit, if a window or a pause holds it up. */
  declare readonly retryAfter: number | null;
  /** The permits in use and their limit, of the group if its limit was in the way. */
  declare readonly used: number | null;
  declare readonly limit: number | null;
  /** How many others wait, of the group if there were too many of them. */
  declare readonly waiters: number;
}

/** The server grants nothing for now, because it may not know of every lease. */
export class GraceError extends SemaphoreError {
  /** How many milliseconds the grace period still lasts. */
  declare readonly left: number;
  /** What began it, in the server's words. */
  declare readonly reason: string | undefined;
}

export type LossReason = "ended" | "revoked" | "deadline" | "failed" | "disconnected";

/** The server may no longer count the lease, or someone has asked its holder to leave. */
export class LeaseLostError extends SemaphoreError {
  declare readonly reason: LossReason;
}

/** The client was closed, or someone ended the wait on the server. */
export class CancelledError extends SemaphoreError {}

/** The server is out of reach, or this process is out of descriptors or threads. */
export class ConnectionError extends SemaphoreError {}

/** An argument, the URL or the server's set-up is wrong. */
export class ConfigError extends SemaphoreError {}

/** Any other error reply. */
export class ServerError extends SemaphoreError {}

const CLASSES = {
  busy: BusyError,
  grace: GraceError,
  lost: LeaseLostError,
  cancelled: CancelledError,
  connection: ConnectionError,
  config: ConfigError,
  server: ServerError,
};

/** @internal An error as the addon describes it. */
export interface Failure {
  kind: keyof typeof CLASSES;
  code: string;
  message: string;
  transient: boolean;
  name?: string;
}

/** @internal */
export function toError({
  kind,
  message,
  code,
  transient,
  name,
  ...more
}: Failure): SemaphoreError {
  // An error's own `name` is that of its class.
  return Object.assign(
    new CLASSES[kind](message, code, transient),
    more,
    name && { semaphore: name },
  );
}
