//! What keeps a window's count through a fault: a grace period for a short one, checkpoints for a long one.

use std::collections::BTreeSet;
use std::mem::take;

use super::Node;
use crate::calls::Stage;
use crate::lease_index::Progress;
use crate::ledger::Ledger;
use crate::{Grant, Grants, Name, Now, Store};

/// A summary gives its windows' end in whole seconds, and a name is noted only when that moves.
const NOTED_EVERY_MS: i64 = 1_000;

/// The names that have had a window within the last grace period, by their digests. When a hash is evicted,
/// nothing else shows that it had one.
#[derive(Default)]
pub(super) struct WindowedNames {
    newer: BTreeSet<u64>,
    older: BTreeSet<u64>,
    newer_since_us: i64,
}

impl WindowedNames {
    pub fn contains(&self, name: &Name) -> bool {
        [&self.newer, &self.older]
            .iter()
            .any(|names| !names.is_empty() && names.contains(&name.digest()))
    }

    pub fn add(&mut self, name: &Name) {
        self.newer.insert(name.digest());
    }

    pub fn forget_old(&mut self, grace_ms: i64, now: Now) {
        if now.ms_since(self.newer_since_us) > grace_ms + NOTED_EVERY_MS {
            self.older = take(&mut self.newer);
            self.newer_since_us = now.steady_us;
        }
    }
}

impl Node {
    /// After a transaction that may have written windows.
    pub(super) fn follow_windows(&mut self, name: &Name, ledger: &Ledger<impl Store>) {
        if ledger.windows_last_longer {
            self.windowed.add(name);
        }
        for (group, open) in &ledger.windows {
            if let Some(event) = open.event
                && let id = (name, group.as_ref())
                && self.leases.follow_window(id, &open.window, event, self.now, &mut self.journal)
            {
                self.journal.hurry();
                self.pace.replicas_needed_us = self.now.steady_us;
                self.pace.has_new_checkpoint = true;
                self.leases.expire_one(self.now, &mut self.journal);
            }
        }
    }

    /// Whether these grants may be answered only once they are confirmed.
    #[inline]
    pub(super) fn must_confirm(&mut self, grants: &Grants) -> bool {
        let ordinary_ms = self.ordinary_ms();
        grants.parts.iter().any(|grant| match grant.counted {
            None => grant.ttl.exceeds(ordinary_ms),
            Some(_) => self.leases.has_windows() && !self.is_within_allowances(grant),
        })
    }

    fn is_within_allowances(&mut self, grant: &Grant) -> bool {
        let reached =
            Progress { mark: self.reached(Stage::Synced), at_us: self.reached(Stage::Replicated) };
        let group = grant.counted.as_ref().and_then(|(_, group)| group.as_ref());
        let mut windows = [None].into_iter().chain(group.map(Some));
        windows.all(|group| self.leases.covers(&grant.name, group, reached, self.now))
    }
}
