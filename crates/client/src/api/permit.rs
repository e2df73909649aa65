use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bstr::BStr;
use futures_util::future::try_join_all;
use smallvec::SmallVec;

use super::call::Call;
use super::share::{Share, Taken};
use crate::error::{Loss, Result};
use crate::rules::Change;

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
    shares: SmallVec<[Share; 1]>,
    is_released: bool,
}

impl Permit {
    pub(super) fn new(taken: Taken) -> Self {
        let taken = Arc::new(taken);
        let share = |index| Share { taken: Arc::clone(&taken), index };
        Self { shares: (0..taken.grants.len()).map(share).collect(), is_released: false }
    }

    fn taken(&self) -> &Arc<Taken> {
        &self.shares[0].taken
    }

    /// The lease's id.
    pub fn owner(&self) -> &BStr {
        BStr::new(&self.taken().owner)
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
    pub fn refund(&self, permits: impl Into<i128>) -> Call<Result<u64>> {
        self.shares[0].refund(permits)
    }

    /// See [`Share::settle`].
    pub fn settle(&self, actual: u64) -> Call<Result<u64>> {
        self.shares[0].settle(actual)
    }

    /// When the lease counts as lost unless a refresh succeeds first: a tenth of the TTL before
    /// the earliest time at which the server could end it. Each refresh moves it. With several
    /// leases it is the earliest. A persistent lease has none, nor has a rate's.
    pub fn deadline(&self) -> Option<Instant> {
        self.taken().driver.read(|rules| rules.deadline(self.taken().claim))
    }

    /// Why the lease is lost, if it is. It asks no server, so it is cheap to poll.
    pub fn loss(&self) -> Option<Loss> {
        self.taken().driver.tell(|rules| rules.loss(self.taken().claim))
    }

    /// Returns when the lease is lost. If it is released first, this never returns.
    pub fn lost(&self) -> Call<Loss> {
        let taken = Arc::clone(self.taken());
        Call::new(poll_fn(move |context| taken.driver.poll_loss(taken.claim, context.waker())))
    }

    /// Refreshes now, which shows that the server still counts the lease. It needn't be called to
    /// keep it. After a release this gives [`Error::Lost`](crate::Error::Lost).
    pub fn refresh(&self) -> Call<Result<()>> {
        let taken = Arc::clone(self.taken());
        Call::new(async move {
            let leases = taken.options.parts.iter().enumerate().filter(|(_, part)| !part.is_rate());
            let refresh =
                |(index, _)| taken.driver.start(|rules| rules.refresh(taken.claim, index));
            let refreshes = try_join_all(leases.map(refresh));
            refreshes.await.map(drop)
        })
    }

    /// Refreshes now, and takes a new [token](Self::token) for the same lease. It is only for an
    /// unbound lease of one semaphore.
    pub fn renew(&self) -> Call<Result<()>> {
        let (taken, refresh) = (Arc::clone(self.taken()), self.refresh());
        Call::new(async move {
            refresh.await?;
            taken.change(Change::Renew).await.map(drop)
        })
    }

    /// Ends the lease. The only error is [`Error::Lost`](crate::Error::Lost), which means that some of the work
    /// may have run without it, or that it was revoked. Release a lost lease too, once the work has stopped.
    ///
    /// A release that fails is a warning, since the work was covered. It returns after about a second, and is
    /// retried in the background until the lease's end. What a rate has counted stays until its window ends.
    pub fn release(self) -> Call<Result<()>> {
        self.release_after(Duration::ZERO)
    }

    /// Stops refreshing and has the server end the lease after `linger`, even if this process has
    /// exited by then. A [bound](crate::Request::bind) lease ends at once.
    pub fn release_after(mut self, linger: Duration) -> Call<Result<()>> {
        Call::new(async move {
            self.is_released = true;
            let Taken { driver, claim, .. } = &**self.taken();
            driver.start(|rules| rules.release(*claim, linger)).await.map(drop)
        })
    }

    /// For work that never began: ends the lease in the background, and gives the rates their permits back too.
    pub fn give_back(self) {
        self.shares.iter().filter(|share| share.is_rate()).for_each(|share| drop(share.settle(0)));
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if !self.is_released {
            let Taken { driver, claim, .. } = &**self.taken();
            driver.tell(|rules| rules.release(*claim, Duration::ZERO));
        }
    }
}
