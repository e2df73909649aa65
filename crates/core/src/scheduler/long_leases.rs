//! Long leases: when they may be answered for, and how they come back after a loss.

use super::{Note, Recovery, Scheduler};
use crate::{BATCH, Lease, Name, Now};

/// An eviction means that memory is short, so what it took goes back only after a while.
const RESTORE_AFTER_EVICTION_US: i64 = 1_000_000;

impl Scheduler {
    /// When the newest answer that is still held was written.
    pub fn latest_held_us(&self) -> Option<i64> {
        self.books.delivery.latest_held_us()
    }

    /// All that was written before `until_us` is safe. Posts a batch of the answers that waited for it.
    pub fn confirm(&mut self, until_us: i64, now: Now) {
        self.books.delivery.confirmed_us = until_us.min(now.steady_us);
        (0..BATCH)
            .take_while(|_| self.books.delivery.release_one(&mut self.books.lines, now))
            .for_each(drop);
    }

    pub fn has_notes(&self) -> bool {
        !self.books.roster.notes.is_empty()
    }

    pub fn take_notes(&mut self) -> Vec<Note> {
        std::mem::take(&mut self.books.roster.notes)
    }

    /// Has every long lease noted again, up to a [`Note::Complete`].
    pub fn note_all_again(&mut self) {
        self.books.roster.begin_copy();
    }

    /// Takes on a long lease that the keys got from another server.
    pub fn adopt(&mut self, name: &Name, owner: &[u8], lease: Lease) {
        // Keys that await a restore may show an older state than the roster does.
        if !(self.must_restore(name) && self.books.roster.is_long(name, owner)) {
            self.books.roster.adopt(name, owner, lease);
        }
    }

    /// Takes on what an earlier run noted. It takes time in proportion to that.
    pub fn recover(&mut self, recovery: Recovery, keys_may_lack_it: bool, now: Now) {
        for ((name, owner), lease) in recovery.held {
            self.books.roster.adopt(&name, &owner, lease);
            if keys_may_lack_it {
                self.restore(&name, now.steady_us);
            }
        }
        for (name, owner, token) in recovery.ended {
            self.books.lines.reclaim(&name, &owner, token, now);
        }
    }

    /// Whether some keys still lack long leases. It takes time in proportion to the busy semaphores.
    pub fn awaits_restore(&self) -> bool {
        self.books.lines.any_has_lost_leases()
    }

    pub fn key_evicted(&mut self, name: &Name, now: Now) {
        if self.books.roster.has_any_of(name) {
            self.restore(name, now.steady_us + RESTORE_AFTER_EVICTION_US);
        }
    }

    /// The wall clock stepped. A step forward takes time in proportion to the remembered leases.
    pub fn clock_stepped(&mut self, by_ms: i64, now: Now) {
        self.review_all();
        if by_ms > 0 {
            for name in self.books.roster.shift(by_ms) {
                self.restore(&name, now.steady_us);
            }
        }
    }

    fn restore(&mut self, name: &Name, by_us: i64) {
        self.books.lines.entry(name).has_lost_leases = true;
        self.books.lines.plan(name, Some(by_us));
    }
}
