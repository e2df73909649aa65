use std::time::{Duration, SystemTime};

use bstr::BStr;
use futures_util::future::try_join_all;
use redis::{Cmd, FromRedisValue, cmd, from_redis_value};
use tokio::sync::watch;

use crate::call::Call;
use crate::error::Result;
use crate::group::Group;
use crate::permit::Permit;
use crate::reply::Fields;
use crate::request::Request;
use crate::spec::Part;
use crate::status::{Details, Standing, Status};
use crate::target::Target;

/// A named semaphore. It holds nothing itself: each acquire is a lease of its own, so threads and
/// tasks can share one.
///
/// ```no_run
/// # use std::time::Duration;
/// # async fn example(client: redis_semaphore_client::Client) -> redis_semaphore_client::Result<()> {
/// let exports = client.semaphore("semaphore:exports").limit(4).ttl(Duration::from_secs(10));
/// match exports.acquire_timeout(Duration::from_secs(2)).await? {
///     Some(permit) => permit.release().await?,
///     None => println!("{:?} are waiting", exports.status().await?.waiters),
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Semaphore {
    part: Part,
    activity: watch::Sender<()>,
}

impl AsRef<Self> for Semaphore {
    fn as_ref(&self) -> &Self {
        self
    }
}

// Here, so that `request` needn't know of this module.
impl Request {
    /// Also waits for this semaphore or [rate limiter](crate::RateLimiter), and takes all or none.
    /// [`permits`](Self::permits), [`slot`](Self::slot) and [`persist`](Self::persist) apply to the
    /// one added last.
    ///
    /// One wait takes up to 16 different names of one client. In a cluster they share a hash tag.
    ///
    /// ```no_run
    /// # use redis_semaphore_client::{Result, Semaphore};
    /// # async fn example(gpus: Semaphore, licences: Semaphore) -> Result<()> {
    /// let permit = gpus.request().permits(2).slot().and(&licences).acquire().await?;
    /// println!("using GPUs {:?}", permit.slots());
    /// # Ok(())
    /// # }
    /// ```
    pub fn and(self, other: impl AsRef<Semaphore>) -> Self {
        self.with(other.as_ref().part.clone())
    }
}

impl Semaphore {
    pub(crate) fn new(target: Target, activity: watch::Sender<()>) -> Self {
        Self { part: Part::new(target), activity }
    }

    pub(crate) fn into_mutex(self) -> Self {
        Self { part: Part { limit: Some(1), is_exclusive: true, ..self.part }, ..self }
    }

    pub(crate) fn into_rate(self) -> Self {
        Self { part: Part { is_rate: true, ..self.part }, ..self }
    }

    /// Enter only if at most this many permits would then be in use. A [set
    /// limit](Self::set_limit) overrides it; with neither, an acquire fails with `SEMNOLIMIT`.
    pub fn limit(self, limit: u64) -> Self {
        Self { part: Part { limit: Some(limit), is_exclusive: false, ..self.part }, ..self }
    }

    /// How long a lease outlives its last refresh, which is how long a crashed holder keeps others
    /// out. At least 100 ms; by default the server's `semaphore.default-ttl`.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { part: Part { ttl: Some(ttl), ..self.part }, ..self }
    }

    /// The time between refreshes, in place of a third of the TTL. It must be below nine tenths of
    /// the TTL; where the server's default TTL makes it too long, a third of that applies.
    pub fn refresh_every(mut self, period: Duration) -> Self {
        self.part.timing.period = Some(period);
        self
    }

    /// The longest pause after a failed refresh, in place of a quarter of the time between
    /// refreshes. No pause is longer than 1 s.
    pub fn retry_refresh_within(mut self, pause: Duration) -> Self {
        self.part.timing.longest_pause = Some(pause);
        self
    }

    /// The semaphore's name.
    pub fn name(&self) -> &BStr {
        self.part.target.name.as_ref()
    }

    /// Starts an acquire with more options.
    pub fn request(&self) -> Request {
        Request::new(self.part.clone(), self.activity.clone())
    }

    /// Waits for one permit. See [`Request::acquire`].
    pub fn acquire(&self) -> Call<Result<Permit>> {
        self.request().acquire()
    }

    /// Takes one permit if it is free. See [`Request::try_acquire`].
    pub fn try_acquire(&self) -> Call<Result<Option<Permit>>> {
        self.request().try_acquire()
    }

    /// Waits for one permit, up to `timeout`. See [`Request::acquire_timeout`].
    pub fn acquire_timeout(&self, timeout: Duration) -> Call<Result<Option<Permit>>> {
        self.request().acquire_timeout(timeout)
    }

    /// One of its groups, to inspect it or to set its limit.
    pub fn group(&self, id: impl AsRef<[u8]>) -> Group {
        Group::new(self.part.target.clone(), id.as_ref().into())
    }

    /// The limit and how much of it is in use.
    pub fn status(&self) -> Call<Result<Status>> {
        let reply = self.repeatable(self.command("SEM.STATUS"));
        Call::new(async { Status::read(&mut Fields::of(reply.await?)?) })
    }

    /// The status, with up to `most` (1 to 10,000) holders and as many waiters, and their groups.
    pub fn details(&self, most: u32) -> Call<Result<Details>> {
        let reply = self.repeatable(self.command("SEM.STATUS").arg(("FULL", "COUNT", most)).take());
        let clock = self.repeatable(cmd("TIME"));
        let semaphore = self.clone();
        Call::new(async move {
            let fields = Fields::of(reply.await?)?;
            let now = match clock.await {
                Ok((seconds, micros)) => {
                    SystemTime::UNIX_EPOCH
                        + Duration::from_secs(seconds)
                        + Duration::from_micros(micros)
                }
                Err(error) if error.code() == Some("NOPERM") => SystemTime::now(),
                Err(error) => return Err(error),
            };
            let details = Details::read(fields, now)?;
            let ids = details.group_ids();
            let groups = try_join_all(ids.iter().map(|id| semaphore.group(id).status())).await?;
            Ok(Details { groups: ids.into_iter().zip(groups).collect(), ..details })
        })
    }

    /// The status, with one owner's lease or place in the queue.
    pub fn standing(&self, owner: impl AsRef<[u8]>) -> Call<Result<Standing>> {
        let reply =
            self.repeatable(self.command("SEM.STATUS").arg(("OWNER", owner.as_ref())).take());
        Call::new(async { Standing::read(Fields::of(reply.await?)?) })
    }

    /// Whether the lease with this owner and token is live.
    pub fn check(&self, owner: impl AsRef<[u8]>, token: u64) -> Call<Result<bool>> {
        self.repeatable(self.command("SEM.CHECK").arg(owner.as_ref()).arg(token).take())
    }

    /// Restarts a lease that no [`Permit`] keeps alive, for `ttl` or else for the length that it
    /// last had, and says whether it was still live.
    pub fn refresh(&self, owner: impl AsRef<[u8]>, ttl: Option<Duration>) -> Call<Result<bool>> {
        let ttl = ttl.map(|ttl| ("TTL", ttl.as_micros().div_ceil(1000)));
        let expiry = self
            .part
            .target
            .repeatable_update(self.command("SEM.REFRESH").arg(owner.as_ref()).arg(ttl).take());
        Call::new(async { expiry.await.map(|expiry: Option<i64>| expiry.is_some()) })
    }

    /// Sets a lasting limit over every caller's own. 0 pauses; lowering evicts nobody.
    pub fn set_limit(&self, limit: u64) -> Call<Result<()>> {
        self.repeatable(self.command("SEM.SETLIMIT").arg(limit).take())
    }

    /// Sets a lasting limit unless one is set, and says whether it did.
    pub fn set_limit_if_unset(&self, limit: u64) -> Call<Result<bool>> {
        self.repeatable(self.command("SEM.SETLIMIT").arg(limit).arg("NX").take())
    }

    /// Adds to the set limit, and returns the result. After
    /// [`Unreachable`](crate::Error::Unreachable) it may or may not have been added.
    pub fn add_to_limit(&self, delta: i64) -> Call<Result<u64>> {
        self.at_most_once(self.command("SEM.INCRLIMIT").arg(delta).take())
    }

    /// Returns to the callers' own limits, and says whether one was set.
    pub fn unset_limit(&self) -> Call<Result<bool>> {
        self.repeatable(self.command("SEM.UNSETLIMIT"))
    }

    /// Ends any owner's lease or wait, and says whether a lease ended.
    pub fn evict(&self, owner: impl AsRef<[u8]>) -> Call<Result<bool>> {
        self.part.target.repeatable_update(self.part.target.eviction(owner.as_ref()))
    }

    /// Asks a holder to leave, and says whether it held. Unlike after an [eviction](Self::evict),
    /// nobody gets in beside it: its lease counts until it is released or lapses.
    pub fn revoke(&self, owner: impl AsRef<[u8]>) -> Call<Result<bool>> {
        self.repeatable(self.command("SEM.REVOKE").arg(owner.as_ref()).take())
    }

    /// Purges the lapsed leases now, and returns how many. Nothing depends on it.
    pub fn cleanup(&self) -> Call<Result<u64>> {
        self.repeatable(self.command("SEM.CLEANUP"))
    }

    /// Ends every lease and every wait, and returns how many leases ended. After
    /// [`Unreachable`](crate::Error::Unreachable) it may or may not have happened.
    pub fn reset(&self) -> Call<Result<u64>> {
        self.at_most_once(self.command("SEM.RESET"))
    }

    fn command(&self, verb: &str) -> Cmd {
        self.part.target.command(verb)
    }

    fn repeatable<T: FromRedisValue + Send + 'static>(&self, command: Cmd) -> Call<Result<T>> {
        self.part.target.repeatable(command)
    }

    /// Retries only what the server is known to have refused.
    fn at_most_once(&self, command: Cmd) -> Call<Result<u64>> {
        let target = self.part.target.clone();
        Call::in_background(async move {
            let attempt = || async {
                // Finds a connection that died while idle, when it is still safe to try again.
                target.call(&cmd("HELLO")).await?;
                match target.call(&command).await {
                    Err(error) if error.outcome_is_unknown() => Ok(Err(error)),
                    outcome => outcome.map(Ok),
                }
            };
            Ok(from_redis_value(target.network.retrying(attempt).await??)?)
        })
    }
}
