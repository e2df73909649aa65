//! Notices steps of the wall clock, by comparing it with the steady one.

use crate::Now;

/// Reading the two clocks takes a little time.
const NOISE_US: i64 = 5_000;

#[derive(Debug, Default)]
pub(super) struct ClockWatch {
    offset_us: Option<i64>,
    /// The forward steps that leases from before them may still feel, and when the last one came.
    lag: Option<(i64, i64)>,
}

impl ClockWatch {
    pub fn has_stepped(&self, now: Now) -> bool {
        self.offset_us
            .is_none_or(|offset_us| (now.unix_us - now.steady_us - offset_us).abs() > NOISE_US)
    }

    /// How far the clock has stepped since the last call, in milliseconds rounded up.
    pub fn take_step(&mut self, now: Now) -> Option<i64> {
        let offset_us = self.has_stepped(now).then_some(now.unix_us - now.steady_us)?;
        let step_ms = (offset_us - self.offset_us.replace(offset_us)?).div_euclid(1000) + 1;
        if step_ms > 0 {
            self.add_lag(step_ms, now);
        }
        Some(step_ms)
    }

    /// The leases that exist were timed on a clock that is this much behind.
    pub fn add_lag(&mut self, by_ms: i64, now: Now) {
        self.lag = Some((self.lag_ms() + by_ms, now.steady_us));
    }

    pub fn lag_ms(&self) -> i64 {
        self.lag.map_or(0, |(lag_ms, _)| lag_ms)
    }

    pub fn forget_lag(&mut self) {
        self.lag = None;
    }

    /// After a grace period's length, no ordinary lease from before the step is left.
    pub fn tick(&mut self, grace_ms: i64, now: Now) {
        self.lag.take_if(|&mut (lag_ms, at_us)| now.ms_since(at_us) > grace_ms + lag_ms);
    }
}
