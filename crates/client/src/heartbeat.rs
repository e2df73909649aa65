//! Keeps a lease alive, from its grant to its release or its loss.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use redis::{Value, cmd};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, sleep_until};
use tracing::{debug, trace, warn};

use crate::claim::Claim;
use crate::error::{Error, Loss, Result};
use crate::grant::{Binding, Grant};
use crate::permit::{Health, Permit, ReleaseOrder};
use crate::retry::{self, Backoff, RETRY_WINDOW};

pub struct Heartbeat<'a> {
    claim: &'a Claim,
    grant: Grant,
    health: watch::Sender<Health>,
    /// Closed without a word when the permit is dropped.
    order: oneshot::Receiver<ReleaseOrder>,
}

impl<'a> Heartbeat<'a> {
    pub fn start(claim: &'a Claim, grant: Grant) -> (Permit, Self) {
        let health = watch::Sender::new(Health { deadline: grant.deadline(), loss: None });
        let (end, order) = oneshot::channel();
        (
            Permit::new(claim.owner.clone(), &grant, health.clone(), end),
            Self { claim, grant, health, order },
        )
    }

    pub async fn run(self) {
        let Self { claim, mut grant, health, mut order } = self;
        let broken = binding_broken(grant.binding.clone(), grant.period());
        let watch_over = async {
            let loss = tokio::select! {
                loss = keep_alive(claim, &mut grant, &health) => loss,
                () = broken => Loss::Disconnected,
            };
            warn!(%loss, "lease lost");
            health.send_modify(|health| health.loss = health.loss.take().or(Some(loss)));
            // The holder may still be at work, so what is left of the lease stays until it lets go.
            pending().await
        };
        // This drops a refresh in flight, so that its refusal can't pass for a loss.
        let order = tokio::select! {
            biased;
            order = &mut order => order.ok(),
            never = watch_over => never,
        };

        let linger = order.as_ref().map_or(Duration::ZERO, |order| order.linger);
        let outcome = release(claim, &grant, linger).await;
        match &outcome {
            Ok(()) => debug!("released"),
            Err(Error::Lost(loss)) => debug!(%loss, "nothing to release"),
            Err(error) => warn!(%error, "release failed"),
        }
        if let Some(order) = order {
            drop(order.report.send(outcome));
        }
    }
}

async fn keep_alive(claim: &Claim, grant: &mut Grant, health: &watch::Sender<Health>) -> Loss {
    loop {
        let deadline = grant.deadline();
        let refreshed = tokio::select! {
            biased;
            () = reach(deadline) => Err(Loss::Deadline),
            refreshed = next_refresh(claim, grant) => refreshed,
        };
        if let Err(loss) = refreshed {
            return loss;
        }
        if !health.send_if_modified(|health| health.extend(grant.deadline())) {
            return Loss::Deadline;
        }
        trace!("refreshed");
    }
}

async fn reach(deadline: Option<std::time::Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline.into()).await,
        None => pending().await,
    }
}

async fn next_refresh(claim: &Claim, grant: &mut Grant) -> Result<(), Loss> {
    sleep_until(grant.since + grant.period()).await;
    let mut backoff = Backoff::up_to(grant.period() / 4);
    loop {
        match grant.refresh(claim).await {
            Ok(true) => return Ok(()),
            Ok(false) => return Err(Loss::Ended),
            Err(error) if error.is_transient() => warn!(%error, "refresh failed; retrying"),
            Err(error) => return Err(Loss::Failed(error.into())),
        }
        sleep(backoff.next_pause()).await;
    }
}

async fn binding_broken(binding: Option<Binding>, period: Duration) {
    let Some(Binding { connection, mut closed }) = binding else { return pending().await };
    // Traffic keeps the server's `timeout` from closing the connection as idle.
    let keep_busy = async {
        loop {
            sleep(period.min(Duration::from_secs(1))).await;
            drop(connection.call(&cmd("PING")).await);
        }
    };
    tokio::select! {
        _ = closed.wait_for(|&closed| closed) => {}
        () = keep_busy => {}
    }
}

/// Releases the lease, or leaves it to lapse after `linger`.
async fn release(claim: &Claim, grant: &Grant, linger: Duration) -> Result<()> {
    let command = if linger.is_zero() {
        // Without the token it also ends a grant that a delayed copy of our acquire has won.
        claim.release_command(Some(grant.token).filter(|_| !claim.owner_is_unique))
    } else {
        claim.refresh_command(grant.token, Some(linger))
    };
    let may_have_worked = AtomicBool::new(false);
    let attempt = || async {
        claim.target.call(&command).await.inspect_err(|error| {
            may_have_worked.fetch_or(error.outcome_is_unknown(), Relaxed);
        })
    };
    let reply = retry::for_up_to(RETRY_WINDOW, attempt).await?;
    // A retry finds nothing if the attempt before it worked and only its reply was lost.
    let was_gone = matches!(reply, Value::Nil | Value::Int(0)) && !may_have_worked.into_inner();
    if was_gone { Err(Error::Lost(Loss::Ended)) } else { Ok(()) }
}
