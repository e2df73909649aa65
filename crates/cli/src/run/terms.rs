//! How long a run's lease is, and how long its command has to stop.

use std::time::Duration;

use humantime::format_duration;
use redis_semaphore_client::Error;

use crate::arguments::Run;

/// The server's default, which we don't know before the grant, unless it has been changed.
const USUAL_TTL: Duration = Duration::from_secs(30);

/// With a minimum hold, the lease is that long from its grant on. One that was lengthened only when
/// the command ends would let it run again after a crash of this machine or of the server.
pub fn lease_length(options: &Run) -> Option<Duration> {
    match options.hold_at_least {
        Some(hold) => Some(hold.max(options.ttl.unwrap_or(USUAL_TTL))),
        None => options.ttl,
    }
}

/// The time from SIGTERM to SIGKILL under a lease of this length.
pub fn notice(options: &Run, lease: Duration) -> Result<Duration, Error> {
    match options.kill_after {
        // SIGTERM would come before a refresh that hangs had been tried again.
        Some(notice) if notice > lease / 3 => Err(Error::Invalid(format!(
            "--kill-after can be at most a third of the TTL, which is {}: add --ttl '{}'",
            format_duration(lease),
            format_duration(notice.saturating_mul(3)),
        ))),
        Some(notice) => Ok(notice),
        None if options.hold_at_least.is_some() => Ok(options.ttl.unwrap_or(USUAL_TTL) / 6),
        None => Ok(lease / 6),
    }
}
