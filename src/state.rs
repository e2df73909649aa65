//! The module's memory, and the one path by which a semaphore is written.

use std::sync::{Mutex, MutexGuard, TryLockError};

use lazy_static::lazy_static;
use rand::SeedableRng;
use rand::rngs::StdRng;
use redis_semaphore_core::{BATCH, Error, Now, Queue, Semaphore, Tally, TokenFloor};

use crate::failover::Failover;
use crate::metrics::Metrics;
use crate::server::{Context, Mode, Str};
use crate::store::{Fingerprint, Keys, Name};
use crate::waiters::{Bindings, Waiters};

lazy_static! {
    /// `None` while the module is not loaded, so that an unload leaves nothing allocated.
    static ref STATE: Mutex<Option<State>> = Mutex::new(None);
}

pub struct State {
    pub waiters: Waiters,
    pub bindings: Bindings,
    pub failover: Failover,
    pub metrics: Metrics,
    /// Not the thread's own generator, whose destructor would keep an unloaded library mapped.
    pub random: StdRng,
    pub is_cluster: bool,
    tokens: TokenFloor,
    /// Traffic tends to stay with one semaphore, so its keys' names are kept.
    last_name: Option<Name>,
}

/// Runs `action` on the state. Gives `None` if that is in use further up the stack, which takes
/// another module calling back into this one.
pub fn with<T>(action: impl FnOnce(&mut State) -> T) -> Option<T> {
    lock()?.as_mut().map(action)
}

pub fn replace(state: Option<State>) {
    if let Some(mut current) = lock() {
        *current = state;
    }
}

fn lock() -> Option<MutexGuard<'static, Option<State>>> {
    match STATE.try_lock() {
        Ok(guard) => Some(guard),
        // The keys are the truth, so the module carries on after a panic.
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

impl State {
    pub fn new(context: &Context) -> Self {
        Self {
            waiters: Waiters::new(context.is_valkey()),
            bindings: Bindings::default(),
            failover: Failover::at_load(context),
            metrics: Metrics::new(),
            random: StdRng::from_os_rng(),
            is_cluster: context.is_cluster(),
            tokens: TokenFloor::default(),
            last_name: None,
        }
    }

    pub fn name(&mut self, db: i32, text: &[u8]) -> Name {
        match &self.last_name {
            Some(name) if name.db() == db && name.bytes() == text => name.clone(),
            _ => self.last_name.insert(Name::new(db, text)).clone(),
        }
    }

    /// Runs one operation on a semaphore, then sees to its effects.
    /// `owner` is the caller's own string for the owner that it concerns, which saves making one.
    pub fn operate<T>(
        &mut self,
        context: &Context,
        name: &Name,
        owner: Option<&Str>,
        now: Now,
        operation: impl FnOnce(&mut Semaphore<Keys>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let pause = self.failover.pause_for(name, now);
        let mut keys = Keys::open(context, name, owner, Mode::Write)?;
        let mut new_queue = Queue::default();
        let watch = self.waiters.watch_of(name);
        let queue = watch.and_then(|watch| self.waiters.queue_mut(watch)).unwrap_or(&mut new_queue);

        let mut semaphore = Semaphore::open(&mut keys, queue, &mut self.tokens, now, pause)?;
        let outcome = operation(&mut semaphore);
        let effects = semaphore.finish();

        let seen = (!queue.is_empty()).then(|| Fingerprint::of(&keys, &effects.summary));
        if keys.are_modified() {
            self.failover.note_write(context);
        }
        if effects.summary.has_weights_or_slots() {
            self.failover.note_weights_or_slots(name);
        }
        drop(keys);
        self.metrics.add(&effects.tally);
        publish(context, name, &effects.tally);

        if let Some(watch) = watch.or_else(|| seen.map(|_| self.waiters.watch(name, new_queue))) {
            for (waiter, answer) in effects.answers {
                if let Ok(Some(grant)) = answer {
                    self.metrics.handed_off(grant.waited_ms);
                }
                self.waiters.answer(waiter.ticket, answer);
            }
            let pause_ends_at = pause.map(|pause| now.unix_ms() + pause.left_ms);
            let wake_at = effects.wake_at.into_iter().chain(pause_ends_at).min();
            self.waiters.reschedule(context, watch, seen, wake_at, now);
        }
        outcome
    }
}

fn publish(context: &Context, name: &Name, tally: &Tally) {
    let events = [
        (c"sem.expire", tally.expired),
        (c"sem.release", tally.released),
        (c"sem.limit", tally.limit_changed.into()),
        (c"sem.acquire", tally.granted),
    ];
    for (event, count) in events {
        // Leases that are dropped wholesale must not cost time one by one.
        for _ in 0..count.min(2 * BATCH as i64) {
            context.notify(event, name.details());
        }
    }
}
