// What ../addon exports. Its doc comments are in ../addon/src/core.rs.

/** The id of work that is under way. Its result comes from `collect`, unless it is cancelled. */
export type TaskId<T> = number & { readonly value?: T };
export type PermitId = number;

export interface Core {
  pipe(): number;
  collect(): (number | string)[];
  cancel(task: TaskId<unknown>): void;
  answer(question: number, answer: string): void;
  acquire(options: string, timeout: number | undefined): TaskId<PermitId>;
  perform<T>(order: string): TaskId<T>;
  idle(): TaskId<unknown>;
  close(): void;
  abandon(): void;
  blockUntilIdle(most: number): void;

  owner(permit: PermitId): string;
  token(permit: PermitId, share: number): number;
  slots(permit: PermitId, share: number): number[];
  permits(permit: PermitId, share: number): number;
  timeLeft(permit: PermitId): number;
  loss(permit: PermitId): string | null;
  lost(permit: PermitId): TaskId<never> | null;
  refresh(permit: PermitId): TaskId<unknown>;
  renew(permit: PermitId): TaskId<unknown>;
  resize(permit: PermitId, share: number, permits: number): TaskId<number>;
  refund(permit: PermitId, share: number, permits: number): TaskId<number>;
  settle(permit: PermitId, share: number, actual: number): TaskId<number>;
  release(permit: PermitId, after: number): TaskId<unknown>;
  giveBack(permit: PermitId): void;
  forget(permit: PermitId): void;
}

interface Addon {
  /** Gives a failure's JSON if the URL is wrong. */
  open(url: string, settings: string): Core | string;
}

/** Of a platform's packages, npm has installed the one for this C library. */
function load(): Addon {
  const platform = `${process.platform}-${process.arch}`;
  const causes = [];
  for (const libc of process.platform === "linux" ? ["-gnu", "-musl"] : [""]) {
    try {
      return require(`redis-semaphore-native-${platform}${libc}`);
    } catch (cause) {
      causes.push(cause);
    }
  }
  throw new AggregateError(
    causes,
    `redis-semaphore-native has no addon that loads on ${platform}. Don't omit its optional ` +
      "dependencies, and have a bundler treat it as external. There are addons for Linux and " +
      "macOS on x64 and arm64. On another Unix, run `make dist-node` in a checkout, and install " +
      "the two packages that it makes.",
  );
}

export const addon = load();
