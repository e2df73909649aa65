//! Keeps a permit's leases alive, from their grant to their release or the loss of one.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::join_all;
use redis::{Cmd, Value};
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{debug, warn};

use crate::claim::Claim;
use crate::error::{Error, Loss, Result};
use crate::grant::Grant;
use crate::network::Ticket;
use crate::permit::{Health, Permit, RefreshOrder, ReleaseOrder};
use crate::retry::{self, RETRY_WINDOW};
use crate::share::Share;
use crate::target::Target;
use crate::upkeep::Upkeep;

pub struct Heartbeat<'a> {
    claim: &'a Claim,
    /// Without those of rate limiters, which need nothing more.
    grants: Vec<Grant>,
    ticket: Ticket,
    /// Whether an earlier attempt at the acquire may still reach the server.
    has_stray_attempt: bool,
    health: watch::Sender<Health>,
    refreshes: mpsc::UnboundedReceiver<RefreshOrder>,
    /// Closed without a word when the permit is dropped.
    order: oneshot::Receiver<ReleaseOrder>,
}

impl<'a> Heartbeat<'a> {
    pub fn start(
        claim: &'a Claim,
        mut grants: Vec<Grant>,
        ticket: Ticket,
        has_stray_attempt: bool,
    ) -> (Permit, Self) {
        let shares = grants.iter().map(|grant| grant.share.clone()).collect();
        grants.retain(|grant| !grant.share.is_rate());
        let deadlines = grants.iter().map(Grant::deadline).collect();
        let health = watch::Sender::new(Health { deadlines, loss: None, is_released: false });
        let ((refresh, refreshes), (end, order)) = (mpsc::unbounded_channel(), oneshot::channel());
        (
            Permit::new(claim.owner.clone(), shares, health.clone(), refresh, end),
            Self { claim, grants, ticket, has_stray_attempt, health, refreshes, order },
        )
    }

    pub async fn run(self) {
        let Self { claim, grants, mut ticket, has_stray_attempt, health, refreshes, mut order } =
            self;
        let shares = Vec::from_iter(grants.iter().map(|grant| grant.share.clone()));
        // Once the inbox has closed, only a refresh can tell that the lease is over.
        let notice = async {
            let loss = ticket
                .notice(|name, token| {
                    shares.iter().any(|share| {
                        share.name() == name && token.is_none_or(|token| token == share.token())
                    })
                })
                .await;
            loss.or((claim.bind && !ticket.closed_by_demotion()).then_some(Loss::Disconnected))
        };
        let upkeep = Upkeep { claim, grants: &grants, health: &health };
        let watch_over = async {
            let loss = tokio::select! {
                biased;
                Some(loss) = notice => loss,
                loss = upkeep.run(refreshes) => loss,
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

        health.send_modify(|health| health.is_released = true);

        let command = |share: &Share| match order.as_ref().map(|order| order.linger) {
            Some(linger) if !linger.is_zero() && !claim.bind => share.refresh_command(Some(linger)),
            // Without the token it also ends a grant that the stray attempt has won.
            _ if has_stray_attempt && claim.owner_is_unique => {
                share.target().eviction(&claim.owner)
            }
            _ => share.release_command(),
        };
        let releases = shares.iter().map(|share| release(share.target(), command(share)));
        let errors = join_all(releases).await.into_iter().filter_map(Result::err);
        // Any other error says that the work was covered.
        let outcome =
            errors.max_by_key(|error| matches!(error, Error::Lost(_))).map_or(Ok(()), Err);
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

async fn release(target: &Target, command: Cmd) -> Result<()> {
    let may_have_worked = AtomicBool::new(false);
    let attempt = || async {
        target.send_upkeep(&command).await.inspect_err(|error| {
            may_have_worked.fetch_or(error.may_have_worked(), Relaxed);
        })
    };
    let reply = retry::for_up_to(RETRY_WINDOW, attempt).await?;
    // A retry finds nothing if the attempt before it worked and only its reply was lost.
    let was_gone = matches!(reply, Value::Nil | Value::Int(0)) && !may_have_worked.into_inner();
    if was_gone { Err(Error::Lost(Loss::Ended)) } else { Ok(()) }
}
