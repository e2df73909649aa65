//! Keeps a lease alive, from its grant to its release or its loss.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use redis::{Cmd, Value};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, sleep_until};
use tracing::{debug, trace, warn};

use crate::claim::Claim;
use crate::error::{Error, Loss, Result};
use crate::grant::Grant;
use crate::network::Ticket;
use crate::permit::{Health, Permit, ReleaseOrder};
use crate::retry::{self, Backoff, RETRY_WINDOW};

pub struct Heartbeat<'a> {
    claim: &'a Claim,
    grant: Grant,
    ticket: Ticket,
    /// Whether an earlier attempt at the acquire may still reach the server.
    has_stray_attempt: bool,
    health: watch::Sender<Health>,
    /// Closed without a word when the permit is dropped.
    order: oneshot::Receiver<ReleaseOrder>,
}

impl<'a> Heartbeat<'a> {
    pub fn start(
        claim: &'a Claim,
        grant: Grant,
        ticket: Ticket,
        has_stray_attempt: bool,
    ) -> (Permit, Self) {
        let health = watch::Sender::new(Health { deadline: grant.deadline(), loss: None });
        let (end, order) = oneshot::channel();
        (
            Permit::new(claim.owner.clone(), &grant, health.clone(), end),
            Self { claim, grant, ticket, has_stray_attempt, health, order },
        )
    }

    pub async fn run(self) {
        let Self { claim, mut grant, mut ticket, has_stray_attempt, health, mut order } = self;
        let token = grant.token;
        // Once the inbox has closed, only a refresh can tell that the lease is over.
        let notice = async {
            let loss = ticket.notice(token).await;
            loss.or((claim.bind && !ticket.closed_by_demotion()).then_some(Loss::Disconnected))
        };
        let watch_over = async {
            let loss = tokio::select! {
                biased;
                Some(loss) = notice => loss,
                loss = keep_alive(claim, &mut grant, &health) => loss,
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

        let command = match order.as_ref().map(|order| order.linger) {
            Some(linger) if !linger.is_zero() && !claim.bind => {
                claim.refresh_command(token, Some(linger))
            }
            // Without the token it also ends a grant that the stray attempt has won.
            _ if has_stray_attempt && claim.owner_is_unique => claim.release_command(None),
            _ => claim.release_command(Some(token)),
        };
        let outcome = release(claim, &command).await;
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
        match grant.refresh(claim, grant.patience()).await {
            Ok(true) => return Ok(()),
            Ok(false) => return Err(Loss::Ended),
            Err(error) if error.is_transient() => warn!(%error, "refresh failed; retrying"),
            Err(error) => return Err(Loss::Failed(error.into())),
        }
        sleep(backoff.next_pause()).await;
    }
}

async fn release(claim: &Claim, command: &Cmd) -> Result<()> {
    let may_have_worked = AtomicBool::new(false);
    let attempt = || async {
        claim.target.send_release(command).await.inspect_err(|error| {
            // A release that the replicas didn't confirm has been made all the same.
            let is_unconfirmed = error.code() == Some("TRYAGAIN");
            may_have_worked.fetch_or(error.outcome_is_unknown() || is_unconfirmed, Relaxed);
        })
    };
    let reply = retry::for_up_to(RETRY_WINDOW, attempt).await?;
    // A retry finds nothing if the attempt before it worked and only its reply was lost.
    let was_gone = matches!(reply, Value::Nil | Value::Int(0)) && !may_have_worked.into_inner();
    if was_gone { Err(Error::Lost(Loss::Ended)) } else { Ok(()) }
}
