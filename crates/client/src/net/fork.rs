//! What a forked child must not share with its parent: the runtime, the sockets, random numbers.
//!
//! The child has no background thread, and that thread may have held any lock at the fork. So the
//! child closes the sockets and forgets everything else, without running a destructor.

#![allow(unsafe_code, reason = "a fork has no safe interface")]

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use tokio::runtime::Handle;

use crate::memory::MemoryServer;

/// The resources that belong to one process, and that a forked child must not use.
pub struct ProcessState {
    pub runtime: Option<Handle>,
    /// Opened and closed under the lock, so that a child sees exactly those that are open.
    pub sockets: BTreeSet<RawFd>,
    /// By the names in their URLs. They last as long as the process, as a real server would.
    pub memory_servers: BTreeMap<String, MemoryServer>,
}

static PROCESS_STATE: Mutex<ProcessState> = Mutex::new(ProcessState {
    runtime: None,
    sockets: BTreeSet::new(),
    memory_servers: BTreeMap::new(),
});
/// How many forks lie between the first process and this one.
static GENERATION: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static HELD_FOR_FORK: Cell<Option<MutexGuard<'static, ProcessState>>> = const { Cell::new(None) };
}

/// Locks the process's state. A fork waits for the lock, so none happens while the guard lives.
pub fn process_state() -> MutexGuard<'static, ProcessState> {
    watch_for_forks();
    lock()
}

fn lock() -> MutexGuard<'static, ProcessState> {
    PROCESS_STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_for_forks() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handlers don't unwind, and the only lock that they take is ours.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
}

extern "C" fn before() {
    // The thread-local is missing only on a thread that is ending.
    HELD_FOR_FORK.try_with(|held| held.set(Some(lock()))).unwrap_or_default();
}

extern "C" fn in_parent() {
    drop(HELD_FOR_FORK.try_with(Cell::take));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Ok(Some(mut inherited)) = HELD_FOR_FORK.try_with(Cell::take) else { return };
    mem::forget(inherited.runtime.take());
    mem::forget(mem::take(&mut inherited.memory_servers));
    // An inbox that a child kept open would hold the waits of a parent that has died.
    for socket in mem::take(&mut inherited.sockets) {
        // SAFETY: its owner is a task of the forgotten runtime, which never runs or drops here.
        unsafe { libc::close(socket) };
    }
    // Without a new seed, children of one parent would draw the same random owner ids. If reseeding
    // fails, the pids in their ids still differ.
    rand::rng().reseed().unwrap_or_default();
}

/// A value that a forked child neither sees nor drops.
///
/// A child can't use its parent's [`Client`](crate::Client), [`Permit`](crate::Permit) or
/// [`Call`](crate::Call), and dropping one there may hang. A program that forks keeps them in
/// this, and opens a new client in the child.
#[derive(Debug)]
pub struct ProcessLocal<T> {
    value: Option<T>,
    generation: u64,
}

impl<T> ProcessLocal<T> {
    /// Ties the value to this process.
    pub fn new(value: T) -> Self {
        watch_for_forks();
        Self { value: Some(value), generation: GENERATION.load(Relaxed) }
    }

    /// The value, unless it was made before a fork that led to this process.
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.generation == GENERATION.load(Relaxed))
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.get().is_none() {
            mem::forget(self.value.take());
        }
    }
}
