//! Who waits for one semaphore, and whose turn it is.
//!
//! A waiter is in one of four parts:
//! - The **line** is in the order of places. It has the callers without a group, who count as one group.
//! - A **group** has its own members until their turn comes.
//! - A multi-acquire whose turn has come, and that fits here, has its permits **reserved** until it fits
//!   at its other names too. It goes back to the line if an earlier place lacks room. So the earliest
//!   wait of all is held up by leases alone, and no waits can hold each other up in a circle.
//! - A multi-acquire with a group is **inactive** at its other names until the group's turn comes at the
//!   first. Only then does it get its place, so one tenant's backlog stands in nobody's way elsewhere.

mod groups;
mod waiter;

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::ops::Bound;
use std::sync::Arc;

use groups::{Group, Groups, Rank, Since};
pub(crate) use waiter::{Place, Wait, Waiter};

use crate::name::digest;
use crate::{BATCH, CallId, Error, GroupId, GroupState, Summary};

/// The most priorities and groups that are searched for the longest wait.
const SEARCHED_FOR_OLDEST: usize = 256;
/// A position is found by counting the waiters before it, but only this far, since that takes time.
const COUNTED_FOR_POSITION: usize = 10_000;

type ByPlace = BTreeMap<Place, Arc<Waiter>>;

/// The calls that wait for one semaphore, at most one per owner.
#[derive(Debug, Default)]
pub(crate) struct Queue {
    line: ByPlace,
    /// When the callers without a group last had a turn. It is forgotten when none of them is left.
    line_last_turn: Option<Since>,
    /// Every waiter, by a digest of its owner, so that a search among a million follows no pointers.
    by_owner: BTreeMap<(u64, CallId), Arc<Waiter>>,
    newest_call: CallId,
    /// Most queues have neither groups nor multi-acquires, and so need none of this.
    more: Option<Box<More>>,
    /// When a limit changes, every waiter is *screened*, a batch at a time: one that can never fit under
    /// the new limit gets an error. These are that limit, and the first waiter that is still to do.
    screened_for: Option<i64>,
    unscreened_from: Option<(u64, CallId)>,
}

#[derive(Debug, Default)]
struct More {
    groups: Groups,
    reserved: Reserved,
    inactive: ByPlace,
    /// The multi-acquires that have had permits reserved. Back in the line, they need no second turn.
    had_turn: BTreeSet<CallId>,
    /// The last head of the line that a group's multi-acquire went before.
    overtaken: Option<Place>,
    /// The summary's totals that the groups' states go with. Other totals mean another program's write.
    totals_seen: (i64, i64),
    /// From this group on, the states are yet to be read from the keys again.
    stale_from: Option<Bound<GroupId>>,
    ungrouped_used: i64,
}

/// The multi-acquires that fit here and are held up elsewhere. Those behind them may use what is left.
#[derive(Debug, Default)]
struct Reserved {
    waiters: ByPlace,
    permits: i64,
    ungrouped_permits: i64,
    /// How many of the waiters have each `LIMIT`. All must still fit under the lowest.
    limits: BTreeMap<i64, usize>,
}

impl Reserved {
    fn lowest_limit(&self) -> Option<i64> {
        self.limits.keys().next().copied()
    }

    fn last_place(&self) -> Option<Place> {
        self.waiters.keys().next_back().copied()
    }

    fn insert(&mut self, waiter: Arc<Waiter>) {
        self.count(&waiter, 1);
        self.waiters.insert(waiter.place, waiter);
    }

    fn remove(&mut self, place: &Place) -> Option<Arc<Waiter>> {
        self.waiters.remove(place).inspect(|waiter| self.count(waiter, -1))
    }

    fn count(&mut self, waiter: &Waiter, sign: i64) {
        self.permits += sign * waiter.need();
        if waiter.request().group.is_none() {
            self.ungrouped_permits += sign * waiter.need();
        }
        if let Some(limit) = waiter.request().limit
            && waiter.need() > 0
        {
            let count = self.limits.entry(limit).or_default();
            *count = count.saturating_add_signed(sign as isize);
            if *count == 0 {
                self.limits.remove(&limit);
            }
        }
    }
}

/// Whose turn it is, and whether it fits.
impl Queue {
    /// Whose turn it is, when the callers without a group use this many permits.
    pub fn next(&self, ungrouped_used: i64) -> Option<&Arc<Waiter>> {
        let head = self.line.values().next();
        let Some(more) = &self.more else { return head };
        let Some((rank, member)) = more.groups.next() else { return head };
        let Some(head) = head else { return Some(member) };

        let own =
            Rank::of(head, ungrouped_used + more.reserved.ungrouped_permits, self.line_last_turn);
        // A multi-acquire that goes before an older waiter takes an earlier place in all its queues, and
        // if that went on for ever it could starve the waiters there. So a waiter is overtaken like this
        // only once, and only at its first name.
        let keeps_its_place = member.wait.is_multi()
            && head.place.arrival_us <= rank.since.at_us
            && (more.overtaken == Some(head.place) || head.part > 0);
        let head_goes_first = !head.place.needs_room
            || own < rank
            || own.priority == rank.priority && (keeps_its_place || self.has_had_turn(head));
        Some(if head_goes_first { head } else { member })
    }

    /// Whether this waiter must go on waiting, beside the permits that are `used` or reserved. One that
    /// can never fit lacks no room, so that it gets a turn in which it is told so.
    pub fn lacks_room(&self, waiter: &Waiter, used: i64, set_limit: Option<i64>) -> bool {
        let Ok(mut limit) = waiter.request().limit_under(set_limit) else { return false };
        let mut need = waiter.need();
        if let Some(more) = &self.more {
            need += more.reserved.permits;
            limit = limit.min(set_limit.or(more.reserved.lowest_limit()).unwrap_or(limit));
        }
        waiter.place.needs_room && used > limit - need
    }

    /// Where a call belongs. A retry at the same priority keeps its owner's place, if that is better.
    pub fn place_for(&self, owner: &[u8], new: Place) -> Place {
        let kept = self.find(owner).map(|older| older.place.with_need_of_room(true));
        kept.filter(|kept| kept.priority == new.priority).map_or(new, |kept| kept.min(new))
    }

    /// Whether this call's leaving may let another in.
    pub fn may_hold_up_others(&self, call: CallId) -> bool {
        self.more.is_some() || self.line.values().next().is_some_and(|head| head.call() == call)
    }

    pub fn is_reserved(&self, waiter: &Waiter) -> bool {
        self.more.as_ref().is_some_and(|more| more.reserved.waiters.contains_key(&waiter.place))
    }

    pub fn is_inactive(&self, waiter: &Waiter) -> bool {
        self.more.as_ref().is_some_and(|more| more.inactive.contains_key(&waiter.place))
    }

    /// Whether this multi-acquire's turn has come, so that it has its place.
    pub fn has_had_turn(&self, waiter: &Waiter) -> bool {
        self.more.as_ref().is_some_and(|more| more.had_turn.contains(&waiter.call()))
    }

    /// Whether this multi-acquire's group has lost the room that it had at its turn.
    pub fn has_lost_group_room(&self, waiter: &Waiter) -> bool {
        self.has_had_turn(waiter)
            && waiter.turn_group().and_then(|id| self.group(id)).is_some_and(|group| {
                waiter.request().fits_in_group(group.state, group.state.used) == Ok(false)
            })
    }

    fn group(&self, id: &[u8]) -> Option<&Group> {
        self.more.as_ref()?.groups.by_id.get(id).map(|group| &**group)
    }
}

/// How waiters join, move between the parts, and leave.
impl Queue {
    /// `group` is the state of its group, if it has one.
    pub fn insert(&mut self, waiter: Waiter, group: GroupState, is_inactive: bool) {
        let waiter = self.index(waiter);
        if is_inactive {
            self.more.get_or_insert_default().inactive.insert(waiter.place, waiter);
        } else if let Some(id) = waiter.turn_group() {
            self.more.get_or_insert_default().groups.add(id, Arc::clone(&waiter), group);
        } else {
            self.line.insert(waiter.place, waiter);
        }
    }

    fn index(&mut self, waiter: Waiter) -> Arc<Waiter> {
        let waiter = Arc::new(waiter);
        self.newest_call = self.newest_call.max(waiter.call());
        self.by_owner.insert((digest(&**waiter.owner()), waiter.call()), Arc::clone(&waiter));
        waiter
    }

    pub fn get(&self, wait: &Wait) -> Option<&Arc<Waiter>> {
        self.by_owner.get(&(digest(&*wait.owner), wait.call))
    }

    pub fn find(&self, owner: &[u8]) -> Option<&Arc<Waiter>> {
        let digest = (!self.is_empty()).then(|| digest(owner))?;
        let alike = self.by_owner.range((digest, CallId(0))..=(digest, CallId(u64::MAX)));
        alike.map(|(_, waiter)| waiter).find(|waiter| **waiter.owner() == *owner)
    }

    /// Takes this wait out, and says whether it was there. Whoever is next may fit now.
    pub fn leave(&mut self, wait: &Wait) -> bool {
        let Some(waiter) = self.by_owner.remove(&(digest(&*wait.owner), wait.call)) else {
            return false;
        };
        self.line.remove(&waiter.place);
        if self.line.is_empty() {
            self.line_last_turn = None;
        }
        if let Some(more) = &mut self.more {
            more.reserved.remove(&waiter.place);
            more.inactive.remove(&waiter.place);
            match (more.had_turn.remove(&wait.call), waiter.turn_group()) {
                (true, Some(id)) => more.groups.count_past_turn(id, &waiter, -1),
                (false, Some(id)) => more.groups.remove(id, &waiter.place),
                (_, None) => {}
            }
        }
        true
    }

    /// Takes out some wait: the first, if there is a line.
    pub fn pop(&mut self) -> Option<Arc<Wait>> {
        let wait = Arc::clone(&self.line.values().chain(self.by_owner.values()).next()?.wait);
        self.leave(&wait);
        Some(wait)
    }

    /// This waiter is being served, so its group goes behind the others that hold as much.
    pub fn give_turn(&mut self, waiter: &Waiter, now_us: i64) {
        if !waiter.place.needs_room || self.has_had_turn(waiter) {
            return;
        }
        let turn = match &mut self.more {
            Some(more) => more.groups.give_turn(waiter.turn_group(), now_us),
            None => Since::turn(now_us, 0),
        };
        if waiter.turn_group().is_none() {
            self.line_last_turn = Some(turn);
        }
    }

    /// Reserves permits for the multi-acquire whose turn it is. One from a group gets its place now: by
    /// how long its group has waited for this turn, but ahead of the line that it has just gone before.
    pub fn reserve(&mut self, waiter: &Arc<Waiter>, now_us: i64) {
        let turn = self.more.as_ref().and_then(|more| more.groups.next());
        let waited_since_us = turn.map_or(now_us, |(rank, _)| rank.since.at_us);
        self.give_turn(waiter, now_us);
        let mut reserved = Arc::clone(waiter);
        if self.line.remove(&waiter.place).is_none() {
            let overtaken = self.line.keys().next().copied().filter(|head| {
                head.priority == waiter.place.priority && head.arrival_us <= waited_since_us
            });
            let arrival_us = overtaken.map_or(waited_since_us, |head| head.arrival_us - 1);
            reserved = self.index(waiter.at(Place { arrival_us, ..waiter.place }));
            if let (Some(id), Some(more)) = (waiter.turn_group(), &mut self.more) {
                more.overtaken = overtaken.or(more.overtaken);
                more.groups.count_past_turn(id, waiter, 1);
                more.groups.remove(id, &waiter.place);
            }
        }
        let more = self.more.get_or_insert_default();
        more.had_turn.insert(waiter.call());
        more.reserved.insert(reserved);
    }

    /// For a waiter that lacks room: cancels the last reservation, if that is for a later place than its
    /// own or the head of the line's. Says whether there was one.
    pub fn make_way_for(&mut self, blocked: &Waiter) -> bool {
        let end = blocked.place.last_of_its_priority();
        let first = self.line.keys().next().map_or(end, |&head| head.min(end));
        let last = self.more.as_ref().and_then(|more| more.reserved.last_place());
        last.is_some_and(|last| last > first && self.unreserve(last))
    }

    /// Cancels the last reservation if they no longer all fit, and says whether it did.
    pub fn unreserve_excess(&mut self, used: i64, set_limit: Option<i64>) -> bool {
        let Some(reserved) = self.more.as_ref().map(|more| &more.reserved) else { return false };
        let limit = set_limit.or(reserved.lowest_limit());
        let is_over = limit.is_none_or(|limit| used > limit - reserved.permits);
        reserved.last_place().is_some_and(|last| is_over && last.needs_room && self.unreserve(last))
    }

    /// Puts the waiter with this place back in the line, and says whether it had permits reserved.
    pub fn unreserve(&mut self, place: Place) -> bool {
        let waiter = self.more.as_mut().and_then(|more| more.reserved.remove(&place));
        waiter.map(|waiter| self.line.insert(place, waiter)).is_some()
    }
}

/// Keeping up with the keys, where limits and groups change.
impl Queue {
    /// Whether the screening and the groups' states are up to date with this summary.
    pub fn agrees_with(&self, summary: &Summary) -> bool {
        let groups_agree = self.more.as_deref().is_none_or(|more| {
            more.groups.by_id.is_empty()
                || more.stale_from.is_none() && more.totals_seen == summary.group_totals()
        });
        self.screened_for == summary.set_limit && self.unscreened_from.is_none() && groups_agree
    }

    /// Has every waiter screened again.
    pub fn restart_screening(&mut self) {
        self.unscreened_from = self.by_owner.keys().next().copied();
    }

    /// Screens the next batch, and takes out those who can never fit. The multi-acquires whose group has
    /// lost its room go on the list to `advance`, since they must queue anew at all their names.
    pub fn screen(
        &mut self,
        set_limit: Option<i64>,
        advance: &mut Vec<CallId>,
    ) -> Vec<(Arc<Wait>, Error)> {
        if std::mem::replace(&mut self.screened_for, set_limit) != set_limit {
            self.restart_screening();
        }
        let mut hopeless = Vec::new();
        let Some(from) = self.unscreened_from else { return hopeless };
        let mut rest = self.by_owner.range(from..);
        for (_, waiter) in rest.by_ref().take(BATCH).filter(|(_, waiter)| waiter.place.needs_room) {
            if self.has_lost_group_room(waiter) {
                advance.push(waiter.call());
            }
            let request = waiter.request();
            let group = request.group_id().and_then(|id| self.group(id));
            let state = group.map_or_else(GroupState::default, |group| group.state);
            if let Err(error) = request.limit_under(set_limit).and(request.fits_in_group(state, 0))
            {
                hopeless.push((Arc::clone(&waiter.wait), error));
            }
        }
        self.unscreened_from = rest.next().map(|(&key, _)| key);
        for (wait, _) in &hopeless {
            self.leave(wait);
        }
        hopeless
    }

    pub fn update_group(&mut self, id: &GroupId, state: GroupState) {
        if let Some(more) = &mut self.more {
            more.groups.update(id, state);
        }
    }

    /// Remembers the totals that the groups' states now go with.
    pub fn remember_totals(&mut self, summary: &Summary, ungrouped_used: i64) {
        if let Some(more) = &mut self.more {
            more.totals_seen = summary.group_totals();
            more.ungrouped_used = ungrouped_used;
        }
    }

    /// Has every group's state read again, if another program has changed the totals.
    pub fn compare_totals(&mut self, summary: &Summary) {
        if self.more.as_ref().is_some_and(|more| more.totals_seen != summary.group_totals()) {
            self.mark_groups_stale();
        }
    }

    pub fn mark_groups_stale(&mut self) {
        if let Some(more) = &mut self.more {
            more.stale_from = Some(Bound::Unbounded);
        }
    }

    /// Reads a batch of the stale groups' states, and says whether none is left.
    pub fn reread_groups(&mut self, mut read: impl FnMut(&[u8]) -> GroupState) -> bool {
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

/// What a status shows.
impl Queue {
    pub fn len(&self) -> usize {
        self.by_owner.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_owner.is_empty()
    }

    /// The waiters in serving order, as far as that can be foreseen. Last come those that a group's limit
    /// holds up, and the inactive ones.
    pub fn iter(&self) -> Box<dyn Iterator<Item = &Waiter> + '_> {
        fn all(waiters: &ByPlace) -> impl Iterator<Item = &Waiter> {
            waiters.values().map(|waiter| &**waiter)
        }
        let Some(more) = &self.more else { return Box::new(all(&self.line)) };
        let held_up = more.groups.by_id.values().filter(|group| group.rank.is_none());
        let in_turns = more.groups.in_turns(
            all(&self.line).skip_while(|waiter| !waiter.place.needs_room),
            more.ungrouped_used + more.reserved.ungrouped_permits,
            self.line_last_turn,
        );
        Box::new(
            all(&more.reserved.waiters)
                .chain(all(&self.line).take_while(|waiter| !waiter.place.needs_room))
                .chain(in_turns)
                .chain(held_up.flat_map(|group| all(&group.waiters)))
                .chain(all(&more.inactive)),
        )
    }

    /// The owner's position, from 1. Beyond those that are counted it is an estimate, which takes the rest
    /// to have come at an even pace and to be served in that order.
    pub fn position(&self, owner: &[u8]) -> Option<usize> {
        let own = self.find(owner)?.call();
        let mut last_counted = own;
        for (index, waiter) in self.iter().take(COUNTED_FOR_POSITION).enumerate() {
            if waiter.call() == own {
                return Some(index + 1);
            }
            last_counted = waiter.call();
        }
        let calls_until = |call: CallId| call.0.saturating_sub(last_counted.0) as usize;
        let rest = self.len() - COUNTED_FOR_POSITION;
        let among_rest = rest * calls_until(own) / calls_until(self.newest_call).max(1);
        Some(COUNTED_FOR_POSITION + among_rest.max(1))
    }

    /// When the longest wait began, with its seniority. It looks only at those that are first of their
    /// priority or their group, since the rest are younger.
    pub fn oldest_since_us(&self) -> Option<i64> {
        let next_priority = |last: &&Arc<Waiter>| {
            self.line.range(last.place.last_of_its_priority()..).next().map(|(_, next)| next)
        };
        let firsts =
            iter::successors(self.line.values().next(), next_priority).take(SEARCHED_FOR_OLDEST);
        let others = self.more.iter().flat_map(|more| {
            let Groups { by_id, by_rank, .. } = &more.groups;
            let next_up = by_rank.values().take(SEARCHED_FOR_OLDEST).map(|id| &by_id[id]);
            let groups = next_up.chain(by_id.values().take(SEARCHED_FOR_OLDEST));
            groups
                .filter_map(|group| group.head())
                .chain(more.reserved.waiters.values().next())
                .chain(more.inactive.values().next())
        });
        firsts.chain(others).map(|waiter| waiter.wait.since_us.min(waiter.place.arrival_us)).min()
    }

    pub fn group_waiters(&self, id: &[u8]) -> usize {
        self.group(id).map_or(0, |group| group.waiters.len() + group.past_turn)
    }

    /// The `GROUPLIMIT` of this group's next waiter.
    pub fn next_group_limit(&self, id: &[u8]) -> Option<i64> {
        self.group(id)?.head()?.request().group.as_ref()?.limit
    }
}
