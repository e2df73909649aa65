//! The groups that wait at one semaphore, and whose turn it is among them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use super::waiter::{Place, Waiter};
use crate::{GroupId, GroupState};

/// A moment at which a group began to wait for a turn. The second part sets those of one time apart.
pub(super) type Since = (i64, u64);

/// After every arrival of this very time.
pub(super) fn turn_at(now_us: i64, serial: u64) -> Since {
    (now_us, serial | 1 << 63)
}

/// The lowest rank has the next turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub priority: Reverse<i32>,
    pub held: i64,
    pub since: Since,
}

impl Rank {
    pub fn of(head: &Waiter, held: i64, last_turn: Option<Since>) -> Self {
        let arrival = (head.place.arrival_us, head.place.tie_break.0);
        Self {
            priority: head.place.priority,
            held,
            since: last_turn.map_or(arrival, |turn| turn.max(arrival)),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Group {
    /// Those whose turn has not come yet.
    pub waiters: BTreeMap<Place, Arc<Waiter>>,
    /// As the keys last showed it.
    pub state: GroupState,
    /// The claims whose turn has come, and their permits, which count as held.
    pub called: usize,
    called_permits: i64,
    last_turn: Option<Since>,
    /// It has none while its own limit holds it up.
    pub rank: Option<Rank>,
}

impl Group {
    pub fn head(&self) -> Option<&Arc<Waiter>> {
        self.waiters.values().next()
    }

    fn rank_now(&self) -> Option<Rank> {
        let (head, held) = (self.head()?, self.state.used.saturating_add(self.called_permits));
        // One that can never fit gets a turn, in which it is told so.
        let fits = head.request.fits_in_group(self.state, held).unwrap_or(true);
        fits.then(|| Rank::of(head, held, self.last_turn))
    }
}

#[derive(Debug, Default)]
pub(super) struct Groups {
    pub by_id: BTreeMap<GroupId, Box<Group>>,
    pub turns: BTreeMap<Rank, GroupId>,
    turns_given: u64,
}

impl Groups {
    pub fn next(&self) -> Option<(Rank, &Arc<Waiter>)> {
        let (rank, id) = self.turns.first_key_value()?;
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

    /// A claim's turn has come (1), or the claim has left (-1).
    pub fn count_called(&mut self, id: &GroupId, claim: &Waiter, sign: i64) {
        self.change(id, |group| {
            group.called = group.called.saturating_add_signed(sign as isize);
            group.called_permits += sign * claim.need();
        });
    }

    pub fn note_turn(&mut self, id: Option<&GroupId>, now_us: i64) -> Since {
        self.turns_given += 1;
        let turn = turn_at(now_us, self.turns_given);
        id.into_iter().for_each(|id| self.change(id, |group| group.last_turn = Some(turn)));
        turn
    }

    /// A group that nobody waits in is forgotten.
    fn change(&mut self, id: &GroupId, change: impl FnOnce(&mut Group)) {
        let Some(group) = self.by_id.get_mut(id) else { return };
        change(group);
        let rank = group.rank_now();
        if group.rank != rank {
            let shared = group.rank.and_then(|old| self.turns.remove(&old));
            self.turns.extend(rank.map(|rank| (rank, shared.unwrap_or_else(|| Arc::clone(id)))));
            group.rank = rank;
        }
        if group.waiters.is_empty() && group.called == 0 {
            self.by_id.remove(id);
        }
    }
}
