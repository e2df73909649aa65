//! What the replicas have acknowledged, and so up to when each is known to have followed this server.

use std::collections::{BTreeMap, VecDeque};

use crate::Now;

/// A moment before all others, from which a duration can still be taken.
pub(super) const NEVER: i64 = i64::MIN / 4;
/// How long marks are kept. A replica that is further behind stays out of touch.
const MARK_LIFE_US: i64 = 1_500_000;
/// By default neither Sentinel nor a cluster promotes a replica that has been gone for this long.
const PROMOTABLE_US: i64 = 300_000_000;
/// One acknowledgement that lay in a buffer passes for fresh for up to 2 s.
const STEADY_US: i64 = 2_200_000;

/// One replica that is online, as `INFO replication` shows it.
#[derive(Clone, Debug)]
pub struct Replica {
    pub address: Box<str>,
    pub offset: i64,
    /// Whole seconds on the wall clock since it last acknowledged, which it does every second.
    pub silent_s: i64,
}

#[derive(Debug)]
struct ReplicaState {
    /// Once it has been excused, nothing waits for it until it has caught up.
    is_in_sync: bool,
    /// It is excused, and nothing is going to promote it.
    is_written_off: bool,
    is_connected: bool,
    /// It has all that was written before this time, or was not there to be waited for.
    has_until_us: i64,
    /// It had not been promoted by this time.
    followed_at_us: i64,
    /// Since when it has acknowledged every second, and we have been looking.
    steady_since_us: i64,
    /// Since when it has left a question unanswered, or been gone.
    unacknowledged_since_us: Option<i64>,
}

impl ReplicaState {
    fn new(now: Now) -> Self {
        Self {
            is_in_sync: true,
            is_written_off: false,
            is_connected: true,
            has_until_us: now.steady_us,
            followed_at_us: now.steady_us,
            steady_since_us: now.steady_us,
            unacknowledged_since_us: None,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Replicas {
    states: BTreeMap<Box<str>, ReplicaState>,
    /// A time, and an offset that the stream did not reach before it.
    marks: VecDeque<(i64, i64)>,
    written_at_us: i64,
}

impl Replicas {
    pub fn is_empty(&self) -> bool {
        self.states.is_empty()
    }

    /// Whether there is one that could be promoted, and whose silence would not show it.
    pub fn any_is_out_of_sync(&self) -> bool {
        self.states.values().any(|state| !state.is_in_sync && !state.is_written_off)
    }

    fn in_sync(&self) -> impl Iterator<Item = &ReplicaState> {
        self.states.values().filter(|state| state.is_in_sync)
    }

    /// The time before which every replica in sync has every write, if there is any such replica.
    pub fn have_until_us(&self) -> Option<i64> {
        self.in_sync().map(|state| state.has_until_us).min()
    }

    /// The time by which no replica in sync had been promoted, if there is any such replica.
    pub fn followed_at_us(&self) -> Option<i64> {
        self.in_sync().map(|state| state.followed_at_us).min()
    }

    /// Whether a question would reach a replica that owes an answer, or whose proof is from before this.
    pub fn is_worth_asking(&self, older_than_us: i64) -> bool {
        let mut connected = self.in_sync().filter(|state| state.is_connected);
        connected.any(|state| {
            state.unacknowledged_since_us.is_some() || state.followed_at_us < older_than_us
        })
    }

    pub fn any_is_unacknowledged(&self) -> bool {
        self.in_sync().any(|state| state.unacknowledged_since_us.is_some())
    }

    /// Takes in the replicas that are online now.
    pub fn look(&mut self, own_offset: i64, online: &[Replica], now: Now) {
        let now_us = now.steady_us;
        self.marks.push_back((now_us, own_offset + 1));
        for replica in online {
            let known = self.states.get(&replica.address).is_some_and(|known| known.is_connected);
            let state = self
                .states
                .entry(replica.address.clone())
                .or_insert_with(|| ReplicaState::new(now));
            let reached = self.marks.partition_point(|&(_, offset)| offset <= replica.offset);
            if let Some(&(at_us, _)) =
                reached.checked_sub(1).and_then(|index| self.marks.get(index))
            {
                state.has_until_us = state.has_until_us.max(at_us);
            }
            let is_lively = (0..=1).contains(&replica.silent_s);
            if !is_lively || !known {
                state.steady_since_us = now_us;
            }
            let is_steady = now_us - state.steady_since_us > STEADY_US;
            let heard_at_us =
                if is_steady { now_us - (replica.silent_s + 1) * 1_000_000 } else { NEVER };
            state.followed_at_us = state.followed_at_us.max(state.has_until_us).max(heard_at_us);
            let has_caught_up =
                self.marks.front().is_some_and(|&(_, offset)| replica.offset + 1 >= offset);
            if !state.is_in_sync && (!known || is_lively && has_caught_up) {
                *state = ReplicaState::new(now);
            }
            state.is_connected = true;
            // An answer for an earlier write moves the debt on to the next one.
            if state.unacknowledged_since_us.is_some_and(|since_us| state.has_until_us >= since_us)
            {
                state.unacknowledged_since_us =
                    (state.has_until_us < self.written_at_us).then_some(state.has_until_us + 1);
            }
        }
        self.states.retain(|address, state| {
            if !online.iter().any(|replica| replica.address == *address) && state.is_connected {
                // It may have been promoted just now, however long it has owed.
                (state.is_connected, state.unacknowledged_since_us) = (false, Some(now_us));
            }
            let is_recent = state
                .unacknowledged_since_us
                .is_some_and(|since_us| now_us - since_us < PROMOTABLE_US);
            state.is_connected || state.is_in_sync || is_recent
        });
        while self.marks.front().is_some_and(|&(at_us, _)| now_us - at_us > MARK_LIFE_US) {
            self.marks.pop_front();
        }
    }

    /// Something was written since the last mark, and the stream has come as far as `own_offset`.
    pub fn mark_write(&mut self, own_offset: i64, now: Now) {
        // An acknowledgement leaves out the question that it answers, so a mark beyond the offset
        // would take a second question.
        while self.marks.back().is_some_and(|&(_, offset)| offset > own_offset) {
            self.marks.pop_back();
        }
        self.marks.push_back((now.steady_us, own_offset));
        self.written_at_us = now.steady_us;
    }

    /// The replicas are asked to acknowledge, just after a mark.
    pub fn ask(&mut self, now: Now) {
        for state in self.states.values_mut() {
            state.unacknowledged_since_us.get_or_insert(now.steady_us);
        }
    }

    /// Stops waiting for those that have owed an answer since before this time.
    pub fn remove_from_sync(&mut self, before_us: i64) {
        for state in self.states.values_mut() {
            state.is_in_sync &=
                state.unacknowledged_since_us.is_none_or(|since_us| since_us >= before_us);
        }
    }

    /// Nothing is going to promote those that are excused, unless they catch up first.
    pub fn write_off_out_of_sync(&mut self) {
        self.states.retain(|_, state| {
            state.is_written_off = !state.is_in_sync;
            state.is_in_sync || state.is_connected
        });
    }

    /// The server was not running for a while, so what it heard may be out of date or from a buffer.
    pub fn discard_proof(&mut self, now: Now) {
        for state in self.states.values_mut().filter(|state| state.is_in_sync) {
            (state.followed_at_us, state.steady_since_us) = (NEVER, now.steady_us);
            state.has_until_us = NEVER;
            state.unacknowledged_since_us = Some(now.steady_us);
        }
        self.marks.clear();
    }
}
