//! What `SEM.STATUS` says, typed.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use bstr::BString;

use crate::error::Result;
use crate::reply::Fields;

/// A semaphore's limit and use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The set limit; else, while anyone holds, the limit of the latest grant.
    pub limit: Option<u64>,
    /// Whether the limit is a set one, which overrides the callers' own.
    pub limit_is_set: bool,
    /// Permits in use.
    pub used: u64,
    /// Permits free, if there is a limit; 0 during a grace period.
    pub available: Option<u64>,
    /// Live leases.
    pub holders: u64,
    /// Callers in the queue. A replica doesn't know.
    pub waiters: Option<u64>,
    /// The last fencing token issued.
    pub token: Option<u64>,
    /// What is left of a grace period, or zero.
    pub grace: Duration,
    /// What began that grace period, in the server's words.
    pub grace_reason: Option<String>,
}

/// A [`Status`], with who holds and who waits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Details {
    /// The totals, which also count what the lists leave out.
    pub status: Status,
    /// Soonest expiry first.
    pub leases: Vec<Lease>,
    /// In serving order.
    pub queue: Vec<Waiter>,
    /// The groups of those leases and waiters, sorted by id. Each is read a moment after the lists.
    pub groups: Vec<(BString, GroupStatus)>,
    /// The server's clock, to measure the leases' times against. For a user who may not run `TIME`,
    /// it is this machine's.
    pub server_time: SystemTime,
}

/// Where one owner stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Standing {
    /// The semaphore as a whole.
    pub status: Status,
    /// Its lease, if it holds.
    pub lease: Option<Lease>,
    /// Its place in the queue, from 1, if it waits.
    pub position: Option<u64>,
}

/// A group's limit and use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupStatus {
    /// The semaphore as a whole.
    pub status: Status,
    /// The permits that the group holds.
    pub used: u64,
    /// Its callers in the queue. A replica doesn't know.
    pub waiters: Option<u64>,
    /// Its set limit; else that of its latest grant, while it holds; else its first waiter's.
    pub limit: Option<u64>,
}

/// A live lease. Its times are on the server's clock.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lease {
    /// Who holds it.
    pub owner: BString,
    /// None if something other than the module wrote it.
    pub token: Option<u64>,
    /// Its weight.
    pub permits: u64,
    /// None if something other than the module wrote it.
    pub acquired_at: Option<SystemTime>,
    /// None if it never lapses.
    pub expires_at: Option<SystemTime>,
    /// The first of its slots.
    pub slot: Option<u64>,
    /// Its slots, ascending, if it asked for them.
    pub slots: Vec<u64>,
    /// Whether its holder has been asked to leave.
    pub revoked: bool,
    /// The group that it counts for, if any.
    pub group: Option<BString>,
}

/// A caller in the queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waiter {
    /// Who waits.
    pub owner: BString,
    /// How many permits it wants.
    pub permits: u64,
    /// Higher is served first.
    pub priority: i32,
    /// How long it has waited.
    pub waited: Duration,
    /// Its connection, as `CLIENT LIST` names it.
    pub client_id: Option<u64>,
    /// The limit that it passed, if any.
    pub limit: Option<u64>,
    /// The group that it waits in, if any.
    pub group: Option<BString>,
}

impl Status {
    pub(crate) fn read(fields: &mut Fields) -> Result<Self> {
        Ok(Self {
            limit: fields.take("limit")?,
            limit_is_set: fields.take("limit_set")?,
            used: fields.take("used")?,
            available: fields.take("available")?,
            holders: fields.take("holders")?,
            waiters: fields.take("waiters")?,
            token: fields.take("token")?,
            grace: fields.duration("grace")?.unwrap_or_default(),
            grace_reason: fields.take("grace_reason")?,
        })
    }
}

impl Details {
    pub(crate) fn read(mut fields: Fields, server_time: SystemTime) -> Result<Self> {
        Ok(Self {
            status: Status::read(&mut fields)?,
            leases: fields.list("leases", Lease::read)?,
            queue: fields.list("queue", Waiter::read)?,
            groups: Vec::new(),
            server_time,
        })
    }

    pub(crate) fn group_ids(&self) -> BTreeSet<BString> {
        let holding = self.leases.iter().map(|lease| &lease.group);
        holding.chain(self.queue.iter().map(|waiter| &waiter.group)).flatten().cloned().collect()
    }
}

impl Standing {
    pub(crate) fn read(mut fields: Fields) -> Result<Self> {
        let lease = fields.take::<Option<_>>("lease")?;
        Ok(Self {
            status: Status::read(&mut fields)?,
            lease: lease.map(|lease| Lease::read(Fields::of(lease)?)).transpose()?,
            position: fields.take("position")?,
        })
    }
}

impl GroupStatus {
    pub(crate) fn read(mut fields: Fields) -> Result<Self> {
        Ok(Self {
            status: Status::read(&mut fields)?,
            used: fields.take("group_used")?,
            waiters: fields.take("group_waiters")?,
            limit: fields.take("group_limit")?,
        })
    }
}

impl Lease {
    fn read(mut fields: Fields) -> Result<Self> {
        let slots = fields.slots()?;
        Ok(Self {
            owner: fields.bytes("owner")?,
            token: fields.take("token")?,
            permits: fields.take("permits")?,
            acquired_at: fields.time("acquired_at")?,
            expires_at: fields.time("expires_at")?,
            slot: slots.first().copied(),
            slots,
            revoked: fields.take::<Option<_>>("revoked")?.unwrap_or_default(),
            group: fields.take::<Option<_>>("group")?.map(BString::new),
        })
    }
}

impl Waiter {
    fn read(mut fields: Fields) -> Result<Self> {
        Ok(Self {
            owner: fields.bytes("owner")?,
            permits: fields.take("permits")?,
            priority: fields.take("priority")?,
            waited: fields.duration("waited")?.unwrap_or_default(),
            client_id: fields.take("client_id")?,
            limit: fields.take("limit")?,
            group: fields.take::<Option<_>>("group")?.map(BString::new),
        })
    }
}
