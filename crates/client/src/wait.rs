//! An acquire, from its first attempt to its grant or its cancellation.
//!
//! It runs as a background task that outlives the caller's future. So when the caller goes away,
//! the task still gets the outcome of the command in flight, and releases what was granted.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use redis::{Cmd, Value};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use crate::error::{Error, Loss, Result};
use crate::grant::Grant;
use crate::heartbeat::Heartbeat;
use crate::network::{Acquire, REPLY_TIMEOUT, Subscription};
use crate::permit::Permit;
use crate::refusal::Refusal;
use crate::reply::Fields;
use crate::retry::{self, Backoff, RETRY_WINDOW};
use crate::spec::AcquireSpec;
use crate::status::Status;
use crate::target::Target;

/// A grace period this short is a server's check of its own role, and is worth sitting out.
const SHORT_GRACE: Duration = Duration::from_secs(2);
/// How long a wait that has timed out may take to learn why.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
/// Even a tiny timeout leaves time to replace a connection that died while idle.
const SHORTEST_WINDOW: Duration = Duration::from_millis(250);
/// The most that `BLOCK` takes. A longer timeout is as good as none.
const LONGEST_WAIT: Duration = Duration::from_secs(3650 * 24 * 3600);
/// How long to try to take back a call whose outcome is unknown.
const CLEAN_UP_WINDOW: Duration = Duration::from_secs(30);
/// After this many slow refreshes in a row, the link counts as too slow for the TTL.
const MOST_SLOW_REFRESHES: u32 = 3;

/// A grant for each name, and the subscription through which their notices arrive.
type Granted = (Vec<Grant>, Subscription);
type Caller = oneshot::Sender<Result<Result<Permit, Refusal>>>;

pub async fn acquire_and_hold(spec: AcquireSpec, timeout: Option<Duration>, mut caller: Caller) {
    let mut wait = Wait::new(&spec, timeout);
    match wait.run(&mut caller).await {
        // The caller has gone and will do no work, so a rate limiter gets its permits back too.
        Ok(Ok((grants, _))) if caller.is_closed() => give_back(&grants).await,
        Ok(Ok((grants, subscription))) => {
            debug!(token = grants[0].share.token(), waited = ?wait.started.elapsed(), "acquired");
            let (permit, heartbeat) = Heartbeat::start(&spec, grants, subscription, wait.may_hold);
            // If the caller has just gone, this drops the permit, which releases it.
            drop(caller.send(Ok(Ok(permit))));
            return heartbeat.run().await;
        }
        Ok(Err(refusal)) => {
            match refusal {
                Refusal::Busy => debug!(%refusal, "not acquired"),
                Refusal::Grace { .. } => warn!(%refusal, "not acquired"),
            }
            drop(caller.send(Ok(Err(refusal))));
        }
        Err(error) => {
            debug!(%error, "not acquired");
            drop(caller.send(Err(error)));
        }
    }
    wait.clean_up().await;
}

struct Wait<'a> {
    spec: &'a AcquireSpec,
    timeout: Option<Duration>,
    started: Instant,
    is_retry: bool,
    was_queued: bool,
    /// Whether an attempt may have left a lease or a waiter behind.
    may_hold: bool,
    /// Whether the clean-up may release by owner id. Under `NX` it may not until the server has
    /// queued our wait, because a lease with that id could be another caller's.
    owns_the_id: bool,
    slow_refreshes: u32,
}

impl<'a> Wait<'a> {
    fn new(spec: &'a AcquireSpec, timeout: Option<Duration>) -> Self {
        Self {
            spec,
            timeout: timeout.filter(|&timeout| timeout < LONGEST_WAIT),
            started: Instant::now(),
            is_retry: false,
            was_queued: false,
            may_hold: false,
            owns_the_id: !spec.only_if_new,
            slow_refreshes: 0,
        }
    }

    async fn run(&mut self, caller: &mut Caller) -> Result<Result<Granted, Refusal>> {
        let network = &self.spec.target().network;
        let mut backoff = Backoff::new();
        loop {
            let began = Instant::now();
            let error = match self.attempt(caller).await {
                Err(error) if self.should_retry(&error) => error,
                Err(error) => return Refusal::from_error(&error).map(Err).ok_or(error),
                Ok(Some(granted)) => return Ok(Ok(granted)),
                Ok(None) => return Ok(Err(Box::pin(self.why_refused()).await)),
            };
            network.note_failure(&error);
            warn!(%error, "acquire failed; retrying");
            if began.elapsed() > RETRY_WINDOW {
                backoff = Backoff::new();
            }
            unless_cancelled(caller, self.pause(backoff.next_pause()).map(Ok)).await?;
            self.is_retry = true;
        }
    }

    async fn pause(&self, length: Duration) {
        let rejoining = self.spec.target().network.rejoining.join(length);
        match self.time_left() {
            None => rejoining.await,
            Some(Duration::ZERO) => sleep(length).await,
            Some(left) => timeout(left, rejoining).await.unwrap_or_default(),
        }
    }

    fn should_retry(&self, error: &Error) -> bool {
        let has_time = match self.timeout {
            None => true,
            Some(Duration::ZERO) => self.started.elapsed() < RETRY_WINDOW,
            Some(timeout) => self.started.elapsed() < timeout.max(SHORTEST_WINDOW),
        };
        let is_worth_it = match (error, Refusal::from_error(error)) {
            (_, Some(Refusal::Grace { left, .. })) => left <= SHORT_GRACE,
            // Running out of descriptors is retried only if this wait was queued before. A process
            // that never had enough of them is unlikely to get them.
            (Error::System(_), _) => self.was_queued,
            _ => error.is_transient(),
        };
        has_time && is_worth_it && self.spec.target().network.is_established()
    }

    fn time_left(&self) -> Option<Duration> {
        self.timeout.map(|timeout| timeout.saturating_sub(self.started.elapsed()))
    }

    async fn attempt(&mut self, caller: &mut Caller) -> Result<Option<Granted>> {
        let target = self.spec.target();
        let node = unless_cancelled(caller, target.primary()).await?;
        let inbox = unless_cancelled(caller, node.inbox()).await?;
        let (left, sent) = (self.time_left(), Instant::now());
        let mut subscription = inbox.send(self.acquire(left));
        let outcome = tokio::select! {
            biased;
            outcome = subscription.outcome() => outcome,
            // The release that follows must not overtake the acquire.
            () = caller.closed() => subscription.outcome_unless_queued().await.unwrap_or_else(|| {
                (self.may_hold, self.owns_the_id) = (true, true);
                Err(Error::Cancelled)
            }),
            error = target.replaced(&node) => Err(error),
            () = sleep(left.unwrap_or_default() + REPLY_TIMEOUT), if left.is_some() => {
                Err(Error::unreachable(node.address(), "no reply in time"))
            }
        };
        self.was_queued |= subscription.was_queued;
        let reply = outcome.inspect_err(|error| {
            // A grant that the replicas didn't confirm may stand all the same.
            self.may_hold |=
                error.outcome_is_unknown() || subscription.was_queued && error.is_transient();
        })?;
        target.network.establish();
        if reply == Value::Nil {
            return Ok(None);
        }
        let confirmed =
            async { self.confirm(Grant::read_all(reply, self.spec, sent)?).await }.await;
        let grants = confirmed.inspect_err(|_| self.may_hold = true)?;
        if let Some(limit) = mutex_limit_above_one(self.spec, &grants) {
            give_back(&grants).await;
            return Err(Error::NotExclusive(limit));
        }
        Ok(Some((grants, subscription)))
    }

    fn acquire(&self, left: Option<Duration>) -> Acquire {
        let block_ms = match left {
            None => Some(0),
            Some(_) if self.timeout == Some(Duration::ZERO) => None,
            // Rounded up, since 0 would mean forever.
            Some(left) => Some(left.as_millis() as u64 + 1),
        };
        // An acquire that doesn't block has no place in the queue to keep.
        let is_retry = self.is_retry && block_ms.is_some();
        Acquire { is_retry, ..self.spec.call(block_ms, self.started) }
    }

    /// Refreshes grants whose reply was slow to arrive, before the caller gets them. Such a lease
    /// may be over already, or the link may be too slow to keep it alive.
    async fn confirm(&mut self, mut grants: Vec<Grant>) -> Result<Vec<Grant>> {
        while grants.iter().any(Grant::is_stale) {
            let began = Instant::now();
            let kept = grants.iter_mut().filter(|grant| !grant.share.is_rate());
            let live = try_join_all(kept.map(|grant| grant.refresh(REPLY_TIMEOUT))).await?;
            let (took, was_slow) = (began.elapsed(), grants.iter().any(Grant::is_stale));
            self.slow_refreshes = if was_slow { self.slow_refreshes + 1 } else { 0 };
            if self.slow_refreshes == MOST_SLOW_REFRESHES {
                let (ms, advised) = (took.as_millis(), took.as_millis() * 10);
                return Err(Error::Invalid(format!(
                    "the TTL is too short for a server that takes {ms} ms to answer: \
                     make it at least {advised} ms"
                )));
            }
            if live.contains(&false) {
                // The retry would otherwise hold some names while it waits for the rest.
                if grants.len() > 1 {
                    give_back(&grants).await;
                }
                return Err(Error::Lost(Loss::Deadline));
            }
        }
        Ok(grants)
    }

    /// Asks the server why a wait timed out, because the reply is the same in a grace period as
    /// behind a holder.
    async fn why_refused(&self) -> Refusal {
        if self.timeout.is_none_or(|timeout| timeout.is_zero()) {
            return Refusal::Busy;
        }
        let target = self.spec.target();
        let ask = async {
            Status::read(&mut Fields::of(target.call(&target.command("SEM.STATUS")).await?)?)
        };
        // The user may not be allowed to run `SEM.STATUS`, and then the refusal counts as busy.
        let status = timeout(STATUS_TIMEOUT, ask).await.ok().and_then(Result::ok);
        status.map_or(Refusal::Busy, Refusal::from_status)
    }

    async fn clean_up(&self) {
        if self.may_hold && self.owns_the_id {
            let targets = self.spec.parts.iter().map(|part| &part.target);
            join_all(targets.map(|target| take_back(target, target.eviction(&self.spec.owner))))
                .await;
        }
    }
}

fn mutex_limit_above_one(spec: &AcquireSpec, grants: &[Grant]) -> Option<u64> {
    let mutexes = spec.parts.iter().zip(grants).filter(|(part, _)| part.is_exclusive);
    mutexes.filter_map(|(_, grant)| grant.share.limit()).find(|&limit| limit > 1)
}

async fn give_back(grants: &[Grant]) {
    let shares = grants.iter().map(|grant| &grant.share);
    join_all(shares.map(|share| take_back(share.target(), share.release_command()))).await;
}

async fn take_back(target: &Target, release: Cmd) {
    if let Err(error) = retry::for_up_to(CLEAN_UP_WINDOW, || target.update_lease(&release)).await {
        warn!(%error, "could not take back an acquire; any lease ends with its TTL");
    }
}

async fn unless_cancelled<T>(
    caller: &mut Caller,
    step: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        () = caller.closed() => Err(Error::Cancelled),
        outcome = step => outcome,
    }
}
