//! Brings the index's entries up to date: at their expiry, and by sweeps that compare them with the keys.

use std::ops::Bound::{Excluded, Unbounded};

use super::{EntryId, Kept, KeptLease, LeaseIndex, Notice, Subject};
use crate::journal::{Journal, Record};
use crate::{EventKind, FOREVER, Lease, LeaseId, Name, Now, Window};

/// After a sweep, the same one doesn't begin again for this long for each entry that it compared. So
/// however often other programs write, sweeps take about a tenth of the server's time at most.
const REST_PER_ENTRY_US: i64 = 25;

/// What a sweep covers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    All,
    Semaphore(Name),
}

#[derive(Default)]
pub(super) struct Sweep {
    /// The last entry that it came to. It has none before it begins, and while it rests.
    pub at: Option<EntryId>,
    /// It skips the entries that were written after it began, so that it ends however fast they come.
    up_to_serial: u64,
    compared: i64,
    /// It copies the long leases that it finds to the journal's file of this generation.
    copy: Option<u64>,
    /// Keys have changed since it began.
    must_run: bool,
}

/// What the keys say of an entry that a sweep asks about.
pub(crate) enum Finding {
    Lease(Lease),
    Window(Window),
    Gone,
    /// This server no longer keeps the semaphore. It may live on at another.
    Elsewhere,
}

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
        look: impl FnOnce(&EntryId) -> Finding,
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
            (Scope::Semaphore(name), at) => self.entries_of(name, at.as_ref()).next(),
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
        self.sweeps_by_time.insert((next_step_us, scope.clone()));
        self.sweeps.insert(scope, sweep);
        notice
    }

    /// Brings one entry up to date, or drops it. Without a `finding`, the entry itself decides.
    pub(super) fn update(
        &mut self,
        id: &EntryId,
        finding: Option<Finding>,
        must_copy: bool,
        now: Now,
        journal: &mut Journal,
    ) -> Option<(LeaseId, Notice)> {
        // A step of the clock must be noticed before the entry that shows it is rewritten.
        let is_damaged = self.is_damaged(&id.name);
        let notice = match &id.subject {
            Subject::Lease { owner, .. } => {
                let lease = LeaseId::new(&id.name, owner);
                self.update_lease(id, &lease, finding, must_copy, now, journal)
                    .map(|it| (lease, it))
            }
            Subject::Window(group) => {
                self.update_window(&id.name, group.as_ref(), finding, must_copy, now, journal);
                None
            }
        };
        if is_damaged && !self.has_any_of(&id.name) {
            self.damaged.remove(&id.name);
        }
        notice
    }

    fn update_lease(
        &mut self,
        entry_id: &EntryId,
        id: &LeaseId,
        finding: Option<Finding>,
        must_copy: bool,
        now: Now,
        journal: &mut Journal,
    ) -> Option<Notice> {
        let entry = self.entries.get(entry_id)?;
        let Kept::Lease(kept) = &entry.kept else { return None };
        let steps_ms = self.clock_steps_ms - entry.clock_steps_ms;
        let expires_at = (kept.expires_at + if kept.is_long() { steps_ms } else { 0 }).min(FOREVER);
        let (token, is_live) = (kept.token, expires_at > now.lapsed_until());
        let was_reset = self.was_reset(&id.name, entry);
        let (current, ended_token) = match finding {
            _ if was_reset => (None, token),
            Some(Finding::Lease(found)) if found.details.token == token => {
                (Some(KeptLease::new(found, kept.attachments, kept.kind())), None)
            }
            Some(Finding::Elsewhere) => (None, None),
            Some(_) => (None, token),
            None => (is_live.then(|| kept.lasting_until(expires_at)), None),
        };
        if let Some(current) = current {
            let has_changed = current != *kept || steps_ms != 0;
            if (has_changed || must_copy)
                && let Some(lease) = current.long_lease()
            {
                journal.append(&Record::held(id, &lease));
            }
            if has_changed {
                self.remove_lease(id);
                self.insert_lease(id, current);
            }
            return None;
        }
        let old = self.remove_lease(id)?;
        if old.is_long() {
            journal.append(&Record::dropped(id, ended_token));
        }
        let kind = EventKind::Ended(token);
        (was_reset && is_live).then_some(Notice { attachments: old.attachments, kind })
    }
}
