//! The leases that a node must remember beside their keys: long ones, bound ones, and an inbox's.
//!
//! An entry lives exactly as long as its lease. It follows the [`LeaseEvent`]s of our own writes, and is
//! dropped at its expiry. When keys change in any other way, a *sweep* compares the entries with them.
//! Every change of a long lease's entry goes to the journal.
//!
//! As a rule the keys decide what is held. The exception is a semaphore whose keys are *damaged*, by a
//! crash, an eviction or a step of the clock: there the index decides, until its long leases are restored.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use crate::command::{Attachments, Recipient};
use crate::journal::{Journal, Record};
use crate::ledger::{Ending, LeaseEvent, SlotOwners};
use crate::{BATCH, EventKind, FOREVER, Lease, LeaseId, Name, Now, Owner, Token, UnixMs};

/// After a sweep, the same one doesn't begin again for this long for each entry that it compared. So
/// however often other programs write, sweeps take about a tenth of the server's time at most.
const REST_PER_ENTRY_US: i64 = 25;

struct Entry {
    lease: Lease,
    attachments: Attachments,
    is_long: bool,
    /// An older copy of its keys would show a smaller weight, so it counts as long whatever its TTL.
    has_grown: bool,
    /// An entry gets a new, higher number whenever it is written.
    serial: u64,
    /// [`LeaseIndex::clock_steps_ms`] as it was then.
    clock_steps_ms: i64,
}

impl Entry {
    fn new(lease: Lease, attachments: Attachments, is_long: bool) -> Self {
        Self { lease, attachments, is_long, has_grown: false, serial: 0, clock_steps_ms: 0 }
    }

    fn is_needed(&self) -> bool {
        self.is_long || self.attachments.bound_to.is_some() || self.attachments.inbox.is_some()
    }
}

/// What a sweep covers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    All,
    Semaphore(Name),
}

#[derive(Default)]
struct Sweep {
    /// The last entry that it came to. It has none before it begins, and while it rests.
    at: Option<LeaseId>,
    /// It skips the entries that were written after it began, so that it ends however fast they come.
    up_to_serial: u64,
    compared: i64,
    /// It copies the long leases that it finds to the journal's file of this generation.
    copy: Option<u64>,
    /// Keys have changed since it began.
    must_run: bool,
}

#[derive(Default)]
struct Damage {
    /// The last lease that was put back.
    restored_to: Option<Owner>,
    /// A lease ended in the keys meanwhile, and only a sweep can tell whether that was the index's lease.
    needs_sweep: bool,
    slot_owners: SlotOwners,
}

/// What the keys say of a lease that a sweep asks about.
pub(crate) enum Finding {
    Live(Lease),
    Gone,
    /// This server no longer keeps the semaphore. The lease may live on at another.
    Elsewhere,
}

/// An event that the holder's inbox is owed, if the lease has one.
pub(crate) struct Notice {
    pub attachments: Attachments,
    pub kind: EventKind,
}

#[derive(Default)]
pub(crate) struct LeaseIndex {
    entries: BTreeMap<LeaseId, Box<Entry>>,
    by_expiry: BTreeSet<(UnixMs, LeaseId)>,
    /// `None` is only the start of a range.
    by_binding: BTreeSet<(Recipient, Option<LeaseId>)>,
    long_leases: usize,
    last_serial: u64,
    /// The sum of the wall clock's steps forward. An entry's lease lasts longer than it says by the steps
    /// since it was written.
    clock_steps_ms: i64,
    damaged: BTreeMap<Name, Damage>,
    /// Semaphores that a step of the clock was found to have damaged, until the node takes them.
    pub newly_damaged: Vec<Name>,
    /// Semaphores that were reset. Their entries up to this serial are void, and await a sweep.
    resets: BTreeMap<Name, u64>,
    sweeps: BTreeMap<Scope, Sweep>,
    /// When each sweep next takes a step, on the steady clock.
    sweeps_by_time: BTreeSet<(i64, Scope)>,
}

/// Following our own writes.
impl LeaseIndex {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn long_leases(&self) -> usize {
        self.long_leases
    }

    pub fn bound_leases(&self) -> usize {
        self.by_binding.len()
    }

    pub fn is_long(&self, name: &Name, owner: &Owner) -> bool {
        self.long_leases > 0
            && self.entries.get(&LeaseId::new(name, owner)).is_some_and(|entry| entry.is_long)
    }

    pub fn has_grown(&self, name: &Name, owner: &Owner) -> bool {
        self.entries.get(&LeaseId::new(name, owner)).is_some_and(|entry| entry.has_grown)
    }

    pub fn has_any_of(&self, name: &Name) -> bool {
        !self.is_empty() && self.entries_of(name, None).next().is_some()
    }

    fn entries_of(
        &self,
        name: &Name,
        after: Option<&Owner>,
    ) -> impl Iterator<Item = (&LeaseId, &Entry)> {
        let from = after.map_or_else(|| LeaseId::before_all_of(name), |it| LeaseId::new(name, it));
        let rest = self.entries.range((Excluded(&from), Unbounded));
        rest.take_while(move |(id, _)| id.name == from.name).map(|(id, entry)| (id, &**entry))
    }

    /// A lease is long if it would outlast `ordinary_ms`, since no grace period would make up for
    /// forgetting it.
    pub fn follow(
        &mut self,
        id: &LeaseId,
        event: LeaseEvent,
        ordinary_ms: i64,
        journal: &mut Journal,
    ) -> Option<Notice> {
        if let LeaseEvent::Ended(Ending::Lapsed | Ending::RemovedByAnotherProgram) = event
            && let Some(damage) = self.damaged.get_mut(&id.name)
        {
            // This may be the end of an older copy of a lease that has yet to be restored.
            damage.needs_sweep |= self.entries.contains_key(id);
            return None;
        }
        let old = self.remove(id);
        let was_long = old.as_ref().is_some_and(|old| old.is_long);
        let old_token = old.as_ref().and_then(|old| old.lease.details.token);
        let notice = |kind| old.as_ref().map(|old| Notice { attachments: old.attachments, kind });
        let (notice, has_ended) = match event {
            LeaseEvent::Revoked(_) => (notice(EventKind::Revoked(old_token)), false),
            LeaseEvent::Ended(Ending::ReleasedByOwner) => {
                (notice(EventKind::Ended(old_token)), true)
            }
            LeaseEvent::Refreshed(_) | LeaseEvent::Ended(Ending::Lapsed) => (None, false),
            _ => (None, true),
        };
        let outlasts =
            |lease: &Lease| lease.details.ttl.is_some_and(|ttl| ttl.exceeds(ordinary_ms));
        let carried_on = |lease: Lease| match old {
            Some(old) if old_token == lease.details.token => Entry { lease, ..*old },
            // An entry with another token is left from a lease that ended unseen.
            _ => Entry::new(lease, Attachments::default(), false),
        };
        let new = match event {
            LeaseEvent::Granted(lease, attachments) => {
                let is_long = outlasts(&lease);
                Some(Entry::new(lease, attachments, is_long))
            }
            LeaseEvent::Refreshed(lease) => {
                let entry = carried_on(lease);
                Some(Entry { is_long: outlasts(&entry.lease) || entry.has_grown, ..entry })
            }
            LeaseEvent::Grown(lease) => {
                let is_guarded = ordinary_ms < i64::MAX;
                Some(Entry { is_long: is_guarded, has_grown: is_guarded, ..carried_on(lease) })
            }
            LeaseEvent::Shrunk(lease) | LeaseEvent::Revoked(lease) => Some(carried_on(lease)),
            LeaseEvent::Ended(_) => None,
        };
        match &new {
            Some(entry) if entry.is_long => journal.append(&Record::held(id, &entry.lease)),
            _ if was_long => journal.append(&Record::dropped(id, old_token.filter(|_| has_ended))),
            _ => {}
        }
        if let Some(entry) = new.filter(Entry::is_needed) {
            self.insert(id.clone(), entry);
        }
        notice
    }

    /// Takes on a long lease that was granted before a restart. The journal gets it with the next copy.
    pub fn recover(&mut self, id: LeaseId, lease: Lease) {
        self.insert(id, Entry::new(lease, Attachments::default(), true));
    }

    /// Takes on a long lease that was found in the keys.
    pub fn adopt(&mut self, id: LeaseId, lease: Lease, journal: &mut Journal) {
        if self.is_long(&id.name, &id.owner) && self.is_damaged(&id.name) {
            return;
        }
        let old = self.remove(&id).filter(|old| old.lease.details.token == lease.details.token);
        let entry = match old {
            Some(old) => Entry { lease, is_long: true, ..*old },
            None => Entry::new(lease, Attachments::default(), true),
        };
        journal.append(&Record::held(&id, &entry.lease));
        self.insert(id, entry);
    }

    /// Every lease of this semaphore has ended.
    pub fn reset(&mut self, name: &Name, journal: &mut Journal) {
        if self.has_any_of(name) {
            self.resets.insert(name.clone(), self.last_serial);
            self.sweep(Scope::Semaphore(name.clone()));
            if self.long_leases > 0 {
                journal.append(&Record::reset(name));
            }
        }
    }

    /// Unbinds one lease that is bound to this recipient, and gives it with its token.
    pub fn unbind_one(&mut self, recipient: Recipient) -> Option<(LeaseId, Option<Token>)> {
        let id = self.first_bound_to(recipient)?.clone();
        self.by_binding.remove(&(recipient, Some(id.clone())));
        let entry = self.entries.get_mut(&id)?;
        entry.attachments.bound_to = None;
        Some((id, entry.lease.details.token))
    }

    pub fn first_bound_to(&self, recipient: Recipient) -> Option<&LeaseId> {
        let (first, id) = self.by_binding.range((recipient, None)..).next()?;
        id.as_ref().filter(|_| *first == recipient)
    }

    fn insert(&mut self, id: LeaseId, entry: Entry) {
        self.long_leases += usize::from(entry.is_long);
        self.by_expiry.insert((entry.lease.expires_at, id.clone()));
        if let Some(recipient) = entry.attachments.bound_to {
            self.by_binding.insert((recipient, Some(id.clone())));
        }
        self.last_serial += 1;
        let (serial, clock_steps_ms) = (self.last_serial, self.clock_steps_ms);
        self.entries.insert(id, Box::new(Entry { serial, clock_steps_ms, ..entry }));
    }

    fn remove(&mut self, id: &LeaseId) -> Option<Box<Entry>> {
        let entry = self.entries.remove(id)?;
        self.long_leases -= usize::from(entry.is_long);
        self.by_expiry.remove(&(entry.lease.expires_at, id.clone()));
        if let Some(recipient) = entry.attachments.bound_to {
            self.by_binding.remove(&(recipient, Some(id.clone())));
        }
        Some(entry)
    }
}

/// Expiry and sweeps.
impl LeaseIndex {
    pub fn has_lapsed(&self, now: Now) -> bool {
        self.by_expiry.first().is_some_and(|&(expires_at, _)| expires_at <= now.lapsed_until())
    }

    /// Sees to the entry that lapsed first, and says whether there was one.
    pub fn expire_one(&mut self, now: Now, journal: &mut Journal) -> bool {
        if !self.has_lapsed(now) {
            return false;
        }
        if let Some((_, id)) = self.by_expiry.first().cloned() {
            self.update(&id, None, false, now, journal);
        }
        true
    }

    /// Has these entries compared with their keys.
    pub fn sweep(&mut self, scope: Scope) {
        if !self.sweeps.contains_key(&scope) {
            self.sweeps_by_time.insert((0, scope.clone()));
        }
        self.sweeps.entry(scope).or_default().must_run = true;
    }

    pub fn next_sweep_us(&self) -> Option<i64> {
        self.sweeps_by_time.first().map(|&(at_us, _)| at_us)
    }

    /// The same, unless that step only forgets a sweep that is over, which can wait for a tick.
    pub fn next_urgent_sweep_us(&self) -> Option<i64> {
        let (at_us, scope) = self.sweeps_by_time.first()?;
        self.sweeps.get(scope).filter(|sweep| sweep.must_run || sweep.at.is_some()).map(|_| *at_us)
    }

    /// Takes one step of the sweep that is next, whether or not it is due. `look` reads the keys.
    pub fn sweep_one(
        &mut self,
        look: impl FnOnce(&LeaseId) -> Finding,
        now: Now,
        journal: &mut Journal,
    ) -> Option<(LeaseId, Notice)> {
        let (_, scope) = self.sweeps_by_time.pop_first()?;
        let mut sweep = self.sweeps.remove(&scope)?;
        if sweep.at.is_none() {
            // It has rested. It begins again if anything has changed meanwhile, and otherwise it is over.
            if !sweep.must_run {
                return None;
            }
            let copy = journal.awaited_copy().filter(|_| scope == Scope::All);
            sweep = Sweep { up_to_serial: self.last_serial, copy, ..Sweep::default() };
        }
        let next = match (&scope, &sweep.at) {
            (Scope::All, None) => self.entries.iter().next().map(|(id, entry)| (id, &**entry)),
            (Scope::All, Some(at)) => {
                self.entries.range((Excluded(at), Unbounded)).next().map(|(id, it)| (id, &**it))
            }
            (Scope::Semaphore(name), at) => {
                self.entries_of(name, at.as_ref().map(|at| &at.owner)).next()
            }
        };
        let next = next.map(|(id, entry)| (id.clone(), entry.serial <= sweep.up_to_serial));
        let (mut notice, mut next_step_us) = (None, now.steady_us);
        match &next {
            Some((id, true)) => {
                sweep.compared += 1;
                let finding = (!self.is_damaged(&id.name)).then(|| look(id));
                notice = self.update(id, finding, sweep.copy.is_some(), now, journal);
            }
            Some((_, false)) => {}
            None => {
                next_step_us += sweep.compared * REST_PER_ENTRY_US;
                if sweep.copy.is_some() && sweep.copy == journal.awaited_copy() {
                    journal.copy_is_complete();
                }
                if let Scope::Semaphore(name) = &scope
                    && self.resets.get(name).is_some_and(|&serial| serial <= sweep.up_to_serial)
                {
                    self.resets.remove(name);
                }
            }
        }
        sweep.at = next.map(|(id, _)| id);
        let notice = sweep.at.clone().zip(notice);
        self.sweeps_by_time.insert((next_step_us, scope.clone()));
        self.sweeps.insert(scope, sweep);
        notice
    }

    /// Brings one entry up to date, or drops it. Without a `finding`, the entry itself decides.
    fn update(
        &mut self,
        id: &LeaseId,
        finding: Option<Finding>,
        must_copy: bool,
        now: Now,
        journal: &mut Journal,
    ) -> Option<Notice> {
        // A step of the clock must be noticed before the entry that shows it is rewritten.
        let is_damaged = self.is_damaged(&id.name);
        let entry = self.entries.get(id)?;
        let (own, token) = (self.lease_of(entry), entry.lease.details.token);
        let is_live = own.expires_at > now.lapsed_until();
        let was_reset = self.was_reset(&id.name, entry);
        let (lease, ended_token) = match finding {
            _ if was_reset => (None, token),
            Some(Finding::Live(found)) if found.details.token == token => (Some(found), None),
            Some(Finding::Live(_) | Finding::Gone) => (None, token),
            Some(Finding::Elsewhere) => (None, None),
            None => (is_live.then_some(own), None),
        };
        if let Some(lease) = lease {
            let has_changed = lease != entry.lease || entry.clock_steps_ms != self.clock_steps_ms;
            if entry.is_long && (has_changed || must_copy) {
                journal.append(&Record::held(id, &lease));
            }
            if has_changed && let Some(old) = self.remove(id) {
                self.insert(id.clone(), Entry { lease, ..*old });
            }
            return None;
        }
        let old = self.remove(id)?;
        if old.is_long {
            journal.append(&Record::dropped(id, ended_token));
        }
        if is_damaged && !self.has_any_of(&id.name) {
            self.damaged.remove(&id.name);
        }
        let kind = EventKind::Ended(token);
        (was_reset && is_live).then_some(Notice { attachments: old.attachments, kind })
    }

    fn was_reset(&self, name: &Name, entry: &Entry) -> bool {
        self.resets.get(name).is_some_and(|&serial| entry.serial <= serial)
    }

    /// The entry's lease, made longer by the clock's steps since it was written.
    fn lease_of(&self, entry: &Entry) -> Lease {
        let owed_ms = if entry.is_long { self.clock_steps_ms - entry.clock_steps_ms } else { 0 };
        Lease { expires_at: (entry.lease.expires_at + owed_ms).min(FOREVER), ..entry.lease.clone() }
    }
}

/// Damaged keys.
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
        if self.long_leases > 0 {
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

    /// The next batch of leases to put back in a damaged semaphore, and whether it is the last.
    pub fn next_to_restore(
        &mut self,
        name: &Name,
        now: Now,
        journal: &mut Journal,
    ) -> (Vec<(Owner, Lease)>, bool) {
        let from = self.damaged.get(name).and_then(|damage| damage.restored_to.clone());
        let batch: Vec<_> =
            self.entries_of(name, from.as_ref()).take(BATCH).map(|(id, _)| id.clone()).collect();
        let mut leases = Vec::new();
        for id in &batch {
            if self.entries.get(id).is_some_and(|entry| !self.was_reset(name, entry)) {
                self.update(id, None, false, now, journal);
                let entry = self.entries.get(id).filter(|entry| entry.is_long);
                leases.extend(entry.map(|entry| (Arc::clone(&id.owner), entry.lease.clone())));
            }
        }
        if let (Some(damage), Some(last)) = (self.damaged.get_mut(name), batch.last()) {
            damage.restored_to = Some(Arc::clone(&last.owner));
        }
        (leases, batch.len() < BATCH)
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
        let first = LeaseId::before_all_of(&Name::new(db.unwrap_or(0), b""));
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
        let long = self.entries_of(name, None).take(BATCH).filter(|(_, entry)| entry.is_long);
        long.map(|(_, entry)| entry.lease.details.permits).sum()
    }

    /// Panics unless the indices agree with the entries.
    pub fn check_invariants(&self) {
        let by_expiry = self.entries.iter().map(|(id, entry)| (entry.lease.expires_at, id.clone()));
        assert!(self.by_expiry == by_expiry.collect(), "every entry is indexed by its expiry");
        let by_binding = self
            .entries
            .iter()
            .filter_map(|(id, entry)| Some((entry.attachments.bound_to?, Some(id.clone()))));
        assert!(self.by_binding == by_binding.collect(), "every binding is indexed");
        assert_eq!(self.long_leases, self.entries.values().filter(|entry| entry.is_long).count());
        assert_eq!(self.sweeps.len(), self.sweeps_by_time.len(), "every sweep has a next step");
        let is_swept = |name: &Name| self.sweeps.contains_key(&Scope::Semaphore(name.clone()));
        assert!(self.resets.keys().all(is_swept), "a sweep drops the entries that a reset ended");
    }
}
