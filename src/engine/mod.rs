//! Owns the core's machines: turns the server's events into their inputs, and carries out their actions.

mod alarm;
mod events;
mod guards;
mod info;
mod log;
mod lookout;
mod neighbours;
mod parked;
mod runs;
mod search;
mod state;
mod timers;
mod writes;

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, TryLockError};

use lazy_static::lazy_static;
use neighbours::Overheard;
pub use state::Engine;

use crate::server::{BlockedClient, Context, Event, InfoSection, Words};
use crate::store::OWNERS_SUFFIX;

lazy_static! {
    /// `None` while the module is not loaded, so that an unload leaves nothing allocated.
    static ref ENGINE: Mutex<Option<Engine>> = Mutex::new(None);
}

/// How many sets of owners have expired. That also happens as the engine opens them, so the count is
/// kept outside it.
static ABANDONED: AtomicI64 = AtomicI64::new(0);

/// Runs `action` on the engine. Gives `None` if that is in use further up the stack, which takes
/// another module calling back into this one.
pub fn with<T>(action: impl FnOnce(&mut Engine) -> T) -> Option<T> {
    lock()?.as_mut().map(action)
}

pub fn replace(engine: Option<Engine>) {
    if let Some(mut current) = lock() {
        *current = engine;
        ABANDONED.store(0, Relaxed);
    }
}

fn lock() -> Option<MutexGuard<'static, Option<Engine>>> {
    match ENGINE.try_lock() {
        Ok(guard) => Some(guard),
        // The keys are the truth, so the module carries on after a panic.
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

pub fn handle(context: &Context, event: Event) -> Option<()> {
    if let Event::Expired(key) = event {
        // The last release deletes the set, so one that expires had a holder that never released.
        ABANDONED.fetch_add(key.bytes().ends_with(OWNERS_SUFFIX).into(), Relaxed);
        return Some(());
    }
    // Unblocking may call straight back into the module, so the engine must be free by then.
    with(|engine| events::route(engine, context, event))?.iter().for_each(BlockedClient::unblock);
    Some(())
}

pub fn overhear(words: &Words) {
    if let Some(overheard) = Overheard::recognise(words) {
        with(|engine| {
            let now = engine.now();
            match overheard {
                Overheard::ResetStat => engine.has_heard_resetstat = true,
                _ if engine.is_cluster => {}
                _ => overheard.tell(&mut engine.authority, now),
            }
        });
    }
}

pub fn report(section: &InfoSection) {
    with(|engine| info::report(engine, section));
}
