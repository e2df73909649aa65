//! JSON for scripts. The fields are those of `SEM.STATUS`, and times are in milliseconds.

use std::time::{Duration, SystemTime};

use redis_semaphore_client::{BStr, BString, Details, GroupStatus, Permit, Status, readable};
use serde_json::{Value, json};

use super::Overview;
use super::text::is_steering;
use super::time::{age, time_left};

pub fn details(name: &BStr, details: &Details) -> String {
    let leases = details.leases.iter().map(|lease| {
        json!({
            "owner": readable(&lease.owner),
            "token": lease.token,
            "permits": lease.permits,
            "slot": lease.slot,
            "slots": lease.slots,
            "revoked": lease.revoked,
            "group": lease.group.as_ref().map(|id| readable(id)),
            "acquired_at": lease.acquired_at.map(unix_ms),
            "expires_at": lease.expires_at.map(unix_ms),
            "age": age(lease, details.server_time).map(ms),
            "left": time_left(lease, details.server_time).map(ms),
        })
    });
    let queue = details.queue.iter().map(|waiter| {
        json!({
            "owner": readable(&waiter.owner),
            "permits": waiter.permits,
            "priority": waiter.priority,
            "waited": ms(waiter.waited),
            "client_id": waiter.client_id,
            "limit": waiter.limit,
            "group": waiter.group.as_ref().map(|id| readable(id)),
            "blocked_by": waiter.blocked_by.as_ref().map(|name| readable(name)),
            "reason": waiter.reason,
        })
    });
    let mut object = summary(name, &details.status);
    (object["leases"], object["queue"]) = (leases.collect(), queue.collect());
    let groups = details.groups.iter().map(|(id, group)| with_group(json!({}), id, group));
    object["groups"] = groups.collect();
    line(&object)
}

pub fn group(name: &BStr, id: &[u8], group: &GroupStatus) -> String {
    line(&with_group(summary(name, &group.status), id, group))
}

fn with_group(mut object: Value, id: &[u8], group: &GroupStatus) -> Value {
    object["group"] = json!(readable(id));
    object["group_used"] = json!(group.used);
    object["group_waiters"] = json!(group.waiters);
    object["group_limit"] = json!(group.limit);
    object["group_paused"] = json!(ms(group.paused));
    object
}

pub fn top(Overview { queues, missing }: &Overview) -> String {
    let queues = queues.iter().map(|(node, queue)| {
        json!({
            "name": readable(&queue.name),
            "waiters": queue.waiters,
            "waited": ms(queue.waited),
            "used": queue.used,
            "limit": queue.limit,
            "held": queue.held.map(ms),
            "node": node,
        })
    });
    let missing =
        missing.iter().map(|(node, error)| json!({ "node": node, "error": error.to_string() }));
    line(&json!({ "queues": Vec::from_iter(queues), "missing": Vec::from_iter(missing) }))
}

pub fn permit(permit: &Permit) -> String {
    let leases = permit.shares().iter().map(|share| {
        json!({ "name": readable(share.name()), "token": share.token(), "slots": share.slots() })
    });
    line(&json!({
        "owner": readable(permit.owner()),
        "token": permit.token(),
        "slot": permit.slot(),
        "leases": Vec::from_iter(leases),
    }))
}

pub fn list(semaphores: &[(BString, Status)]) -> String {
    line(&semaphores.iter().map(|(name, status)| summary(name, status)).collect())
}

/// JSON lets some of the characters that steer a terminal stand unescaped; this doesn't.
pub fn line(value: &Value) -> String {
    let escape = |character: char| match character {
        _ if is_steering(character) => format!("\\u{:04x}", u32::from(character)),
        _ => character.to_string(),
    };
    value.to_string().chars().map(escape).chain(["\n".into()]).collect()
}

fn summary(name: &[u8], status: &Status) -> Value {
    let mut object = json!({
        "name": readable(name),
        "limit": status.limit,
        "limit_set": status.limit_is_set,
        "used": status.used,
        "available": status.available,
        "holders": status.holders,
        "waiters": status.waiters,
        "token": status.token,
        "grace": ms(status.grace),
        "reserved": status.reserved,
        "paused": ms(status.paused),
    });
    if let Some(reason) = &status.grace_reason {
        object["grace_reason"] = json!(reason);
    }
    object
}

fn ms(duration: Duration) -> u128 {
    duration.as_millis()
}

fn unix_ms(time: SystemTime) -> u128 {
    ms(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}
