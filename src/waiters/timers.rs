//! Wakes a watched semaphore when a lease lapses, and patrols for other programs' writes.
//!
//! Each semaphore has its own timer, so that what it writes is one transaction in one cluster slot.
//! With nothing watched there is no timer at all, which `MODULE UNLOAD` insists on.

use rand::Rng;
use redis_semaphore_core::{BATCH, Now, UnixMs};

use super::{Waiters, WatchId};
use crate::clock;
use crate::server::{Context, Timer};
use crate::state::State;
use crate::store::Fingerprint;

/// No watch has this id.
const PATROL_TAG: usize = 0;
/// Leaves a margin within the promised 250 ms.
const PATROL_EVERY_MS: i64 = 225;
const PATROL_BATCH: usize = 1000;
/// How long timers that are due together may keep the server from its clients.
const BURST_US: i64 = 2000;
/// The jitter spreads out semaphores that are all held up by the same cause.
const RETRY_MS: std::ops::Range<i64> = 20..60;

#[derive(Default)]
pub(super) struct Schedule {
    patrol: Option<Timer>,
    /// Where an unfinished round goes on, and when it began on the steady clock.
    round: Option<(WatchId, i64)>,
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
        self.schedule
            .patrol
            .get_or_insert_with(|| Timer::start(context, PATROL_EVERY_MS, PATROL_TAG));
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
        if let Some(patrol) = self.schedule.patrol.take() {
            patrol.stop(context);
            self.schedule.patrol = Some(Timer::start(context, PATROL_EVERY_MS, PATROL_TAG));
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
            self.schedule.round = None;
            self.schedule.patrol.take().into_iter().for_each(|patrol| patrol.stop(context));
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

    /// Compares keys with their fingerprints. Keyspace events would tell at once, but a subscription
    /// to them can't be ended, and would tax every write to the server from then on.
    fn patrol(&mut self, context: &Context, now: Now) {
        self.schedule.patrol = None;
        let (from, began_us) = self.schedule.round.take().unwrap_or((WatchId(0), now.steady_us));
        let mut watches = self.watches.range(from..);
        let mut changed = Vec::new();
        for (&id, watch) in watches.by_ref().take(PATROL_BATCH) {
            context.select_db(watch.name.db());
            changed.extend(
                watch.seen.filter(|seen| !seen.still_matches(context, &watch.name)).map(|_| id),
            );
        }
        self.schedule.round = watches.next().map(|(&id, _)| (id, began_us));
        changed.into_iter().for_each(|id| self.wake_in(context, id, 0, now));
        if !self.watches.is_empty() {
            let delay_ms = if self.schedule.round.is_some() {
                1
            } else {
                PATROL_EVERY_MS - now.ms_since(began_us)
            };
            self.schedule.patrol = Some(Timer::start(context, delay_ms.max(1), PATROL_TAG));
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
        if tag == PATROL_TAG {
            return self.waiters.patrol(context, now);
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
