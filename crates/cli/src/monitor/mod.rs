//! The subcommands that look at a whole set-up.

mod cluster;
pub mod doctor;
mod examination;
pub mod exporter;
mod facts;
mod findings;
pub mod ready;
mod scrape;
pub mod top;

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::try_join;
use redis_semaphore_client::{Error, Queue, Server};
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

/// A server's semaphores that have waiters, and then those that have been held for `age`.
async fn busy_semaphores(server: &Server, most: u32, age: Duration) -> Result<Vec<Queue>, Error> {
    let both = try_join(server.queues(most), server.old_leases(most, age));
    let (mut queues, held) = with_timeout(&server.address(), both).await?;
    let places: HashMap<_, _> =
        queues.iter().map(|queue| queue.name.clone()).zip(0usize..).collect();
    for old in held {
        match places.get(&old.name) {
            Some(&place) => queues[place] = old,
            None => queues.push(old),
        }
    }
    Ok(queues)
}
