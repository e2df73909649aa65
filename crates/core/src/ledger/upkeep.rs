//! Purges lapsed leases, and follows what other programs did to the owners.

use super::Ledger;
use crate::{Key, Owners, Record, Store, Summary, UnixMs};

/// The most leases that one operation purges, copies or hands off, so that none stalls the server.
pub const BATCH: usize = 256;

/// Up to this many weighted leases are compared with their records every time, since a removal
/// and an addition can cancel out in the balance.
const ALWAYS_COMPARED: i64 = 16;

impl<S: Store> Ledger<'_, S> {
    /// Makes the totals true, before an operation relies on them.
    pub fn tidy(&mut self) {
        self.follow_other_programs();
        self.purge(BATCH);
    }

    pub fn follow_other_programs(&mut self) {
        if self.may_have_drifted() {
            self.reconcile();
        }
        self.is_tidy = true;
    }

    /// Whether the records may no longer match the owners.
    pub fn may_have_drifted(&mut self) -> bool {
        self.stored_summary.is_some()
            && (self.balance() != self.summary.balance
                || self.summary.has_weights_or_slots()
                    && (self.store.owner_count() <= ALWAYS_COMPARED
                        || self.readable_token() != self.summary.token_seen))
    }

    fn balance(&self) -> i64 {
        self.store.field_count() - self.store.owner_count()
    }

    /// Drops the records of owners that are gone.
    fn reconcile(&mut self) {
        let (owners, fields) = (self.store.owner_count(), self.store.field_count());
        let mostly_orphans = fields > 2 * owners + BATCH as i64;
        if (owners == 0 && fields > 1) || (mostly_orphans && owners <= BATCH as i64) {
            return self.keep_only_live();
        }
        // A plain record costs only memory, so among many they wait until a scan pays for itself.
        if !self.summary.has_weights_or_slots() && fields > BATCH as i64 && !mostly_orphans {
            return;
        }
        let (mut extra_permits, mut slots_taken) = (0_i64, 0);
        for (owner, record) in self.store.records() {
            if self.store.expiry(&owner).is_some() {
                extra_permits = extra_permits.saturating_add(record.permits - 1);
                slots_taken += i64::from(record.slot.is_some());
            } else {
                self.count_out(&record);
                self.store.remove_record(&owner);
                self.deadlines.refit();
            }
        }
        self.summary =
            Summary { extra_permits, slots_taken, balance: self.balance(), ..self.summary };
    }

    /// Removes up to `most` lapsed leases, or all of them if that many or fewer are live.
    pub fn purge(&mut self, most: usize) {
        let now = self.now.unix_ms();
        let lapsed = self.store.owners(Owners::Lapsed(now), BATCH);
        self.backlog = 0;
        if lapsed.len() < BATCH {
            return lapsed.iter().for_each(|(owner, _)| self.expire(owner));
        }
        let live = self.store.live_count(now);
        let to_remove = most.min((self.store.owner_count() - live).max(0) as usize);
        if live as usize <= to_remove {
            return self.keep_only_live();
        }
        self.store
            .owners(Owners::Lapsed(now), most)
            .iter()
            .for_each(|(owner, _)| self.expire(owner));
        self.backlog = (self.store.owner_count() - live).max(0);
    }

    /// Copying a few survivors into new keys is quicker than removing the rest one by one.
    fn keep_only_live(&mut self) {
        let live = self.store.owners(Owners::Live(self.now.unix_ms()), usize::MAX);
        let survivors: Vec<_> = live
            .into_iter()
            .map(|(owner, expires_at)| {
                let record = self.store.record(&owner);
                (owner, expires_at, record)
            })
            .collect();
        self.tally.expired += self.store.owner_count() - survivors.len() as i64;
        self.rebuild(&survivors);
    }

    pub(super) fn rebuild(&mut self, survivors: &[(Vec<u8>, UnixMs, Record)]) {
        let only_the_limit = self.summary.set_limit.is_some() && self.store.field_count() == 1;
        if !only_the_limit {
            self.store.delete(Key::Details);
            self.stored_summary = None;
        }
        self.store.delete(Key::Owners);
        self.summary = Summary { balance: 1, extra_permits: 0, slots_taken: 0, ..self.summary };
        (self.backlog, self.is_tidy) = (0, true);
        for (owner, expires_at, record) in survivors {
            self.store.put_owner(owner, *expires_at);
            self.store.put_record(owner, record);
            self.count_in(record);
        }
        self.deadlines.refit();
    }
}
