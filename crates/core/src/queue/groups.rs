//! The groups that wait at one semaphore, and whose turn it is among them.
//!
//! The next turn goes to the highest priority, then to the group that has the fewest permits for its
//! weight, and then to the one that has waited longest for a turn.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::iter::{self, Peekable};
use std::ops::Bound;
use std::sync::Arc;

use super::pacing::{Demand, Demands};
use super::waiter::{Place, Waiter};
use crate::ledger::GroupUse;
use crate::{GroupId, UnixMs};

/// When a group began to wait for a turn: at its first waiter's arrival, or at its last turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Since {
    at_us: i64,
    /// Within one microsecond, arrivals come before turns, and each kind is in its own order.
    is_turn: bool,
    serial: u64,
}

impl Since {
    pub fn turn(at_us: i64, serial: u64) -> Self {
        Self { at_us, is_turn: true, serial }
    }
}

/// The lowest rank has the next turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    is_newcomer: bool,
    priority: Reverse<i32>,
    /// The group's permits over its weight, in whole parts and millionths.
    share: (i64, i64),
    since: Since,
}

impl Rank {
    /// For a group with this first waiter, which has this many permits. A holder waits for no turn.
    pub fn of(head: &Waiter, used: i64, last_turn: Option<Since>) -> Self {
        let Place { is_newcomer, priority, arrival_us, tie_break } = head.place;
        let (used, last_turn) = if is_newcomer { (used, last_turn) } else { (0, None) };
        let arrival = Since { at_us: arrival_us, is_turn: false, serial: tie_break.0 };
        let weight = head.request().group.as_ref().map_or(1, |member| member.weight);
        let share = (used / weight, used % weight * 1_000_000 / weight);
        Self {
            is_newcomer,
            priority,
            share,
            since: last_turn.map_or(arrival, |it| it.max(arrival)),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Group {
    /// Those of its waiters that stand at this name.
    pub line: BTreeMap<Place, Arc<Waiter>>,
    /// How many need this name, wherever they stand.
    pub waiters: usize,
    /// As the keys last showed it.
    pub usage: GroupUse,
    pub last_turn: Option<Since>,
    /// When that was, and the place that it went to.
    pub last_granted: Option<(i64, Place)>,
    /// The waiter that has permits reserved, if it is one of this group.
    pub reserved: Option<Arc<Waiter>>,
    /// It has none while its own limit or pause holds it up.
    pub rank: Option<Rank>,
    pub demand: Option<Demand>,
    changes_at: Option<UnixMs>,
}

impl Group {
    pub fn head(&self) -> Option<&Arc<Waiter>> {
        self.line.values().next()
    }

    pub fn rank_of(&self, waiter: &Waiter, now: UnixMs) -> Rank {
        Rank::of(waiter, self.usage.used(waiter.request(), now), self.last_turn)
    }
}

#[derive(Debug, Default)]
pub(super) struct Groups {
    pub by_id: BTreeMap<GroupId, Box<Group>>,
    pub by_rank: BTreeMap<Rank, GroupId>,
    pub demands: Demands,
    /// When each group next changes by itself, as permits leave its window, or its pause or its demand ends.
    by_change: BTreeSet<(UnixMs, GroupId)>,
    /// The time for which the ranks hold.
    pub now: UnixMs,
}

type Members<'a> = Peekable<Box<dyn Iterator<Item = &'a Waiter> + 'a>>;

impl Groups {
    /// The groups' first waiters, in the order of their turns.
    pub fn heads(&self) -> impl Iterator<Item = (Rank, &Arc<Waiter>)> {
        self.by_rank.iter().filter_map(|(rank, id)| Some((*rank, self.by_id.get(id)?.head()?)))
    }

    pub fn after(&self, id: Bound<&GroupId>) -> Option<GroupId> {
        self.by_id.range::<GroupId, _>((id, Bound::Unbounded)).next().map(|(id, _)| Arc::clone(id))
    }

    pub fn next_change(&self) -> Option<UnixMs> {
        self.by_change.first().map(|&(at, _)| at)
    }

    /// Ranks one group anew whose time has come, and says whether there was one.
    pub fn follow_time(&mut self) -> bool {
        let due = self.by_change.first().filter(|&&(at, _)| at <= self.now).cloned();
        due.inspect(|(_, id)| self.change(id, |_| {})).is_some()
    }

    /// Changes a group and ranks it anew. A group that nobody waits in is forgotten.
    pub fn change(&mut self, id: &GroupId, change: impl FnOnce(&mut Group)) {
        let Some(group) = self.by_id.get_mut(id) else { return };
        let old_demand = group.demand;
        change(group);
        let demand = group.demand.filter(|demand| demand.until > self.now && group.waiters > 0);
        group.demand = demand.map(|demand| Demand { is_away: group.line.is_empty(), ..demand });
        self.demands.replace(old_demand, group.demand);

        let (head, now) = (group.head(), self.now);
        let may_come = |head: &&Arc<Waiter>| {
            let reserved = group.reserved.as_ref().filter(|reserved| reserved.place < head.place);
            head.holds
                || group.usage.has_room_for(head.request(), reserved.map(|it| it.request()), now)
        };
        let rank = head.filter(may_come).map(|head| group.rank_of(head, now));
        let changes_at = head.and_then(|head| group.usage.changes_at(head.request(), now));
        let changes_at = changes_at.into_iter().chain(demand.map(|demand| demand.until)).min();
        if group.rank != rank {
            if let Some(old) = std::mem::replace(&mut group.rank, rank) {
                self.by_rank.remove(&old);
            }
            self.by_rank.extend(rank.map(|rank| (rank, Arc::clone(id))));
        }
        if group.changes_at != changes_at {
            if let Some(old) = std::mem::replace(&mut group.changes_at, changes_at) {
                self.by_change.remove(&(old, Arc::clone(id)));
            }
            self.by_change.extend(changes_at.map(|at| (at, Arc::clone(id))));
        }
        if group.waiters == 0 {
            self.by_id.remove(id);
        }
    }

    /// The order in which the turns would come if no lease ended. The `ungrouped` callers take theirs as
    /// one more group. It takes time in proportion to what is read.
    pub fn in_turns<'a>(&'a self, ungrouped: &'a Group) -> impl Iterator<Item = &'a Waiter> {
        let entry = |group: &'a Group| {
            let head = group.head()?;
            let members: Box<dyn Iterator<Item = _>> =
                Box::new(group.line.values().map(|it| &**it));
            let used = group.usage.used(head.request(), self.now);
            Some((group.rank_of(head, self.now), (used, members.peekable())))
        };
        let mut ranked: BTreeMap<Rank, (i64, Members)> = entry(ungrouped).into_iter().collect();
        // The nth turn can go to none but the first n groups, so each turn need look at only one more.
        let mut unseen = self.by_rank.values();
        let mut turns = 0;
        iter::from_fn(move || {
            ranked.extend(unseen.next().and_then(|id| entry(&self.by_id[id])));
            let (_, (used, mut rest)) = ranked.pop_first()?;
            let waiter = rest.next()?;
            turns += 1;
            if let Some(head) = rest.peek() {
                let used = used.saturating_add(waiter.need());
                ranked
                    .insert(Rank::of(head, used, Some(Since::turn(i64::MAX, turns))), (used, rest));
            }
            Some(waiter)
        })
    }
}
