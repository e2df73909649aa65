//! What `SEM.STATUS` says, typed.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::fields;
use crate::refusal::Reason;

/// A semaphore's limit and use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The set limit; else, while anyone holds, the limit of the latest grant.
    pub limit: Option<u64>,
    /// Whether the limit is a set one, which overrides the callers' own.
    #[serde(rename(deserialize = "limit_set"))]
    pub limit_is_set: bool,
    /// Permits in use.
    pub used: u64,
    /// Permits free, if there is a limit; 0 during a grace period or a pause.
    pub available: Option<u64>,
    /// Live leases.
    pub holders: u64,
    /// Callers in the queue. A replica doesn't know.
    pub waiters: Option<u64>,
    /// The last fencing token issued.
    pub token: Option<u64>,
    /// What is left of a grace period, or zero.
    #[serde(deserialize_with = "fields::ms")]
    pub grace: Duration,
    /// What began that grace period, in the server's words.
    pub grace_reason: Option<String>,
    /// The permits that are set aside for a starving waiter.
    #[serde(default)]
    pub reserved: u64,
    /// What is left of a [pause](crate::Semaphore::pause), or zero.
    #[serde(default, deserialize_with = "fields::ms")]
    pub paused: Duration,
}

/// A [`Status`], with who holds and who waits.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Details {
    /// The totals, which also count what the lists leave out.
    #[serde(skip_deserializing)]
    pub status: Status,
    /// Soonest expiry first.
    pub leases: Vec<Lease>,
    /// In serving order.
    pub queue: Vec<Waiter>,
    /// The groups of those leases and waiters, sorted by id. Each is read a moment after the lists.
    #[serde(skip)]
    pub groups: Vec<(BString, GroupStatus)>,
    /// The server's clock, to measure the leases' times against. For a user who may not run `TIME`,
    /// it is this machine's.
    #[serde(skip_deserializing, default = "SystemTime::now")]
    pub server_time: SystemTime,
}

impl Details {
    /// The groups that its leases and waiters name.
    pub fn group_ids(&self) -> BTreeSet<BString> {
        let holding = self.leases.iter().map(|lease| &lease.group);
        holding.chain(self.queue.iter().map(|waiter| &waiter.group)).flatten().cloned().collect()
    }
}

/// Where one owner stands.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Standing {
    /// The semaphore as a whole.
    #[serde(skip_deserializing)]
    pub status: Status,
    /// Its lease, if it holds.
    pub lease: Option<Lease>,
    /// Its place in the queue, from 1, if it waits.
    pub position: Option<u64>,
}

/// A group's limit and use.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct GroupStatus {
    /// The semaphore as a whole.
    #[serde(skip_deserializing)]
    pub status: Status,
    /// The permits that the group holds.
    #[serde(rename(deserialize = "group_used"))]
    pub used: u64,
    /// Its callers in the queue. A replica doesn't know.
    #[serde(rename(deserialize = "group_waiters"))]
    pub waiters: Option<u64>,
    /// Its set limit; else that of its latest grant, while it holds; else its first waiter's.
    #[serde(rename(deserialize = "group_limit"))]
    pub limit: Option<u64>,
    /// What is left of the group's own pause, or zero.
    #[serde(default, rename(deserialize = "group_paused"), deserialize_with = "fields::ms")]
    pub paused: Duration,
}

/// A live lease. Its times are on the server's clock.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Lease {
    /// Who holds it.
    #[serde(serialize_with = "fields::text")]
    pub owner: BString,
    /// None if something other than the module wrote it.
    pub token: Option<u64>,
    /// Its weight.
    pub permits: u64,
    /// None if something other than the module wrote it.
    #[serde(deserialize_with = "fields::unix_ms")]
    pub acquired_at: Option<SystemTime>,
    /// None if it never lapses.
    #[serde(deserialize_with = "fields::unix_ms")]
    pub expires_at: Option<SystemTime>,
    /// The first of its slots.
    pub slot: Option<u64>,
    /// Its slots, ascending, if it asked for them.
    #[serde(default)]
    pub slots: Vec<u64>,
    /// Whether its holder has been asked to leave.
    #[serde(default)]
    pub revoked: bool,
    /// The group that it counts for, if any.
    #[serde(serialize_with = "fields::optional_text")]
    pub group: Option<BString>,
}

/// A caller in the queue.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Waiter {
    /// Who waits.
    #[serde(serialize_with = "fields::text")]
    pub owner: BString,
    /// How many permits it wants.
    pub permits: u64,
    /// Higher is served first.
    pub priority: i32,
    /// How long it has waited.
    #[serde(deserialize_with = "fields::ms")]
    pub waited: Duration,
    /// Its connection, as `CLIENT LIST` names it.
    pub client_id: Option<u64>,
    /// The limit that it passed, if any.
    pub limit: Option<u64>,
    /// The group that it waits in, if any.
    #[serde(serialize_with = "fields::optional_text")]
    pub group: Option<BString>,
    /// The name that holds it up, which may be another of its call's. None if this user may not read that one.
    #[serde(serialize_with = "fields::optional_text")]
    pub blocked_by: Option<BString>,
    /// What holds it up there.
    pub reason: Option<Reason>,
}
