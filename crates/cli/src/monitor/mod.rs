//! The subcommands that look at a whole set-up.

pub mod doctor;
pub mod exporter;
mod findings;
mod scrape;
pub mod top;

use std::time::Duration;

use redis_semaphore_client::Error;
use tokio::time::timeout;

/// How long one call may take. A scrape makes three in a row, and must fit in the 10 s that
/// Prometheus gives it by default.
const REPLY_TIMEOUT: Duration = Duration::from_millis(2500);

/// Gives up on a call after [`REPLY_TIMEOUT`], so that one frozen server can't hide the others.
async fn with_timeout<T>(
    whom: &str,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let silence = Error::Unreachable { address: whom.into(), reason: "no reply in time".into() };
    timeout(REPLY_TIMEOUT, call).await.unwrap_or(Err(silence))
}
