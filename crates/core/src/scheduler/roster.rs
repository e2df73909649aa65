//! The leases that the server must remember beside their keys: bound ones, an inbox's, and long ones.
//!
//! An entry follows the changes that operations report. What they can't report, a lapse that nobody
//! looks at or another program's write, is found by an audit that goes round the entries.

use std::collections::{BTreeMap, BTreeSet, LinkedList};
use std::ops::Bound;
use std::sync::Arc;

use super::lines::Lines;
use super::{Letter, Lookout, News};
use crate::{Ending, FOREVER, Fate, Lease, Name, Now, Recipient, Token};

/// How many entries the audit looks at for each housekeeping tick, and for each dead one that it finds.
const AUDITS_PER_TICK: usize = 64;
const AUDITS_PER_FIND: usize = 4;

/// What the server's file must record, so that a restart can restore the long leases.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    Held(Name, Arc<[u8]>, Lease),
    /// It is no longer long. With a token, that grant has ended for certain.
    Dropped(Name, Arc<[u8]>, Option<Token>),
    Reset(Name),
    /// The notes since [`Roster::begin_copy`] name every long lease.
    Complete,
}

/// Who is tied to a new lease.
#[derive(Clone, Copy, Default)]
pub(super) struct Ties {
    pub bound_to: Option<Recipient>,
    pub inbox: Option<Recipient>,
}

impl Ties {
    pub fn of(recipient: Recipient, binds: bool) -> Self {
        Self {
            bound_to: binds.then_some(recipient),
            inbox: recipient.is_inbox().then_some(recipient),
        }
    }
}

type LeaseId = (Name, Arc<[u8]>);

struct Entry {
    lease: Lease,
    ties: Ties,
    is_long: bool,
    /// An older copy of its keys would show a smaller weight, so it counts as long whatever its TTL.
    has_grown: bool,
    serial: u64,
}

impl Entry {
    fn new(lease: Lease, ties: Ties, is_long: bool) -> Self {
        Self { lease, ties, is_long, has_grown: false, serial: 0 }
    }
}

#[derive(Default)]
pub(super) struct Roster {
    entries: BTreeMap<LeaseId, Box<Entry>>,
    bindings: BTreeSet<(Recipient, Option<LeaseId>)>,
    /// Recipients that are gone, and may still have bindings.
    closed: LinkedList<Recipient>,
    /// Semaphores that were reset: how far their entries have been dropped, and the last serial then.
    resets: LinkedList<(LeaseId, u64)>,
    /// The last entry that the audit looked at, and how many more it owes.
    audited_to: Option<LeaseId>,
    audits_owed: usize,
    is_copying: bool,
    pub notes: Vec<Note>,
    long_leases: usize,
    last_serial: u64,
}

fn first_id(name: &Name) -> LeaseId {
    (name.clone(), Arc::default())
}

impl Roster {
    pub fn bound_leases(&self) -> usize {
        self.bindings.len()
    }

    pub fn long_leases(&self) -> usize {
        self.long_leases
    }

    pub fn has_work(&self) -> bool {
        !self.closed.is_empty() || !self.resets.is_empty() || self.audits_owed > 0
    }

    fn get(&self, name: &Name, owner: &[u8]) -> Option<&Entry> {
        let id = (!self.entries.is_empty()).then(|| (name.clone(), owner.into()))?;
        self.entries.get(&id).map(|entry| &**entry)
    }

    pub fn is_long(&self, name: &Name, owner: &[u8]) -> bool {
        self.get(name, owner).is_some_and(|entry| entry.is_long)
    }

    /// Whether only long leases concern it, when a grant has these ties.
    pub fn ignores_ordinary(&self, ties: Ties) -> bool {
        self.entries.is_empty() && ties.bound_to.or(ties.inbox).is_none()
    }

    /// Follows one change, and gives the event that an inbox is owed for it. `ties` are a grant's.
    pub fn follow(
        &mut self,
        name: &Name,
        owner: &[u8],
        fate: Fate,
        ties: Ties,
        ordinary_ms: i64,
    ) -> Option<(Recipient, News)> {
        let is_long = fate.is_long(ordinary_ms);
        if !is_long && self.ignores_ordinary(ties) {
            return None;
        }
        let id = (name.clone(), Arc::from(owner));
        let old = self.remove(&id);
        let (was_long, old_token) =
            old.as_ref().map_or((false, None), |old| (old.is_long, old.lease.record.token));
        let has_ended = !matches!(fate, Fate::Refreshed(_) | Fate::Ended(Ending::Lapsed));
        let old_inbox = old.as_ref().and_then(|old| old.ties.inbox);
        // An entry with another token is left from a lease that ended unseen.
        let carried_on = |lease: Lease| match old.filter(|_| old_token == lease.record.token) {
            Some(old) => Entry { lease, ..*old },
            None => Entry::new(lease, Ties::default(), false),
        };
        let (kept, event) = match fate {
            Fate::Granted(lease) => (Some(Entry::new(lease, ties, is_long)), None),
            Fate::Refreshed(lease) => {
                let entry = carried_on(lease);
                (Some(Entry { is_long: is_long || entry.has_grown, ..entry }), None)
            }
            Fate::Grown(lease) => {
                (Some(Entry { is_long, has_grown: is_long, ..carried_on(lease) }), None)
            }
            Fate::Shrunk(lease) => (Some(carried_on(lease)), None),
            Fate::Revoked(lease) => {
                let entry = carried_on(lease);
                let event = entry.ties.inbox.map(|inbox| (inbox, News::Revoked(old_token)));
                (Some(entry), event)
            }
            Fate::Ended(Ending::Evicted) => {
                (None, old_inbox.map(|inbox| (inbox, News::Ended(old_token))))
            }
            Fate::Ended(_) => (None, None),
        };
        if was_long && !kept.as_ref().is_some_and(|entry| entry.is_long) {
            self.notes.push(Note::Dropped(
                id.0.clone(),
                Arc::clone(&id.1),
                old_token.filter(|_| has_ended),
            ));
        }
        if let Some(entry) = kept {
            self.insert(id, entry);
        }
        event
    }

    /// Takes on a long lease that was granted elsewhere, or before a restart.
    pub fn adopt(&mut self, name: &Name, owner: &[u8], lease: Lease) {
        let id = (name.clone(), Arc::from(owner));
        let old = self.remove(&id).filter(|old| old.lease.record.token == lease.record.token);
        self.insert(id, Entry::new(lease, old.map_or_else(Ties::default, |old| old.ties), true));
    }

    fn insert(&mut self, id: LeaseId, entry: Entry) {
        if entry.is_long {
            self.long_leases += 1;
            self.notes.push(Note::Held(id.0.clone(), Arc::clone(&id.1), entry.lease.clone()));
        } else if entry.ties.bound_to.or(entry.ties.inbox).is_none() {
            return;
        }
        self.bindings.extend(entry.ties.bound_to.map(|recipient| (recipient, Some(id.clone()))));
        self.last_serial += 1;
        self.entries.insert(id, Box::new(Entry { serial: self.last_serial, ..entry }));
    }

    fn remove(&mut self, id: &LeaseId) -> Option<Box<Entry>> {
        let entry = self.entries.remove(id)?;
        self.long_leases -= usize::from(entry.is_long);
        if let Some(recipient) = entry.ties.bound_to {
            self.bindings.remove(&(recipient, Some(id.clone())));
        }
        Some(entry)
    }

    fn of(&self, name: &Name) -> impl Iterator<Item = (&LeaseId, &Entry)> {
        let name = name.clone();
        let rest = self.entries.range(first_id(&name)..).map(|(id, entry)| (id, &**entry));
        rest.take_while(move |(id, _)| id.0 == name)
    }

    pub fn has_any_of(&self, name: &Name) -> bool {
        !self.entries.is_empty() && self.of(name).next().is_some()
    }

    /// The long leases that a semaphore's keys should hold.
    pub fn long_leases_of(&self, name: &Name) -> impl Iterator<Item = (&[u8], &Lease)> {
        let resets = self.resets.iter().filter(|(id, _)| id.0 == *name);
        let reset_up_to = resets.map(|&(_, serial)| serial).max().unwrap_or(0);
        let kept =
            self.of(name).filter(move |(_, entry)| entry.is_long && entry.serial > reset_up_to);
        kept.map(|(id, entry)| (&*id.1, &entry.lease))
    }

    /// Makes every entry last as long as it would have without a step of the clock, and gives the
    /// semaphores that have long leases.
    pub fn shift(&mut self, by_ms: i64) -> Vec<Name> {
        let mut names = Vec::new();
        for ((name, _), entry) in self.entries.iter_mut().filter(|(_, entry)| entry.is_long) {
            entry.lease.expires_at = (entry.lease.expires_at + by_ms).min(FOREVER);
            if names.last() != Some(name) {
                names.push(name.clone());
            }
        }
        self.begin_copy();
        names
    }

    pub fn reset(&mut self, name: &Name) {
        if self.has_any_of(name) {
            self.resets.push_back((first_id(name), self.last_serial));
            self.notes.extend((self.long_leases > 0).then(|| Note::Reset(name.clone())));
        }
    }

    /// Drops one entry that a reset ended. Gives the event that an inbox is owed, if there was work.
    pub fn follow_reset(&mut self, now: Now) -> Option<Option<(Recipient, Letter)>> {
        let (from, up_to) = self.resets.front_mut()?;
        let next = self.entries.range((Bound::Excluded(&*from), Bound::Unbounded)).next();
        let Some((id, entry)) = next.filter(|(id, _)| id.0 == from.0) else {
            self.resets.pop_front();
            return Some(None);
        };
        let (id, has_ended) = (id.clone(), entry.serial <= *up_to);
        *from = id.clone();
        let ended = has_ended.then(|| self.remove(&id)).flatten();
        Some(ended.filter(|entry| entry.lease.expires_at > now.lapse_line()).and_then(|entry| {
            Some((
                entry.ties.inbox?,
                Letter::new(&id.0, &id.1, News::Ended(entry.lease.record.token)),
            ))
        }))
    }

    pub fn close(&mut self, recipient: Recipient) {
        if self.first_bound_to(recipient).is_some() {
            self.closed.push_back(recipient);
        }
    }

    fn first_bound_to(&self, recipient: Recipient) -> Option<&LeaseId> {
        let (first, id) = self.bindings.range((recipient, None)..).next()?;
        id.as_ref().filter(|_| *first == recipient)
    }

    /// Has one lease released whose recipient is gone, and says whether there was work.
    pub fn unbind_one(&mut self, lines: &mut Lines, now: Now) -> bool {
        let Some(&recipient) = self.closed.front() else { return false };
        let Some(id) = self.first_bound_to(recipient).cloned() else {
            self.closed.pop_front();
            return true;
        };
        self.bindings.remove(&(recipient, Some(id.clone())));
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.ties.bound_to = None;
            entry
                .lease
                .record
                .token
                .into_iter()
                .for_each(|token| lines.reclaim(&id.0, &id.1, token, now));
        }
        true
    }

    pub fn tick(&mut self) {
        self.audits_owed = self.audits_owed.max(AUDITS_PER_TICK.min(self.entries.len()));
    }

    /// Has every entry audited at once. A copy that is under way loses nothing by starting again.
    pub fn audit_all(&mut self) {
        (self.audited_to, self.audits_owed) = (None, usize::MAX);
    }

    /// Has every long lease noted again, so that the notes so far can be discarded.
    pub fn begin_copy(&mut self) {
        self.audit_all();
        self.is_copying = true;
    }

    /// Compares one entry with its keys, if any audit is owed, and says whether it did.
    pub fn audit_one(&mut self, lines: &Lines, lookout: &mut impl Lookout, now: Now) -> bool {
        if self.audits_owed == 0 {
            return false;
        }
        let from = self.audited_to.take().map_or(Bound::Unbounded, Bound::Excluded);
        let Some((id, entry)) = self.entries.range((from, Bound::Unbounded)).next() else {
            self.notes.extend(std::mem::take(&mut self.is_copying).then_some(Note::Complete));
            self.audits_owed = 0;
            return false;
        };
        let (id, lease, is_long) = (id.clone(), entry.lease.clone(), entry.is_long);
        // Another program may have extended the lease, so its keys decide, unless they lost it.
        let is_live = match lines.get(&id.0).is_some_and(|line| line.has_lost_leases) {
            true => lease.expires_at > now.lapse_line(),
            false => lookout
                .lease(&id.0, &id.1)
                .is_some_and(|found| found.record.token == lease.record.token),
        };
        self.audits_owed -= 1;
        if !is_live {
            self.remove(&id);
            self.audits_owed = self.audits_owed.saturating_add(AUDITS_PER_FIND);
            self.notes
                .extend(is_long.then(|| Note::Dropped(id.0.clone(), Arc::clone(&id.1), None)));
        } else if is_long && self.is_copying {
            self.notes.push(Note::Held(id.0.clone(), Arc::clone(&id.1), lease));
        }
        self.audited_to = Some(id);
        true
    }
}
