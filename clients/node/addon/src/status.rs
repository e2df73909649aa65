//! What `SEM.STATUS` says, as plain objects. `status.ts` describes the fields.

use std::time::SystemTime;

use napi_derive::napi;
use redis_semaphore_client::{self as core, BString};

#[napi(object, object_from_js = false, use_nullable = true)]
pub struct Status {
    pub limit: Option<f64>,
    pub limit_is_set: bool,
    pub used: f64,
    pub available: Option<f64>,
    pub holders: f64,
    pub waiters: Option<f64>,
    pub token: Option<f64>,
    pub grace: f64,
    pub grace_reason: Option<String>,
}

impl From<core::Status> for Status {
    fn from(status: core::Status) -> Self {
        Self {
            limit: status.limit.map(number),
            limit_is_set: status.limit_is_set,
            used: number(status.used),
            available: status.available.map(number),
            holders: number(status.holders),
            waiters: status.waiters.map(number),
            token: status.token.map(number),
            grace: status.grace.as_millis() as f64,
            grace_reason: status.grace_reason,
        }
    }
}

#[napi(object, object_from_js = false)]
pub struct Details {
    pub status: Status,
    pub leases: Vec<Holder>,
    pub queue: Vec<Waiter>,
    pub server_time: f64,
}

impl From<core::Details> for Details {
    fn from(details: core::Details) -> Self {
        Self {
            status: details.status.into(),
            leases: details.leases.into_iter().map(Into::into).collect(),
            queue: details.queue.into_iter().map(Into::into).collect(),
            server_time: epoch_ms(details.server_time),
        }
    }
}

#[napi(object, object_from_js = false, use_nullable = true)]
pub struct Standing {
    pub status: Status,
    pub lease: Option<Holder>,
    pub position: Option<f64>,
}

impl From<core::Standing> for Standing {
    fn from(standing: core::Standing) -> Self {
        Self {
            status: standing.status.into(),
            lease: standing.lease.map(Into::into),
            position: standing.position.map(number),
        }
    }
}

#[napi(object, object_from_js = false, use_nullable = true)]
pub struct GroupStatus {
    pub status: Status,
    pub used: f64,
    pub waiters: Option<f64>,
    pub limit: Option<f64>,
}

impl From<core::GroupStatus> for GroupStatus {
    fn from(group: core::GroupStatus) -> Self {
        Self {
            status: group.status.into(),
            used: number(group.used),
            waiters: group.waiters.map(number),
            limit: group.limit.map(number),
        }
    }
}

#[napi(object, object_from_js = false)]
pub struct Listed {
    pub name: String,
    pub status: Status,
}

impl From<(BString, core::Status)> for Listed {
    fn from((name, status): (BString, core::Status)) -> Self {
        Self { name: name.to_string(), status: status.into() }
    }
}

#[napi(object, object_from_js = false, use_nullable = true)]
pub struct Holder {
    pub owner: String,
    pub token: Option<f64>,
    pub permits: f64,
    pub acquired_at: Option<f64>,
    pub expires_at: Option<f64>,
    pub slots: Vec<f64>,
    pub group: Option<String>,
    pub revoked: bool,
}

impl From<core::Lease> for Holder {
    fn from(lease: core::Lease) -> Self {
        Self {
            owner: lease.owner.to_string(),
            token: lease.token.map(number),
            permits: number(lease.permits),
            acquired_at: lease.acquired_at.map(epoch_ms),
            expires_at: lease.expires_at.map(epoch_ms),
            slots: lease.slots.into_iter().map(number).collect(),
            group: lease.group.map(|group| group.to_string()),
            revoked: lease.revoked,
        }
    }
}

#[napi(object, object_from_js = false, use_nullable = true)]
pub struct Waiter {
    pub owner: String,
    pub permits: f64,
    pub priority: i32,
    pub waited: f64,
    pub group: Option<String>,
    pub client_id: Option<f64>,
    pub limit: Option<f64>,
}

impl From<core::Waiter> for Waiter {
    fn from(waiter: core::Waiter) -> Self {
        Self {
            owner: waiter.owner.to_string(),
            permits: number(waiter.permits),
            priority: waiter.priority,
            waited: waiter.waited.as_millis() as f64,
            group: waiter.group.map(|group| group.to_string()),
            client_id: waiter.client_id.map(number),
            limit: waiter.limit.map(number),
        }
    }
}

/// The module's numbers are below 2^53, so they need no `BigInt`.
fn number(count: u64) -> f64 {
    count as f64
}

fn epoch_ms(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as f64
}
