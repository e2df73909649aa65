use std::future::pending;
use std::time::{Duration, Instant};

use bstr::{BStr, BString};
use tokio::sync::{mpsc, oneshot, watch};

use crate::call::Call;
use crate::error::{Error, Loss, Result};
use crate::share::Share;

/// A held lease. It is refreshed in the background until it is released, dropped or lost.
///
/// After a wait for [several names](crate::Request::and) it has a [`Share`] of each, and is lost as
/// soon as one of them is. What describes or resizes one lease is then about the first name.
///
/// Dropping it releases it in the background; see [`Client::idle`](crate::Client::idle).
///
/// ```no_run
/// # fn step(_token: u64) -> bool { false }
/// # fn example(permit: redis_semaphore_client::Permit) -> redis_semaphore_client::Result<()> {
/// while permit.loss().is_none() && step(permit.token()) {}
/// permit.release().blocking() // An error if the lease was lost on the way.
/// # }
/// ```
///
/// A permit that nobody keeps is released at once, so the compiler warns of it:
///
/// ```compile_fail
/// #![deny(unused_must_use)]
/// fn example(semaphore: redis_semaphore_client::Semaphore) {
///     semaphore.acquire().blocking().unwrap();
/// }
/// ```
#[derive(Debug)]
#[must_use = "the lease is released as soon as the permit is dropped"]
pub struct Permit {
    owner: BString,
    shares: Vec<Share>,
    health: watch::Sender<Health>,
    refresh: mpsc::UnboundedSender<RefreshRequest>,
    end: oneshot::Sender<ReleaseRequest>,
}

#[derive(Debug)]
pub(crate) struct Health {
    /// One for each lease that is kept alive.
    pub deadlines: Vec<Option<Instant>>,
    pub loss: Option<Loss>,
    pub is_released: bool,
}

/// The holder's request for a refresh ahead of schedule.
#[derive(Debug)]
pub(crate) struct RefreshRequest {
    pub renew: bool,
    pub report: oneshot::Sender<Result<()>>,
}

/// The holder's request to release the lease.
#[derive(Debug)]
pub(crate) struct ReleaseRequest {
    pub linger: Duration,
    pub report: oneshot::Sender<Result<()>>,
}

impl Health {
    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.iter().flatten().min().copied()
    }

    /// Returns the loss, if any. It checks the deadline itself, because after a pause of the
    /// process the holder may run before the heartbeat has noticed.
    fn loss(&self) -> Option<Loss> {
        let is_overdue = self.deadline().is_some_and(|deadline| Instant::now() >= deadline);
        self.loss.clone().or(is_overdue.then_some(Loss::Deadline))
    }

    /// Moves one lease's deadline, and says whether the permit is still held. Once any deadline has
    /// passed nothing moves, because the holder may have seen the loss, and a loss is final.
    pub fn extend(&mut self, lease: usize, deadline: Option<Instant>) -> bool {
        let is_held = self.loss().is_none();
        if is_held {
            self.deadlines[lease] = self.deadlines[lease].max(deadline);
        }
        is_held
    }
}

impl Permit {
    pub(crate) fn new(
        owner: BString,
        shares: Vec<Share>,
        health: watch::Sender<Health>,
        refresh: mpsc::UnboundedSender<RefreshRequest>,
        end: oneshot::Sender<ReleaseRequest>,
    ) -> Self {
        Self { owner, shares, health, refresh, end }
    }

    /// The lease's id.
    pub fn owner(&self) -> &BStr {
        self.owner.as_ref()
    }

    /// What it holds of each name, in the order of the request.
    pub fn shares(&self) -> &[Share] {
        &self.shares
    }

    /// What it holds of this name, if the request had it.
    pub fn share(&self, name: impl AsRef<[u8]>) -> Option<&Share> {
        self.shares.iter().find(|share| share.name() == name.as_ref())
    }

    /// The fencing token: greater than that of every earlier grant for this name.
    pub fn token(&self) -> u64 {
        self.shares[0].token()
    }

    /// The first of its [slots](Self::slots).
    pub fn slot(&self) -> Option<u64> {
        self.slots().first().copied()
    }

    /// See [`Share::slots`].
    pub fn slots(&self) -> &[u64] {
        self.shares[0].slots()
    }

    /// See [`Share::limit`].
    pub fn limit(&self) -> Option<u64> {
        self.shares[0].limit()
    }

    /// See [`Share::used`].
    pub fn used(&self) -> u64 {
        self.shares[0].used()
    }

    /// See [`Share::ttl`].
    pub fn ttl(&self) -> Option<Duration> {
        self.shares[0].ttl()
    }

    /// See [`Share::permits`].
    pub fn permits(&self) -> u64 {
        self.shares[0].permits()
    }

    /// See [`Share::resize`].
    pub fn resize(&self, permits: u64) -> Call<Result<u64>> {
        self.shares[0].resize(permits)
    }

    /// See [`Share::refund`].
    pub fn refund(&self, permits: u64) -> Call<Result<u64>> {
        self.shares[0].refund(permits)
    }

    /// When the lease counts as lost unless a refresh succeeds first: a tenth of the TTL before
    /// the earliest time at which the server could end it. Each refresh moves it. With several
    /// leases it is the earliest. A persistent lease has none, nor has a rate's.
    pub fn deadline(&self) -> Option<Instant> {
        self.health.borrow().deadline()
    }

    /// Why the lease is lost, if it is. It asks no server, so it is cheap to poll.
    pub fn loss(&self) -> Option<Loss> {
        self.health.borrow().loss()
    }

    /// Returns when the lease is lost. If it is released first, this never returns.
    pub fn lost(&self) -> Call<Loss> {
        let mut health = self.health.subscribe();
        Call::new(async move {
            let lost = health.wait_for(|health| health.loss.is_some()).await;
            match lost.ok().and_then(|health| health.loss.clone()) {
                Some(loss) => loss,
                None => pending().await,
            }
        })
    }

    /// Refreshes now, which shows that the server still counts the lease. It needn't be called to
    /// keep it. After a release this gives [`Error::Lost`].
    pub fn refresh(&self) -> Call<Result<()>> {
        self.request_refresh(false)
    }

    /// Refreshes now, and takes a new [token](Self::token) for the same lease. It is only for an
    /// unbound lease of one semaphore.
    pub fn renew(&self) -> Call<Result<()>> {
        self.request_refresh(true)
    }

    fn request_refresh(&self, renew: bool) -> Call<Result<()>> {
        let (requests, mut health) = (self.refresh.clone(), self.health.subscribe());
        Call::new(async move {
            let (report, outcome) = oneshot::channel();
            drop(requests.send(RefreshRequest { renew, report }));
            if let Ok(outcome) = outcome.await {
                return outcome;
            }
            // The heartbeat has stopped, and is about to say why unless it was released.
            let loss = health.wait_for(|health| health.loss.is_some() || health.is_released).await;
            Err(Error::Lost(
                loss.ok().and_then(|health| health.loss.clone()).unwrap_or(Loss::Ended),
            ))
        })
    }

    /// Ends the lease. [`Error::Lost`] means that some of the work may have run without it, or
    /// that it was revoked. Release a lost lease too, once the work has stopped.
    ///
    /// After any other error the work was covered, and the release is retried in the background until the
    /// lease's end. A rate limiter's lease always stays until its window ends.
    pub fn release(self) -> Call<Result<()>> {
        self.release_after(Duration::ZERO)
    }

    /// Stops refreshing and has the server end the lease after `linger`, even if this process has
    /// exited by then. A [bound](crate::Request::bind) lease ends at once.
    pub fn release_after(self, linger: Duration) -> Call<Result<()>> {
        Call::new(async move {
            let (loss, (report, outcome)) = (self.loss(), oneshot::channel());
            let linger = if loss.is_some() { Duration::ZERO } else { linger };
            self.end.send(ReleaseRequest { linger, report }).expect("the heartbeat panicked");
            match loss {
                // The release is not awaited: the server may be silent, and its reply would change
                // nothing.
                Some(loss) if loss != Loss::Revoked => Err(Error::Lost(loss)),
                // The next holder waits for this release, so it must be out before a process exits.
                Some(loss) => {
                    drop(outcome.await);
                    Err(Error::Lost(loss))
                }
                None => outcome.await.expect("the heartbeat panicked"),
            }
        })
    }
}
