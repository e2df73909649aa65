//! What a node must remember beside the keys: long leases, bound ones, an inbox's, and long windows.
//!
//! An entry lives exactly as long as its lease or its window. It follows the events of our own writes, and
//! is dropped at its expiry. When keys change in any other way, a *sweep* compares the entries with them.
//! Every change of a long entry goes to the journal.
//!
//! As a rule the keys decide what is held. The exception is a semaphore whose keys are *damaged*, by a
//! crash, an eviction or a step of the clock: there the index decides, until its long entries are restored.

mod damage;
mod leases;
mod sweeps;
mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use damage::Damage;
use leases::{KeptLease, Kind};
use sweeps::Sweep;
pub(crate) use sweeps::{Finding, Scope};
use windows::KeptWindow;
pub(crate) use windows::Progress;

use crate::command::{Attachments, Recipient};
use crate::journal::{Journal, Record};
use crate::ledger::{Ending, LeaseEvent};
use crate::name::quick_hash;
use crate::{EventKind, GroupId, Lease, LeaseId, Name, Owner, Token, UnixMs};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EntryId {
    pub name: Name,
    pub subject: Subject,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    /// The name's own, which sorts first, or a group's.
    Window(Option<GroupId>),
    /// With the hash, a search reads no other owner's bytes.
    Lease { hash: u32, owner: Owner },
}

impl EntryId {
    fn lease(name: &Name, owner: &Owner) -> Self {
        let subject = Subject::Lease { hash: quick_hash(owner), owner: Arc::clone(owner) };
        Self { name: name.clone(), subject }
    }

    pub fn window(name: &Name, group: Option<&GroupId>) -> Self {
        Self { name: name.clone(), subject: Subject::Window(group.cloned()) }
    }
}

struct Entry {
    kept: Kept,
    /// An entry gets a new, higher number whenever it is written.
    serial: u64,
    /// [`LeaseIndex::clock_steps_ms`] as it was then.
    clock_steps_ms: i64,
}

enum Kept {
    Lease(KeptLease),
    Window(KeptWindow),
}

impl Entry {
    fn lease(&self) -> Option<&KeptLease> {
        match &self.kept {
            Kept::Lease(kept) => Some(kept),
            Kept::Window(_) => None,
        }
    }

    fn is_long_lease(&self) -> bool {
        self.lease().is_some_and(KeptLease::is_long)
    }

    fn bound_to(&self) -> Option<Recipient> {
        self.lease()?.attachments.bound_to
    }

    fn expires_at(&self) -> UnixMs {
        match &self.kept {
            Kept::Lease(kept) => kept.expires_at,
            Kept::Window(kept) => kept.ends_at,
        }
    }
}

/// An event that the holder's inbox is owed, if the lease has one.
pub(crate) struct Notice {
    pub attachments: Attachments,
    pub kind: EventKind,
}

#[derive(Default)]
pub(crate) struct LeaseIndex {
    entries: BTreeMap<EntryId, Box<Entry>>,
    by_expiry: BTreeSet<(UnixMs, EntryId)>,
    /// `None` is only the start of a range.
    by_binding: BTreeSet<(Recipient, Option<EntryId>)>,
    long_leases: usize,
    windows: usize,
    last_serial: u64,
    /// The sum of the wall clock's steps forward. A long entry lasts longer than it says by the steps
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

/// Questions.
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

    pub fn has_windows(&self) -> bool {
        self.windows > 0
    }

    /// How many entries the journal has.
    pub fn recorded(&self) -> usize {
        self.long_leases + self.windows
    }

    pub fn bound_leases(&self) -> usize {
        self.by_binding.len()
    }

    fn kept_lease(&self, name: &Name, owner: &Owner) -> Option<&KeptLease> {
        self.entries.get(&EntryId::lease(name, owner))?.lease()
    }

    pub fn is_long(&self, name: &Name, owner: &Owner) -> bool {
        self.long_leases > 0 && self.kept_lease(name, owner).is_some_and(KeptLease::is_long)
    }

    pub fn has_grown(&self, name: &Name, owner: &Owner) -> bool {
        self.kept_lease(name, owner).is_some_and(|kept| kept.kind() == Kind::Grown)
    }

    pub fn token_of(&self, name: &Name, owner: &Owner) -> Option<Token> {
        self.kept_lease(name, owner).and_then(|kept| kept.token)
    }

    /// The entries after this one, each with the time of its grant, unless it is a window's or is void.
    pub fn leases_after(
        &self,
        id: &EntryId,
    ) -> impl Iterator<Item = (&EntryId, Option<UnixMs>)> + use<'_> {
        let rest = self.entries.range((Excluded(id), Unbounded));
        rest.map(|(id, entry)| {
            let kept = entry.lease().filter(|_| !self.was_reset(&id.name, entry));
            (id, kept.map(|kept| kept.acquired_at))
        })
    }

    pub fn has_any_of(&self, name: &Name) -> bool {
        !self.is_empty() && self.entries_of(name, None).next().is_some()
    }

    fn entries_of(
        &self,
        name: &Name,
        after: Option<&EntryId>,
    ) -> impl Iterator<Item = (&EntryId, &Entry)> + use<'_> {
        let first = EntryId::window(name, None);
        let rest = self.entries.range((after.map_or(Included(&first), Excluded), Unbounded));
        rest.take_while(move |(id, _)| id.name == first.name).map(|(id, entry)| (id, &**entry))
    }

    pub fn has_bound_to(&self, recipient: Recipient) -> bool {
        self.first_bound_to(recipient).is_some()
    }

    fn first_bound_to(&self, recipient: Recipient) -> Option<&EntryId> {
        let (first, id) = self.by_binding.range((recipient, None)..).next()?;
        id.as_ref().filter(|_| *first == recipient)
    }

    /// Panics unless the indices agree with the entries.
    pub fn check_invariants(&self) {
        let by_expiry = self.entries.iter().map(|(id, entry)| (entry.expires_at(), id.clone()));
        assert!(self.by_expiry == by_expiry.collect(), "every entry is indexed by its expiry");
        let by_binding = self
            .entries
            .iter()
            .filter_map(|(id, entry)| Some((entry.bound_to()?, Some(id.clone()))));
        assert!(self.by_binding == by_binding.collect(), "every binding is indexed");
        assert_eq!(self.long_leases, self.entries.values().filter(|it| it.is_long_lease()).count());
        assert_eq!(self.windows, self.entries.values().filter(|it| it.lease().is_none()).count());
        assert_eq!(self.sweeps.len(), self.sweeps_by_time.len(), "every sweep has a next step");
        let is_swept = |name: &Name| self.sweeps.contains_key(&Scope::Semaphore(name.clone()));
        assert!(self.resets.keys().all(is_swept), "a sweep drops the entries that a reset ended");
    }
}

/// Following our own writes.
impl LeaseIndex {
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
            damage.needs_sweep |= self.entries.contains_key(&EntryId::lease(&id.name, &id.owner));
            return None;
        }
        let old = self.remove_lease(id);
        let was_long = old.as_ref().is_some_and(KeptLease::is_long);
        let old_token = old.as_ref().and_then(|old| old.token);
        let notice = |kind| old.as_ref().map(|old| Notice { attachments: old.attachments, kind });
        let (notice, has_ended) = match event {
            LeaseEvent::Revoked(_) => (notice(EventKind::Revoked(old_token)), false),
            LeaseEvent::Ended(Ending::ReleasedByOwner) => {
                (notice(EventKind::Ended(old_token)), true)
            }
            LeaseEvent::Refreshed(_) | LeaseEvent::Ended(Ending::Lapsed) => (None, false),
            _ => (None, true),
        };
        let kind_by_ttl = |lease: &Lease| match lease.details.ttl {
            Some(ttl) if ttl.exceeds(ordinary_ms) => Kind::Long,
            _ => Kind::Ordinary,
        };
        let new = match event {
            LeaseEvent::Granted(lease, attachments) => {
                let kind = kind_by_ttl(&lease);
                Some(KeptLease::new(lease, attachments, kind))
            }
            LeaseEvent::Refreshed(lease) => {
                let (attachments, kind) = carried_on(old, &lease);
                let kind = if kind == Kind::Grown { kind } else { kind_by_ttl(&lease) };
                Some(KeptLease::new(lease, attachments, kind))
            }
            LeaseEvent::Grown(lease) => {
                let (attachments, _) = carried_on(old, &lease);
                let is_guarded = ordinary_ms < i64::MAX;
                let kind = if is_guarded { Kind::Grown } else { Kind::Ordinary };
                Some(KeptLease::new(lease, attachments, kind))
            }
            LeaseEvent::Shrunk(lease) | LeaseEvent::Revoked(lease) => {
                let (attachments, kind) = carried_on(old, &lease);
                Some(KeptLease::new(lease, attachments, kind))
            }
            LeaseEvent::Ended(_) => None,
        };
        match new.as_ref().and_then(KeptLease::long_lease) {
            Some(lease) => journal.append(&Record::held(id, &lease)),
            None if was_long => {
                journal.append(&Record::dropped(id, old_token.filter(|_| has_ended)))
            }
            None => {}
        }
        if let Some(kept) = new.filter(KeptLease::is_needed) {
            self.insert_lease(id, kept);
        }
        notice
    }

    /// Takes on a long lease that was granted before a restart. The journal gets it with the next copy.
    pub fn recover(&mut self, id: &LeaseId, lease: Lease) {
        self.insert_lease(id, KeptLease::new(lease, Attachments::default(), Kind::Long));
    }

    /// Takes on a long lease that was found in the keys.
    pub fn adopt(&mut self, id: &LeaseId, lease: Lease, journal: &mut Journal) {
        if self.is_long(&id.name, &id.owner) && self.is_damaged(&id.name) {
            return;
        }
        let (attachments, kind) = carried_on(self.remove_lease(id), &lease);
        journal.append(&Record::held(id, &lease));
        self.insert_lease(id, KeptLease::new(lease, attachments, kind.max(Kind::Long)));
    }

    /// Every lease and every window of this semaphore has ended.
    pub fn reset(&mut self, name: &Name, journal: &mut Journal) {
        if self.has_any_of(name) {
            self.resets.insert(name.clone(), self.last_serial);
            self.sweep(Scope::Semaphore(name.clone()));
            if self.recorded() > 0 {
                journal.append(&Record::reset(name));
            }
        }
    }

    fn was_reset(&self, name: &Name, entry: &Entry) -> bool {
        self.resets.get(name).is_some_and(|&serial| entry.serial <= serial)
    }

    /// Unbinds one lease that is bound to this recipient, and gives it with its token.
    pub fn unbind_one(&mut self, recipient: Recipient) -> Option<(LeaseId, Option<Token>)> {
        let id = self.first_bound_to(recipient)?.clone();
        self.by_binding.remove(&(recipient, Some(id.clone())));
        let (Kept::Lease(kept), Subject::Lease { owner, .. }) =
            (&mut self.entries.get_mut(&id)?.kept, id.subject)
        else {
            return None;
        };
        kept.attachments.bound_to = None;
        Some((LeaseId { name: id.name, owner }, kept.token))
    }

    fn insert_lease(&mut self, id: &LeaseId, kept: KeptLease) {
        self.insert(EntryId::lease(&id.name, &id.owner), Kept::Lease(kept));
    }

    fn remove_lease(&mut self, id: &LeaseId) -> Option<KeptLease> {
        if self.is_empty() {
            return None;
        }
        match self.remove(&EntryId::lease(&id.name, &id.owner))? {
            Kept::Lease(kept) => Some(kept),
            Kept::Window(_) => None,
        }
    }

    fn insert(&mut self, id: EntryId, kept: Kept) {
        self.last_serial += 1;
        let entry = Entry { kept, serial: self.last_serial, clock_steps_ms: self.clock_steps_ms };
        self.long_leases += usize::from(entry.is_long_lease());
        self.windows += usize::from(entry.lease().is_none());
        self.by_expiry.insert((entry.expires_at(), id.clone()));
        if let Some(recipient) = entry.bound_to() {
            self.by_binding.insert((recipient, Some(id.clone())));
        }
        self.entries.insert(id, Box::new(entry));
    }

    fn remove(&mut self, id: &EntryId) -> Option<Kept> {
        let entry = self.entries.remove(id)?;
        self.long_leases -= usize::from(entry.is_long_lease());
        self.windows -= usize::from(entry.lease().is_none());
        self.by_expiry.remove(&(entry.expires_at(), id.clone()));
        if let Some(recipient) = entry.bound_to() {
            self.by_binding.remove(&(recipient, Some(id.clone())));
        }
        Some(entry.kept)
    }
}

/// What a lease takes over from its old entry. One with another token is left from a lease that ended unseen.
fn carried_on(old: Option<KeptLease>, lease: &Lease) -> (Attachments, Kind) {
    let old = old.filter(|old| old.token == lease.details.token);
    old.map(|old| (old.attachments, old.kind())).unwrap_or_default()
}
