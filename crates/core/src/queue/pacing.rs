//! Keeps a group's share of a window within its reach, while its calls wait at another name.
//!
//! A window that was spent in a burst comes free in a burst. A group whose calls are small, and may run only a
//! few at a time, can't take its share that fast, so the others would take it, window after window. While
//! such a group is *behind*, the groups that have more are therefore *paced*: their calls are spread over the
//! window. They still get all that it leaves.

use super::{Queue, Waiter};
use crate::ledger::{HoldUp, Ledger};
use crate::{Error, Hindrance, Store, UnixMs};

#[derive(Debug, Default)]
pub(super) struct Pacing {
    /// The name counts as a bottleneck until one window after it was last full. No other paces anybody.
    until: UnixMs,
    /// A granted call of the group that is furthest behind.
    behind: Option<Waiter>,
}

impl Queue {
    /// What holds the waiter up, apart from those who are in line before it.
    pub fn lack_of_room(
        &self,
        waiter: &Waiter,
        ledger: &mut Ledger<impl Store>,
    ) -> Result<Option<HoldUp>, Error> {
        if waiter.holds {
            return Ok(None);
        }
        let lack = ledger.hold_up(waiter.request(), self.reserved_against(waiter))?;
        if lack.is_none() && self.is_ahead_of_the_group_behind(waiter, ledger) {
            return Ok(ledger.pace(waiter.request()));
        }
        Ok(lack)
    }

    /// The first in line is held up by this.
    pub fn note_hold_up(&mut self, head: &Waiter, hold_up: HoldUp) {
        if let Some(more) = self.more.as_mut().filter(|_| hold_up.reason == Hindrance::Limit)
            && let Some((room_at, window_ms)) = hold_up.until.zip(head.request().window_ms())
        {
            more.pacing.until = room_at + window_ms;
        }
    }

    /// This waiter is about to be granted. If it waited at another name, the rest of its group will too.
    pub fn note_grant(&mut self, waiter: &Waiter, ledger: &mut Ledger<impl Store>) {
        if self.is_bottleneck(ledger.now.unix_ms())
            && self.get(&waiter.wait).is_some()
            && !self.is_station_of(waiter)
            && !self.is_ahead_of_the_group_behind(waiter, ledger)
        {
            self.more.get_or_insert_default().pacing.behind = Some(waiter.clone());
        }
    }

    fn is_bottleneck(&self, now: UnixMs) -> bool {
        self.more.as_ref().is_some_and(|more| more.pacing.until > now)
    }

    fn is_ahead_of_the_group_behind(
        &self,
        waiter: &Waiter,
        ledger: &mut Ledger<impl Store>,
    ) -> bool {
        let Some(behind) = self.more.as_ref().and_then(|more| more.pacing.behind.as_ref()) else {
            return false;
        };
        let (id, now) = (behind.request().group_id(), ledger.now);
        let mut rank = |waiter: &Waiter| {
            let usage = ledger.group_use(waiter.request().group_id());
            self.rank_of(waiter, &usage, now.lapsed_until())
        };
        self.is_bottleneck(now.unix_ms())
            && self.group_waiters(id) > 0
            && id != waiter.request().group_id()
            && rank(behind) < rank(waiter)
    }
}
