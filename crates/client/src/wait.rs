//! An acquire, from its first attempt to its grant or its cancellation.
//!
//! It runs as a background task that outlives the caller's future. So when the caller goes away,
//! the task still hears how the call in flight ended, and gives back what it was granted.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use redis::Value;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use crate::claim::Claim;
use crate::error::{Error, Loss, Result};
use crate::grant::{Binding, Grant};
use crate::heartbeat::Heartbeat;
use crate::network::{Connection, Node, REPLY_TIMEOUT};
use crate::permit::Permit;
use crate::refusal::Refusal;
use crate::reply::Fields;
use crate::retry::{self, Backoff, RETRY_WINDOW};
use crate::status::Status;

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

type Answer = oneshot::Sender<Result<Result<Permit, Refusal>>>;

pub async fn acquire_and_hold(claim: Claim, timeout: Option<Duration>, mut answer: Answer) {
    let timeout = timeout.filter(|&timeout| timeout < LONGEST_WAIT);
    let mut wait = Wait { claim: &claim, timeout, started: Instant::now(), may_hold: false };
    match wait.run(&mut answer).await {
        Ok(Ok(grant)) => {
            debug!(token = grant.token, waited = ?wait.started.elapsed(), "acquired");
            let (permit, heartbeat) = Heartbeat::start(&claim, grant);
            // If the caller has gone, this drops the permit, which releases it.
            drop(answer.send(Ok(Ok(permit))));
            return heartbeat.run().await;
        }
        Ok(Err(refusal)) => {
            match refusal {
                Refusal::Busy => debug!(%refusal, "not acquired"),
                Refusal::Grace { .. } => warn!(%refusal, "not acquired"),
            }
            drop(answer.send(Ok(Err(refusal))));
        }
        Err(error) => {
            debug!(%error, "not acquired");
            drop(answer.send(Err(error)));
        }
    }
    wait.clean_up().await;
}

struct Wait<'a> {
    claim: &'a Claim,
    timeout: Option<Duration>,
    started: Instant,
    /// Whether an attempt may have left a lease or a waiter that we never heard of.
    may_hold: bool,
}

impl Wait<'_> {
    async fn run(&mut self, caller: &mut Answer) -> Result<Result<Grant, Refusal>> {
        let network = &self.claim.target.network;
        let mut backoff = Backoff::new();
        loop {
            let began = Instant::now();
            let error = match self.attempt(caller).await {
                Err(error) if self.should_retry(&error) => error,
                Err(error) => return Refusal::from_error(&error).map(Err).ok_or(error),
                Ok(Some(grant)) => return Ok(Ok(grant)),
                Ok(None) => return Ok(Err(self.why_refused().await)),
            };
            network.note_failure(&error);
            warn!(%error, "acquire failed; retrying");
            if began.elapsed() > RETRY_WINDOW {
                backoff = Backoff::new();
            }
            let left = self.time_left().filter(|left| !left.is_zero());
            let pause = backoff.next_pause().min(left.unwrap_or(Duration::MAX));
            unless_cancelled(caller, sleep(pause).map(Ok)).await?;
        }
    }

    /// A wait that times out gets the same answer in a grace period as behind a holder.
    async fn why_refused(&self) -> Refusal {
        if self.timeout.is_none_or(|timeout| timeout.is_zero()) {
            return Refusal::Busy;
        }
        let target = &self.claim.target;
        let ask = async {
            Status::read(&mut Fields::of(target.call(&target.command("SEM.STATUS")).await?)?)
        };
        // The user may lack the permission.
        let status = timeout(STATUS_TIMEOUT, ask).await.ok().and_then(Result::ok);
        status.map_or(Refusal::Busy, Refusal::from_status)
    }

    fn should_retry(&self, error: &Error) -> bool {
        let has_time = match self.timeout {
            None => true,
            Some(Duration::ZERO) => self.started.elapsed() < RETRY_WINDOW,
            Some(timeout) => self.started.elapsed() < timeout.max(SHORTEST_WINDOW),
        };
        has_time
            && error.is_transient()
            && !matches!(Refusal::from_error(error), Some(Refusal::Grace { left, .. }) if left > SHORT_GRACE)
            && self.claim.target.network.is_established()
    }

    fn time_left(&self) -> Option<Duration> {
        self.timeout.map(|timeout| timeout.saturating_sub(self.started.elapsed()))
    }

    async fn attempt(&mut self, caller: &mut Answer) -> Result<Option<Grant>> {
        let claim = self.claim;
        let (node, connection, binding) = unless_cancelled(caller, connect(claim)).await?;
        let left = self.time_left();
        let block_ms = match left {
            None => Some(0),
            Some(_) if self.timeout == Some(Duration::ZERO) => None,
            // Rounded up, since 0 would mean forever.
            Some(left) => Some(left.as_millis() as u64 + 1),
        };

        let (command, sent) = (claim.acquire_command(block_ms), Instant::now());
        let patience = left.map_or(Duration::MAX, |left| left + REPLY_TIMEOUT);
        let reply = {
            let mut call = pin!(node.within(patience, connection.call(&command)));
            let target = &claim.target;
            tokio::select! {
                biased;
                reply = &mut call => reply,
                () = caller.closed() => withdraw(claim, call, &node).await,
                () = target.network.replaced(&target.name, &node) => {
                    Err(node.unreachable("it is no longer the primary"))
                }
            }
        };
        let reply = reply.inspect_err(|error| {
            if error.outcome_is_unknown() {
                self.may_hold = true;
                node.close_idle_connections();
            }
            // A grant that the replicas didn't confirm may stand all the same.
            self.may_hold |= error.code() == Some("TRYAGAIN");
        })?;
        claim.target.network.establish();
        if binding.is_none() {
            node.return_connection(connection);
        }
        if reply == Value::Nil {
            return Ok(None);
        }
        self.may_hold = true;
        let mut grant = Grant::read(reply, sent, binding)?;
        // A grant that was long on its way may be over already.
        if grant.is_due() && !grant.refresh(claim).await? {
            return Err(Error::Lost(Loss::Deadline));
        }
        Ok(Some(grant))
    }

    async fn clean_up(&self) {
        // Under NX, the owner's lease may be another caller's.
        if self.may_hold && !self.claim.only_if_new {
            let release = self.claim.release_command(None);
            let outcome =
                retry::for_up_to(CLEAN_UP_WINDOW, || self.claim.target.call(&release)).await;
            if let Err(error) = outcome {
                warn!(%error, "could not take back an acquire; any lease ends with its TTL");
            }
        }
    }
}

async fn connect(claim: &Claim) -> Result<(Arc<Node>, Connection, Option<Binding>)> {
    let node = claim.target.network.primary_of(&claim.target.name).await?;
    if claim.bind {
        let (connection, closed) = node.watched_connection().await?;
        Ok((node, connection.clone(), Some(Binding { connection, closed })))
    } else {
        let connection = node.borrow_connection().await?;
        Ok((node, connection, None))
    }
}

async fn unless_cancelled<T>(
    caller: &mut Answer,
    step: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        () = caller.closed() => Err(Error::Cancelled),
        outcome = step => outcome,
    }
}

/// Ends a call in flight, and returns its reply. The release goes over another connection and may
/// overtake the acquire, so it is repeated until the acquire has been answered.
async fn withdraw(
    claim: &Claim,
    mut call: Pin<&mut impl Future<Output = Result<Value>>>,
    node: &Node,
) -> Result<Value> {
    // Give SEMHELD time to arrive, or the release would end another caller's lease.
    if claim.only_if_new
        && let Ok(reply) = timeout(REPLY_TIMEOUT, &mut call).await
    {
        return reply;
    }
    let (release, mut backoff) = (claim.release_command(None), Backoff::new());
    let keep_releasing = async {
        loop {
            drop(claim.target.call(&release).await);
            sleep(backoff.next_pause()).await;
        }
    };
    tokio::select! {
        reply = node.within(REPLY_TIMEOUT, call) => reply,
        never = keep_releasing => never,
    }
}
