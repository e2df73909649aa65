//! A granted lease, from its grant until JavaScript has no more use for it.

use std::mem;
use std::time::Instant;

use redis_semaphore_client::{Loss, Permit, Share};

pub struct Held {
    /// None once it has been released.
    pub permit: Option<Permit>,
    /// Only then are the shares kept here, so that a rate's can be settled afterwards.
    released_shares: Vec<Share>,
}

impl Held {
    pub fn new(permit: Permit) -> Self {
        Self { permit: Some(permit), released_shares: Vec::new() }
    }

    pub fn shares(&self) -> &[Share] {
        self.permit.as_ref().map_or(&self.released_shares, Permit::shares)
    }

    pub fn has_rate(&self) -> bool {
        self.shares().iter().any(Share::is_rate)
    }

    pub fn take(&mut self) -> Option<Permit> {
        if self.has_rate() {
            self.released_shares = self.shares().to_vec();
        }
        self.permit.take()
    }

    pub fn time_left_ms(&self) -> f64 {
        let until = |deadline: Instant| {
            deadline.saturating_duration_since(Instant::now()).as_millis() as f64
        };
        match self
            .permit
            .as_ref()
            .filter(|permit| matches!(permit.loss(), None | Some(Loss::Revoked)))
        {
            Some(permit) => permit.deadline().map_or(f64::INFINITY, until),
            None => 0.0,
        }
    }
}

/// For a thread that ends without having released. A persistent lease is meant to outlast that.
impl Drop for Held {
    fn drop(&mut self) {
        let is_persistent = |permit: &mut Permit| {
            permit.deadline().is_none() && !permit.shares().iter().all(Share::is_rate)
        };
        mem::forget(self.permit.take_if(is_persistent));
    }
}
