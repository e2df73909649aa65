use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use bstr::BStr;
use smallvec::SmallVec;

use super::call::Call;
use super::handle::Handle;
use super::permit::Permit;
use super::share::Taken;
use crate::driver::Acquired;
use crate::error::{Error, Result};
use crate::options::{AcquireOptions, Part};
use crate::refusal::{Reason, Refusal};
use crate::rules::Owner;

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
#[must_use = "a request does nothing until you acquire with it"]
pub struct Request {
    handle: Handle,
    options: Arc<AcquireOptions>,
    owner: Owner,
    has_foreign_name: bool,
    on_queued: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl Request {
    pub(super) fn new(handle: Handle, options: Arc<AcquireOptions>) -> Self {
        let owner = owner_for(&handle, &options);
        Self { handle, options, owner, has_foreign_name: false, on_queued: None }
    }

    pub(super) fn with(mut self, handle: &Handle, part: &Part) -> Self {
        self.has_foreign_name |= !Arc::ptr_eq(handle.driver(), self.handle.driver());
        self.set(|options| options.parts.push(part.clone()))
    }

    fn set(mut self, change: impl FnOnce(&mut AcquireOptions)) -> Self {
        change(Arc::make_mut(&mut self.options));
        self
    }

    fn set_last(self, change: impl FnOnce(&mut Part)) -> Self {
        self.set(|options| options.parts.last_mut().map_or((), change))
    }

    fn set_owner(self, change: impl FnOnce(&mut AcquireOptions)) -> Self {
        let request = self.set(change);
        Self { owner: owner_for(&request.handle, &request.options), ..request }
    }

    /// The lease's id, in place of `host:pid:random`. An acquire by an owner that already holds
    /// takes that lease over, and its earlier holder loses it.
    ///
    /// After cancelling an acquire, use another id for the next: the clean-up goes by the id.
    pub fn owner(self, owner: impl AsRef<[u8]>) -> Self {
        self.set_owner(|options| {
            (options.owner, options.new_owner) = (Some(owner.as_ref().into()), None)
        })
    }

    /// Says in the owner id what the lease is for: `host:pid:random:LABEL`, which is still unique.
    /// With an [id of your own](Self::owner), the acquire fails with [`Error::Invalid`].
    pub fn label(self, label: impl AsRef<[u8]>) -> Self {
        self.set_owner(|options| options.label = Some(label.as_ref().into()))
    }

    /// Like [`Self::owner`], but fails with `SEMHELD` if that owner already holds or waits (`NX`).
    ///
    /// A retry after a lost reply or a silent connection can't tell its own lease or wait from
    /// another's. It fails too, and a lease ends with its TTL.
    pub fn new_owner(self, owner: impl AsRef<[u8]>) -> Self {
        self.set_owner(|options| {
            (options.owner, options.new_owner) = (None, Some(owner.as_ref().into()))
        })
    }

    /// The lease's weight, or the call's cost to a rate limiter: all of them, or none.
    pub fn permits(self, permits: u64) -> Self {
        self.set_last(|part| part.permits = Some(permits))
    }

    /// The caller's tenant. Within a priority, the next turn goes to the waiting group that has
    /// the fewest permits for its [weight](Self::group_weight).
    pub fn group(self, id: impl AsRef<[u8]>) -> Self {
        self.set(|options| options.group = Some(id.as_ref().into()))
    }

    /// Enter only if the [group](Self::group) would then use at most this many of the first name's
    /// permits. A [set limit](crate::Group::set_limit) overrides it.
    pub fn group_limit(self, limit: u64) -> Self {
        self.set(|options| options.group_limit = Some(limit))
    }

    /// The [group](Self::group)'s share while others wait too, from 1 to 1,000. Under a backlog, a group of
    /// weight 3 gets three times the permits of one with the default of 1.
    pub fn group_weight(self, weight: u32) -> Self {
        self.set(|options| options.group_weight = Some(weight))
    }

    /// Is refused at once, if this many of its [group](Self::group) wait for the first name already.
    pub fn max_waiters(self, most: u64) -> Self {
        self.set(|options| options.max_waiters = Some(most))
    }

    /// Calls `hook` if the acquire has to wait, from wherever it is being awaited.
    pub fn on_queued(self, hook: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { on_queued: Some(Box::new(hook)), ..self }
    }

    /// Higher is served first. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        self.set(|options| options.priority = priority)
    }

    /// Queues as though it had already waited this long, within its priority. A job that gives up
    /// and tries again later keeps its place by passing the time since its first try.
    pub fn seniority(self, seniority: Duration) -> Self {
        self.set(|options| options.seniority = seniority)
    }

    /// Also takes the lowest numbers that no other lease has, one for each of up to 64 permits:
    /// [`Permit::slots`].
    pub fn slot(self) -> Self {
        self.set_last(|part| part.slot = true)
    }

    /// Ties the lease to the client's inbox, so that a crash frees it at once. A broken or silent
    /// connection then loses it too, and the next holder may start before this one is told.
    pub fn bind(self) -> Self {
        self.set(|options| options.bind = true)
    }

    /// Takes a lease that never lapses, whatever the semaphore's TTL. After a crash it stays until
    /// someone evicts it.
    pub fn persist(self) -> Self {
        self.set_last(|part| part.persist = true)
    }

    /// The id under which this request waits and holds.
    pub fn owner_id(&self) -> &BStr {
        BStr::new(&self.owner)
    }

    /// Waits for as long as it takes, through outages, failovers and grace periods.
    pub fn acquire(self) -> Call<Result<Permit>> {
        Call::new(async {
            self.run(None).await?.map_err(|refusal| match refusal {
                Refusal::Busy(busy) if busy.reason == Reason::Cancelled => Error::Cancelled,
                Refusal::Busy(busy) => Error::Busy(Box::new(busy)),
                Refusal::Grace { left, .. } => Error::Grace { left },
            })
        })
    }

    /// Takes the permits if they are free and nobody is ahead. It fails at once if the server refuses the
    /// connection, and after 1 s of silence.
    pub fn try_acquire(self) -> Call<Result<Option<Permit>>> {
        self.acquire_timeout(Duration::ZERO)
    }

    /// Waits up to `timeout`, and returns within 0.5 s of that whatever the server does. `None` means that the
    /// semaphore stayed busy, or that someone cancelled the wait on the server. A server that is by then out of
    /// reach or in a grace period is an error.
    pub fn acquire_timeout(self, timeout: Duration) -> Call<Result<Option<Permit>>> {
        Call::new(async move {
            match self.run(Some(timeout)).await? {
                Ok(permit) => Ok(Some(permit)),
                Err(Refusal::Busy(_)) => Ok(None),
                Err(Refusal::Grace { left, .. }) => Err(Error::Grace { left }),
            }
        })
    }

    /// Waits up to `timeout`, or tries once if that is zero, and says why if nothing is granted.
    pub fn acquire_or_refusal(self, timeout: Duration) -> Call<Result<Result<Permit, Refusal>>> {
        Call::new(self.run(Some(timeout)))
    }

    async fn run(self, timeout: Option<Duration>) -> Result<Result<Permit, Refusal>> {
        let Self { handle, options, owner, has_foreign_name, mut on_queued } = self;
        if has_foreign_name {
            return Err(Error::Invalid("the limits of one wait must come from one client".into()));
        }
        options.check()?;
        let driver = Arc::clone(handle.driver());
        driver.runtime()?;
        let mut pending =
            driver.start(|rules| rules.acquire(Arc::clone(&options), Arc::clone(&owner), timeout));
        loop {
            match poll_fn(|context| pending.poll_acquire(context.waker(), on_queued.is_some()))
                .await?
            {
                Acquired::Queued => on_queued.take().map_or((), |hook| hook()),
                Acquired::Refused(refusal) => return Ok(Err(*refusal)),
                Acquired::Granted(grants) => {
                    return Ok(Ok(Permit::new(Taken {
                        driver,
                        claim: pending.ticket,
                        options,
                        owner,
                        grants,
                    })));
                }
            }
        }
    }
}

/// The caller's own id, or else `host:pid:random` and the label.
fn owner_for(handle: &Handle, options: &AcquireOptions) -> Owner {
    if let Some(chosen) = options.chosen_owner() {
        return chosen[..].into();
    }
    let mut id = SmallVec::<[u8; 128]>::from_slice(handle.owner_prefix().as_bytes());
    let random: u64 = rand::random();
    id.extend((0..16).map(|digit| b"0123456789abcdef"[(random >> (4 * digit)) as usize & 15]));
    if let Some(label) = &options.label {
        id.push(b':');
        id.extend_from_slice(label);
    }
    id[..].into()
}

impl fmt::Debug for Request {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.options.fmt(out)
    }
}
