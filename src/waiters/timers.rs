//! What happens when a timer fires.

use std::ops::Range;

use rand::Rng;
use redis_semaphore_core::{BATCH, Now};

use super::{Waiters, WatchId};
use crate::clock;
use crate::server::{Context, Timer, TimerTag};
use crate::state::State;

/// The most semaphores to see to, and the longest to take, before the server's clients get a turn.
const WAKES_PER_BATCH: usize = 256;
const BATCH_US: i64 = 1500;
/// The jitter spreads out semaphores that are all held up by the same cause.
const RETRY_MS: Range<i64> = 20..60;
/// After this long a slot is taken to have moved for good, and its reclaims are left to their TTL.
const SLOT_PATIENCE_MS: i64 = 60_000;

impl Waiters {
    /// Housekeeping.
    pub fn tick(&mut self, context: &Context, now: Now) {
        if self.agenda.clock_stepped(now) {
            self.wake_all(context);
        }
        // Only a panic in a timer leaves the alarm unset.
        self.agenda.set_alarm(context, now);
    }
}

impl State {
    pub fn on_timer(&mut self, context: &Context, tag: TimerTag) {
        let (waiters, now) = (&mut self.waiters, clock::now());
        if waiters.patrol.has_fired(tag) {
            let changed = waiters.patrol.walk(context, &waiters.watches, now);
            return changed.into_iter().for_each(|id| waiters.wake(context, id));
        }
        if waiters.agenda.take_alarm(tag) {
            // Each semaphore gets a callback of its own, so that its writes are one transaction in
            // one cluster slot. The alarm takes the first, and starts a timer for each of the others.
            for _ in waiters.agenda.due_wakes(now).skip(1).take(WAKES_PER_BATCH) {
                Timer::start(context, 0);
            }
            waiters.agenda.batch_began_us = None;
            self.metrics.timed_out += waiters.time_out(context, now);
        } else if now.steady_us - *waiters.agenda.batch_began_us.get_or_insert(now.steady_us)
            > BATCH_US
        {
            return;
        }
        let next = waiters.agenda.due_wakes(now).next();
        if let Some(id) = next {
            self.attend(context, id, now);
        }
        self.waiters.agenda.set_alarm(context, now);
    }

    fn attend(&mut self, context: &Context, id: WatchId, now: Now) {
        let Some(watch) = self.waiters.watches.get_mut(&id) else { return };
        self.waiters.agenda.move_wake(id, watch.wake_at.take(), None);
        let name = watch.name.clone();
        context.select_db(name.db());
        if context.is_replica() {
            return self.waiters.stand_down(context);
        }
        if context.writes_are_paused() || !context.may_write(name.phantoms()) {
            if self.is_cluster && !watch.reclaims.is_empty() && !context.may_read(name.phantoms()) {
                let lost_for_ms = now.ms_since(*watch.slot_lost_at_us.get_or_insert(now.steady_us));
                watch.reclaims.retain(|_| lost_for_ms < SLOT_PATIENCE_MS);
            }
            let retry_at = now.unix_ms() + self.random.random_range(RETRY_MS);
            return self.waiters.wake_at(context, id, Some(retry_at), now);
        }
        let reclaims = watch.reclaims.split_off(watch.reclaims.len().saturating_sub(BATCH));
        let outcome = self.operate(context, &name, None, now, |semaphore| {
            semaphore.reclaim(reclaims.iter().map(|(owner, token)| (&**owner, *token)));
            Ok(())
        });
        if let Err(error) = outcome {
            self.waiters.dismiss(context, id, error);
        }
    }
}
