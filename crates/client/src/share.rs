//! One name's lease within a permit.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, RwLock};
use std::time::{Duration, SystemTime};

use bstr::{BStr, BString};
use redis::{Cmd, Value, from_redis_value};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::call::Call;
use crate::error::{Error, Loss, Result};
use crate::reply::Fields;
use crate::spec::{AcquireSpec, Part};
use crate::target::Target;

/// What a [`Permit`](crate::Permit) holds of one semaphore or rate limiter.
///
/// A clone keeps nothing alive. It can outlive the permit, so a refund may follow the release.
#[derive(Clone, Debug)]
pub struct Share(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    target: Target,
    owner: BString,
    is_rate: bool,
    state: RwLock<GrantState>,
    slots: Vec<u64>,
    limit: Option<u64>,
    used: u64,
    ttl: Option<Duration>,
    /// The lease's weight. It is never more than the server has confirmed.
    permits: AtomicU64,
    /// Resizes and renewals take turns, so that the server and `permits` agree on which was the last.
    resizing: Mutex<()>,
}

/// What a renewal changes.
#[derive(Clone, Copy, Debug)]
struct GrantState {
    token: u64,
    expires_at: Option<SystemTime>,
    /// A renewal that has had no answer may have changed the token.
    is_unconfirmed: bool,
}

impl GrantState {
    fn read(grant: &mut Fields) -> Result<Self> {
        Ok(Self {
            token: grant.take("token")?,
            expires_at: grant.time("expires_at")?,
            is_unconfirmed: false,
        })
    }
}

impl Share {
    pub(crate) fn read(grant: &mut Fields, part: &Part, owner: &BString) -> Result<Self> {
        Ok(Self(Arc::new(Inner {
            target: part.target.clone(),
            owner: owner.clone(),
            is_rate: part.is_rate,
            state: GrantState::read(grant)?.into(),
            slots: grant.slots()?,
            limit: grant.take("limit")?,
            used: grant.take("used")?,
            ttl: grant.duration("ttl")?,
            permits: part.permits.unwrap_or(1).into(),
            resizing: Mutex::new(()),
        })))
    }

    /// The name of the semaphore or the rate limiter.
    pub fn name(&self) -> &BStr {
        self.0.target.name.as_ref()
    }

    /// The fencing token: greater than that of every earlier grant for this name.
    pub fn token(&self) -> u64 {
        self.state().token
    }

    /// The lease's end on the server's clock, as it was at the grant or the last
    /// [renewal](crate::Permit::renew); none if it is persistent. Refreshes don't update it.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.state().expires_at
    }

    /// The numbers that no other live lease has, ascending: one for each permit, if
    /// [asked for](crate::Request::slot).
    pub fn slots(&self) -> &[u64] {
        &self.0.slots
    }

    /// The limit in force at the grant. An owner that took over its own lease may have had none.
    pub fn limit(&self) -> Option<u64> {
        self.0.limit
    }

    /// The permits in use at the grant, these included.
    pub fn used(&self) -> u64 {
        self.0.used
    }

    /// The lease's length, or a rate's window; none if it is [persistent](crate::Request::persist).
    pub fn ttl(&self) -> Option<Duration> {
        self.0.ttl
    }

    /// The lease's weight, or a call's cost: what was asked for, or the result of the last resize.
    pub fn permits(&self) -> u64 {
        self.0.permits.load(Relaxed)
    }

    /// Changes the weight, and returns the permits now held. Fewer always works. More works only if
    /// they fit at once and nobody waits; otherwise the old number comes back.
    ///
    /// A semaphore's lease that is over gives [`Error::Lost`], and a rate's gives 0. Only a rate's
    /// can be resized to 0, and no lease with slots can be resized.
    pub fn resize(&self, permits: u64) -> Call<Result<u64>> {
        self.change(move |_| permits)
    }

    /// Gives back this many permits, or all if it holds fewer. See [`Self::resize`].
    ///
    /// Don't repeat it after an error: it has been subtracted from [`Self::permits`] already.
    pub fn refund(&self, permits: u64) -> Call<Result<u64>> {
        self.change(move |held| held.saturating_sub(permits))
    }

    fn change(&self, wanted: impl FnOnce(u64) -> u64 + Send + 'static) -> Call<Result<u64>> {
        let share = self.clone();
        Call::in_background(async move {
            let _turn = share.0.resizing.lock().await;
            share.resize_to(wanted(share.permits())).await
        })
    }

    async fn resize_to(&self, wanted: u64) -> Result<u64> {
        let Inner { target, is_rate, slots, permits, .. } = &*self.0;
        let command = match wanted {
            _ if !slots.is_empty() => {
                return Err(Error::Invalid("a lease with slots can't be resized".into()));
            }
            0 if !is_rate => {
                return Err(Error::Invalid("a lease keeps at least 1 permit: release it".into()));
            }
            0 => self.release_command(),
            _ => self.command("SEM.RESIZE").arg(wanted).arg(self.token_option()).take(),
        };
        // Others may get the permits as soon as the command is out, whatever becomes of its reply.
        permits.fetch_min(wanted, Relaxed);
        let reply = target.network.retrying(|| target.update_lease(&command)).await?;
        let held = match from_redis_value::<Option<u64>>(reply)? {
            Some(held) => held.min(wanted),
            None if *is_rate => 0,
            None => return Err(Error::Lost(Loss::Ended)),
        };
        permits.store(held, Relaxed);
        Ok(held)
    }

    pub(crate) fn is_rate(&self) -> bool {
        self.0.is_rate
    }

    pub(crate) fn target(&self) -> &Target {
        &self.0.target
    }

    /// Tries once, and says whether the lease is still live.
    pub(crate) async fn refresh(&self, timeout: Duration) -> Result<bool> {
        loop {
            let token = self.token_option();
            let command = self.refresh_command(self.ttl());
            if self.target().update_lease_within(&command, timeout).await? != Value::Nil {
                return Ok(true);
            }
            // The refusal is final only if the token is unchanged. Otherwise a renewal overtook the
            // refresh, which is then repeated with the new token.
            if token == self.token_option() {
                return Ok(false);
            }
        }
    }

    /// Tries once to take a new token for the lease.
    pub(crate) async fn renew(&self, spec: &AcquireSpec) -> Result<()> {
        let _turn = self.0.resizing.lock().await;
        let before = self.state();
        self.set_state(GrantState { is_unconfirmed: true, ..before });
        let renewal = spec.renewal(self.permits(), self.ttl()).call(None, Instant::now());
        let mut grant = match self.target().acquire(renewal).await {
            Ok(Value::Nil) => return Err(Error::Lost(Loss::Ended)),
            Ok(grant) => Fields::of(grant)?,
            Err(error) if error.code() == Some("SEMHELD") => {
                return Err(Error::Lost(Loss::Revoked));
            }
            Err(error) if error.may_have_worked() => return Err(error),
            Err(error) => {
                self.set_state(before);
                return Err(error);
            }
        };
        self.set_state(GrantState::read(&mut grant)?);
        // Different slots mean that the old lease ended just before the renewal, which was granted
        // as a new lease.
        if grant.slots()? == self.slots() { Ok(()) } else { Err(Error::Lost(Loss::Ended)) }
    }

    fn state(&self) -> GrantState {
        *self.0.state.read().unwrap()
    }

    fn set_state(&self, state: GrantState) {
        *self.0.state.write().unwrap() = state;
    }

    fn token_option(&self) -> Option<(&'static str, u64)> {
        let state = self.state();
        (!state.is_unconfirmed).then_some(("TOKEN", state.token))
    }

    /// Builds a refresh that names the TTL. The local deadline is computed from that TTL, and
    /// another client may have changed the one that the server has stored.
    pub(crate) fn refresh_command(&self, ttl: Option<Duration>) -> Cmd {
        let mut command = self.command("SEM.REFRESH");
        command.arg(self.token_option());
        match ttl {
            Some(ttl) => command.arg(("TTL", ttl.as_millis().max(1))).take(),
            None => command.arg("PERSIST").take(),
        }
    }

    pub(crate) fn release_command(&self) -> Cmd {
        self.command("SEM.RELEASE").arg(self.token_option()).take()
    }

    fn command(&self, verb: &str) -> Cmd {
        self.0.target.command(verb).arg(self.0.owner.as_slice()).take()
    }
}
