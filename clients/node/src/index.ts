/// <reference lib="esnext.disposable" preserve="true" />

export { Client } from "./client.js";
export {
  BusyError,
  CancelledError,
  ConfigError,
  ConnectionError,
  GraceError,
  LeaseLostError,
  SemaphoreError,
  ServerError,
} from "./errors.js";
export type { LossReason, Reason } from "./errors.js";
export type { Group } from "./group.js";
export type { Lease, SlotLease } from "./lease.js";
export type {
  Address,
  ClientOptions,
  Credentials,
  EvictOptions,
  MutexOptions,
  RateOptions,
  ReleaseOptions,
  SemaphoreOptions,
} from "./options.js";
export type { AcquireOptions, Also, Semaphore } from "./semaphore.js";
export type { Share } from "./share.js";
export type { Details, GroupStatus, Holder, Standing, Status, Waiter } from "./status.js";
