//! Whether a request fits, with no regard to who waits, and what holds it up if it doesn't.

use std::cmp::Reverse;

use super::Ledger;
use crate::window::Window;
use crate::{
    Error, GroupId, GroupState, Hindrance, Name, Now, Pause, Refusal, Request, Store, UnixMs,
};

/// What keeps a call from being granted at one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HoldUp {
    pub reason: Hindrance,
    /// When it will be over, where time alone ends it.
    pub until: Option<UnixMs>,
    /// The group's, if that is what lacks room.
    pub used: i64,
    pub limit: Option<i64>,
    /// It holds up the caller's group, and nobody else.
    pub is_groups: bool,
}

impl HoldUp {
    /// Whether a waiter that stood in line here would keep no free permit from anybody.
    pub fn is_total(&self) -> bool {
        self.is_groups
            || self.reason > Hindrance::Limit
            || self.limit.is_some_and(|limit| self.used >= limit)
    }

    /// The greater it is, the longer the hold-up is likely to last.
    pub fn weight(&self) -> impl Ord + use<> {
        (self.limit == Some(0), self.until, self.reason, Reverse(self.limit))
    }

    pub fn refusal(&self, name: &Name, waiters: usize, now: Now) -> Refusal {
        Refusal {
            reason: self.reason,
            name: name.clone(),
            retry_after_ms: self.until.map(|until| (until - now.unix_ms()).max(1)),
            used: Some(self.used),
            limit: self.limit,
            waiters: waiters as i64,
        }
    }
}

/// What one group has of a semaphore.
#[derive(Clone, Debug, Default)]
pub(crate) struct GroupUse {
    pub state: GroupState,
    pub window: Option<Box<Window>>,
}

impl GroupUse {
    /// As this caller sees it.
    pub fn used(&self, request: &Request, now: UnixMs) -> i64 {
        let counted = self.window.as_ref().map_or(0, |it| it.used(request.window_ms(), now));
        self.state.used.saturating_add(counted)
    }

    /// A request that can never fit counts as fitting, so that it gets a turn in which it is told so.
    pub fn has_room_for(&self, request: &Request, reserved: Option<&Request>, now: UnixMs) -> bool {
        let is_paused = self.window.as_ref().is_some_and(|window| window.paused_until > now);
        match group_room(request, self.state.set_limit, reserved) {
            Ok(room) => !is_paused && room.is_none_or(|room| self.used(request, now) <= room),
            Err(_) => true,
        }
    }

    /// When the answers of the last two may next change by themselves.
    pub fn changes_at(&self, request: &Request, now: UnixMs) -> Option<UnixMs> {
        let window = self.window.as_ref()?;
        let pause_end = Some(window.paused_until).filter(|&until| until > now);
        pause_end.or_else(|| window.frees_at(1, request.window_ms(), now))
    }
}

/// The most that its group may have in use for this request to fit, and one of the group's that is `reserved`.
fn group_room(
    request: &Request,
    set_limit: Option<i64>,
    reserved: Option<&Request>,
) -> Result<Option<i64>, Error> {
    let reserved = reserved.filter(|reserved| reserved.group_id() == request.group_id());
    let limit_of_reserved = reserved.and_then(|it| it.group_limit_under(set_limit).ok()?);
    let lowest = request.group_limit_under(set_limit)?.into_iter().chain(limit_of_reserved).min();
    Ok(lowest.map(|limit| limit - request.permits() - reserved.map_or(0, Request::permits)))
}

impl<S: Store> Ledger<S> {
    /// Without an id, that of the callers without a group.
    pub fn group_use(&mut self, id: Option<&GroupId>) -> GroupUse {
        let state = match id {
            Some(_) => self.group(id),
            None => GroupState { used: self.ungrouped_used(), ..GroupState::default() },
        };
        let id = self.has_windows().then(|| id.cloned().unwrap_or_default());
        let window = id.and_then(|id| self.window(Some(&id)).cloned().map(Box::new));
        GroupUse { state, window }
    }

    /// The leases' permits, and what this caller's window has counted.
    pub fn used_for(&mut self, request: &Request) -> i64 {
        self.used().saturating_add(self.counted(None, request.window_ms()))
    }

    pub fn counted(&mut self, group: Option<&GroupId>, length_ms: Option<i64>) -> i64 {
        let now = self.now.lapsed_until();
        self.window(group).map_or(0, |window| window.used(length_ms, now))
    }

    /// For a request that needs room, beside one for which permits are `reserved`. It is an error if the
    /// request could never be granted.
    #[inline]
    pub fn hold_up(
        &mut self,
        request: &Request,
        reserved: Option<&Request>,
    ) -> Result<Option<HoldUp>, Error> {
        let (set_limit, id) = (self.summary.set_limit, request.group_id());
        let (limit, used) = (request.limit_under(set_limit)?, self.used_for(request));
        let mut found = None;
        let mut add = |reason, until: Option<UnixMs>, (used, limit), is_groups| {
            let earlier: Option<HoldUp> = found;
            found = Some(HoldUp {
                reason,
                until: until.max(earlier.and_then(|it| it.until)).filter(|_| until.is_some()),
                used,
                limit: Some(limit),
                is_groups: is_groups || earlier.is_some_and(|it| it.is_groups),
            });
        };

        // The reservation must still fit under its own limit.
        let lowest =
            reserved.and_then(|it| set_limit.or(it.limit)).map_or(limit, |it| it.min(limit));
        let room = lowest - request.permits() - reserved.map_or(0, Request::permits);
        if used > room {
            let is_full = used > limit - request.permits();
            let reason = if is_full { Hindrance::Limit } else { Hindrance::Queue };
            add(
                reason,
                self.frees_at(None, used.saturating_sub(room), request),
                (used, limit),
                false,
            );
        }
        if id.is_some() {
            let state = self.group(id);
            if let Some(room) = group_room(request, state.set_limit, reserved)?
                && let used = state.used.saturating_add(self.counted(id, request.window_ms()))
                && used > room
            {
                let own_limit = request.group_limit_under(state.set_limit)?;
                let is_full = own_limit.is_some_and(|limit| used > limit - request.permits());
                let reason = if is_full { Hindrance::GroupLimit } else { Hindrance::Queue };
                let until = self.frees_at(id, used.saturating_sub(room), request);
                add(reason, until, (used, own_limit.unwrap_or(limit)), true);
            }
        }
        if self.has_windows() {
            for group in [None].into_iter().chain(id.map(Some)) {
                if let Some(until) = self.paused_until(group) {
                    add(Hindrance::Paused, Some(until), (used, limit), group.is_some());
                }
            }
        }
        Ok(found.map(|it| HoldUp { until: it.until.map(|at| at + self.now.lag_ms), ..it }))
    }

    /// What holds up a request that has this `lack` of room, or none, during a `pause` or behind others.
    pub fn hold_up_in_line(
        &mut self,
        request: &Request,
        lack: Option<HoldUp>,
        pause: Option<Pause>,
        is_first: bool,
    ) -> Option<HoldUp> {
        let (reason, until) = match pause {
            Some(pause) => (Hindrance::Grace, Some(self.now.unix_ms() + pause.left_ms)),
            None if lack.is_none() && !is_first => (Hindrance::Queue, None),
            None => return lack,
        };
        let (used, limit) = (self.used_for(request), self.summary.set_limit.or(request.limit));
        Some(HoldUp { reason, until, used, limit, is_groups: false })
    }

    fn frees_at(
        &mut self,
        group: Option<&GroupId>,
        permits: i64,
        request: &Request,
    ) -> Option<UnixMs> {
        let now = self.now.lapsed_until();
        self.window(group)?.frees_at(permits, request.window_ms(), now)
    }
}
