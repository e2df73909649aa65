use lazy_static::lazy_static;
use redis_semaphore_core::Now;
use rustix::time::{ClockId, clock_gettime};

lazy_static! {
    static ref STEADY_EPOCH_US: i64 = read_us(ClockId::Monotonic);
}

pub fn now() -> Now {
    Now { unix_us: read_us(ClockId::Realtime), steady_us: steady_us(), lag_ms: 0 }
}

/// A reading that the scheduler of the machine did not interrupt, which would look like a step.
pub fn exact_now() -> Now {
    let readings = [now(), now(), now()].into_iter();
    readings.max_by_key(|now| now.unix_us - now.steady_us).unwrap_or_default()
}

pub fn steady_us() -> i64 {
    let epoch_us = *STEADY_EPOCH_US;
    read_us(ClockId::Monotonic) - epoch_us
}

/// Through `std::time` a reading takes three times the work, and every command and event makes two.
fn read_us(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * 1_000_000 + time.tv_nsec / 1000
}
