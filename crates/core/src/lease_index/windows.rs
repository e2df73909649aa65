//! The windows that outlast a grace period, and which of their calls may be answered without a wait.
//!
//! Each new allowance is a *checkpoint*: the journal gets a copy of the window, and the replicas are asked.
//! Once both have it, any copy that a fault can leave owns up to that allowance, so calls within it need no
//! confirmation. The next is issued when half is left, and is confirmed by the time that it is needed.

use super::{EntryId, Finding, Kept, LeaseIndex};
use crate::journal::{Journal, Record};
use crate::ledger::{LostWindow, WindowEvent};
use crate::{GroupId, Name, Now, UnixMs, Window};

pub(super) struct KeptWindow {
    /// As of its last checkpoint, and encoded.
    copy: Box<[u8]>,
    version: i64,
    pub ends_at: UnixMs,
    /// The clock's steps that the copy and the keys have yet to make up for.
    clock_steps_ms: i64,
    /// There is none until this server counts a call in it.
    spending: Option<Spending>,
}

#[derive(Default)]
struct Spending {
    spent: i64,
    confirmed: Ceiling,
    /// The oldest checkpoint that is not known to be confirmed, and the newest. They are boxed, since
    /// every lease's entry is as large as a window's.
    pending: Box<[Option<(Progress, Ceiling)>; 2]>,
}

/// How far `spent` may go, and until when.
#[derive(Clone, Copy, Default)]
struct Ceiling {
    spent: i64,
    until: UnixMs,
}

/// A mark of the journal's, and a time on the steady clock for the replicas.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    pub mark: i64,
    pub at_us: i64,
}

impl KeptWindow {
    fn of(window: &Window, spending: Option<Spending>) -> Self {
        let (version, ends_at) = (window.version, window.ends_at());
        Self { copy: window.encode().into(), version, ends_at, clock_steps_ms: 0, spending }
    }

    pub fn as_lost(&self, group: Option<GroupId>) -> Option<LostWindow> {
        Some(LostWindow {
            group,
            copy: Window::decode(&self.copy)?,
            clock_steps_ms: self.clock_steps_ms,
        })
    }
}

impl Spending {
    fn add_checkpoint(&mut self, needs: Progress, new: Ceiling) {
        // A fault may leave the new copy before it is confirmed, so a smaller allowance binds at once.
        let pending = self.pending.iter_mut().flatten().map(|(_, ceiling)| ceiling);
        for ceiling in pending.chain([&mut self.confirmed]) {
            *ceiling = Ceiling {
                spent: ceiling.spent.min(new.spent),
                until: ceiling.until.min(new.until),
            };
        }
        self.pending[usize::from(self.pending[0].is_some())] = Some((needs, new));
    }

    fn is_covered(&mut self, reached: Progress, now: Now) -> bool {
        let has_come = |(needs, _): &mut (Progress, _)| {
            needs.mark <= reached.mark && needs.at_us <= reached.at_us
        };
        while let Some((_, ceiling)) = self.pending[0].take_if(has_come) {
            self.confirmed = ceiling;
            self.pending.swap(0, 1);
        }
        self.spent <= self.confirmed.spent && now.unix_ms() < self.confirmed.until
    }
}

impl LeaseIndex {
    fn kept_window(&mut self, id: &EntryId) -> Option<&mut KeptWindow> {
        match &mut self.entries.get_mut(id)?.kept {
            Kept::Window(kept) => Some(kept),
            Kept::Lease(_) => None,
        }
    }

    /// Says whether it has made a checkpoint, which is to be confirmed.
    pub fn follow_window(
        &mut self,
        (name, group): (&Name, Option<&GroupId>),
        window: &Window,
        event: WindowEvent,
        now: Now,
        journal: &mut Journal,
    ) -> bool {
        let id = EntryId::window(name, group);
        let WindowEvent::Long { permits, from_version } = event else {
            self.drop_window(name, group, journal);
            return false;
        };
        // Another version is that of a window which was reset, deleted or replaced meanwhile.
        let mut kept = self.kept_window(&id).filter(|kept| kept.version == from_version);
        if let Some(spending) = kept.as_mut().and_then(|kept| kept.spending.as_mut()) {
            spending.spent = spending.spent.saturating_add(permits);
            if window.version == from_version {
                return false;
            }
        }
        let spending = kept.and_then(|kept| kept.spending.take());
        // It begins anew before the sum could overflow.
        let spending = spending.filter(|spending| spending.spent < i64::MAX / 2);
        let mut spending =
            spending.unwrap_or_else(|| Spending { spent: permits, ..Spending::default() });
        let needs = Progress { mark: journal.mark() + 1, at_us: now.steady_us };
        let (allowed, until) = window.allowance.map_or((0, 0), |it| (it.permits, it.until));
        spending.add_checkpoint(needs, Ceiling { spent: spending.spent + allowed, until });
        self.put_window(name, group, KeptWindow::of(window, Some(spending)), journal);
        true
    }

    /// Whether all that this window has counted would survive a fault, with confirmation that far on.
    pub fn covers(
        &mut self,
        name: &Name,
        group: Option<&GroupId>,
        reached: Progress,
        now: Now,
    ) -> bool {
        let Some(kept) = self.kept_window(&EntryId::window(name, group)) else { return true };
        kept.spending.as_mut().is_none_or(|spending| spending.is_covered(reached, now))
    }

    /// Takes on a window from the journal of an earlier run. The new journal gets it with the next copy.
    pub fn recover_window(&mut self, name: &Name, group: Option<&GroupId>, window: &Window) {
        self.insert(EntryId::window(name, group), Kept::Window(KeptWindow::of(window, None)));
    }

    /// Takes on a window that was found in the keys.
    pub fn adopt_window(
        &mut self,
        name: &Name,
        group: Option<&GroupId>,
        window: &Window,
        journal: &mut Journal,
    ) {
        if !self.entries.contains_key(&EntryId::window(name, group)) {
            self.put_window(name, group, KeptWindow::of(window, None), journal);
        }
    }

    pub(super) fn update_window(
        &mut self,
        name: &Name,
        group: Option<&GroupId>,
        finding: Option<Finding>,
        must_copy: bool,
        now: Now,
        journal: &mut Journal,
    ) {
        let id = EntryId::window(name, group);
        let Some(entry) = self.entries.get(&id) else { return };
        let Kept::Window(kept) = &entry.kept else { return };
        let steps_ms = self.clock_steps_ms - entry.clock_steps_ms;
        if self.was_reset(name, entry) || kept.ends_at + steps_ms <= now.lapsed_until() {
            return self.drop_window(name, group, journal);
        }
        match finding {
            Some(Finding::Window(found)) if found.version != kept.version => {
                return self.put_window(name, group, KeptWindow::of(&found, None), journal);
            }
            Some(Finding::Window(_)) | None => {}
            Some(_) => return self.drop_window(name, group, journal),
        }
        if must_copy {
            journal.append(&Record::window(name, group, &kept.copy));
        }
        if steps_ms != 0
            && let Some(Kept::Window(mut kept)) = self.remove(&id)
        {
            kept.ends_at += steps_ms;
            kept.clock_steps_ms += steps_ms;
            self.insert(id, Kept::Window(kept));
        }
    }

    fn put_window(
        &mut self,
        name: &Name,
        group: Option<&GroupId>,
        kept: KeptWindow,
        journal: &mut Journal,
    ) {
        let id = EntryId::window(name, group);
        journal.append(&Record::window(name, group, &kept.copy));
        self.remove(&id);
        self.insert(id, Kept::Window(kept));
    }

    fn drop_window(&mut self, name: &Name, group: Option<&GroupId>, journal: &mut Journal) {
        if self.remove(&EntryId::window(name, group)).is_some() {
            journal.append(&Record::window(name, group, &[]));
        }
    }
}
