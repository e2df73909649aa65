use std::future::ready;
use std::mem;
use std::time::{Duration, Instant};

use napi_derive::napi;
use redis_semaphore_client as core;

use crate::failure::Failure;
use crate::task::TaskId;

#[napi]
pub struct Permit {
    owner: String,
    held: Option<core::Permit>,
    /// After the release only rates' shares are left, for refunds. Each keeps the connections open.
    shares: Vec<Option<core::Share>>,
    rates: Vec<bool>,
}

impl Permit {
    /// `rates` says of each name whether it is a rate limiter's.
    pub fn new(permit: core::Permit, rates: Vec<bool>) -> Self {
        Self {
            owner: permit.owner().to_string(),
            shares: permit.shares().iter().cloned().map(Some).collect(),
            held: rates.contains(&false).then_some(permit),
            rates,
        }
    }
}

#[napi]
impl Permit {
    #[napi]
    pub fn owner(&self) -> &str {
        &self.owner
    }

    #[napi]
    pub fn needs_release(&self) -> bool {
        self.held.is_some()
    }

    #[napi]
    pub fn token(&self, share: u32) -> f64 {
        self.share(share).map_or(0, core::Share::token) as f64
    }

    #[napi]
    pub fn slots(&self, share: u32) -> Option<Vec<f64>> {
        let slots = self.share(share)?.slots();
        (!slots.is_empty()).then(|| slots.iter().map(|&slot| slot as f64).collect())
    }

    #[napi]
    pub fn loss(&self) -> Option<Failure> {
        self.held.as_ref()?.loss().map(Into::into)
    }

    /// Fails when the lease is lost, and never ends otherwise. There is none if nothing is held.
    #[napi]
    pub fn lost(&self) -> Option<TaskId> {
        let lost = self.held.as_ref()?.lost();
        Some(TaskId::of::<()>(async { Err(lost.await.into()) }))
    }

    #[napi]
    pub fn time_left(&self) -> f64 {
        let Some(permit) = &self.held else { return 0.0 };
        let until = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        match permit.loss() {
            None | Some(core::Loss::Revoked) => {
                permit.deadline().map_or(f64::INFINITY, |end| until(end).as_millis() as f64)
            }
            Some(_) => 0.0,
        }
    }

    #[napi]
    pub fn permits(&self, share: u32) -> f64 {
        self.share(share).map_or(0, core::Share::permits) as f64
    }

    #[napi]
    pub fn resize(&self, share: u32, permits: i64) -> TaskId {
        self.change(share, |share| share.resize(permits as u64))
    }

    #[napi]
    pub fn refund(&self, share: u32, permits: i64) -> TaskId {
        self.change(share, |share| share.refund(permits as u64))
    }

    #[napi]
    pub fn release(&mut self, after_ms: i64) -> TaskId {
        for (share, is_rate) in self.shares.iter_mut().zip(&self.rates) {
            share.take_if(|_| !is_rate);
        }
        match self.held.take() {
            Some(held) => {
                TaskId::map(held.release_after(Duration::from_millis(after_ms as u64)), drop)
            }
            None => TaskId::of(ready(Ok(()))),
        }
    }

    /// For a thread that ends without having released. A persistent lease is meant to outlast that.
    #[napi]
    pub fn abandon(&mut self) {
        mem::forget(self.held.take().filter(|permit| permit.deadline().is_none()));
    }

    fn share(&self, index: u32) -> Option<&core::Share> {
        self.shares.get(index as usize)?.as_ref()
    }

    fn change(
        &self,
        share: u32,
        change: impl FnOnce(&core::Share) -> core::Call<core::Result<u64>>,
    ) -> TaskId {
        match self.share(share) {
            Some(share) => TaskId::map(change(share), |held| held as f64),
            None => {
                let released = core::Error::Invalid("the lease has been released".into());
                TaskId::of::<()>(ready(Err(released.into())))
            }
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.abandon();
    }
}
