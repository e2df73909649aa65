//! Purges lapsed leases, and follows what other programs did to the owners.

use super::{Ending, Fate, Ledger};
use crate::{BATCH, Key, Owners, Record, Store, Summary, UnixMs};

/// Up to this many records are compared with the owners in one operation.
const COMPARED_AT_ONCE: i64 = 4 * BATCH as i64;

/// A search, a batch at a time, for the records of owners that another program removed. Until it has
/// found one, that weight and slot stay taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repair {
    cursor: u64,
    /// What this pass still has to explain of the difference in the balance.
    drift: i64,
    /// A Lua client was granted meanwhile, which may hide a removal behind the cursor.
    must_repeat: bool,
}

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
        if self.repair.is_some() || self.may_have_drifted() {
            self.reconcile();
        }
        self.is_tidy = true;
    }

    /// Whether the records may no longer match the owners.
    #[inline(always)]
    pub fn may_have_drifted(&mut self) -> bool {
        self.stored_summary.is_some()
            && (self.is_out_of_balance()
                || self.summary.has_weights_or_slots()
                    && (self.is_small() || self.token_has_moved()))
    }

    fn is_small(&self) -> bool {
        self.store.owner_count().max(self.summary.limited_groups / 4) <= ALWAYS_COMPARED
    }

    /// Whether a timer must purge the lapsed leases, because their records would never expire.
    pub fn has_lasting_backlog(&self) -> bool {
        self.backlog > 0 && !self.can_rebuild()
    }

    /// Whether the totals can be doubted and checked within one operation.
    pub fn can_recount(&self) -> bool {
        self.store.field_count() <= COMPARED_AT_ONCE
    }

    pub fn is_out_of_balance(&self) -> bool {
        self.balance() != self.summary.balance
    }

    fn token_has_moved(&mut self) -> bool {
        self.summary.has_weights_or_slots() && self.readable_token() != self.summary.token_seen
    }

    fn balance(&self) -> i64 {
        self.store.field_count() - self.store.owner_count()
    }

    /// Drops the records of owners that are gone.
    fn reconcile(&mut self) {
        let (owners, fields) = (self.store.owner_count(), self.store.field_count());
        let mostly_orphans = fields > 2 * owners + BATCH as i64;
        let are_few = (owners == 0 && fields > 1) || (mostly_orphans && owners <= BATCH as i64);
        if are_few && self.can_rebuild() {
            return self.keep_only_live();
        }
        // A plain record costs only memory, so among many they wait until a scan pays for itself.
        let can_wait = !self.summary.has_weights_or_slots() && fields > BATCH as i64;
        if can_wait && !mostly_orphans && self.repair.is_none() {
            return;
        }
        if self.can_recount() { self.recount() } else { self.repair_a_batch() }
    }

    fn recount(&mut self) {
        self.repair = None;
        let (mut extra_permits, mut slots_taken, mut wide_leases) = (0_i64, 0, 0);
        for (owner, record) in self.store.records() {
            if self.store.expiry(&owner).is_some() {
                extra_permits = extra_permits.saturating_add(record.permits - 1);
                slots_taken += record.slots().len() as i64;
                wide_leases += i64::from(record.slots().len() > 1);
            } else {
                self.drop_record(&owner, &record);
            }
        }
        self.summary = Summary {
            extra_permits,
            slots_taken,
            wide_leases,
            balance: self.balance(),
            ..self.summary
        };
    }

    fn repair_a_batch(&mut self) {
        let mut repair = self.repair.unwrap_or_else(|| self.new_repair());
        repair.must_repeat |= self.repair.is_some() && self.token_has_moved();
        let (records, cursor) = self.store.scan_records(repair.cursor);
        self.repair = Some(Repair { cursor, ..repair });
        for (owner, _) in records {
            self.drop_orphan(&owner);
        }
        if let Some(done) = self.repair.take_if(|repair| repair.cursor == 0) {
            self.summary.balance += done.drift;
            self.repair =
                Some(self.new_repair()).filter(|next| next.drift != 0 || done.must_repeat);
        }
    }

    fn new_repair(&self) -> Repair {
        Repair { cursor: 0, drift: self.balance() - self.summary.balance, must_repeat: false }
    }

    /// Drops this owner's record if the owner is gone.
    pub(super) fn drop_orphan(&mut self, owner: &[u8]) {
        if self.store.expiry(owner).is_none() {
            let record = self.store.record(owner);
            self.drop_record(owner, &record);
        }
    }

    fn drop_record(&mut self, owner: &[u8], record: &Record) {
        self.count_out(record);
        let fields = self.store.field_count();
        self.store.remove_record(owner);
        if self.store.field_count() < fields {
            self.repair.iter_mut().for_each(|repair| repair.drift -= 1);
            self.deadlines.refit();
            self.note(owner, Fate::Ended(Ending::Removed));
        }
    }

    /// Removes up to `most` lapsed leases, or all of them if that many or fewer are live.
    pub fn purge(&mut self, most: usize) {
        let now = self.now.lapse_line();
        let lapsed = self.store.owners(Owners::Lapsed(now), BATCH);
        self.backlog = 0;
        if lapsed.len() < BATCH {
            return lapsed.iter().for_each(|(owner, _)| self.expire(owner));
        }
        let live = self.store.live_count(now);
        let to_remove = most.min((self.store.owner_count() - live).max(0) as usize);
        if live as usize <= to_remove && self.can_rebuild() {
            return self.keep_only_live();
        }
        self.store
            .owners(Owners::Lapsed(now), most)
            .iter()
            .for_each(|(owner, _)| self.expire(owner));
        self.backlog = (self.store.owner_count() - live).max(0);
    }

    /// The groups' set limits would have to be searched for among all the records.
    pub(super) fn can_rebuild(&self) -> bool {
        self.summary.limited_groups == 0
    }

    /// Copying a few survivors into new keys is quicker than removing the rest one by one.
    fn keep_only_live(&mut self) {
        let live = self.store.owners(Owners::Live(self.now.lapse_line()), usize::MAX);
        let survivors: Vec<_> = live
            .into_iter()
            .map(|(owner, expires_at)| {
                let record = self.store.record(&owner);
                (owner, expires_at, record)
            })
            .collect();
        self.tally.expired += self.store.owner_count() - survivors.len() as i64;
        let groups: Vec<_> = survivors
            .iter()
            .filter_map(|(_, _, record)| record.group.as_ref())
            .map(|id| (id, self.store.group(id)))
            .collect();
        self.rebuild(&survivors);
        for (id, before) in groups {
            self.change_group(id, |state| state.latest_limit = before.latest_limit);
        }
    }

    pub(super) fn rebuild(&mut self, survivors: &[(Vec<u8>, UnixMs, Record)]) {
        let only_the_limit = self.summary.set_limit.is_some() && self.store.field_count() == 1;
        if !only_the_limit {
            self.store.delete(Key::Details);
            self.stored_summary = None;
        }
        self.store.delete(Key::Owners);
        let Summary { set_limit, latest_limit, .. } = self.summary;
        self.summary = Summary { balance: 1, set_limit, latest_limit, ..Summary::default() };
        self.was_rebuilt = true;
        (self.backlog, self.is_tidy, self.repair) = (0, true, None);
        for (owner, expires_at, record) in survivors {
            self.store.put_owner(owner, *expires_at);
            self.store.put_record(owner, record);
            self.count_in(record);
        }
        self.deadlines.refit();
    }
}
