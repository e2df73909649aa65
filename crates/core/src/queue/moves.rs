//! How waiters join a queue, move between its parts, and leave.

use std::ops::Bound;
use std::sync::Arc;

use super::groups::turn_at;
use super::{Place, Queue, Waiter};
use crate::name::digest;
use crate::{BATCH, Error, GroupId, GroupState, Summary, Ticket};

impl Queue {
    /// `group` is the state of its group, if it has one.
    pub(crate) fn insert(
        &mut self,
        waiter: Waiter,
        group: GroupState,
        is_dormant: bool,
    ) -> Arc<Waiter> {
        let waiter = self.index(waiter);
        match waiter.request.group.as_ref().filter(|_| waiter.place.needs_room) {
            _ if is_dormant => {
                _ = self
                    .more
                    .get_or_insert_default()
                    .dormant
                    .insert(waiter.place, Arc::clone(&waiter))
            }
            Some(member) => {
                self.more.get_or_insert_default().groups.add(&member.id, Arc::clone(&waiter), group)
            }
            None => _ = self.line.insert(waiter.place, Arc::clone(&waiter)),
        }
        waiter
    }

    fn index(&mut self, waiter: Waiter) -> Arc<Waiter> {
        let waiter = Arc::new(waiter);
        self.by_owner.insert((digest(&*waiter.owner), waiter.call.ticket), Arc::clone(&waiter));
        waiter
    }

    /// Takes out this very call, if it is there. Whoever is next may fit now.
    pub fn leave(&mut self, owner: &[u8], ticket: Ticket) -> Option<Arc<Waiter>> {
        let waiter = self.by_owner.remove(&(digest(owner), ticket))?;
        let is_out = self.line.remove(&waiter.place).is_some();
        self.line_last_turn.take_if(|_| self.line.is_empty());
        if let Some(more) = &mut self.more {
            let is_out = is_out
                || more
                    .aside
                    .remove(&waiter.place)
                    .or_else(|| more.dormant.remove(&waiter.place))
                    .is_some();
            let had_turn = more.had_turn.remove(&ticket);
            match waiter.request.group.as_ref().filter(|_| waiter.place.needs_room) {
                Some(member) if had_turn => more.groups.count_called(&member.id, &waiter, -1),
                Some(member) if !is_out => more.groups.remove(&member.id, &waiter.place),
                _ => {}
            }
        }
        Some(waiter)
    }

    pub(crate) fn remove(&mut self, owner: &[u8]) -> Option<Arc<Waiter>> {
        self.leave(owner, self.find(owner)?.call.ticket)
    }

    /// Takes out some waiter: the first, if there is a line.
    pub(crate) fn pop(&mut self) -> Option<Arc<Waiter>> {
        let next = Arc::clone(self.line.values().chain(self.by_owner.values()).next()?);
        self.leave(&next.owner, next.call.ticket)
    }

    /// Notes that this waiter's group is being served.
    pub(crate) fn give_turn(&mut self, waiter: &Waiter, now_us: i64) {
        if waiter.place.needs_room && !self.has_had_turn(waiter) {
            let id = waiter.request.group.as_ref().map(|member| &member.id);
            let turn = self
                .more
                .as_mut()
                .map_or(turn_at(now_us, 0), |more| more.groups.note_turn(id, now_us));
            self.line_last_turn = if id.is_none() { Some(turn) } else { self.line_last_turn };
        }
    }

    /// For the claim whose turn it is. One from a group gets its place now: by how long its group has waited
    /// for this turn, but ahead of the line that it has just gone before.
    pub(crate) fn set_aside(&mut self, claim: &Arc<Waiter>, now_us: i64) -> Arc<Waiter> {
        let turn = self.more.as_ref().and_then(|more| more.groups.next());
        let mut arrival_us = turn.map_or(now_us, |(rank, _)| rank.since.0);
        self.give_turn(claim, now_us);
        let mut aside = Arc::clone(claim);
        if self.line.remove(&claim.place).is_none() {
            let head = self.line.keys().next().copied();
            let overtaken = head.filter(|head| {
                head.priority == claim.place.priority && head.arrival_us <= arrival_us
            });
            arrival_us = overtaken.map_or(arrival_us, |head| head.arrival_us - 1);
            aside = self.index(claim.at(Place { arrival_us, ..claim.place }));
            if let (Some(member), Some(more)) = (&claim.request.group, &mut self.more) {
                more.overtaken = overtaken.or(more.overtaken);
                more.groups.count_called(&member.id, claim, 1);
                more.groups.remove(&member.id, &claim.place);
            }
        }
        let more = self.more.get_or_insert_default();
        more.had_turn.insert(claim.call.ticket);
        more.aside.insert(Arc::clone(&aside));
        aside
    }

    /// For a waiter that doesn't fit: puts one claim back in line that came after it, or after the head of
    /// the line. Says whether there was any.
    pub(crate) fn make_way_for(&mut self, blocked: &Waiter) -> bool {
        let end = blocked.place.last_of_its_priority();
        let first = self.line.keys().next().map_or(end, |&head| head.min(end));
        let last = self.more.as_ref().and_then(|more| more.aside.last_place());
        last.filter(|&last| last > first).is_some_and(|last| self.put_back(last))
    }

    /// The same if the claims that are aside no longer all fit.
    pub(crate) fn put_back_excess(&mut self, used: i64, set_limit: Option<i64>) -> bool {
        let Some(aside) = self.more.as_ref().map(|more| &more.aside) else { return false };
        let is_over =
            set_limit.or(aside.lowest_limit()).is_none_or(|limit| used > limit - aside.permits);
        aside
            .last_place()
            .filter(|last| last.needs_room && is_over)
            .is_some_and(|last| self.put_back(last))
    }

    pub(crate) fn put_back(&mut self, place: Place) -> bool {
        let claim = self.more.as_mut().and_then(|more| more.aside.remove(&place));
        claim.map(|claim| self.line.insert(place, claim)).is_some()
    }

    /// Has every waiter screened again.
    pub(crate) fn forget_screening(&mut self) {
        self.unscreened_from = self.by_owner.keys().next().copied();
    }

    /// Looks at the next batch since a limit changed, and takes out those who can never fit. The claims that
    /// are [`Self::is_barred`] go on the list of `barred`.
    pub(crate) fn screen(
        &mut self,
        set_limit: Option<i64>,
        barred: &mut Vec<Arc<Waiter>>,
    ) -> Vec<(Arc<Waiter>, Error)> {
        if std::mem::replace(&mut self.screened_for, set_limit) != set_limit {
            self.forget_screening();
        }
        let Some(from) = self.unscreened_from else { return Vec::new() };
        let error_of = |waiter: &Waiter| {
            let group = waiter
                .request
                .group
                .as_ref()
                .and_then(|member| self.more.as_ref()?.groups.by_id.get(&member.id));
            waiter
                .request
                .limit_under(set_limit)
                .and_then(|_| {
                    waiter.request.fits_in_group(
                        group.map_or_else(GroupState::default, |group| group.state),
                        0,
                    )
                })
                .err()
        };
        let mut rest = self.by_owner.range(from..);
        let batch = rest.by_ref().take(BATCH).filter(|(_, waiter)| waiter.place.needs_room);
        let batch = batch.inspect(|(_, waiter)| {
            barred.extend(self.is_barred(waiter).then(|| Arc::clone(waiter)))
        });
        let hopeless: Vec<_> =
            batch.filter_map(|(_, waiter)| Some((Arc::clone(waiter), error_of(waiter)?))).collect();
        self.unscreened_from = rest.next().map(|(&key, _)| key);
        for (waiter, _) in &hopeless {
            self.leave(&waiter.owner, waiter.call.ticket);
        }
        hopeless
    }

    pub(crate) fn update_group(&mut self, id: &GroupId, state: GroupState) {
        self.more.iter_mut().for_each(|more| more.groups.update(id, state));
    }

    /// Takes note of the totals that an operation has left.
    pub(crate) fn see_totals(&mut self, summary: &Summary, ungrouped_used: i64) {
        if let Some(more) = &mut self.more {
            (more.totals_seen, more.ungrouped_used) = (summary.group_totals(), ungrouped_used);
        }
    }

    /// Has every group's state read again, unless these are the totals that it last saw.
    pub(crate) fn doubt_groups(&mut self, summary: Option<&Summary>) {
        if let Some(more) = self
            .more
            .as_mut()
            .filter(|more| summary.is_none_or(|summary| more.totals_seen != summary.group_totals()))
        {
            more.stale_from = Some(Bound::Unbounded);
        }
    }

    /// Reads a batch of the groups that are in doubt, and says whether none is left.
    pub(crate) fn refresh_groups(&mut self, mut read: impl FnMut(&[u8]) -> GroupState) -> bool {
        let Some(more) = &mut self.more else { return true };
        for _ in 0..BATCH {
            let Some(id) = more.stale_from.take().and_then(|from| more.groups.after(from.as_ref()))
            else {
                return true;
            };
            more.groups.update(&id, read(&id));
            more.stale_from = Some(Bound::Excluded(id));
        }
        false
    }
}
