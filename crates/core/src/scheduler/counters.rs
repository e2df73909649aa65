use hdrhistogram::Histogram;

use crate::{MAX_DURATION_MS, Tally};

/// Counts since the module was loaded.
#[derive(Default)]
pub struct Counters {
    pub granted: i64,
    pub released: i64,
    pub expired: i64,
    pub refused: i64,
    pub timed_out: i64,
    pub refresh_lost: i64,
    pub waits_ms: Waits,
}

/// One entry per hand-off.
pub struct Waits(pub Histogram<u64>);

impl Default for Waits {
    fn default() -> Self {
        Self(Histogram::new_with_max(MAX_DURATION_MS as u64, 2).expect("the bounds are valid"))
    }
}

impl Counters {
    pub(super) fn add(&mut self, tally: &Tally) {
        self.granted += tally.granted;
        self.released += tally.released;
        self.expired += tally.expired;
    }
}
