use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bstr::{BStr, BString};
use futures_util::future::{Either, select};
use futures_util::future::{join, try_join_all};

use super::call::Call;
use super::group::Group;
use super::handle::{Handle, Target};
use super::permit::Permit;
use super::request::Request;
use crate::error::{Error, Result};
use crate::options::{AcquireOptions, Kind, Part};
use crate::resp::command;
use crate::rules::TIMEOUT_SLACK;
use crate::status::{Details, Lease, Standing, Status};

/// An eviction looks whether the holder has left after pauses that double, from the first to the longest.
const FIRST_EVICTION_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_EVICTION_PAUSE: Duration = Duration::from_millis(100);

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
    handle: Handle,
    /// Those of a plain acquire, so with one part.
    options: Arc<AcquireOptions>,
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
        self.with(&other.as_ref().handle, other.as_ref().part())
    }
}

impl Semaphore {
    pub(super) fn new(handle: Handle, part: Part) -> Self {
        Self {
            handle,
            options: Arc::new(AcquireOptions { parts: vec![part], ..AcquireOptions::default() }),
        }
    }

    pub(super) fn into_mutex(self) -> Self {
        self.set(|part| part.kind = Kind::Mutex)
    }

    pub(super) fn into_rate(self) -> Self {
        self.set(|part| part.kind = Kind::Rate)
    }

    fn part(&self) -> &Part {
        &self.options.parts[0]
    }

    fn set(mut self, change: impl FnOnce(&mut Part)) -> Self {
        change(&mut Arc::make_mut(&mut self.options).parts[0]);
        self
    }

    fn target(&self) -> Target {
        self.handle.target(self.name())
    }

    /// Enter only if at most this many permits would then be in use. A [set
    /// limit](Self::set_limit) overrides it; with neither, an acquire fails with `SEMNOLIMIT`.
    pub fn limit(self, limit: u64) -> Self {
        self.set(|part| {
            part.limit = Some(limit);
            part.kind = if part.is_rate() { Kind::Rate } else { Kind::Semaphore };
        })
    }

    /// How long a lease outlives its last refresh, which is how long a crashed holder keeps others
    /// out. At least 100 ms; by default the server's `semaphore.default-ttl`.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.set(|part| part.ttl = Some(ttl))
    }

    /// The time between refreshes, in place of a third of the TTL. It must be below nine tenths of
    /// the TTL; where the server's default TTL makes it too long, a third of that applies.
    pub fn refresh_every(self, period: Duration) -> Self {
        self.set(|part| part.refresh_every = Some(period))
    }

    /// The longest pause after a failed refresh, in place of a quarter of the time between
    /// refreshes. No pause is longer than 0.5 s.
    pub fn retry_refresh_within(self, pause: Duration) -> Self {
        self.set(|part| part.retry_refresh_within = Some(pause))
    }

    /// The semaphore's name.
    pub fn name(&self) -> &BStr {
        self.part().name.as_ref()
    }

    /// Starts an acquire with more options.
    pub fn request(&self) -> Request {
        Request::new(self.handle.clone(), Arc::clone(&self.options))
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
        Group::new(self.target(), id.as_ref().into())
    }

    /// The limit and how much of it is in use.
    pub fn status(&self) -> Call<Result<Status>> {
        self.target().ask(command!["SEM.STATUS", &self.part().name])
    }

    /// The status, with up to `most` (1 to 10,000) holders and as many waiters, and their groups.
    pub fn details(&self, most: u32) -> Call<Result<Details>> {
        let (details, semaphore) = (self.details_without_groups(most), self.clone());
        Call::new(async move {
            let details = details.await?;
            let ids = details.group_ids();
            let groups = try_join_all(ids.iter().map(|id| semaphore.group(id).status())).await?;
            Ok(Details { groups: ids.into_iter().zip(groups).collect(), ..details })
        })
    }

    /// The same with [`Details::groups`] left empty, which saves a command for each.
    pub fn details_without_groups(&self, most: u32) -> Call<Result<Details>> {
        let command = command!["SEM.STATUS", &self.part().name, "FULL", "COUNT", most];
        let lists = self
            .target()
            .ask_and_read(command, |reply| Ok(Details { status: reply.read()?, ..reply.read()? }));
        let clock = self.target().ask(command!["TIME"]);
        Call::new(async move {
            let (details, clock) = join(lists, clock).await;
            let mut details = details?;
            match clock {
                Ok((seconds, micros)) => {
                    let since_epoch = Duration::from_secs(seconds) + Duration::from_micros(micros);
                    details.server_time = SystemTime::UNIX_EPOCH + since_epoch;
                }
                Err(error) if error.code() == Some("NOPERM") => {}
                Err(error) => return Err(error),
            }
            Ok(details)
        })
    }

    /// The status, with one owner's lease or place in the queue.
    pub fn standing(&self, owner: impl AsRef<[u8]>) -> Call<Result<Standing>> {
        let command = command!["SEM.STATUS", &self.part().name, "OWNER", owner.as_ref()];
        self.target()
            .ask_and_read(command, |reply| Ok(Standing { status: reply.read()?, ..reply.read()? }))
    }

    /// Whether the lease with this owner and token is live.
    pub fn check(&self, owner: impl AsRef<[u8]>, token: u64) -> Call<Result<bool>> {
        self.target().ask(command!["SEM.CHECK", &self.part().name, owner.as_ref(), token])
    }

    /// Restarts a lease that no [`Permit`] keeps alive, for `ttl` or else for the length that it
    /// last had, and says whether it was still live.
    pub fn refresh(&self, owner: impl AsRef<[u8]>, ttl: Option<Duration>) -> Call<Result<bool>> {
        let ttl = ttl.map(|ttl| ("TTL", ttl));
        let expiry =
            self.target().update(command!["SEM.REFRESH", &self.part().name, owner.as_ref(), ttl]);
        Call::new(async { expiry.await.map(|expiry: Option<i64>| expiry.is_some()) })
    }

    /// Sets a lasting limit over every caller's own. 0 shuts everyone out; lowering evicts nobody.
    pub fn set_limit(&self, limit: u64) -> Call<Result<()>> {
        self.target().ask(command!["SEM.SETLIMIT", &self.part().name, limit])
    }

    /// Sets a lasting limit unless one is set, and says whether it did.
    pub fn set_limit_if_unset(&self, limit: u64) -> Call<Result<bool>> {
        self.target().ask(command!["SEM.SETLIMIT", &self.part().name, limit, "NX"])
    }

    /// Adds to the set limit, and returns the result. After
    /// [`Unreachable`](crate::Error::Unreachable) it may or may not have been added.
    pub fn add_to_limit(&self, delta: i64) -> Call<Result<u64>> {
        self.target().ask_at_most_once(command!["SEM.INCRLIMIT", &self.part().name, delta])
    }

    /// Returns to the callers' own limits, and says whether one was set.
    pub fn unset_limit(&self) -> Call<Result<bool>> {
        self.target().ask(command!["SEM.UNSETLIMIT", &self.part().name])
    }

    /// Grants nothing for this long, as after an upstream's 429, and then resumes by itself. It never shortens a
    /// pause, and returns what is left of it. Holders are left alone.
    pub fn pause(&self, length: Duration) -> Call<Result<Duration>> {
        let command = command!["SEM.PAUSE", &self.part().name, length];
        self.target().ask_and_read(command, |reply| reply.read().map(Duration::from_millis))
    }

    /// Ends a pause.
    pub fn resume(&self) -> Call<Result<()>> {
        self.target().ask(command!["SEM.PAUSE", &self.part().name, "OFF"])
    }

    /// Asks a holder to leave, and says whether it held. Nobody gets in beside it: its lease counts until it is
    /// released or lapses.
    pub fn revoke(&self, owner: impl AsRef<[u8]>) -> Call<Result<bool>> {
        self.target().ask(command!["SEM.REVOKE", &self.part().name, owner.as_ref()])
    }

    /// [Revokes](Self::revoke), and waits until the holder has left, through outages and grace periods. It says
    /// whether the owner held.
    pub fn evict(&self, owner: impl AsRef<[u8]>) -> Call<Result<bool>> {
        self.evict_timeout(owner, Duration::MAX)
    }

    /// Like [`Self::evict`], but after `timeout` it fails with what is in the way, such as [`Error::StillHeld`].
    pub fn evict_timeout(&self, owner: impl AsRef<[u8]>, timeout: Duration) -> Call<Result<bool>> {
        let (semaphore, owner) = (self.clone(), BString::from(owner.as_ref()));
        Call::new(async move {
            let (driver, started, mut evicted) = (semaphore.handle.driver(), Instant::now(), None);
            let mut deadline = pin!(driver.sleep(timeout.saturating_add(TIMEOUT_SLACK)));
            let mut pause = FIRST_EVICTION_PAUSE;
            loop {
                let step = pin!(semaphore.see_off(&owner, &mut evicted));
                let Either::Left((outcome, _)) = select(step, &mut deadline).await else {
                    return Err(Error::unreachable("the server", "no reply in time"));
                };
                let may_retry =
                    started.elapsed() < timeout && driver.read(|it| it.trusts_the_url(started));
                match outcome {
                    Err(obstacle) if obstacle.is_transient() && may_retry => {
                        driver.sleep(pause).await?;
                        pause = LONGEST_EVICTION_PAUSE.min(2 * pause);
                    }
                    outcome => return outcome,
                }
            }
        })
    }

    /// One step of an eviction. `evicted` is the lease that the first step found.
    async fn see_off(&self, owner: &BString, evicted: &mut Option<Lease>) -> Result<bool> {
        let Standing { lease, status, .. } = self.standing(owner).await?;
        // A lease with another token is a new one: the evicted holder has left, and its owner id has come back.
        match lease
            .filter(|lease| evicted.get_or_insert_with(|| lease.clone()).token == lease.token)
        {
            // During a grace period, a holder may be at work that the server has forgotten.
            None if !status.grace.is_zero() => Err(Error::Grace { left: status.grace }),
            None => Ok(evicted.is_some()),
            Some(lease) if lease.revoked => Err(Error::StillHeld),
            // It is the first step, or a failover has lost the revocation.
            Some(_) => self.revoke(owner).await.and(Err(Error::StillHeld)),
        }
    }

    /// Ends any owner's lease or wait at once, and says whether a lease ended. The next holder may start while
    /// this one is still at work, so for a live holder [evict](Self::evict) is the safe way.
    pub fn force_release(&self, owner: impl AsRef<[u8]>) -> Call<Result<bool>> {
        self.target().update(command!["SEM.RELEASE", &self.part().name, owner.as_ref()])
    }

    /// Purges the lapsed leases now, and returns how many. Nothing depends on it.
    pub fn cleanup(&self) -> Call<Result<u64>> {
        self.target().ask(command!["SEM.CLEANUP", &self.part().name])
    }

    /// Ends every lease, wait and pause, empties the windows, and returns how many leases ended. After
    /// [`Unreachable`](crate::Error::Unreachable) it may or may not have happened.
    pub fn reset(&self) -> Call<Result<u64>> {
        self.target().ask_at_most_once(command!["SEM.RESET", &self.part().name])
    }
}
