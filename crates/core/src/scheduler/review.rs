//! Notices what no operation reports: other programs' writes, and pauses that end early.
//!
//! A round asks the keys of each waited-for semaphore whether its queue could move. Keyspace events
//! would tell at once, but a subscription to them can't be ended, and would tax every write.

use super::Lookout;
use super::lines::Lines;
use crate::{Name, Now};

/// Leaves a margin within the promised 250 ms.
const EVERY_US: i64 = 200_000;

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

    /// Looks at one semaphore, if a round is due, and says whether it did.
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
        let Some((name, line)) = lines.after(self.cursor.take().as_ref()) else { return false };
        let name = self.cursor.insert(name.clone());
        if !line.queue.is_empty() && !lines.is_overdue(name, now) {
            let at_us = lookout.next_move_us(name, &line.queue);
            lines.plan(name, at_us);
        }
        true
    }
}
