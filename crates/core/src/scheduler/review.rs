//! Notices what no operation reports: other programs' writes, and pauses that end early.
//!
//! A round asks the keys of each waited-for semaphore whether its queue could move. Keyspace events
//! would tell at once, but a subscription to them can't be ended, and would tax every write.

use super::Lookout;
use super::lines::Lines;
use crate::{Name, Now};

/// Leaves a margin within the promised 250 ms.
const EVERY_US: i64 = 200_000;
/// Finding the place among the semaphores costs as much as a usual look. A rare one reads 1,000 leases.
const PER_STEP: usize = 4;

#[derive(Default)]
pub(super) struct Review {
    next_round_us: i64,
    /// In an unfinished round, the last semaphore that was looked at.
    cursor: Option<Name>,
    /// The state of the whole keyspace when the last round began.
    version: Option<u64>,
}

impl Review {
    pub fn next_us(&self) -> i64 {
        if self.cursor.is_some() { 0 } else { self.next_round_us }
    }

    /// The first wait has just been through an operation, so the round can take its time.
    pub fn begin_later(&mut self, now: Now) {
        *self = Self { next_round_us: now.steady_us + EVERY_US, ..Self::default() };
    }

    /// Has a whole round made at once, even if no key has changed.
    pub fn begin_now(&mut self) {
        *self = Self::default();
    }

    /// Looks at a few semaphores, if a round is due, and says whether it did.
    pub fn step(&mut self, lines: &mut Lines, lookout: &mut impl Lookout, now: Now) -> bool {
        if self.cursor.is_none() {
            if now.steady_us < self.next_round_us {
                return false;
            }
            self.next_round_us = now.steady_us + EVERY_US;
            let version = lookout.keyspace_version();
            if self.version.replace(version) == Some(version) {
                return false;
            }
        }
        let (mut last, mut sooner) = (None, Vec::new());
        for (name, line) in lines.after(self.cursor.as_ref()).take(PER_STEP) {
            last = Some(name);
            if !line.queue.is_empty() && !line.has_visit_by(now.steady_us) {
                let at_us = lookout.next_move_us(name, &line.queue);
                if at_us.is_some_and(|at_us| !line.has_visit_by(at_us)) {
                    sooner.push((name.clone(), at_us));
                }
            }
        }
        self.cursor = last.cloned();
        sooner.into_iter().for_each(|(name, at_us)| lines.plan(&name, at_us));
        self.cursor.is_some()
    }
}
