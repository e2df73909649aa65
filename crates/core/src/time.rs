/// Wall-clock time in milliseconds.
pub type UnixMs = i64;

/// The expiry of a lease that never lapses: the last millisecond of the year 9999. It is finite
/// because the Lua clients compute a key's TTL from the highest expiry.
pub const FOREVER: UnixMs = 253_402_300_799_999;

/// Ten years, leap days included.
pub const MAX_DURATION_MS: i64 = 3653 * 24 * 60 * 60 * 1000;

/// One moment on both clocks. Leases follow the wall clock, which replicas share. Waits and grace
/// periods follow the steady one, which never steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    pub unix_us: i64,
    pub steady_us: i64,
    /// How far the wall clock has lately stepped forward. Leases last that much longer.
    pub lag_ms: i64,
}

impl Now {
    pub fn unix_ms(self) -> UnixMs {
        self.unix_us / 1000
    }

    /// A lease that expires at or before this time is over.
    pub fn lapsed_until(self) -> UnixMs {
        self.unix_ms() - self.lag_ms
    }

    /// The steady clock's reading when the wall clock gets to this time.
    pub fn steady_us_at(self, at: UnixMs) -> i64 {
        self.steady_us + (at * 1000 - self.unix_us)
    }

    /// When a `BLOCK` of this length ends, on the steady clock. `BLOCK 0` never does.
    pub(crate) fn deadline_us(self, block_ms: i64) -> i64 {
        if block_ms == 0 { i64::MAX } else { self.steady_us + block_ms * 1000 }
    }

    /// Whole milliseconds since an earlier reading of the steady clock.
    pub fn ms_since(self, steady_us: i64) -> i64 {
        (self.steady_us - steady_us) / 1000
    }
}

/// The length of a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ttl {
    Millis(i64),
    Persist,
}

impl Ttl {
    /// As replies and stored formats give it.
    pub fn ms_or_minus_one(self) -> i64 {
        match self {
            Self::Millis(length) => length,
            Self::Persist => -1,
        }
    }

    pub fn from_ms_or_minus_one(length: i64) -> Self {
        if length == -1 { Self::Persist } else { Self::Millis(length) }
    }

    pub fn exceeds(self, length_ms: i64) -> bool {
        match self {
            Self::Millis(length) => length > length_ms,
            Self::Persist => length_ms < i64::MAX,
        }
    }

    pub fn expiry_from(self, start: UnixMs) -> UnixMs {
        match self {
            Self::Millis(length) => start + length,
            Self::Persist => FOREVER,
        }
    }
}
