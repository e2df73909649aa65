//! The times at which the rules want to run again.

use std::collections::BTreeSet;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::{ClaimId, Lane, ServerId, TaskId};

/// Each is set for one time at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timer {
    /// A wait's deadline, or the end of a try's patience.
    Wait(ClaimId),
    /// The end of the pause that failed waits share.
    Rejoin,
    /// A lease's next refresh, or its deadline.
    KeepAlive(ClaimId),
    /// The end of a task's pause, or of its patience.
    Task(TaskId),
    Link(ServerId, Lane),
    /// Calls wait no longer for the lookup.
    Lookup,
    /// It is time to check who the primaries are.
    Watch,
}

#[derive(Default)]
pub struct Timers {
    by_time: BTreeSet<(Instant, Timer)>,
    times: FxHashMap<Timer, Instant>,
}

impl Timers {
    pub fn set(&mut self, timer: Timer, at: Instant) {
        if let Some(earlier) = self.times.insert(timer, at) {
            self.by_time.remove(&(earlier, timer));
        }
        self.by_time.insert((at, timer));
    }

    /// For a timer whose owner checks the time itself when it fires, so that an early one does no harm.
    pub fn set_no_later_than(&mut self, timer: Timer, at: Instant) {
        if self.times.get(&timer).is_none_or(|&set| at < set) {
            self.set(timer, at);
        }
    }

    pub fn is_set(&self, timer: Timer) -> bool {
        self.times.contains_key(&timer)
    }

    pub fn clear(&mut self, timer: Timer) {
        if let Some(at) = self.times.remove(&timer) {
            self.by_time.remove(&(at, timer));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(at, _)| at)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Timer> {
        let &(_, timer) = self.by_time.first().filter(|&&(at, _)| at <= now)?;
        self.clear(timer);
        Some(timer)
    }
}
