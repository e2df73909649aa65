use std::future::pending;
use std::time::{Duration, Instant};

use bstr::{BStr, BString};
use tokio::sync::{oneshot, watch};

use crate::call::Call;
use crate::error::{Error, Loss, Result};
use crate::grant::Grant;

/// A held lease. It is refreshed in the background until it is released, dropped or lost.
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
    token: u64,
    slot: Option<u64>,
    limit: Option<u64>,
    used: u64,
    ttl: Option<Duration>,
    health: watch::Sender<Health>,
    end: oneshot::Sender<ReleaseOrder>,
}

#[derive(Debug)]
pub(crate) struct Health {
    pub deadline: Option<Instant>,
    pub loss: Option<Loss>,
}

/// The holder's word to the heartbeat that it is done.
#[derive(Debug)]
pub(crate) struct ReleaseOrder {
    pub linger: Duration,
    pub report: oneshot::Sender<Result<()>>,
}

impl Health {
    /// Reads the clock itself: after a pause, the holder may wake before the heartbeat.
    fn loss(&self) -> Option<Loss> {
        let is_overdue = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        self.loss.clone().or(is_overdue.then_some(Loss::Deadline))
    }

    /// Moves the deadline, unless the holder may have seen it pass.
    pub fn extend(&mut self, deadline: Option<Instant>) -> bool {
        let is_held = self.loss().is_none();
        if is_held {
            self.deadline = deadline;
        }
        is_held
    }
}

impl Permit {
    pub(crate) fn new(
        owner: BString,
        grant: &Grant,
        health: watch::Sender<Health>,
        end: oneshot::Sender<ReleaseOrder>,
    ) -> Self {
        let Grant { token, slot, limit, used, ttl, .. } = *grant;
        Self { owner, token, slot, limit, used, ttl, health, end }
    }

    /// The lease's id.
    pub fn owner(&self) -> &BStr {
        self.owner.as_ref()
    }

    /// The fencing token: greater than that of every earlier grant for this name.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// The number that no other live lease has, if [asked for](crate::Request::slot).
    pub fn slot(&self) -> Option<u64> {
        self.slot
    }

    /// The limit in force at the grant. An owner that took over its own lease may have had none.
    pub fn limit(&self) -> Option<u64> {
        self.limit
    }

    /// The permits in use at the grant, these included.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// The lease's length; none if it is [persistent](crate::Request::persist).
    pub fn ttl(&self) -> Option<Duration> {
        self.ttl
    }

    /// When the lease counts as lost unless a refresh succeeds first: a tenth of the TTL before
    /// the earliest time at which the server could end it. Each refresh moves it.
    pub fn deadline(&self) -> Option<Instant> {
        self.health.borrow().deadline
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

    /// Ends the lease. [`Error::Lost`] means that some of the work may have run without it, or
    /// that it was revoked. Release a lost lease too, once the work has stopped.
    ///
    /// After any other error the work was covered, and the lease ends with its TTL.
    pub fn release(self) -> Call<Result<()>> {
        self.release_after(Duration::ZERO)
    }

    /// Stops refreshing and has the server end the lease after `linger`, even if this process has
    /// exited by then. A [bound](crate::Request::bind) lease ends at once.
    pub fn release_after(self, linger: Duration) -> Call<Result<()>> {
        Call::new(async move {
            let (loss, (report, outcome)) = (self.loss(), oneshot::channel());
            let linger = if loss.is_some() { Duration::ZERO } else { linger };
            self.end.send(ReleaseOrder { linger, report }).expect("the heartbeat panicked");
            match loss {
                // The server may be silent, and its answer would change nothing.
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
