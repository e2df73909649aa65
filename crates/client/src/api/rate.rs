use std::time::Duration;

use super::call::Call;
use super::permit::Permit;
use super::request::Request;
use super::semaphore::Semaphore;
use super::share::Share;
use crate::error::Result;

/// A limit on the cost of all calls within any window of a given length.
///
/// A call counts for one window from its grant, whatever becomes of its permit. Once its true cost is
/// known, [settle](Share::settle) it. A call that costs 0 always passes.
///
/// ```no_run
/// # use std::time::Duration;
/// # async fn ask_the_model() -> u64 { 0 }
/// # async fn example(client: redis_semaphore_client::Client) -> redis_semaphore_client::Result<()> {
/// let tokens = client.rate_limiter("semaphore:tokens", 90_000, Duration::from_secs(60));
/// let share = tokens.acquire(1200).await?;
/// share.settle(ask_the_model().await).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct RateLimiter(Semaphore);

impl RateLimiter {
    pub(crate) fn new(semaphore: Semaphore, limit: u64, window: Duration) -> Self {
        Self(semaphore.limit(limit).ttl(window).into_rate())
    }

    /// The semaphore behind it, for its status and its set limit. It acquires as the limiter does.
    pub fn semaphore(&self) -> &Semaphore {
        &self.0
    }

    /// Starts an acquire with more options. [`Request::permits`] is the cost.
    pub fn request(&self) -> Request {
        self.0.request()
    }

    /// Waits until a call of this cost fits. See [`Request::acquire`].
    pub fn acquire(&self, cost: u64) -> Call<Result<Share>> {
        let acquire = self.request().permits(cost).acquire();
        Call::new(async { acquire.await.map(only_share) })
    }

    /// Counts a call of this cost if it fits now. See [`Request::try_acquire`].
    pub fn try_acquire(&self, cost: u64) -> Call<Result<Option<Share>>> {
        self.acquire_timeout(cost, Duration::ZERO)
    }

    /// Waits until a call of this cost fits, up to `timeout`. See [`Request::acquire_timeout`].
    pub fn acquire_timeout(&self, cost: u64, timeout: Duration) -> Call<Result<Option<Share>>> {
        let acquire = self.request().permits(cost).acquire_timeout(timeout);
        Call::new(async { Ok(acquire.await?.map(only_share)) })
    }
}

fn only_share(permit: Permit) -> Share {
    permit.shares()[0].clone()
}

impl AsRef<Semaphore> for RateLimiter {
    fn as_ref(&self) -> &Semaphore {
        &self.0
    }
}
