//! What the server says of a semaphore, as dictionaries with the Python classes' field names.

use std::time::SystemTime;

use pyo3::prelude::*;
use redis_semaphore_client as core;

#[derive(IntoPyObject)]
pub struct Status {
    limit: Option<u64>,
    limit_is_set: bool,
    used_slots: u64,
    grace: f64,
    grace_reason: Option<String>,
    holder_count: u64,
    waiter_count: u64,
    holders: Vec<Holder>,
    waiters: Vec<Waiter>,
}

#[derive(IntoPyObject)]
pub struct Holder {
    identifier: Vec<u8>,
    fencing_token: Option<u64>,
    permits: u64,
    acquired_at: Option<f64>,
    expires_at: f64,
    slot: Option<u64>,
    slots: Vec<u64>,
    group: Option<Vec<u8>>,
    revoked: bool,
}

#[derive(IntoPyObject)]
struct Waiter {
    identifier: Vec<u8>,
    permits: u64,
    priority: i32,
    waited: f64,
    group: Option<Vec<u8>>,
}

#[derive(IntoPyObject)]
pub struct GroupStatus {
    limit: Option<u64>,
    used_slots: u64,
    waiter_count: u64,
}

impl From<core::Details> for Status {
    fn from(core::Details { status, leases, queue, .. }: core::Details) -> Self {
        Self {
            limit: status.limit,
            limit_is_set: status.limit_is_set,
            used_slots: status.used,
            grace: status.grace.as_secs_f64(),
            grace_reason: status.grace_reason,
            holder_count: status.holders,
            waiter_count: status.waiters.unwrap_or_default(),
            holders: leases.into_iter().map(Into::into).collect(),
            waiters: queue.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<core::Lease> for Holder {
    fn from(lease: core::Lease) -> Self {
        Self {
            identifier: lease.owner.into(),
            fencing_token: lease.token,
            permits: lease.permits,
            acquired_at: lease.acquired_at.map(unix_time),
            expires_at: lease.expires_at.map_or(f64::INFINITY, unix_time),
            slot: lease.slot,
            slots: lease.slots,
            group: lease.group.map(Into::into),
            revoked: lease.revoked,
        }
    }
}

impl From<core::Waiter> for Waiter {
    fn from(waiter: core::Waiter) -> Self {
        Self {
            identifier: waiter.owner.into(),
            permits: waiter.permits,
            priority: waiter.priority,
            waited: waiter.waited.as_secs_f64(),
            group: waiter.group.map(Into::into),
        }
    }
}

impl From<core::GroupStatus> for GroupStatus {
    fn from(group: core::GroupStatus) -> Self {
        let waiter_count = group.waiters.unwrap_or_default();
        Self { limit: group.limit, used_slots: group.used, waiter_count }
    }
}

pub fn unix_time(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1000.0
}
