//! Wakes a watched semaphore when a lease lapses.
//!
//! Each semaphore has its own timer, so that what it writes is one transaction in one cluster slot.
//! With nothing watched there is no timer at all, which `MODULE UNLOAD` insists on.

use rand::Rng;
use redis_semaphore_core::{BATCH, Now, UnixMs};

use super::{Patrol, Waiters, WatchId};
use crate::clock;
use crate::server::{Context, Timer};
use crate::state::State;
use crate::store::Fingerprint;

/// How long timers that are due together may keep the server from its clients.
const BURST_US: i64 = 2000;
/// The jitter spreads out semaphores that are all held up by the same cause.
const RETRY_MS: std::ops::Range<i64> = 20..60;

#[derive(Default)]
pub(super) struct Schedule {
    /// Wall clock less steady clock, when last compared.
    clock_offset_us: i64,
    burst_began_us: i64,
    burst_seen_us: i64,
    put_off: i64,
}

impl Waiters {
    /// Records how an operation left the semaphore, and when it next needs a look.
    pub fn reschedule(
        &mut self,
        context: &Context,
        id: WatchId,
        seen: Option<Fingerprint>,
        wake_at: Option<UnixMs>,
        now: Now,
    ) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        if watch.is_idle() {
            return self.unwatch(context, id);
        }
        watch.seen = seen;
        watch.wake_at = if watch.reclaims.is_empty() { wake_at } else { Some(now.unix_ms()) };
        self.arm(context, id, now);
        self.patrol.start(context);
    }

    /// Has the semaphore looked at as soon as possible.
    pub(super) fn wake(&mut self, context: &Context, id: WatchId) {
        self.wake_in(context, id, 0, clock::now());
    }

    /// Restarts every timer, for when the times that they were set for no longer hold.
    pub fn wake_all(&mut self, context: &Context) {
        let now = clock::now();
        for (id, watch) in &mut self.watches {
            let restarted = (Timer::start(context, 0, id.0), now.unix_ms());
            watch.timer.replace(restarted).into_iter().for_each(|(timer, _)| timer.stop(context));
            watch.wake_at = Some(0);
        }
        if !self.watches.is_empty() {
            self.patrol.stop(context);
            self.patrol.start(context);
        }
    }

    /// The server's timers follow the wall clock, so a step back would hold them all up.
    pub fn clock_stepped(&mut self, now: Now) -> bool {
        let offset_us = now.unix_us - now.steady_us;
        (offset_us - std::mem::replace(&mut self.schedule.clock_offset_us, offset_us)).abs()
            > 20_000
    }

    pub(super) fn unwatch(&mut self, context: &Context, id: WatchId) {
        let Some(watch) = self.watches.remove(&id) else { return };
        self.watch_ids.remove(&watch.name);
        watch.timer.into_iter().for_each(|(timer, _)| timer.stop(context));
        if self.watches.is_empty() {
            self.watch_ids.shrink_to_fit();
            self.patrol.stop(context);
        }
    }

    fn wake_in(&mut self, context: &Context, id: WatchId, delay_ms: i64, now: Now) {
        if let Some(watch) = self.watches.get_mut(&id) {
            watch.wake_at = Some(now.unix_ms() + delay_ms);
            self.arm(context, id, now);
        }
    }

    /// A timer that is set too early is left alone: under steady hand-offs that saves most restarts.
    fn arm(&mut self, context: &Context, id: WatchId, now: Now) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        let Some(wake_at) = watch.wake_at.map(|wake_at| wake_at.max(now.unix_ms())) else { return };
        if watch.timer.as_ref().is_none_or(|&(_, set_for)| set_for > wake_at) {
            let timer = Timer::start(context, wake_at - now.unix_ms(), id.0);
            watch
                .timer
                .replace((timer, wake_at))
                .into_iter()
                .for_each(|(timer, _)| timer.stop(context));
        }
    }
}

impl Schedule {
    /// The server runs all due timers in one go. Past the burst's time, this says how long to put one off.
    fn delay_for_fairness(&mut self, now: Now) -> Option<i64> {
        if now.steady_us - self.burst_seen_us > 200 {
            (self.burst_began_us, self.put_off) = (now.steady_us, 0);
        }
        (now.steady_us - self.burst_began_us > BURST_US).then(|| {
            self.put_off += 1;
            2 + self.put_off / 64
        })
    }
}

impl State {
    pub fn on_timer(&mut self, context: &Context, tag: usize) {
        let now = clock::now();
        if tag == Patrol::TAG {
            let changed = self.waiters.patrol.walk(context, &self.waiters.watches, now);
            return changed.into_iter().for_each(|id| self.waiters.wake_in(context, id, 0, now));
        }
        let id = WatchId(tag);
        let Some(watch) = self.waiters.watches.get_mut(&id) else { return };
        watch.timer = None;
        if watch.wake_at.is_none_or(|wake_at| wake_at > now.unix_ms()) {
            self.waiters.arm(context, id, now);
        } else if let Some(delay_ms) = self.waiters.schedule.delay_for_fairness(now) {
            self.waiters.wake_in(context, id, delay_ms, now);
        } else {
            self.attend(context, id, now);
        }
        self.waiters.schedule.burst_seen_us = clock::steady_us();
    }

    fn attend(&mut self, context: &Context, id: WatchId, now: Now) {
        let Some(watch) = self.waiters.watches.get_mut(&id) else { return };
        let name = watch.name.clone();
        context.select_db(name.db());
        if context.is_replica() {
            return self.waiters.stand_down(context);
        }
        if context.writes_are_paused() || !context.may_write(name.phantoms()) {
            if now.steady_us > watch.reclaim_until_us {
                watch.reclaims.clear();
            }
            if watch.is_idle() {
                return self.waiters.unwatch(context, id);
            }
            return self.waiters.wake_in(context, id, self.random.random_range(RETRY_MS), now);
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
