use std::time::{SystemTime, UNIX_EPOCH};

use redis_semaphore_core::Now;
use rustix::time::{ClockId, clock_gettime};

pub fn now() -> Now {
    let unix = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Now { unix_us: unix.as_micros() as i64, steady_us: steady_us() }
}

pub fn steady_us() -> i64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec * 1_000_000 + time.tv_nsec / 1000
}
