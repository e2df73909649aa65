//! Writes the node's replies, in the shapes of docs/reference/commands.md.

use std::fmt::Display;

use crate::{
    EventKind, FOREVER, Grant, Grants, InboxEvent, Lease, Name, Outcome, Owner, QueueStatus,
    Refusal, Reply, Status, UnixMs, WaiterStatus,
};

/// Where a reply goes. An array or a map is followed by its contents.
pub trait Output {
    fn nil(&mut self);
    fn integer(&mut self, number: i64);
    fn text(&mut self, bytes: &[u8]);
    /// The simple string `WAITING`.
    fn waiting(&mut self);
    fn error(&mut self, error: impl Display);
    fn array(&mut self, length: usize);
    /// In RESP2 it is a flat array.
    fn map(&mut self, entries: usize);
}

pub fn write(outcome: &Outcome, out: &mut impl Output) {
    match outcome {
        Err(error) => out.error(error),
        Ok(Reply::Nil) => out.nil(),
        Ok(Reply::Integer(number)) => out.integer(*number),
        Ok(Reply::Waiting) => out.waiting(),
        Ok(Reply::Granted(grants)) => grants.write(out),
        Ok(Reply::Refused(refusal)) => refusal.write(out),
        Ok(Reply::Events(events)) => events[..].write(out),
        Ok(Reply::Status(status)) => status.write(out),
        Ok(Reply::Queues(queues)) => queues[..].write(out),
    }
}

trait Value {
    fn write(&self, out: &mut impl Output);

    /// Whether a map leaves this entry out.
    fn is_absent(&self) -> bool {
        false
    }
}

/// Writes a map with these entries, in this order.
macro_rules! map {
    ($out:expr, $($field:expr => $value:expr),+ $(,)?) => {{
        $out.map(0 $(+ usize::from(!$value.is_absent()))+);
        $(if !$value.is_absent() {
            $out.text($field.as_bytes());
            $value.write($out);
        })+
    }};
}

/// An entry that is left out when there is nothing to say, where an `Option` is nil.
struct IfAny<T>(Option<T>);

impl<T: Value> Value for IfAny<T> {
    fn write(&self, out: &mut impl Output) {
        self.0.write(out);
    }

    fn is_absent(&self) -> bool {
        self.0.is_none()
    }
}

impl Value for i64 {
    fn write(&self, out: &mut impl Output) {
        out.integer(*self);
    }
}

impl Value for bool {
    fn write(&self, out: &mut impl Output) {
        out.integer((*self).into());
    }
}

impl Value for [u8] {
    fn write(&self, out: &mut impl Output) {
        out.text(self);
    }
}

impl Value for str {
    fn write(&self, out: &mut impl Output) {
        out.text(self.as_bytes());
    }
}

impl<T: Value> Value for Option<T> {
    fn write(&self, out: &mut impl Output) {
        match self {
            Some(value) => value.write(out),
            None => out.nil(),
        }
    }
}

impl<T: Value + ?Sized> Value for &T {
    fn write(&self, out: &mut impl Output) {
        (**self).write(out);
    }
}

impl<T: Value> Value for [T] {
    fn write(&self, out: &mut impl Output) {
        out.array(self.len());
        self.iter().for_each(|item| item.write(out));
    }
}

fn shown_expiry(expires_at: UnixMs) -> i64 {
    if expires_at >= FOREVER { -1 } else { expires_at }
}

impl Value for Grants {
    fn write(&self, out: &mut impl Output) {
        if self.as_array {
            out.array(self.parts.len());
        }
        for Grant { token, expires_at, ttl, used, limit, slots, .. } in &self.parts {
            map!(out,
                "owner" => self.owner[..],
                "token" => token,
                "expires_at" => shown_expiry(*expires_at),
                "ttl" => ttl.ms_or_minus_one(),
                "waited" => self.waited_ms,
                "used" => used,
                "limit" => limit,
                "slot" => IfAny(slots.as_deref().and_then(<[i64]>::first)),
                "slots" => IfAny(slots.as_deref()),
            );
        }
    }
}

impl Value for Refusal {
    fn write(&self, out: &mut impl Output) {
        map!(out,
            "refused" => self.reason.word(),
            "name" => self.name.bytes(),
            "retry_after" => self.retry_after_ms,
            "used" => self.used,
            "limit" => self.limit,
            "waiters" => self.waiters,
        );
    }
}

impl Value for InboxEvent {
    fn write(&self, out: &mut impl Output) {
        match &self.kind {
            EventKind::Granted(grants) => self.write_as("granted", "grant", &**grants, out),
            EventKind::Refused(refusal) => {
                self.write_as("refused", "refusal", IfAny(refusal.as_deref()), out);
            }
            EventKind::Failed(error) => self.write_as("failed", "error", &*error.to_string(), out),
            EventKind::Revoked(token) => self.write_as("revoked", "token", token, out),
            EventKind::Ended(token) => self.write_as("ended", "token", token, out),
            EventKind::Confirmed { reply, .. } => self.write_as("confirmed", "reply", reply, out),
            EventKind::Unconfirmed { error, .. } => {
                self.write_as("unconfirmed", "error", &*error.to_string(), out);
            }
        }
    }
}

impl InboxEvent {
    fn write_as(&self, event: &str, field: &str, detail: impl Value, out: &mut impl Output) {
        map!(out,
            "event" => event,
            "name" => self.name.bytes(),
            "owner" => self.owner[..],
            field => detail,
            "tag" => IfAny(self.kind.tag()),
        );
    }
}

impl Value for Status {
    fn write(&self, out: &mut impl Output) {
        let reason = self.pause.map(|pause| pause.reason.to_string());
        map!(out,
            "limit" => self.limit,
            "limit_set" => self.limit_is_set,
            "used" => self.used,
            "available" => self.available(),
            "holders" => self.holders,
            "waiters" => self.waiters,
            "token" => self.token,
            "grace" => self.pause.map_or(0, |pause| pause.left_ms),
            "lease" => IfAny(self.owner.as_ref().map(|owner| &owner.lease)),
            "position" => IfAny(self.owner.as_ref().map(|owner| owner.position)),
            "leases" => IfAny(self.leases.as_deref()),
            "queue" => IfAny(self.queue.as_deref()),
            "group_used" => IfAny(self.group.map(|group| group.used)),
            "group_waiters" => IfAny(self.group.map(|group| group.waiters)),
            "group_limit" => IfAny(self.group.map(|group| group.limit)),
            "grace_reason" => IfAny(reason.as_deref()),
            "reserved" => self.reserved,
            "paused" => self.paused_ms,
            "group_paused" => IfAny(self.group.map(|group| group.paused_ms)),
        );
    }
}

impl Value for (Owner, Lease) {
    fn write(&self, out: &mut impl Output) {
        let (owner, Lease { expires_at, details }) = self;
        map!(out,
            "owner" => owner[..],
            "token" => details.token,
            "permits" => details.permits,
            "acquired_at" => details.acquired_at,
            "expires_at" => shown_expiry(*expires_at),
            "slot" => details.slots().first(),
            "revoked" => details.is_revoked,
            "slots" => IfAny(details.slots.as_deref()),
            "group" => details.group.as_deref(),
        );
    }
}

impl Value for WaiterStatus {
    fn write(&self, out: &mut impl Output) {
        map!(out,
            "owner" => self.owner[..],
            "permits" => self.request.permits(),
            "priority" => i64::from(self.request.priority),
            "waited" => self.waited_ms,
            "client_id" => self.connection.map(u64::cast_signed),
            "limit" => self.request.limit,
            "group" => self.request.group_id().map(|id| &**id),
            "blocked_by" => self.blocked_by.as_ref().map(Name::bytes),
            "reason" => self.reason.word(),
        );
    }
}

impl Value for QueueStatus {
    fn write(&self, out: &mut impl Output) {
        map!(out,
            "name" => self.name.bytes(),
            "waiters" => self.waiters,
            "waited" => self.waited_ms,
            "used" => self.used,
            "limit" => self.limit,
        "held" => IfAny(self.held_ms),
        );
    }
}
