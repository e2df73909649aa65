//! One name's part of a permit.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bstr::BStr;

use super::call::Call;
use crate::driver::{Driver, Pending};
use crate::error::{Error, Result};
use crate::options::{AcquireOptions, Part};
use crate::rules::{Answer, Change, ClaimId, Grant, Grants, Owner};

/// What a permit and its shares have in common. The rules remember the claim for as long as this lives.
pub struct Taken {
    pub driver: Arc<Driver>,
    pub claim: ClaimId,
    pub options: Arc<AcquireOptions>,
    pub owner: Owner,
    /// As they were at the grant.
    pub grants: Grants,
}

impl Taken {
    pub fn change(self: &Arc<Self>, change: Change) -> Pending {
        self.driver.start(|rules| rules.change(self.claim, change))
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        self.driver.forget(self.claim);
    }
}

/// What a [`Permit`](crate::Permit) holds of one semaphore or rate limiter.
///
/// A clone keeps nothing alive. It can outlive the permit, so a rate's can be settled after the release.
#[derive(Clone)]
pub struct Share {
    pub(super) taken: Arc<Taken>,
    pub(super) index: usize,
}

impl Share {
    /// The name of the semaphore or the rate limiter.
    pub fn name(&self) -> &BStr {
        self.part().name.as_ref()
    }

    /// Whether it is a rate limiter's, and so no lease.
    pub fn is_rate(&self) -> bool {
        self.part().is_rate()
    }

    /// The fencing token: greater than that of every earlier grant for this name. A call that cost a rate
    /// nothing has 0.
    pub fn token(&self) -> u64 {
        self.current(|grant| grant.token)
    }

    /// The lease's end on the server's clock, as it was at the grant or the last
    /// [renewal](crate::Permit::renew); none if it is persistent. Refreshes don't update it.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.current(|grant| grant.expires_at)
    }

    /// The numbers that no other live lease has, ascending: one for each permit, if
    /// [asked for](crate::Request::slot).
    pub fn slots(&self) -> &[u64] {
        &self.granted().slots
    }

    /// The limit in force at the grant. An owner that took over its own lease may have had none.
    pub fn limit(&self) -> Option<u64> {
        self.granted().limit
    }

    /// The permits in use at the grant, these included.
    pub fn used(&self) -> u64 {
        self.granted().used
    }

    /// The lease's length, or a rate's window; none if it is [persistent](crate::Request::persist).
    pub fn ttl(&self) -> Option<Duration> {
        self.granted().ttl
    }

    /// The lease's weight, or a call's cost: what was asked for, or the result of the last change.
    pub fn permits(&self) -> u64 {
        self.current(|grant| grant.permits)
    }

    /// Records a rate call's true cost, and returns it. A lower one lets waiters in. A higher one counts from
    /// now, even above the limit, since it has been spent. Once the window is over, a lower one gives 0.
    ///
    /// It begins at once, and goes on if the call is dropped. A failure is only a warning.
    pub fn settle(&self, actual: u64) -> Call<Result<u64>> {
        if !self.is_rate() {
            let mistake = Error::Invalid(format!(
                "only a rate is settled: resize the lease on {:?}",
                self.name()
            ));
            return Call::new(async { Err(mistake) });
        }
        let pending = self.taken.change(Change::To(self.index, actual));
        Call::new(permits_after(pending))
    }

    /// Changes a lease's weight, and returns the permits now held. On a rate it [settles](Self::settle).
    ///
    /// Fewer always works: if the server can't be told, that is only a warning. More works only if they fit at
    /// once and nobody waits; otherwise the old number comes back. A lease that is over gives [`Error::Lost`].
    /// A lease keeps at least one permit, and one with slots can't be resized.
    pub fn resize(&self, permits: u64) -> Call<Result<u64>> {
        self.change(Change::To(self.index, permits))
    }

    /// Gives back this many permits, or all if it holds fewer. See [`Self::resize`]. On a rate, a negative
    /// number adds to the cost.
    pub fn refund(&self, permits: impl Into<i128>) -> Call<Result<u64>> {
        let delta = permits.into().saturating_neg().clamp(i64::MIN.into(), i64::MAX.into());
        self.change(Change::By(self.index, delta as i64))
    }

    fn change(&self, change: Change) -> Call<Result<u64>> {
        let taken = Arc::clone(&self.taken);
        Call::new(async move { permits_after(taken.change(change)).await })
    }

    fn part(&self) -> &Part {
        &self.taken.options.parts[self.index]
    }

    fn granted(&self) -> &Grant {
        &self.taken.grants[self.index]
    }

    fn current<T>(&self, read: impl FnOnce(&Grant) -> T) -> T {
        self.taken.driver.read(|rules| read(rules.grant(self.taken.claim, self.index)))
    }
}

async fn permits_after(change: Pending) -> Result<u64> {
    match change.await? {
        Answer::Done(permits) => Ok(permits),
        other => unreachable!("a change was answered with {other:?}"),
    }
}

impl fmt::Debug for Share {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Share")
            .field("name", &self.name())
            .field("token", &self.token())
            .finish_non_exhaustive()
    }
}
