//! What the clients were told, on one true clock.

use std::collections::{BTreeMap, BTreeSet};

use super::world::{MS, TTL_MS};

#[derive(Clone, Copy, Debug)]
pub enum Answer {
    /// A grant or a refresh of the ordinary lease.
    Ordinary {
        holder: usize,
    },
    Long {
        mutex: usize,
    },
}

#[derive(Debug, Default)]
pub struct History {
    /// Until when each holder of the ordinary lease counts on it.
    holds_until_us: BTreeMap<usize, i64>,
    last_holder: usize,
    pub long_leases: BTreeSet<usize>,
    /// The first answer that gave a mutex a second holder, and its time.
    pub overlap: Option<(Answer, i64)>,
    pub service: Service,
}

/// How well the clients were served.
#[derive(Clone, Copy, Debug, Default)]
pub struct Service {
    /// The time before this is not held against the module.
    pub counts_from_us: i64,
    /// When a server was last ready to grant.
    pub open_at_us: i64,
    pub longest_pause_us: i64,
    /// From a long grant that was held back to the next that was answered.
    pub longest_wait_us: i64,
    pub failed_refreshes: usize,
    /// From the first promotion, or the start of a server without replicas, until that was ready to grant.
    pub resumed_after_us: Option<i64>,
}

impl History {
    pub fn new_holder(&mut self) -> usize {
        self.last_holder += 1;
        self.last_holder
    }

    pub fn answer(&mut self, answer: Answer, sent_us: i64, now_us: i64) {
        let overlaps = match answer {
            Answer::Ordinary { holder } => {
                let until_us = self.holds_until_us.entry(holder).or_default();
                *until_us = (*until_us).max(sent_us + (TTL_MS - 1) * MS);
                self.holds_until_us.retain(|_, until_us| *until_us > now_us);
                self.holds_until_us.len() > 1
            }
            Answer::Long { mutex } => !self.long_leases.insert(mutex),
        };
        self.overlap = self.overlap.or(overlaps.then_some((answer, now_us)));
    }
}

impl Service {
    pub fn is_open(&mut self, now_us: i64) {
        let since_us = std::mem::replace(&mut self.open_at_us, now_us).max(self.counts_from_us);
        self.longest_pause_us = self.longest_pause_us.max(now_us - since_us);
    }

    pub fn has_held_back(&mut self, sent_us: i64, now_us: i64) {
        self.longest_wait_us = self.longest_wait_us.max(now_us - sent_us.max(self.counts_from_us));
    }
}
