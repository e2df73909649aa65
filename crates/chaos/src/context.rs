//! What the clients and the nemesis of one deployment share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use crate::history::{History, Micros, Ttl};
use crate::route::Directory;
use crate::settings::Settings;
use crate::shape::Shape;

pub struct Context {
    pub settings: Settings,
    pub shape: Shape,
    pub directory: Directory,
    history: Mutex<History>,
    owners: Mutex<Owners>,
    /// By semaphore. The history has a grant only once it is over.
    latest_grants: Mutex<HashMap<String, Micros>>,
    server_pids: Mutex<Vec<u32>>,
    names: AtomicU64,
}

impl Context {
    pub fn new(settings: Settings, shape: Shape, directory: Directory, history: History) -> Self {
        Self {
            settings,
            shape,
            directory,
            history: Mutex::new(history),
            owners: Mutex::default(),
            latest_grants: Mutex::default(),
            server_pids: Mutex::default(),
            names: AtomicU64::new(0),
        }
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }

    pub fn owners(&self) -> MutexGuard<'_, Owners> {
        self.owners.lock().unwrap()
    }

    pub fn latest_grants(&self) -> MutexGuard<'_, HashMap<String, Micros>> {
        self.latest_grants.lock().unwrap()
    }

    pub fn server_pids(&self) -> MutexGuard<'_, Vec<u32>> {
        self.server_pids.lock().unwrap()
    }

    pub fn unique(&self, prefix: &str) -> String {
        format!("{prefix}-{}", self.names.fetch_add(1, Ordering::Relaxed))
    }

    pub fn tally(&self, what: impl Into<String>) {
        *self.history().tallies.entry(what.into()).or_default() += 1;
    }

    pub fn note_unexpected(&self, what: String) {
        self.history().unexpected.push(what);
    }

    pub fn note_error(&self, error: &str) {
        const EXPLAINED: &[&str] = &[
            "ASK",
            "CLUSTERDOWN",
            "LOADING",
            "MOVED",
            "READONLY",
            "SEMGRACE",
            "SEMNOINBOX",
            "TRYAGAIN",
            "UNBLOCKED",
        ];
        let (code, _) = error.split_once(' ').unwrap_or((error, ""));
        let mut history = self.history();
        *history.errors.entry(code.into()).or_default() += 1;
        if !EXPLAINED.contains(&code) {
            history.unexpected.push(error.into());
        }
    }
}

struct Owner {
    longest: Ttl,
    /// When it must have stopped, once it is being revoked.
    deadline: Micros,
}

/// The owners that the workers are using now, as an application would know them.
pub struct Owners {
    in_use: HashMap<String, Owner>,
    /// No lease that is asked for from now on is longer.
    pub longest_allowed: Ttl,
}

impl Default for Owners {
    fn default() -> Self {
        Self { in_use: HashMap::new(), longest_allowed: Ttl::Persist }
    }
}

impl Owners {
    /// Notes that this owner is about to ask for a lease, and gives the TTL that it may ask for.
    pub fn admit(&mut self, owner: &str, wanted: Ttl) -> Ttl {
        let ttl = wanted.min(self.longest_allowed);
        let new = Owner { longest: ttl, deadline: Micros::MAX };
        let owner = self.in_use.entry(owner.into()).or_insert(new);
        owner.longest = owner.longest.max(ttl);
        ttl
    }

    /// Gives the time by which it had to stop.
    pub fn retire(&mut self, owner: &str) -> Micros {
        self.in_use.remove(owner).map_or(Micros::MAX, |owner| owner.deadline)
    }

    pub fn is_in_use(&self, owner: &str) -> bool {
        self.in_use.contains_key(owner)
    }

    pub fn set_deadline(&mut self, owner: &str, deadline: Micros) {
        if let Some(owner) = self.in_use.get_mut(owner) {
            owner.deadline = owner.deadline.min(deadline);
        }
    }

    pub fn all_are_allowed(&self) -> bool {
        self.in_use.values().all(|owner| owner.longest <= self.longest_allowed)
    }
}
