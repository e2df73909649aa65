//! What `top` and the exporter have gathered.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use redis_semaphore_client::{BString, Error, GroupStatus, Queue, Status};

/// Each entry starts with its primary's address.
pub struct Overview {
    pub queues: Vec<(String, Queue)>,
    pub missing: Vec<(String, Error)>,
}

#[derive(Default)]
pub struct Scrape {
    pub found_nodes: bool,
    pub nodes: Vec<NodeReading>,
    pub semaphores: Vec<SemaphoreReading>,
    pub findings: Vec<FindingReading>,
    pub errors: Vec<String>,
}

pub struct FindingReading {
    pub severity: &'static str,
    pub nodes: String,
    pub problem: String,
}

pub struct NodeReading {
    pub address: String,
    /// None if it didn't answer.
    pub info: Option<HashMap<String, String>>,
}

pub struct SemaphoreReading {
    pub name: BString,
    pub status: Status,
    pub oldest_wait: Duration,
    pub oldest_holder: Duration,
    pub groups: BTreeMap<BString, GroupStatus>,
}

impl NodeReading {
    pub fn field(&self, name: &str) -> Option<&str> {
        self.info.as_ref()?.get(name).map(String::as_str)
    }
}
