/// The highest limit, and the most permits in one lease.
pub const MAX_PERMITS: i64 = 1 << 48;

/// The highest integer that Lua and JavaScript read exactly.
pub const MAX_TOKEN: i64 = (1 << 53) - 1;

/// The most waits and undelivered events on one server.
pub const MAX_WAITS: usize = 1_000_000;

/// The most leases that one operation purges, copies or hands off, so that none stalls the server.
pub const BATCH: usize = 256;

/// Freeing the keys of more holders than this would stall the server.
pub(crate) const CROWD: i64 = 1_000;

/// How long a call waits for the server before it fails. A replica's death takes about 2 s to settle.
pub(crate) const HOLD_US: i64 = 3_000_000;

/// The most semaphores in one wait, and the most slots in one lease.
pub const MAX_NAMES: usize = 16;
pub const MAX_SLOTS: i64 = 64;
