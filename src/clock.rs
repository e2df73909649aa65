use std::time::{Instant, SystemTime, UNIX_EPOCH};

use lazy_static::lazy_static;
use redis_semaphore_core::Now;

lazy_static! {
    static ref STEADY_EPOCH: Instant = Instant::now();
}

pub fn now() -> Now {
    let unix = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Now { unix_us: unix.as_micros() as i64, steady_us: steady_us(), lag_ms: 0 }
}

/// A reading that the scheduler of the machine did not interrupt, which would look like a step.
pub fn exact_now() -> Now {
    let readings = [now(), now(), now()].into_iter();
    readings.max_by_key(|now| now.unix_us - now.steady_us).unwrap_or_default()
}

pub fn steady_us() -> i64 {
    STEADY_EPOCH.elapsed().as_micros() as i64
}
