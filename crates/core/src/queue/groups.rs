//! The groups that wait at one semaphore, and whose turn it is among them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter::{self, Peekable};
use std::ops::Bound;
use std::sync::Arc;

use super::waiter::{Place, Waiter};
use crate::{GroupId, GroupState};

/// When a group began to wait for a turn: at its first waiter's arrival, or at its last turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Since {
    pub at_us: i64,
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
    pub priority: Reverse<i32>,
    pub held: i64,
    pub since: Since,
}

impl Rank {
    /// For a group with this first waiter, which holds this many permits.
    pub fn of(head: &Waiter, held: i64, last_turn: Option<Since>) -> Self {
        let Place { priority, arrival_us, tie_break, .. } = head.place;
        let arrival = Since { at_us: arrival_us, is_turn: false, serial: tie_break.0 };
        Self { priority, held, since: last_turn.map_or(arrival, |turn| turn.max(arrival)) }
    }
}

#[derive(Debug, Default)]
pub(super) struct Group {
    /// Those whose turn has not come yet.
    pub waiters: BTreeMap<Place, Arc<Waiter>>,
    /// As the keys last showed it.
    pub state: GroupState,
    /// How many of its waiters have had their turn, and still wait for other semaphores. Their permits
    /// count as held, or the group could be given turns beyond its limit.
    pub past_turn: usize,
    past_turn_permits: i64,
    last_turn: Option<Since>,
    /// It has none while its own limit holds it up.
    pub rank: Option<Rank>,
}

impl Group {
    pub fn head(&self) -> Option<&Arc<Waiter>> {
        self.waiters.values().next()
    }

    fn rank_now(&self) -> Option<Rank> {
        let (head, held) = (self.head()?, self.state.used.saturating_add(self.past_turn_permits));
        // A waiter that can never fit gets a turn, in which it is told so.
        let fits = head.request().fits_in_group(self.state, held).unwrap_or(true);
        fits.then(|| Rank::of(head, held, self.last_turn))
    }
}

#[derive(Debug, Default)]
pub(super) struct Groups {
    pub by_id: BTreeMap<GroupId, Box<Group>>,
    pub by_rank: BTreeMap<Rank, GroupId>,
    turns_given: u64,
}

type Members<'a> = Peekable<Box<dyn Iterator<Item = &'a Waiter> + 'a>>;

impl Groups {
    pub fn next(&self) -> Option<(Rank, &Arc<Waiter>)> {
        let (rank, id) = self.by_rank.first_key_value()?;
        Some((*rank, self.by_id.get(id)?.head()?))
    }

    pub fn after(&self, id: Bound<&GroupId>) -> Option<GroupId> {
        self.by_id.range::<GroupId, _>((id, Bound::Unbounded)).next().map(|(id, _)| Arc::clone(id))
    }

    pub fn add(&mut self, id: &GroupId, waiter: Arc<Waiter>, state: GroupState) {
        self.by_id.entry(Arc::clone(id)).or_default();
        self.change(id, |group| {
            group.state = state;
            group.waiters.insert(waiter.place, waiter);
        });
    }

    pub fn remove(&mut self, id: &GroupId, place: &Place) {
        self.change(id, |group| _ = group.waiters.remove(place));
    }

    pub fn update(&mut self, id: &GroupId, state: GroupState) {
        self.change(id, |group| group.state = state);
    }

    /// Counts a waiter that goes on waiting after its turn (1), or counts it out when it leaves (-1).
    pub fn count_past_turn(&mut self, id: &GroupId, waiter: &Waiter, sign: i64) {
        self.change(id, |group| {
            group.past_turn = group.past_turn.saturating_add_signed(sign as isize);
            group.past_turn_permits += sign * waiter.need();
        });
    }

    /// Sends this group behind the others that hold as much. Without an id it only numbers the turn.
    pub fn give_turn(&mut self, id: Option<&GroupId>, now_us: i64) -> Since {
        self.turns_given += 1;
        let turn = Since::turn(now_us, self.turns_given);
        if let Some(id) = id {
            self.change(id, |group| group.last_turn = Some(turn));
        }
        turn
    }

    /// Changes a group and ranks it anew. A group that nobody waits in is forgotten.
    fn change(&mut self, id: &GroupId, change: impl FnOnce(&mut Group)) {
        let Some(group) = self.by_id.get_mut(id) else { return };
        change(group);
        let rank = group.rank_now();
        if group.rank != rank {
            if let Some(old) = std::mem::replace(&mut group.rank, rank) {
                self.by_rank.remove(&old);
            }
            self.by_rank.extend(rank.map(|rank| (rank, Arc::clone(id))));
        }
        if group.waiters.is_empty() && group.past_turn == 0 {
            self.by_id.remove(id);
        }
    }

    /// The order in which the turns would come if no lease ended. The `ungrouped` callers take theirs as
    /// one more group. It takes time in proportion to what is read.
    pub fn in_turns<'a>(
        &'a self,
        ungrouped: impl Iterator<Item = &'a Waiter> + 'a,
        ungrouped_held: i64,
        ungrouped_last_turn: Option<Since>,
    ) -> impl Iterator<Item = &'a Waiter> {
        let members = |waiters: Box<dyn Iterator<Item = &'a Waiter> + 'a>| waiters.peekable();
        let mut ranked: BTreeMap<Rank, Members> = BTreeMap::new();
        let mut ungrouped = members(Box::new(ungrouped));
        if let Some(head) = ungrouped.peek() {
            ranked.insert(Rank::of(head, ungrouped_held, ungrouped_last_turn), ungrouped);
        }
        // The nth turn can go to none but the first n groups, so each turn need look at only one more.
        let mut unseen = self.by_rank.iter();
        let mut turns = 0;
        iter::from_fn(move || {
            if let Some((rank, id)) = unseen.next() {
                let waiters = self.by_id[id].waiters.values().map(|waiter| &**waiter);
                ranked.insert(*rank, members(Box::new(waiters)));
            }
            let (rank, mut rest) = ranked.pop_first()?;
            let waiter = rest.next()?;
            turns += 1;
            if let Some(head) = rest.peek() {
                let held = rank.held.saturating_add(waiter.need());
                ranked.insert(Rank::of(head, held, Some(Since::turn(i64::MAX, turns))), rest);
            }
            Some(waiter)
        })
    }
}
