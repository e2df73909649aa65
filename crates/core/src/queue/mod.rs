//! Who waits for one semaphore, and whose turn it is.
//!
//! A waiter is in one of four parts:
//! - The **line** is in the order of places. It has the callers without a group, who count as one group.
//! - A **group** has its own members until their turn comes.
//! - A claim whose turn has come, and that fits, is set **aside** until its other claims fit too. It goes
//!   back to the line if an earlier place lacks room, so the earliest wait of all is held up by leases
//!   alone, and no waits can hold each other up in a circle.
//! - A claim is **dormant** until its group's turn comes at the wait's first semaphore. Only then does
//!   the wait get its place, so one tenant's backlog stands in nobody's way elsewhere.

mod aside;
mod groups;
mod moves;
mod order;
mod waiter;

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::ops::Bound;
use std::sync::Arc;

use aside::Aside;
use groups::{Groups, Rank, Since};
pub(crate) use waiter::Place;
pub use waiter::Waiter;

use crate::name::digest;
use crate::{GroupId, Summary, Ticket};

/// The most priorities and groups that are searched for the longest wait.
const SEARCHED_FOR_OLDEST: usize = 256;

/// The calls that wait for one semaphore, at most one per owner.
#[derive(Debug, Default)]
pub struct Queue {
    line: BTreeMap<Place, Arc<Waiter>>,
    /// Like a group's, it is forgotten when nobody is left.
    line_last_turn: Option<Since>,
    /// Every waiter, by a digest of its owner, so that a search among a million follows no pointers.
    by_owner: BTreeMap<(u64, Ticket), Arc<Waiter>>,
    /// Most queues need none of it.
    more: Option<Box<More>>,
    /// The set limit under which each waiter is known to be able to fit.
    screened_for: Option<i64>,
    /// From here on that is not known yet.
    unscreened_from: Option<(u64, Ticket)>,
}

#[derive(Debug, Default)]
struct More {
    groups: Groups,
    aside: Aside,
    dormant: BTreeMap<Place, Arc<Waiter>>,
    /// The claims that have been set aside. Back in the line, they need no second turn.
    had_turn: BTreeSet<Ticket>,
    /// The last head of the line that a group's claim went before.
    overtaken: Option<Place>,
    /// The totals that the groups' states go with, and from where on the states are yet to be read again.
    totals_seen: (i64, i64),
    stale_from: Option<Bound<GroupId>>,
    ungrouped_used: i64,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.by_owner.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_owner.is_empty()
    }

    /// Whether it is empty, and has learnt nothing of a semaphore.
    pub(crate) fn is_blank(&self) -> bool {
        let Self { line, line_last_turn, by_owner, more, screened_for, unscreened_from } = self;
        line.is_empty()
            && by_owner.is_empty()
            && matches!(
                (line_last_turn, more, screened_for, unscreened_from),
                (None, None, None, None)
            )
    }

    /// The waiters in serving order, as far as that can be foreseen. Last come those that a group's limit
    /// holds up, and the dormant claims.
    pub fn iter(&self) -> Box<dyn Iterator<Item = &Waiter> + '_> {
        fn all(waiters: &BTreeMap<Place, Arc<Waiter>>) -> impl Iterator<Item = &Waiter> {
            waiters.values().map(|waiter| &**waiter)
        }
        let Some(more) = &self.more else { return Box::new(all(&self.line)) };
        let held_up = more.groups.by_id.values().filter(|group| group.rank.is_none());
        let by_turns = order::by_turns(
            &more.groups,
            all(&self.line).skip_while(|waiter| !waiter.place.needs_room),
            more.ungrouped_used + more.aside.ungrouped_permits,
            self.line_last_turn,
        );
        Box::new(
            all(&more.aside.claims)
                .chain(all(&self.line).take_while(|waiter| !waiter.place.needs_room))
                .chain(by_turns)
                .chain(held_up.flat_map(|group| all(&group.waiters)))
                .chain(all(&more.dormant)),
        )
    }

    /// The owner's place, from 1. It takes time in proportion to the answer.
    pub fn position(&self, owner: &[u8]) -> Option<usize> {
        let ticket = self.find(owner)?.call.ticket;
        self.iter().position(|waiter| waiter.call.ticket == ticket).map(|index| index + 1)
    }

    /// When the longest wait began, with its seniority, among those that are first of their priority or their group.
    pub fn oldest_since_us(&self) -> Option<i64> {
        let next_priority = |last: &&Arc<Waiter>| {
            self.line.range(last.place.last_of_its_priority()..).next().map(|(_, next)| next)
        };
        let firsts =
            iter::successors(self.line.values().next(), next_priority).take(SEARCHED_FOR_OLDEST);
        let others = self.more.iter().flat_map(|more| {
            let next_up = more
                .groups
                .turns
                .values()
                .take(SEARCHED_FOR_OLDEST)
                .map(|id| &more.groups.by_id[id]);
            let groups = next_up
                .chain(more.groups.by_id.values().take(SEARCHED_FOR_OLDEST))
                .filter_map(|group| group.head());
            groups.chain(more.aside.claims.values().next()).chain(more.dormant.values().next())
        });
        firsts.chain(others).map(|waiter| waiter.since_us.min(waiter.place.arrival_us)).min()
    }

    /// How many of this group wait, and the `GROUPLIMIT` of the next.
    pub fn group(&self, id: &[u8]) -> (usize, Option<i64>) {
        let Some(group) = self.more.as_ref().and_then(|more| more.groups.by_id.get(id)) else {
            return (0, None);
        };
        (
            group.waiters.len() + group.called,
            group.head().and_then(|head| head.request.group.as_ref()?.limit),
        )
    }

    pub(crate) fn find(&self, owner: &[u8]) -> Option<&Arc<Waiter>> {
        let digest = (!self.is_empty()).then(|| digest(owner))?;
        let alike = self.by_owner.range((digest, Ticket(0))..);
        let mut alike = alike.take_while(|&(key, _)| key.0 == digest).map(|(_, waiter)| waiter);
        alike.find(|waiter| *waiter.owner == *owner)
    }

    pub(crate) fn get(&self, owner: &[u8], ticket: Ticket) -> Option<&Arc<Waiter>> {
        self.by_owner.get(&(digest(owner), ticket))
    }

    /// Whether this waiter's leaving may let another in.
    pub(crate) fn may_hold_up_others(&self, ticket: Ticket) -> bool {
        self.more.is_some()
            || self.line.values().next().is_some_and(|head| head.call.ticket == ticket)
    }

    pub(crate) fn is_aside(&self, claim: &Waiter) -> bool {
        self.more.as_ref().is_some_and(|more| more.aside.claims.contains_key(&claim.place))
    }

    pub(crate) fn is_dormant(&self, claim: &Waiter) -> bool {
        self.more.as_ref().is_some_and(|more| more.dormant.contains_key(&claim.place))
    }

    /// Whether its turn has come, so that the wait has its place.
    pub(crate) fn has_had_turn(&self, claim: &Waiter) -> bool {
        self.more.as_ref().is_some_and(|more| more.had_turn.contains(&claim.call.ticket))
    }

    /// Whether its group has lost the room that it had at the claim's turn.
    pub(crate) fn is_barred(&self, claim: &Waiter) -> bool {
        let member = claim
            .request
            .group
            .as_ref()
            .filter(|_| claim.place.needs_room && self.has_had_turn(claim));
        let group = member.and_then(|member| self.more.as_ref()?.groups.by_id.get(&member.id));
        group.is_some_and(|group| {
            claim.request.fits_in_group(group.state, group.state.used) == Ok(false)
        })
    }

    /// Where a call belongs. A retry at the same priority keeps its owner's place, if that is better.
    pub(crate) fn place_for(&self, owner: &[u8], new: Place) -> Place {
        let kept = self.find(owner).map(|older| older.place.with_need_of_room(true));
        kept.filter(|kept| kept.priority == new.priority).map_or(new, |kept| kept.min(new))
    }

    /// Whose turn it is, when the callers without a group use this many permits.
    pub(crate) fn next(&self, ungrouped_used: i64) -> Option<&Arc<Waiter>> {
        let head = self.line.values().next();
        let Some((more, (rank, member))) =
            self.more.as_ref().and_then(|more| Some((more, more.groups.next()?)))
        else {
            return head;
        };
        let goes_first = |head: &&Arc<Waiter>| {
            let own =
                Rank::of(head, ungrouped_used + more.aside.ungrouped_permits, self.line_last_turn);
            // A claim that goes before an older waiter takes an earlier place in all its queues. Without end,
            // that could starve others there. So it happens to a waiter once, and only at its first name.
            let keeps_its_place = member.call.joint.is_some()
                && head.place.arrival_us <= rank.since.0
                && (more.overtaken == Some(head.place) || *head.first_name() != head.call.name);
            !head.place.needs_room
                || own < rank
                || own.priority == rank.priority && (keeps_its_place || self.has_had_turn(head))
        };
        head.filter(goes_first).or(Some(member))
    }

    /// Whether `need` more permits fit under this limit, beside those that are used or set aside.
    pub(crate) fn has_room(
        &self,
        used: i64,
        need: i64,
        limit: i64,
        set_limit: Option<i64>,
    ) -> bool {
        let Some(aside) = self.more.as_ref().map(|more| &more.aside) else {
            return used <= limit - need;
        };
        let lowest = aside.lowest_limit().filter(|_| set_limit.is_none());
        used <= lowest.map_or(limit, |lowest| lowest.min(limit)) - need - aside.permits
    }

    /// Whether the screening and the groups are up to date with these keys.
    pub(crate) fn agrees_with(&self, summary: &Summary) -> bool {
        let groups_agree =
            |more: &More| more.stale_from.is_none() && more.totals_seen == summary.group_totals();
        self.screened_for == summary.set_limit
            && self.unscreened_from.is_none()
            && self
                .more
                .as_deref()
                .is_none_or(|more| more.groups.by_id.is_empty() || groups_agree(more))
    }
}
