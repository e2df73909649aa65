//! What a status shows of a queue.

use std::iter;
use std::sync::Arc;

use super::groups::{Group, Groups};
use super::{Queue, Waiter};
use crate::{CallId, GroupId};

/// The most priorities and groups that are searched for the longest wait.
const SEARCHED_FOR_OLDEST: usize = 256;
/// A position is found by counting the waiters before it, but only this far, since that takes time.
const COUNTED_FOR_POSITION: usize = 10_000;

impl Queue {
    pub fn len(&self) -> usize {
        self.by_owner.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_owner.is_empty()
    }

    /// The waiters in serving order, as far as that can be foreseen. Last come those that their group's
    /// limit or pause holds up, and then the multi-acquires that don't stand in line here.
    pub fn iter(&self) -> Box<dyn Iterator<Item = &Waiter> + '_> {
        fn line_of(group: &Group) -> impl Iterator<Item = &Waiter> {
            group.line.values().map(|waiter| &**waiter)
        }
        let Some(more) = &self.more else { return Box::new(line_of(&self.ungrouped)) };
        let held_up = more.groups.by_id.values().filter(|group| group.rank.is_none());
        let others =
            more.multis.values().map(|waiter| &**waiter).filter(|waiter| !self.stands(waiter));
        let in_turns = more.groups.in_turns(&self.ungrouped);
        Box::new(in_turns.chain(held_up.flat_map(|group| line_of(group))).chain(others))
    }

    fn stands(&self, waiter: &Waiter) -> bool {
        self.group(waiter.request().group_id())
            .is_some_and(|it| it.line.contains_key(&waiter.place))
    }

    /// Whether it is at this name that the waiter, or its flow, stands in line.
    pub fn is_station_of(&self, waiter: &Waiter) -> bool {
        !waiter.wait.is_multi() || self.head_of_flow(waiter).is_some()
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
        let line = &self.ungrouped.line;
        let next_priority = |last: &&Arc<Waiter>| {
            line.range(last.place.last_of_its_priority()..).next().map(|(_, next)| next)
        };
        let firsts =
            iter::successors(line.values().next(), next_priority).take(SEARCHED_FOR_OLDEST);
        let others = self.more.iter().flat_map(|more| {
            let Groups { by_id, by_rank, .. } = &more.groups;
            let next_up = by_rank.values().take(SEARCHED_FOR_OLDEST).map(|id| &by_id[id]);
            let groups = next_up.chain(by_id.values().take(SEARCHED_FOR_OLDEST));
            groups.filter_map(|group| group.head()).chain(more.multis.values().next())
        });
        firsts.chain(others).map(|waiter| waiter.wait.since_us.min(waiter.place.arrival_us)).min()
    }

    /// Without an id, those that have no group.
    pub fn group_waiters(&self, id: Option<&GroupId>) -> usize {
        self.group(id).map_or(0, |group| group.waiters)
    }

    /// The `GROUPLIMIT` of this group's next waiter.
    pub fn next_group_limit(&self, id: &GroupId) -> Option<i64> {
        self.group(Some(id))?.head()?.request().group.as_ref()?.limit
    }
}
