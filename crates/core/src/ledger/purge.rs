//! Purges lapsed leases, and follows what other programs did to the owners.
//!
//! When another program removes an owner, that lease's details stay in the hash as an *orphan*, and its
//! weight and slots stay in the totals. The removal shows in O(1), because it changes the *balance*: the
//! hash's fields less the owners. Finding the orphan takes a search.

use super::{Ending, LeaseEvent, Ledger};
use crate::{BATCH, Details, Key, Owner, Owners, Store, Summary, UnixMs};

/// Up to this many of the hash's fields are compared with the owners in one operation.
const COMPARED_AT_ONCE: i64 = 4 * BATCH as i64;

/// Up to this many weighted leases are compared with their details every time, since a removal
/// and an addition can cancel out in the balance.
const ALWAYS_COMPARED: i64 = 16;

/// A search for orphans in a large hash, a batch in each operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Repair {
    cursor: u64,
    /// How much of the change in the balance this pass has not explained by an orphan yet.
    drift: i64,
    /// A Lua client was granted meanwhile, which may hide a removal behind the cursor.
    must_repeat: bool,
}

impl<S: Store> Ledger<S> {
    /// Makes the totals true, or takes a step towards that, before an operation relies on them.
    pub fn tidy(&mut self) {
        self.follow_other_programs();
        self.purge(BATCH);
        self.sweep_windows();
    }

    pub fn follow_other_programs(&mut self) {
        if self.repair.is_some() || self.may_have_orphans() {
            self.drop_orphans();
        }
        self.is_tidy = true;
    }

    #[inline(always)]
    pub fn may_have_orphans(&mut self) -> bool {
        self.stored_summary.is_some()
            && (self.is_out_of_balance()
                || self.summary.has_weights_or_slots()
                    && (self.is_small() || self.token_has_moved()))
    }

    fn is_small(&self) -> bool {
        let other_fields = self.summary.limited_groups + self.summary.windows.count;
        self.store.owner_count().max(other_fields / 4) <= ALWAYS_COMPARED
    }

    /// Whether lapsed leases still keep permits or slots from being used.
    pub fn has_weighted_backlog(&self) -> bool {
        self.backlog > 0 && self.summary.has_weights_or_slots()
    }

    /// Whether the lapsed leases can't be left to later writes. Beside groups' limits the hash never
    /// expires, and would keep their details for ever.
    pub fn must_go_on_purging(&self) -> bool {
        self.has_weighted_backlog() || self.backlog > 0 && !self.can_rebuild()
    }

    /// Whether the totals can be counted afresh within one operation.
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

    fn drop_orphans(&mut self) {
        let (owners, fields) = (self.store.owner_count(), self.store.field_count());
        let mostly_orphans = fields > 2 * owners + BATCH as i64;
        let few_owners = (owners == 0 && fields > 1) || (mostly_orphans && owners <= BATCH as i64);
        if few_owners && self.can_rebuild() {
            return self.keep_only_live();
        }
        // An orphan of one permit costs only memory, so among many it waits until a search pays off.
        let can_wait = !self.summary.has_weights_or_slots() && fields > BATCH as i64;
        if can_wait && !mostly_orphans && self.repair.is_none() {
            return;
        }
        if self.can_recount() { self.recount() } else { self.repair_a_batch() }
    }

    fn recount(&mut self) {
        self.repair = None;
        let (mut extra_permits, mut slots_taken, mut wide_leases) = (0_i64, 0, 0);
        for (owner, details) in self.store.all_details() {
            if self.store.expiry(&owner).is_some() {
                extra_permits = extra_permits.saturating_add(details.permits - 1);
                slots_taken += details.slots().len() as i64;
                wide_leases += i64::from(details.slots().len() > 1);
            } else {
                self.drop_details(&owner, &details);
            }
        }
        let balance = self.balance();
        self.summary = Summary { extra_permits, slots_taken, wide_leases, balance, ..self.summary };
    }

    fn repair_a_batch(&mut self) {
        let mut repair = self.repair.unwrap_or_else(|| self.new_repair());
        repair.must_repeat |= self.repair.is_some() && self.token_has_moved();
        let (batch, cursor) = self.store.scan_details(repair.cursor);
        self.repair = Some(Repair { cursor, ..repair });
        for (owner, _) in batch {
            self.drop_orphan(&owner);
        }
        if let Some(done) = self.repair.take_if(|repair| repair.cursor == 0) {
            // What no orphan explains is owners that the other program added.
            self.summary.balance += done.drift;
            let next = self.new_repair();
            self.repair = (next.drift != 0 || done.must_repeat).then_some(next);
        }
    }

    fn new_repair(&self) -> Repair {
        Repair { cursor: 0, drift: self.balance() - self.summary.balance, must_repeat: false }
    }

    /// Drops this owner's details if the owner is gone.
    pub(super) fn drop_orphan(&mut self, owner: &Owner) {
        if self.store.expiry(owner).is_none() {
            let details = self.store.details(owner);
            self.drop_details(owner, &details);
        }
    }

    fn drop_details(&mut self, owner: &Owner, details: &Details) {
        self.count_out(details);
        let fields = self.store.field_count();
        self.store.remove_details(owner);
        if self.store.field_count() < fields {
            if let Some(repair) = &mut self.repair {
                repair.drift -= 1;
            }
            self.deadlines.refit();
            self.report(owner, LeaseEvent::Ended(Ending::RemovedByAnotherProgram));
        }
    }

    /// Removes up to `most` lapsed leases, or all of them if that many or fewer are live.
    pub fn purge(&mut self, most: usize) {
        let now = self.now.lapsed_until();
        let mut lapsed = self.store.owners(Owners::Lapsed(now), BATCH);
        self.backlog = 0;
        if lapsed.len() < BATCH {
            return lapsed.iter().for_each(|(owner, _)| self.expire(owner));
        }
        let live = self.store.live_count(now);
        let to_remove = most.min((self.store.owner_count() - live).max(0) as usize);
        if live as usize <= to_remove && self.can_rebuild() {
            return self.keep_only_live();
        }
        if most > BATCH {
            lapsed = self.store.owners(Owners::Lapsed(now), most);
        }
        lapsed.iter().for_each(|(owner, _)| self.expire(owner));
        self.backlog = (self.store.owner_count() - live).max(0);
    }

    /// A rebuild deletes the hash, and the windows and the groups' set limits could be saved from it only by a search.
    pub(super) fn can_rebuild(&self) -> bool {
        self.summary.limited_groups == 0 && !self.has_windows()
    }

    /// Copying a few survivors into new keys is quicker than removing the rest one by one.
    fn keep_only_live(&mut self) {
        let mut survivors = Vec::new();
        let mut groups = Vec::new();
        for (owner, expiry) in self.store.owners(Owners::Live(self.now.lapsed_until()), usize::MAX)
        {
            let details = self.store.details(&owner);
            groups.extend(details.group.clone().map(|id| (self.store.group(&id), id)));
            survivors.push((owner, expiry, details));
        }
        self.tally.expired += self.store.owner_count() - survivors.len() as i64;
        self.rebuild(&survivors);
        for (before, id) in groups {
            self.change_group(&id, |state| state.latest_limit = before.latest_limit);
        }
    }

    pub(super) fn rebuild(&mut self, survivors: &[(Owner, UnixMs, Details)]) {
        let only_the_limit = self.summary.set_limit.is_some() && self.store.field_count() == 1;
        if !only_the_limit {
            self.store.delete(Key::Hash);
            self.stored_summary = None;
        }
        self.store.delete(Key::Owners);
        let Summary { set_limit, latest_limit, .. } = self.summary;
        self.summary = Summary { balance: 1, set_limit, latest_limit, ..Summary::default() };
        self.was_rebuilt = true;
        self.is_tidy = true;
        self.backlog = 0;
        self.repair = None;
        for (owner, expires_at, details) in survivors {
            self.store.put_owner(owner, *expires_at);
            self.store.put_details(owner, details);
            self.count_in(details);
        }
        self.deadlines.refit();
    }
}
