use hdrhistogram::Histogram;

use crate::{MAX_DURATION_MS, Now, Tally};

const MINUTE_US: i64 = 60_000_000;

/// Counts since the module was loaded, or the server's statistics were reset.
#[derive(Default)]
pub struct Counters {
    pub granted: i64,
    pub handed_off: i64,
    pub released: i64,
    pub expired: i64,
    pub refused: i64,
    pub timed_out: i64,
    pub refresh_lost: i64,
    this_minute: Waits,
    last_minute: Waits,
    minute: i64,
}

/// How long each hand-off was waited for, in milliseconds.
struct Waits(Histogram<u64>);

impl Default for Waits {
    fn default() -> Self {
        Self(Histogram::new_with_max(MAX_DURATION_MS as u64, 2).expect("the bounds are valid"))
    }
}

impl Counters {
    /// The waits of the last one to two minutes.
    pub fn recent_waits_ms(&self) -> Histogram<u64> {
        self.this_minute.0.clone() + &self.last_minute.0
    }

    pub(super) fn add(&mut self, tally: &Tally) {
        self.granted += tally.granted;
        self.released += tally.released;
        self.expired += tally.expired;
    }

    pub(super) fn hand_off(&mut self, waited_ms: i64) {
        self.handed_off += 1;
        self.this_minute.0.saturating_record(waited_ms.unsigned_abs());
    }

    pub(super) fn tick(&mut self, now: Now) {
        let minute = now.steady_us / MINUTE_US;
        for _ in 0..(minute - std::mem::replace(&mut self.minute, minute)).min(2) {
            std::mem::swap(&mut self.this_minute, &mut self.last_minute);
            self.this_minute.0.reset();
        }
    }
}
