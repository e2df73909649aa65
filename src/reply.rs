//! The shapes of the replies that are more than one value.

use redis_semaphore_core::scheduler::{Letter, News};
use redis_semaphore_core::{FOREVER, Grant, Lease, Name, UnixMs, Waiter};

use crate::server::{Context, Labels, Reply};

pub static GRANT_FIELDS: Labels<9> = Labels::new([
    "owner",
    "token",
    "expires_at",
    "ttl",
    "waited",
    "used",
    "limit",
    "slot",
    "slots",
]);

/// An expiry as replies give it.
pub fn shown_expiry(expires_at: UnixMs) -> i64 {
    if expires_at >= FOREVER { -1 } else { expires_at }
}

pub struct GrantReply<'a> {
    pub owner: &'a [u8],
    pub grant: &'a Grant,
}

impl Reply for GrantReply<'_> {
    fn send(&self, context: &Context) {
        let grant = self.grant;
        GRANT_FIELDS.reply_map(
            context,
            [
                Some(&self.owner),
                Some(&grant.token),
                Some(&shown_expiry(grant.expires_at)),
                Some(&grant.ttl.ms_or_minus_one()),
                Some(&grant.waited_ms),
                Some(&grant.used),
                Some(&grant.limit),
                grant.slots.as_deref().and_then(<[i64]>::first).map(|slot| slot as _),
                if_any(&grant.slots.as_deref().map(<[i64]>::to_vec)),
            ],
        );
    }
}

/// For a field that is left out when there is nothing to say.
pub fn if_any(value: &Option<impl Reply>) -> Option<&dyn Reply> {
    value.as_ref().map(|value| value as _)
}

/// A letter as the reply to a parked call.
impl Reply for Letter {
    fn send(&self, context: &Context) {
        let mut grants = self.grants().map(|(_, grant)| GrantReply { owner: &self.owner, grant });
        match &self.news {
            News::Answer(Err(error)) => context.reply_error(error),
            News::Number(number) => number.send(context),
            News::Grants(_) => grants.collect::<Vec<_>>().send(context),
            _ => grants.next().send(context),
        }
    }
}

/// A letter as one of an inbox's events.
pub struct EventReply<'a>(pub &'a Letter);

impl Reply for EventReply<'_> {
    fn send(&self, context: &Context) {
        let Letter { name, owner, news } = self.0;
        let send = |event: &str, field: &str, detail: Option<&dyn Reply>| {
            context.reply_map(&[
                ("event", Some(&event.as_bytes())),
                ("name", Some(&name.bytes())),
                ("owner", Some(&&**owner)),
                (field, detail),
            ]);
        };
        match news {
            News::Answer(Ok(Some(_))) | News::Grants(_) => send("granted", "grant", Some(self.0)),
            News::Answer(Ok(None)) | News::Number(_) => send("refused", "", None),
            News::Answer(Err(error)) => {
                send("failed", "error", Some(&error.to_string().as_bytes()))
            }
            News::Revoked(token) => send("revoked", "token", Some(token)),
            News::Ended(token) => send("ended", "token", Some(token)),
        }
    }
}

/// An owner and its lease.
impl Reply for (Vec<u8>, Lease) {
    fn send(&self, context: &Context) {
        let (owner, Lease { expires_at, record }) = self;
        context.reply_map(&[
            ("owner", Some(&owner.as_slice())),
            ("token", Some(&record.token)),
            ("permits", Some(&record.permits)),
            ("acquired_at", Some(&record.acquired_at)),
            ("expires_at", Some(&shown_expiry(*expires_at))),
            ("slot", Some(&record.slots().first().copied())),
            ("revoked", Some(&record.is_revoked)),
            ("slots", if_any(&record.slots.as_deref().map(<[i64]>::to_vec))),
            ("group", Some(&record.group.as_deref())),
        ]);
    }
}

pub struct WaiterReply<'a> {
    pub waiter: &'a Waiter,
    pub waited_ms: i64,
    pub client_id: Option<u64>,
}

impl Reply for WaiterReply<'_> {
    fn send(&self, context: &Context) {
        let request = &self.waiter.request;
        context.reply_map(&[
            ("owner", Some(&&*self.waiter.owner)),
            ("permits", Some(&request.permits())),
            ("priority", Some(&i64::from(request.priority))),
            ("waited", Some(&self.waited_ms)),
            ("client_id", Some(&self.client_id.map(u64::cast_signed))),
            ("limit", Some(&request.limit)),
            ("group", Some(&request.group.as_ref().map(|member| &*member.id))),
        ]);
    }
}

pub struct QueueReply {
    pub name: Name,
    pub waiters: i64,
    pub waited_ms: i64,
    pub used: i64,
    pub limit: Option<i64>,
}

impl Reply for QueueReply {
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
