//! What the clients and the nemesis of one deployment share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use crate::history::{History, Micros};
use crate::owners::Owners;
use crate::route::Directory;
use crate::settings::Settings;

pub struct Stage {
    pub settings: Settings,
    pub directory: Directory,
    history: Mutex<History>,
    owners: Mutex<Owners>,
    /// By semaphore. The history has a grant only once it is over.
    latest_grants: Mutex<HashMap<String, Micros>>,
    server_pids: Mutex<Vec<u32>>,
    names: AtomicU64,
}

impl Stage {
    pub fn new(settings: Settings, directory: Directory, history: History) -> Self {
        Self {
            settings,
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

    pub fn note_surprise(&self, what: String) {
        self.history().surprises.push(what);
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
            history.surprises.push(error.into());
        }
    }
}
