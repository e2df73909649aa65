use std::time::Duration;

use bstr::BStr;
use tokio::sync::{oneshot, watch};
use tracing::{Instrument, info_span};

use crate::call::Call;
use crate::error::{Error, Result};
use crate::permit::Permit;
use crate::refusal::Refusal;
use crate::spec::{AcquireSpec, Part};
use crate::{background, wait};

/// One acquire, with all the options of `SEM.ACQUIRE`, of one name [or several](Self::and).
///
/// Dropping the [`Call`] that it returns cancels the wait. Whatever was granted in that moment
/// is released in the background.
///
/// ```no_run
/// # async fn example(gpus: redis_semaphore_client::Semaphore) -> redis_semaphore_client::Result<()> {
/// let permit = gpus.request().priority(10).slot().acquire().await?;
/// println!("using GPU {:?}", permit.slot());
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use = "a request does nothing until you acquire with it"]
pub struct Request {
    spec: AcquireSpec,
    activity: watch::Sender<()>,
}

impl Request {
    pub(crate) fn new(part: Part, activity: watch::Sender<()>) -> Self {
        Self { spec: AcquireSpec::new(part), activity }
    }

    pub(crate) fn with(mut self, part: Part) -> Self {
        self.spec.parts.push(part);
        self
    }

    /// The lease's id, in place of `host:pid:random`. An acquire by an owner that already holds
    /// takes that lease over, and its earlier holder loses it.
    ///
    /// After cancelling an acquire, use another id for the next: the clean-up goes by the id.
    pub fn owner(self, owner: impl AsRef<[u8]>) -> Self {
        Self {
            spec: AcquireSpec { owner: owner.as_ref().into(), owner_is_unique: false, ..self.spec },
            ..self
        }
    }

    /// Says in the owner id what the lease is for: `host:pid:random:LABEL`, which is still unique.
    /// With an [id of your own](Self::owner), the acquire fails with [`Error::Invalid`].
    pub fn label(mut self, label: impl AsRef<[u8]>) -> Self {
        self.spec.has_label = true;
        self.spec.owner.extend([b":", label.as_ref()].concat());
        self
    }

    /// Like [`Self::owner`], but fails with `SEMHELD` if that owner already holds or waits (`NX`).
    ///
    /// A retry after a lost reply or a silent connection can't tell its own lease or wait from
    /// another's. It fails too, and a lease ends with its TTL.
    pub fn new_owner(self, owner: impl AsRef<[u8]>) -> Self {
        Self { spec: AcquireSpec { only_if_new: true, ..self.spec }, ..self }.owner(owner)
    }

    /// The lease's weight, or the call's cost to a rate limiter: all of them, or none.
    pub fn permits(mut self, permits: u64) -> Self {
        self.spec.last_part().permits = Some(permits);
        self
    }

    /// The caller's tenant. Within a priority, the next turn at the first name goes to the waiting
    /// group that holds the fewest of its permits.
    pub fn group(self, id: impl AsRef<[u8]>) -> Self {
        Self { spec: AcquireSpec { group: Some(id.as_ref().into()), ..self.spec }, ..self }
    }

    /// Enter only if the [group](Self::group) would then use at most this many of the first name's
    /// permits. A [set limit](crate::Group::set_limit) overrides it.
    pub fn group_limit(self, limit: u64) -> Self {
        Self { spec: AcquireSpec { group_limit: Some(limit), ..self.spec }, ..self }
    }

    /// Higher is served first. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        Self { spec: AcquireSpec { priority: Some(priority), ..self.spec }, ..self }
    }

    /// Queues as though it had already waited this long, within its priority. A job that gives up
    /// and tries again later keeps its place by passing the time since its first try.
    pub fn seniority(self, seniority: Duration) -> Self {
        Self { spec: AcquireSpec { seniority, ..self.spec }, ..self }
    }

    /// Also takes the lowest numbers that no other lease has, one for each of up to 64 permits:
    /// [`Permit::slots`].
    pub fn slot(mut self) -> Self {
        self.spec.last_part().slot = true;
        self
    }

    /// Ties the lease to the client's inbox, so that a crash frees it at once. A broken or silent
    /// connection then loses it too, and the next holder may start before this one is told.
    pub fn bind(self) -> Self {
        Self { spec: AcquireSpec { bind: true, ..self.spec }, ..self }
    }

    /// Takes a lease that never lapses, whatever the semaphore's TTL. After a crash it stays until
    /// someone evicts it.
    pub fn persist(mut self) -> Self {
        self.spec.last_part().persist = true;
        self
    }

    /// The id under which this request waits and holds.
    pub fn owner_id(&self) -> &BStr {
        self.spec.owner.as_ref()
    }

    /// Waits for as long as it takes, through outages, failovers and grace periods.
    pub fn acquire(self) -> Call<Result<Permit>> {
        let acquire = self.start(None);
        Call::new(async { acquire.await?.map_err(|_| Error::Cancelled) })
    }

    /// Takes the permits if they are free and nobody is ahead.
    pub fn try_acquire(self) -> Call<Result<Option<Permit>>> {
        self.acquire_timeout(Duration::ZERO)
    }

    /// Waits up to `timeout`. `None` means that the semaphore stayed busy, or that someone
    /// cancelled the wait on the server. A server that is by then out of reach or in a grace period
    /// is an error.
    pub fn acquire_timeout(self, timeout: Duration) -> Call<Result<Option<Permit>>> {
        let acquire = self.acquire_or_refusal(timeout);
        Call::new(async {
            match acquire.await? {
                Ok(permit) => Ok(Some(permit)),
                Err(Refusal::Busy) => Ok(None),
                Err(Refusal::Grace { left, .. }) => Err(Error::Grace { left }),
            }
        })
    }

    /// Waits up to `timeout`, or tries once if that is zero, and says why if nothing is granted.
    pub fn acquire_or_refusal(self, timeout: Duration) -> Call<Result<Result<Permit, Refusal>>> {
        self.start(Some(timeout))
    }

    fn start(self, timeout: Option<Duration>) -> Call<Result<Result<Permit, Refusal>>> {
        let Self { spec, activity } = self;
        Call::new(async move {
            spec.check()?;
            let span = info_span!("lease", name = ?spec.target().name, owner = ?spec.owner);
            let active = activity.subscribe();
            let (answer, outcome) = oneshot::channel();
            background::spawn(
                async move {
                    wait::acquire_and_hold(spec, timeout, answer).await;
                    drop(active);
                }
                .instrument(span),
            )?;
            outcome.await.expect("the background task panicked")
        })
    }
}
