//! The node's replies, in the server's protocol.

use redis_semaphore_core::{
    self as core, EventKind, FOREVER, Grant, Grants, InboxEvent, Lease, Outcome, Owner,
    QueueStatus, Refusal, Status, UnixMs, WaiterStatus,
};

use crate::server::{Context, Reply};

impl Reply for Outcome {
    fn send(&self, context: &Context) {
        match self {
            Err(error) => context.reply_error(error),
            Ok(core::Reply::Nil) => None::<i64>.send(context),
            Ok(core::Reply::Integer(number)) => number.send(context),
            Ok(core::Reply::Waiting) => context.reply_status(c"WAITING"),
            Ok(core::Reply::Granted(grants)) => grants.send(context),
            Ok(core::Reply::Refused(refusal)) => refusal.send(context),
            Ok(core::Reply::Events(events)) => events[..].send(context),
            Ok(core::Reply::Status(status)) => status.send(context),
            Ok(core::Reply::Queues(queues)) => queues[..].send(context),
        }
    }
}

fn shown_expiry(expires_at: UnixMs) -> i64 {
    if expires_at >= FOREVER { -1 } else { expires_at }
}

/// For a field that is left out when there is nothing to say.
fn if_any(value: &Option<impl Reply>) -> Option<&dyn Reply> {
    value.as_ref().map(|value| value as _)
}

impl Reply for Grants {
    fn send(&self, context: &Context) {
        let mut parts = self.parts.iter().map(|grant| (self, grant));
        if self.as_array {
            parts.collect::<Vec<_>>()[..].send(context)
        } else {
            parts.next().send(context)
        }
    }
}

impl Reply for (&Grants, &Grant) {
    fn send(&self, context: &Context) {
        let (Grants { owner, waited_ms, .. }, grant) = self;
        context.reply_map(&[
            ("owner", Some(&&**owner)),
            ("token", Some(&grant.token)),
            ("expires_at", Some(&shown_expiry(grant.expires_at))),
            ("ttl", Some(&grant.ttl.ms_or_minus_one())),
            ("waited", Some(waited_ms)),
            ("used", Some(&grant.used)),
            ("limit", Some(&grant.limit)),
            ("slot", if_any(&grant.slots.as_deref().and_then(<[i64]>::first))),
            ("slots", if_any(&grant.slots.as_deref())),
        ]);
    }
}

impl Reply for Refusal {
    fn send(&self, context: &Context) {
        context.reply_map(&[
            ("refused", Some(&self.reason.word().as_bytes())),
            ("name", Some(&self.name.bytes())),
            ("retry_after", Some(&self.retry_after_ms)),
            ("used", Some(&self.used)),
            ("limit", Some(&self.limit)),
            ("waiters", Some(&self.waiters)),
        ]);
    }
}

impl Reply for InboxEvent {
    fn send(&self, context: &Context) {
        let send = |event: &str, field: &str, detail: Option<&dyn Reply>| {
            context.reply_map(&[
                ("event", Some(&event.as_bytes())),
                ("name", Some(&self.name.bytes())),
                ("owner", Some(&&*self.owner)),
                (field, detail),
                ("tag", if_any(&self.kind.tag())),
            ]);
        };
        match &self.kind {
            EventKind::Granted(grants) => send("granted", "grant", Some(&**grants)),
            EventKind::Refused(refusal) => {
                send("refused", "refusal", refusal.as_deref().map(|it| it as _))
            }
            EventKind::Failed(error) => {
                send("failed", "error", Some(&error.to_string().as_bytes()))
            }
            EventKind::Revoked(token) => send("revoked", "token", Some(token)),
            EventKind::Ended(token) => send("ended", "token", Some(token)),
            EventKind::Confirmed { reply, .. } => send("confirmed", "reply", Some(reply)),
            EventKind::Unconfirmed { error, .. } => {
                send("unconfirmed", "error", Some(&error.to_string().as_bytes()))
            }
        }
    }
}

impl Reply for Status {
    fn send(&self, context: &Context) {
        let reason = self.pause.map(|pause| pause.reason.to_string());
        context.reply_map(&[
            ("limit", Some(&self.limit)),
            ("limit_set", Some(&self.limit_is_set)),
            ("used", Some(&self.used)),
            ("available", Some(&self.available())),
            ("holders", Some(&self.holders)),
            ("waiters", Some(&self.waiters)),
            ("token", Some(&self.token)),
            ("grace", Some(&self.pause.map_or(0, |pause| pause.left_ms))),
            ("lease", if_any(&self.owner.as_ref().map(|owner| &owner.lease))),
            ("position", if_any(&self.owner.as_ref().map(|owner| owner.position))),
            ("leases", if_any(&self.leases.as_deref())),
            ("queue", if_any(&self.queue.as_deref())),
            ("group_used", if_any(&self.group.map(|group| group.used))),
            ("group_waiters", if_any(&self.group.map(|group| group.waiters))),
            ("group_limit", if_any(&self.group.map(|group| group.limit))),
            ("grace_reason", if_any(&reason.as_ref().map(String::as_bytes))),
            ("reserved", Some(&self.reserved)),
            ("paused", Some(&self.paused_ms)),
            ("group_paused", if_any(&self.group.map(|group| group.paused_ms))),
        ]);
    }
}

impl Reply for (Owner, Lease) {
    fn send(&self, context: &Context) {
        let (owner, Lease { expires_at, details }) = self;
        context.reply_map(&[
            ("owner", Some(&&**owner)),
            ("token", Some(&details.token)),
            ("permits", Some(&details.permits)),
            ("acquired_at", Some(&details.acquired_at)),
            ("expires_at", Some(&shown_expiry(*expires_at))),
            ("slot", Some(&details.slots().first())),
            ("revoked", Some(&details.is_revoked)),
            ("slots", if_any(&details.slots.as_deref())),
            ("group", Some(&details.group.as_deref())),
        ]);
    }
}

impl Reply for WaiterStatus {
    fn send(&self, context: &Context) {
        context.reply_map(&[
            ("owner", Some(&&*self.owner)),
            ("permits", Some(&self.request.permits())),
            ("priority", Some(&i64::from(self.request.priority))),
            ("waited", Some(&self.waited_ms)),
            ("client_id", Some(&self.connection.map(u64::cast_signed))),
            ("limit", Some(&self.request.limit)),
            ("group", Some(&self.request.group_id().map(|id| &**id))),
            ("blocked_by", Some(&self.blocked_by.as_ref().map(core::Name::bytes))),
            ("reason", Some(&self.reason.word().as_bytes())),
        ]);
    }
}

impl Reply for QueueStatus {
    fn send(&self, context: &Context) {
        context.reply_map(&[
            ("name", Some(&self.name.bytes())),
            ("waiters", Some(&self.waiters)),
            ("waited", Some(&self.waited_ms)),
            ("used", Some(&self.used)),
            ("limit", Some(&self.limit)),
        ]);
    }
}
