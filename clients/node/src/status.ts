import type { Reason } from "./errors.js";

/** A semaphore's limit and use. */
export interface Status {
  /** The set limit; else, while anyone holds, the limit of the latest grant. */
  limit: number | null;
  /** Whether the limit is a set one, which overrides the callers' own. */
  limitIsSet: boolean;
  /** Permits in use. */
  used: number;
  /** Permits free, if there is a limit; 0 during a grace period or a pause. */
  available: number | null;
  /** Live leases. */
  holders: number;
  /** Callers in the queue. A replica doesn't know. */
  waiters: number | null;
  /** The last fencing token issued. */
  token: number | null;
  /** The milliseconds left of a grace period, or 0. */
  grace: number;
  /** What began that grace period, in the server's words. */
  graceReason: string | null;
  /** The permits that are set aside for a starving waiter. */
  reserved: number;
  /** The milliseconds left of a pause, or 0. */
  paused: number;
}

/** Who holds and who waits. */
export interface Details {
  /** The totals, which also count what the lists leave out. */
  status: Status;
  /** Soonest expiry first. */
  leases: Holder[];
  /** In serving order. */
  queue: Waiter[];
  /** The server's clock, in milliseconds since 1970. */
  serverTime: number;
}

/** Where one owner stands. */
export interface Standing {
  status: Status;
  /** Its lease, if it holds. */
  lease: Holder | null;
  /** Its place in the queue, from 1, if it waits. */
  position: number | null;
}

/** One group's limit and use. */
export interface GroupStatus {
  /** The semaphore as a whole. */
  status: Status;
  /** The permits that the group holds. */
  used: number;
  /** Its callers in the queue. A replica doesn't know. */
  waiters: number | null;
  /** Its set limit; else the one that its first waiter passed. */
  limit: number | null;
  /** The milliseconds left of the group's own pause, or 0. */
  paused: number;
}

/** A live lease. Its times are milliseconds since 1970, on the server's clock. */
export interface Holder {
  owner: string;
  /** Null if something other than the module wrote the lease. */
  token: number | null;
  permits: number;
  acquiredAt: number | null;
  /** Null if it never lapses. */
  expiresAt: number | null;
  slot: number | null;
  slots: number[];
  group: string | null;
  /** Whether its holder has been asked to leave. */
  revoked: boolean;
}

/** A caller in the queue. */
export interface Waiter {
  owner: string;
  permits: number;
  priority: number;
  /** In milliseconds. */
  waited: number;
  group: string | null;
  /** Its connection, as `CLIENT LIST` names it. */
  clientId: number | null;
  /** The limit that it passed, if any. */
  limit: number | null;
  /** The name that holds it up, which may be another of its call's, and why. */
  blockedBy: string | null;
  reason: Reason | null;
}
