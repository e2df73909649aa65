//! Semaphores whose keys may lack what the index has, and what is to be put back in them.

use std::sync::Arc;

use super::{EntryId, Kept, LeaseIndex, Scope, Subject};
use crate::journal::Journal;
use crate::ledger::SlotOwners;
use crate::semaphore::Lost;
use crate::{BATCH, Name, Now};

#[derive(Default)]
pub(super) struct Damage {
    /// The last entry that was put back.
    restored_to: Option<EntryId>,
    /// A lease ended in the keys meanwhile, and only a sweep can tell whether that was the index's lease.
    pub needs_sweep: bool,
    slot_owners: SlotOwners,
}

impl LeaseIndex {
    /// Its restore begins, or begins again.
    pub fn mark_damaged(&mut self, name: &Name) {
        let damage = self.damaged.entry(name.clone()).or_default();
        damage.restored_to = None;
        damage.slot_owners = None;
    }

    pub fn swap_slot_owners(&mut self, name: &Name, slot_owners: &mut SlotOwners) {
        if let Some(damage) = self.damaged.get_mut(name) {
            std::mem::swap(&mut damage.slot_owners, slot_owners);
        }
    }

    /// The wall clock has stepped forward, which ends leases early in every semaphore's keys.
    pub fn clock_stepped(&mut self, by_ms: i64) {
        if self.recorded() > 0 {
            self.clock_steps_ms += by_ms;
            self.sweep(Scope::All);
        }
    }

    /// Whether this semaphore's keys may lack long leases. After a step of the clock, that is found out
    /// here for each semaphore in its turn: its first entry is then one from before the step.
    pub fn is_damaged(&mut self, name: &Name) -> bool {
        if self.clock_steps_ms > 0 {
            let first = self.entries_of(name, None).next();
            if first.is_some_and(|(_, entry)| entry.clock_steps_ms != self.clock_steps_ms) {
                self.mark_damaged(name);
                self.newly_damaged.push(name.clone());
            }
        }
        self.damaged.contains_key(name)
    }

    /// Whether some semaphore's keys may lack a lease.
    pub fn has_damage(&self) -> bool {
        self.damaged.keys().any(|name| self.has_any_of(name))
    }

    /// The next batch to put back in a damaged semaphore, and whether it is the last.
    pub fn next_to_restore(
        &mut self,
        name: &Name,
        now: Now,
        journal: &mut Journal,
    ) -> (Lost, bool) {
        let from = self.damaged.get(name).and_then(|damage| damage.restored_to.clone());
        let batch: Vec<_> =
            self.entries_of(name, from.as_ref()).take(BATCH).map(|(id, _)| id.clone()).collect();
        let mut lost = Lost::default();
        for id in &batch {
            if self.entries.get(id).is_none_or(|entry| self.was_reset(name, entry)) {
                continue;
            }
            self.update(id, None, false, now, journal);
            match (&id.subject, self.entries.get(id).map(|entry| &entry.kept)) {
                (Subject::Lease { owner, .. }, Some(Kept::Lease(kept))) => {
                    lost.leases.extend(kept.long_lease().map(|lease| (Arc::clone(owner), lease)));
                }
                (Subject::Window(group), Some(Kept::Window(kept))) => {
                    lost.windows.extend(kept.as_lost(group.clone()));
                }
                _ => {}
            }
        }
        if let (Some(damage), Some(last)) = (self.damaged.get_mut(name), batch.last()) {
            damage.restored_to = Some(last.clone());
        }
        (lost, batch.len() < BATCH)
    }

    /// From here on this semaphore's keys decide again.
    pub fn end_damage(&mut self, name: &Name) {
        if self.damaged.remove(name).is_some_and(|damage| damage.needs_sweep) {
            self.sweep(Scope::Semaphore(name.clone()));
        }
    }

    /// One database was emptied, or all, or this server has become a replica. Nothing is to be restored
    /// there, and the sweep that drops those entries doesn't rest first. It takes time in proportion to
    /// the damaged semaphores.
    pub fn keys_are_gone(&mut self, db: Option<i32>) {
        self.damaged.retain(|name, _| db.is_some_and(|db| name.db() != db));
        let first = EntryId::window(&Name::before_all_in(db.unwrap_or(0)), None);
        let first = self.entries.range(first..).next();
        if first.is_some_and(|(id, _)| db.is_none_or(|db| id.name.db() == db)) {
            self.sweep(Scope::All);
            self.sweeps_by_time.retain(|(_, scope)| *scope != Scope::All);
            self.sweeps_by_time.insert((0, Scope::All));
            self.sweeps.entry(Scope::All).or_default().at = None;
        }
    }

    /// The permits of a semaphore's first batch of long leases.
    pub fn long_permits_of(&self, name: &Name) -> i64 {
        let long = self
            .entries_of(name, None)
            .take(BATCH)
            .filter_map(|(_, entry)| entry.lease()?.long_lease());
        long.map(|lease| lease.details.permits).sum()
    }
}
