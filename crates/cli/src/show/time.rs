//! Durations, and a lease's times.

use std::time::{Duration, SystemTime};

use redis_semaphore_client::Lease;

use super::text::harmless;

/// To the second.
pub fn rounded(duration: Duration) -> String {
    humantime::format_duration(Duration::from_secs(duration.as_secs_f64().round() as u64))
        .to_string()
}

/// For a time that is left, which never reads as 0.
pub fn rounded_up(left: Duration) -> String {
    rounded(left.max(Duration::from_secs(1)))
}

pub fn grace_period(left: Duration, reason: Option<&str>) -> String {
    let left = rounded_up(left);
    let cause = reason.map(|reason| format!(", after {}", harmless(reason)));
    format!("grace period for another {left}{}", cause.unwrap_or_default())
}

pub fn age(lease: &Lease, now: SystemTime) -> Option<Duration> {
    lease.acquired_at.map(|at| now.duration_since(at).unwrap_or_default())
}

pub fn time_left(lease: &Lease, now: SystemTime) -> Option<Duration> {
    lease.expires_at.map(|at| at.duration_since(now).unwrap_or_default())
}
