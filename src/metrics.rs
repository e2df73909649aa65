use hdrhistogram::Histogram;
use redis_semaphore_core::{MAX_DURATION_MS, Tally};

use crate::server::InfoSection;

/// Counts since the module was loaded.
pub struct Metrics {
    granted: i64,
    released: i64,
    expired: i64,
    pub refused: i64,
    pub timed_out: i64,
    pub refresh_lost: i64,
    /// One entry per hand-off.
    waits_ms: Histogram<u64>,
}

impl Metrics {
    pub fn new() -> Self {
        let waits_ms =
            Histogram::new_with_max(MAX_DURATION_MS as u64, 2).expect("the bounds are valid");
        Self {
            granted: 0,
            released: 0,
            expired: 0,
            refused: 0,
            timed_out: 0,
            refresh_lost: 0,
            waits_ms,
        }
    }

    pub fn add(&mut self, tally: &Tally) {
        self.granted += tally.granted;
        self.released += tally.released;
        self.expired += tally.expired;
    }

    pub fn handed_off(&mut self, waited_ms: i64) {
        self.waits_ms.saturating_record(waited_ms.unsigned_abs());
    }

    pub fn report(&self, section: &InfoSection) {
        section.add(c"granted", self.granted);
        section.add(c"handed_off", self.waits_ms.len() as i64);
        section.add(c"refused", self.refused);
        section.add(c"timed_out", self.timed_out);
        section.add(c"released", self.released);
        section.add(c"expired", self.expired);
        section.add(c"refresh_lost", self.refresh_lost);
        for (field, quantile) in
            [(c"wait_p50_ms", 0.5), (c"wait_p90_ms", 0.9), (c"wait_p99_ms", 0.99)]
        {
            section.add(field, self.waits_ms.value_at_quantile(quantile) as i64);
        }
        section.add(c"wait_max_ms", self.waits_ms.max() as i64);
    }
}
