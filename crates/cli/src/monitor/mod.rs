//! The subcommands that look at a whole set-up.

pub mod doctor;
pub mod exporter;
mod findings;
mod scrape;
pub mod top;

use std::time::Duration;

use redis_semaphore_client::Error;
use tokio::time::timeout;

/// A scrape has three steps, and Prometheus gives it 10 s by default.
const PATIENCE: Duration = Duration::from_millis(2500);

/// One frozen server must not hide the others.
async fn briefly<T>(whom: &str, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let silence = Error::Unreachable { address: whom.into(), reason: "no reply in time".into() };
    timeout(PATIENCE, call).await.unwrap_or(Err(silence))
}
