//! Keeps a permit's leases alive, from their grant to their release or the loss of one.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::{join_all, select_all, try_join_all};
use redis::{Cmd, Value};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, sleep_until};
use tracing::{debug, trace, warn};

use crate::error::{Error, Loss, Result};
use crate::grant::Grant;
use crate::network::Subscription;
use crate::permit::{Health, Permit, RefreshRequest, ReleaseRequest};
use crate::retry::{self, Backoff, RETRY_WINDOW};
use crate::share::Share;
use crate::spec::AcquireSpec;
use crate::target::Target;

/// How long the release of a persistent lease is retried.
const LONGEST_RELEASE: Duration = Duration::from_secs(3600);

/// The background half of a permit. It runs [`KeepAlive`] until the holder lets go, and then
/// releases the leases.
pub struct Heartbeat<'a> {
    spec: &'a AcquireSpec,
    /// The leases to keep alive. Those of rate limiters are left out, since they are never
    /// refreshed or released.
    grants: Vec<Grant>,
    subscription: Subscription,
    /// Whether an earlier attempt at the acquire may still reach the server.
    has_stray_attempt: bool,
    health: watch::Sender<Health>,
    refreshes: mpsc::UnboundedReceiver<RefreshRequest>,
    /// The holder's request for the release. It closes without a message if the permit is dropped.
    release_request: oneshot::Receiver<ReleaseRequest>,
}

impl<'a> Heartbeat<'a> {
    pub fn start(
        spec: &'a AcquireSpec,
        mut grants: Vec<Grant>,
        subscription: Subscription,
        has_stray_attempt: bool,
    ) -> (Permit, Self) {
        let shares = grants.iter().map(|grant| grant.share.clone()).collect();
        grants.retain(|grant| !grant.share.is_rate());
        let deadlines = grants.iter().map(Grant::deadline).collect();
        let health = watch::Sender::new(Health { deadlines, loss: None, is_released: false });
        let ((refresh, refreshes), (end, release_request)) =
            (mpsc::unbounded_channel(), oneshot::channel());
        (
            Permit::new(spec.owner.clone(), shares, health.clone(), refresh, end),
            Self {
                spec,
                grants,
                subscription,
                has_stray_attempt,
                health,
                refreshes,
                release_request,
            },
        )
    }

    pub async fn run(self) {
        let Self {
            spec,
            grants,
            mut subscription,
            has_stray_attempt,
            health,
            refreshes,
            mut release_request,
        } = self;
        let shares = Vec::from_iter(grants.iter().map(|grant| grant.share.clone()));
        // A notice from the inbox tells of a loss at once. If the inbox closes, a bound lease ends
        // with it, and of any other only a refresh can tell that it is over.
        let notice = async {
            let loss = subscription
                .notice(|name, token| {
                    shares.iter().any(|share| {
                        share.name() == name && token.is_none_or(|token| token == share.token())
                    })
                })
                .await;
            loss.or((spec.bind && !subscription.closed_by_demotion()).then_some(Loss::Disconnected))
        };
        let keep_alive = KeepAlive { spec, grants: &grants, health: &health };
        let watch_for_loss = async {
            let loss = tokio::select! {
                biased;
                Some(loss) = notice => loss,
                loss = keep_alive.run(refreshes) => loss,
            };
            warn!(%loss, "lease lost");
            health.send_modify(|health| health.loss = health.loss.take().or(Some(loss)));
            // The holder may still be at work, so what is left of the lease stays until it lets go.
            pending().await
        };
        // A release cancels any refresh in flight. The server would refuse that refresh, and the
        // refusal must not be taken for a loss.
        let request = tokio::select! {
            biased;
            request = &mut release_request => request.ok(),
            never = watch_for_loss => never,
        };

        health.send_modify(|health| health.is_released = true);

        let linger = request.as_ref().map(|request| request.linger);
        let command = |share: &Share| match linger {
            Some(linger) if !linger.is_zero() && !spec.bind => share.refresh_command(Some(linger)),
            // A release without a token also ends any grant that the stray attempt has won.
            _ if has_stray_attempt && spec.owner_is_unique => share.target().eviction(&spec.owner),
            _ => share.release_command(),
        };
        let releases = shares.iter().map(|share| release(share.target(), command(share)));
        let outcomes = join_all(releases).await;
        let errors = outcomes.iter().filter_map(|outcome| outcome.clone().err());
        // A loss is reported before any other error, because every other error tells the caller
        // that its work was covered.
        let outcome =
            errors.max_by_key(|error| matches!(error, Error::Lost(_))).map_or(Ok(()), Err);
        match &outcome {
            Ok(()) => debug!("released"),
            Err(Error::Lost(loss)) => debug!(%loss, "nothing to release"),
            Err(error) => warn!(%error, "release failed"),
        }
        if let Some(request) = request {
            drop(request.report.send(outcome));
        }

        // A failover takes longer than the holder should wait, and its permit shouldn't wait for the TTL.
        let mut retries = Vec::new();
        for (share, outcome) in shares.iter().zip(outcomes) {
            if outcome.is_err_and(|error| error.is_transient()) {
                retries.push(keep_releasing(share, command(share)));
            }
        }
        join_all(retries).await;
    }
}

async fn keep_releasing(share: &Share, command: Cmd) {
    let window = share.ttl().unwrap_or(LONGEST_RELEASE);
    if retry::for_up_to(window, || share.target().update_lease(&command)).await.is_ok() {
        debug!("released after all");
    }
}

async fn release(target: &Target, command: Cmd) -> Result<()> {
    let may_have_worked = AtomicBool::new(false);
    let attempt = || async {
        target.update_lease(&command).await.inspect_err(|error| {
            may_have_worked.fetch_or(error.may_have_worked(), Relaxed);
        })
    };
    let reply = retry::for_up_to(RETRY_WINDOW, attempt).await?;
    // A retry finds nothing if the attempt before it worked and only its reply was lost.
    let was_gone = matches!(reply, Value::Nil | Value::Int(0)) && !may_have_worked.into_inner();
    if was_gone { Err(Error::Lost(Loss::Ended)) } else { Ok(()) }
}

/// Refreshes a permit's leases, on schedule and when the holder asks, until one is lost.
struct KeepAlive<'a> {
    spec: &'a AcquireSpec,
    /// The leases, in the same order as `Health::deadlines`.
    grants: &'a [Grant],
    health: &'a watch::Sender<Health>,
}

impl KeepAlive<'_> {
    async fn run(&self, requests: mpsc::UnboundedReceiver<RefreshRequest>) -> Loss {
        tokio::select! {
            biased;
            loss = self.refresh_all_on_schedule() => loss,
            loss = self.serve(requests) => loss,
        }
    }

    async fn reach_deadline(&self) {
        loop {
            let deadline = self.health.borrow().deadline();
            match deadline {
                Some(deadline) if deadline <= Instant::now() => return,
                Some(deadline) => sleep_until(deadline.into()).await,
                None => pending().await,
            }
        }
    }

    async fn refresh_all_on_schedule(&self) -> Loss {
        if self.grants.is_empty() {
            return pending().await;
        }
        select_all((0..self.grants.len()).map(|lease| Box::pin(self.refresh_on_schedule(lease))))
            .await
            .0
    }

    async fn refresh_on_schedule(&self, lease: usize) -> Loss {
        let mut grant = self.grants[lease].clone();
        loop {
            // A refresh is always due before the lease's deadline, so the deadline needs no timer
            // until the refresh begins.
            sleep_until(grant.due()).await;
            tokio::select! {
                biased;
                () = self.reach_deadline() => return Loss::Deadline,
                // Boxed, because most leases end before their first refresh.
                loss = Box::pin(self.refresh_with_retries(lease, &mut grant)) => {
                    if let Some(loss) = loss {
                        return loss;
                    }
                }
            }
        }
    }

    async fn refresh_with_retries(&self, lease: usize, grant: &mut Grant) -> Option<Loss> {
        let mut backoff = Backoff::up_to(grant.longest_pause());
        while let Err(error) = self.refresh(lease, grant).await {
            match loss_from(&error) {
                Some(loss) => return Some(loss),
                None => warn!(%error, "refresh failed; retrying"),
            }
            sleep(backoff.next_pause()).await;
        }
        None
    }

    /// Tries once.
    async fn refresh(&self, lease: usize, grant: &mut Grant) -> Result<()> {
        if !grant.refresh(grant.refresh_timeout()).await? {
            return Err(Error::Lost(Loss::Ended));
        }
        let mut is_held = false;
        // Returning false wakes no subscriber: they wait for a loss, and this is none.
        self.health.send_if_modified(|health| {
            is_held = health.extend(lease, grant.deadline());
            false
        });
        trace!("refreshed");
        if is_held { Ok(()) } else { Err(Error::Lost(Loss::Deadline)) }
    }

    /// Serves the holder's requests for a refresh. A request that ends in a loss gets no report,
    /// because its caller learns of the loss from `Health`.
    async fn serve(&self, mut requests: mpsc::UnboundedReceiver<RefreshRequest>) -> Loss {
        while let Some(request) = requests.recv().await {
            let outcome =
                match retry::for_up_to(RETRY_WINDOW, || Box::pin(self.refresh_all())).await {
                    Err(error) => match loss_from(&error) {
                        Some(loss) => return loss,
                        None => Err(error),
                    },
                    Ok(()) if request.renew => {
                        retry::for_up_to(RETRY_WINDOW, || Box::pin(self.renew())).await
                    }
                    Ok(()) => Ok(()),
                };
            if let Err(Error::Lost(loss)) = outcome {
                return loss;
            }
            drop(request.report.send(outcome));
        }
        pending().await
    }

    async fn refresh_all(&self) -> Result<()> {
        let refresh =
            async |lease: usize| self.refresh(lease, &mut self.grants[lease].clone()).await;
        try_join_all((0..self.grants.len()).map(refresh)).await.map(drop)
    }

    async fn renew(&self) -> Result<()> {
        match (self.grants, &self.spec.parts[..]) {
            ([grant], [_]) if !self.spec.bind => grant.share.renew(self.spec).await,
            _ => {
                Err(Error::Invalid("only an unbound lease of one semaphore can be renewed".into()))
            }
        }
    }
}

/// Returns the loss that a refresh's error means, or none if the refresh is worth another try.
fn loss_from(error: &Error) -> Option<Loss> {
    match error {
        Error::Lost(loss) => Some(loss.clone()),
        _ if error.is_transient() => None,
        _ => Some(Loss::Failed(error.clone().into())),
    }
}
