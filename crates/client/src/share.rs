//! One name's lease within a permit.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, RwLock};
use std::time::{Duration, SystemTime};

use bstr::{BStr, BString};
use redis::{Cmd, Value, from_redis_value};
use tokio::sync::Mutex;

use crate::call::Call;
use crate::claim::{Claim, Part};
use crate::error::{Error, Loss, Result};
use crate::reply::Fields;
use crate::target::Target;

/// By default the server holds a connection for a longer lease's refresh or release, until its
/// replicas have it. Shorter leases must be able to get past those, and only they.
const LONGEST_URGENT_TTL: Duration = Duration::from_secs(30);

/// What a [`Permit`](crate::Permit) holds of one semaphore or rate limiter.
///
/// A clone keeps nothing alive. It can outlive the permit, so a refund may follow the release.
#[derive(Clone, Debug)]
pub struct Share(Arc<Granted>);

#[derive(Debug)]
struct Granted {
    target: Target,
    owner: BString,
    is_rate: bool,
    term: RwLock<Term>,
    slots: Vec<u64>,
    limit: Option<u64>,
    used: u64,
    ttl: Option<Duration>,
    /// Never more than the server has confirmed.
    permits: AtomicU64,
    /// Resizes and renewals take turns, so that the server and `permits` agree on which was the last.
    resizing: Mutex<()>,
}

/// What a renewal changes.
#[derive(Clone, Copy, Debug)]
struct Term {
    token: u64,
    expires_at: Option<SystemTime>,
    /// A renewal that has had no answer may have changed the token.
    is_in_doubt: bool,
}

impl Term {
    fn read(grant: &mut Fields) -> Result<Self> {
        Ok(Self {
            token: grant.take("token")?,
            expires_at: grant.time("expires_at")?,
            is_in_doubt: false,
        })
    }
}

impl Share {
    pub(crate) fn read(grant: &mut Fields, part: &Part, owner: &BString) -> Result<Self> {
        Ok(Self(Arc::new(Granted {
            target: part.target.clone(),
            owner: owner.clone(),
            is_rate: part.is_rate,
            term: Term::read(grant)?.into(),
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
        self.term().token
    }

    /// The lease's end on the server's clock, as it was at the grant or the last
    /// [renewal](crate::Permit::renew); none if it is persistent. Refreshes don't update it.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.term().expires_at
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
        let Granted { target, is_rate, slots, permits, .. } = &*self.0;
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
        let reply = target.network.retrying(|| target.send_upkeep(&command)).await?;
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
    pub(crate) async fn refresh(&self, patience: Duration) -> Result<bool> {
        loop {
            let token = self.token_option();
            if self.send_refresh(&self.refresh_command(self.ttl()), patience).await? != Value::Nil {
                return Ok(true);
            }
            // Otherwise a renewal may have overtaken the refresh, and so refused its token.
            if token == self.token_option() {
                return Ok(false);
            }
        }
    }

    /// Tries once to take a new token for the lease.
    pub(crate) async fn renew(&self, claim: &Claim) -> Result<()> {
        let _turn = self.0.resizing.lock().await;
        let before = self.term();
        self.set_term(Term { is_in_doubt: true, ..before });
        let command = claim.renewal_command(self.permits(), self.ttl());
        let mut grant = match self.target().send_upkeep(&command).await {
            Ok(Value::Nil) => return Err(Error::Lost(Loss::Ended)),
            Ok(grant) => Fields::of(grant)?,
            Err(error) if error.code() == Some("SEMHELD") => {
                return Err(Error::Lost(Loss::Revoked));
            }
            Err(error) if error.may_have_worked() => return Err(error),
            Err(error) => {
                self.set_term(before);
                return Err(error);
            }
        };
        self.set_term(Term::read(&mut grant)?);
        // Other slots mean that it ended just now, and that this is a new lease.
        if grant.slots()? == self.slots() { Ok(()) } else { Err(Error::Lost(Loss::Ended)) }
    }

    fn term(&self) -> Term {
        *self.0.term.read().unwrap()
    }

    fn set_term(&self, term: Term) {
        *self.0.term.write().unwrap() = term;
    }

    fn token_option(&self) -> Option<(&'static str, u64)> {
        let term = self.term();
        (!term.is_in_doubt).then_some(("TOKEN", term.token))
    }

    async fn send_refresh(&self, command: &Cmd, patience: Duration) -> Result<Value> {
        if self.ttl().is_some_and(|ttl| ttl <= LONGEST_URGENT_TTL) {
            self.target().call_urgently(command, patience).await
        } else {
            self.target().call_for_upkeep(command, patience).await
        }
    }

    /// It names the length, because the deadline rests on it and anyone may have changed it.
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
