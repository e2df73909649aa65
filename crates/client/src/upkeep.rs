//! Refreshes a permit's leases, on schedule and when the holder asks, until one is lost.

use std::future::pending;
use std::time::Instant;

use futures_util::future::{select_all, try_join_all};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, sleep_until};
use tracing::{trace, warn};

use crate::claim::Claim;
use crate::error::{Error, Loss, Result};
use crate::grant::Grant;
use crate::permit::{Health, RefreshOrder};
use crate::retry::{self, Backoff, RETRY_WINDOW};

pub struct Upkeep<'a> {
    pub claim: &'a Claim,
    /// In the order of the health's deadlines.
    pub grants: &'a [Grant],
    pub health: &'a watch::Sender<Health>,
}

impl Upkeep<'_> {
    pub async fn run(&self, orders: mpsc::UnboundedReceiver<RefreshOrder>) -> Loss {
        tokio::select! {
            biased;
            loss = self.keep_all_alive() => loss,
            loss = self.serve(orders) => loss,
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

    async fn keep_all_alive(&self) -> Loss {
        if self.grants.is_empty() {
            return pending().await;
        }
        select_all((0..self.grants.len()).map(|lease| Box::pin(self.keep_alive(lease)))).await.0
    }

    async fn keep_alive(&self, lease: usize) -> Loss {
        let mut grant = self.grants[lease].clone();
        loop {
            // This comes before the lease's deadline, which so needs no timer until then.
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
        if !grant.refresh(grant.patience()).await? {
            return Err(Error::Lost(Loss::Ended));
        }
        let mut is_held = false;
        // Those who wait for a loss needn't wake.
        self.health.send_if_modified(|health| {
            is_held = health.extend(lease, grant.deadline());
            false
        });
        trace!("refreshed");
        if is_held { Ok(()) } else { Err(Error::Lost(Loss::Deadline)) }
    }

    /// An order that ends in a loss gets no report: its caller hears of the loss itself.
    async fn serve(&self, mut orders: mpsc::UnboundedReceiver<RefreshOrder>) -> Loss {
        while let Some(order) = orders.recv().await {
            let outcome =
                match retry::for_up_to(RETRY_WINDOW, || Box::pin(self.refresh_all())).await {
                    Err(error) => match loss_from(&error) {
                        Some(loss) => return loss,
                        None => Err(error),
                    },
                    Ok(()) if order.renew => {
                        retry::for_up_to(RETRY_WINDOW, || Box::pin(self.renew())).await
                    }
                    Ok(()) => Ok(()),
                };
            if let Err(Error::Lost(loss)) = outcome {
                return loss;
            }
            drop(order.report.send(outcome));
        }
        pending().await
    }

    async fn refresh_all(&self) -> Result<()> {
        let refresh =
            async |lease: usize| self.refresh(lease, &mut self.grants[lease].clone()).await;
        try_join_all((0..self.grants.len()).map(refresh)).await.map(drop)
    }

    async fn renew(&self) -> Result<()> {
        match (self.grants, &self.claim.parts[..]) {
            ([grant], [_]) if !self.claim.bind => grant.share.renew(self.claim).await,
            _ => {
                Err(Error::Invalid("only an unbound lease of one semaphore can be renewed".into()))
            }
        }
    }
}

/// None if the refresh is worth another try.
fn loss_from(error: &Error) -> Option<Loss> {
    match error {
        Error::Lost(loss) => Some(loss.clone()),
        _ if error.is_transient() => None,
        _ => Some(Loss::Failed(error.clone().into())),
    }
}
