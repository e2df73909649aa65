//! The windows and pauses in a semaphore's hash: the name's own, and one for each group that has called.
//!
//! An operation reads each at most once, and writes those that it changed when it commits. The callers
//! without a group count as the group with the empty id, while there are other groups to take turns with.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Ledger;
use crate::bounds::CROWD;
use crate::window::Window;
use crate::{GroupId, Request, Store, Token, UnixMs};

/// A group's window that has run out stays until a sweep finds it. One sweeps a batch of fields, after
/// this many new windows, or as many quarters of a second of use.
const NEW_WINDOWS_PER_SWEEP: i64 = 64;
const SWEEP_DEBT_PER_SECOND: i64 = 4;
/// The debt while a sweep goes through all the fields, since every window has run out.
const LAST_SWEEP: i64 = -1;
/// A name's window stays this long after its end, so that a late `SEM.SETTLE` still knows its length.
const KEPT_MS: i64 = 6_000;

#[derive(Debug, Default)]
pub(crate) struct OpenWindow {
    pub window: Window,
    is_changed: bool,
    /// What the operation did that the lease index must know.
    pub event: Option<WindowEvent>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum WindowEvent {
    /// No grace period would make up for forgetting these permits, which came on top of that version.
    Long { permits: i64, from_version: i64 },
    /// It had an allowance, and needs none any more.
    Short,
}

impl OpenWindow {
    /// Comes before the version changes.
    fn count_as_long(&mut self, more: i64) {
        let (permits, from_version) = match self.event {
            Some(WindowEvent::Long { permits, from_version }) => (permits, from_version),
            _ => (0, self.window.version),
        };
        self.event =
            Some(WindowEvent::Long { permits: permits.saturating_add(more), from_version });
    }
}

/// `None` is the name's own.
pub(crate) type OpenWindows = BTreeMap<Option<GroupId>, Box<OpenWindow>>;

/// A window that the journal has, for keys that may have lost it.
pub(crate) struct LostWindow {
    pub group: Option<GroupId>,
    pub copy: Window,
    /// How far the clock has stepped forward since.
    pub clock_steps_ms: i64,
}

impl<S: Store> Ledger<S> {
    pub fn has_windows(&self) -> bool {
        self.summary.windows.count > 0 || !self.windows.is_empty()
    }

    pub fn stored_window(&mut self, group: Option<&GroupId>) -> Option<Window> {
        let stored =
            (self.summary.windows.count > 0).then(|| self.store.window(group.map(|id| &**id)));
        stored?.filter(|window| window.resets == self.summary.windows.resets)
    }

    fn open_window(&mut self, group: Option<&GroupId>) -> &mut OpenWindow {
        let group = group.cloned();
        if !self.windows.contains_key(&group) {
            let mut window = self.stored_window(group.as_ref()).unwrap_or_default();
            window.catch_up(self.term, self.now.lapsed_until());
            self.windows
                .insert(group.clone(), Box::new(OpenWindow { window, ..OpenWindow::default() }));
        }
        self.windows.entry(group).or_default()
    }

    /// The name's window, or a group's. Most semaphores have none.
    pub fn window(&mut self, group: Option<&GroupId>) -> Option<&Window> {
        self.has_windows().then(|| &self.open_window(group).window)
    }

    fn change_window(&mut self, group: Option<&GroupId>, change: impl FnOnce(&mut OpenWindow)) {
        let open = self.open_window(group);
        change(open);
        open.is_changed = true;
        self.changed_groups.extend(group.cloned());
    }

    /// The group whose window follows a call's own.
    fn counting_group(&self, group: Option<&GroupId>) -> Option<GroupId> {
        group.cloned().or_else(|| (self.summary.windows.count > 1).then(GroupId::default))
    }

    /// Counts a call, whose `token` says when. Its limits size the allowances.
    pub fn count_call(&mut self, request: &Request, length_ms: i64, token: Token) {
        // A token runs ahead of the clock by a few microseconds at most, unless it was written by hand.
        let at = (token / 1000).clamp(self.now.unix_ms(), self.now.unix_ms() + 1);
        let group_limit = request.group.as_ref().and_then(|member| member.limit);
        let limits = [request.limit, group_limit];
        self.count(request.permits(), at, Some(length_ms), request.group_id(), Some(limits));
        self.summary.latest_limit = request.limit;
    }

    /// What a call spent beyond its estimate. Without a length it counts only if a window is known.
    pub fn count_excess(&mut self, permits: i64, length_ms: Option<i64>, group: Option<&GroupId>) {
        self.count(permits, self.now.unix_ms(), length_ms, group, None);
    }

    /// `limits` are the caller's for the name and for its group. Without them the latest ones stay.
    fn count(
        &mut self,
        permits: i64,
        at: UnixMs,
        length_ms: Option<i64>,
        group: Option<&GroupId>,
        limits: Option<[Option<i64>; 2]>,
    ) {
        let length_ms =
            length_ms.or_else(|| Some(self.window(None)?.latest_ms).filter(|&ms| ms > 0));
        let Some(length_ms) = length_ms else { return };
        let groups = [None].into_iter().chain(self.counting_group(group).map(Some));
        for (index, group) in groups.enumerate() {
            self.change_count(group.as_ref(), permits, |window| {
                window.count(permits, at, length_ms);
                window.limit = limits.map_or(window.limit, |limits| limits[index]);
            });
        }
    }

    /// Takes back permits of a call that was counted at this time, as far as it is still in the window.
    pub fn give_back(&mut self, permits: i64, at: UnixMs, group: Option<&GroupId>) {
        let now = self.now.lapsed_until();
        for group in [None].into_iter().chain(self.counting_group(group).map(Some)) {
            if self.window(group.as_ref()).is_some_and(|window| window.counted_with(at, now) > 0) {
                self.change_count(group.as_ref(), -permits, |window| window.give_back(permits, at));
            }
        }
    }

    /// Makes a change of so many permits, which a long window's allowance must follow.
    fn change_count(
        &mut self,
        group: Option<&GroupId>,
        permits: i64,
        change: impl FnOnce(&mut Window),
    ) {
        let set_limit =
            if group.is_some() { self.group(group).set_limit } else { self.summary.set_limit };
        let (ordinary_ms, term, now_us) = (self.ordinary_ms, self.term, self.now.unix_us);
        self.change_window(group, |open| {
            change(&mut open.window);
            // Without a limit, a group's count only decides the turns, and a fault may forget it.
            let limit = set_limit.or(open.window.limit).or(group.is_none().then_some(0));
            match limit.zip(term).filter(|_| open.window.longest_ms() > ordinary_ms) {
                Some((limit, term)) => {
                    open.count_as_long(permits.max(0));
                    open.window.spend_allowance(permits, limit, term.id, now_us);
                }
                None => {
                    open.event =
                        open.window.allowance.take().map(|_| WindowEvent::Short).or(open.event)
                }
            }
        });
    }

    /// When the name's pause ends, or a group's, if it has one.
    pub fn paused_until(&mut self, group: Option<&GroupId>) -> Option<UnixMs> {
        let now = self.now.lapsed_until();
        Some(self.window(group)?.paused_until).filter(|&until| until > now)
    }

    pub fn pause_until(&mut self, group: Option<&GroupId>, until: Option<UnixMs>) {
        if self.paused_until(group) != until {
            self.change_window(group, |open| open.window.paused_until = until.unwrap_or(0));
            self.tally.limit_changed = true;
        }
    }

    /// Of the journal's copy and the keys' own, the later one counts. The journal's is from before some calls.
    pub fn restore_window(&mut self, LostWindow { group, mut copy, clock_steps_ms }: LostWindow) {
        let stored = self.stored_window(group.as_ref()).filter(|it| it.version >= copy.version);
        if stored.is_some() && clock_steps_ms == 0 {
            return;
        }
        // The calls that the copy lacks may be this very term's, so its allowance is made no term's.
        copy.allowance.iter_mut().for_each(|allowance| allowance.term = 0);
        let mut window = stored.unwrap_or(copy);
        window.postpone(clock_steps_ms);
        window.catch_up(self.term, self.now.lapsed_until());
        window.raise_version(self.now.unix_us);
        if group.is_none() {
            self.summary.latest_limit = self.summary.latest_limit.or(window.limit);
        }
        self.change_window(group.as_ref(), |open| {
            open.window = window;
            open.event = Some(WindowEvent::Long { permits: 0, from_version: 0 });
        });
        self.is_tidy = true;
    }

    /// For a reset of a hash that must stay, because of its groups' set limits.
    pub(super) fn void_windows(&mut self) {
        self.windows.clear();
        if self.summary.windows.count > 0 {
            self.summary.windows.resets += 1;
            self.summary.windows.until = 0;
            self.was_rebuilt = true;
        }
    }

    pub(super) fn commit_windows(&mut self) {
        if self.summary.windows.count == 0 && self.windows.values().any(|open| open.is_changed) {
            self.change_window(None, |_| {});
        }
        let mut windows = std::mem::take(&mut self.windows);
        for (group, open) in windows.iter_mut().filter(|(_, open)| open.is_changed) {
            open.window.resets = self.summary.windows.resets;
            let is_new = self.put_window(group.as_deref(), Some(&open.window)) > 0;
            let totals = &mut self.summary.windows;
            totals.count = totals.count.max(1);
            totals.sweep_debt = totals.sweep_debt.max(0) + i64::from(is_new);
            // Whole seconds, so that few calls have to write the summary.
            let ends_at = (open.window.ends_at() / 1000 + 1) * 1000;
            if ends_at > totals.until {
                totals.until = ends_at;
                totals.sweep_debt += SWEEP_DEBT_PER_SECOND * i64::from(totals.count > 1);
                self.windows_last_longer = true;
            } else if totals.count == 1 && self.tally.limit_changed {
                // A pause may have ended early.
                totals.until = ends_at.max(self.now.unix_ms());
                self.deadlines.refit();
            }
        }
        self.windows = windows;
    }

    /// Gives the change in the number of fields.
    fn put_window(&mut self, group: Option<&[u8]>, window: Option<&Window>) -> i64 {
        let before = self.store.field_count();
        self.store.put_window(group, window);
        let added = self.store.field_count() - before;
        self.summary.windows.count = (self.summary.windows.count + added).max(0);
        self.summary.balance += added;
        added
    }

    /// When all the windows can go.
    fn windows_end_at(&self) -> Option<UnixMs> {
        let totals = self.summary.windows;
        (totals.count > 0).then(|| totals.until + if totals.count > 1 { 0 } else { KEPT_MS })
    }

    /// When the groups' windows must be swept, since the hash may outlast them or is too large to be freed at once.
    pub fn sweep_at(&self) -> Option<UnixMs> {
        let count = self.summary.windows.count;
        let hash_may_stay = self.summary.has_set_limits() || self.store.owner_count() > 0;
        self.windows_end_at().filter(|_| count > CROWD || count > 1 && hash_may_stay)
    }

    /// Removes some of the windows that have run out.
    pub(super) fn sweep_windows(&mut self) {
        let (totals, now) = (self.summary.windows, self.now.lapsed_until());
        if totals.count == 0 || self.windows.values().any(|open| open.is_changed) {
            return;
        }
        let all_have_ended = self.windows_end_at().is_some_and(|at| at <= now);
        if all_have_ended && totals.sweep_debt != LAST_SWEEP {
            self.summary.windows.cursor = 0;
        } else if !all_have_ended && totals.sweep_debt < NEW_WINDOWS_PER_SWEEP {
            return;
        }
        if totals.count > 1 {
            let (batch, cursor) = self.store.scan_windows(self.summary.windows.cursor);
            for (group, window) in batch {
                let is_live = |it: Window| it.resets == totals.resets && it.ends_at() > now;
                if all_have_ended || !window.is_some_and(is_live) {
                    self.put_window(Some(&group), None);
                    self.windows.remove(&Some(Arc::clone(&group)));
                }
            }
            self.summary.windows.cursor = cursor;
        }
        self.summary.windows.sweep_debt = if all_have_ended { LAST_SWEEP } else { 0 };
        if all_have_ended && (self.summary.windows.cursor == 0 || totals.count == 1) {
            self.summary.windows.count = 1;
            if totals.until + KEPT_MS <= now {
                self.put_window(None, None);
                self.windows.clear();
                self.summary.windows = Default::default();
            }
        }
    }
}
