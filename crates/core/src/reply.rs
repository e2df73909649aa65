//! What a node tells callers. The fields are those of docs/reference/commands.md.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{CallId, Error, GroupId, Lease, Name, Owner, Pause, Request, Token, Ttl, UnixMs};

/// How a call ends.
pub type Outcome = Result<Reply, Error>;

/// What a command gets at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    Now(Outcome),
    /// The caller is to be blocked, until an [`Action::Unblock`](crate::Action::Unblock) names this call.
    Later(CallId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Nil,
    Integer(i64),
    /// The call's outcome will go to its inbox.
    Waiting,
    Granted(Grants),
    /// What `EXPLAIN` gives in place of nil.
    Refused(Box<Refusal>),
    Events(Vec<InboxEvent>),
    Status(Box<Status>),
    Queues(Vec<QueueStatus>),
}

impl Reply {
    /// The grants that it carries, which must be taken back if it doesn't arrive.
    pub fn grants(&self) -> impl Iterator<Item = &Grants> {
        let (own, events) = match self {
            Self::Granted(grants) => (Some(grants), &[][..]),
            Self::Events(events) => (None, &events[..]),
            _ => (None, &[][..]),
        };
        own.into_iter().chain(events.iter().filter_map(InboxEvent::grants))
    }
}

impl From<bool> for Reply {
    fn from(is_so: bool) -> Self {
        Self::Integer(is_so.into())
    }
}

/// All that one acquire was granted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grants {
    pub owner: Owner,
    pub waited_ms: i64,
    /// In the order of the names, and never empty.
    pub parts: SmallVec<[Grant; 1]>,
    pub as_array: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub name: Name,
    pub token: Token,
    pub expires_at: UnixMs,
    pub ttl: Ttl,
    pub used: i64,
    /// `None` only for a holder that renews after the set limit was removed.
    pub limit: Option<i64>,
    /// Only if the call asked for them.
    pub slots: Option<Arc<[i64]>>,
    /// The owner held this lease before the call.
    pub renewed: bool,
    /// In place of a lease: the permits that the window counted, and for which group.
    pub counted: Option<(i64, Option<GroupId>)>,
}

/// Why a call is not granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hindrance {
    /// It would fit, but others come first.
    Queue,
    Limit,
    GroupLimit,
    Paused,
    Grace,
    MaxWaiters,
    Cancelled,
}

impl Hindrance {
    pub fn word(self) -> &'static str {
        match self {
            Self::Queue => "queue",
            Self::Limit => "limit",
            Self::GroupLimit => "group_limit",
            Self::Paused => "paused",
            Self::Grace => "grace",
            Self::MaxWaiters => "max_waiters",
            Self::Cancelled => "cancelled",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Hindrance,
    pub name: Name,
    pub retry_after_ms: Option<i64>,
    /// The group's, if that is what lacks room. A cancelled call has neither.
    pub used: Option<i64>,
    pub limit: Option<i64>,
    pub waiters: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InboxEvent {
    pub name: Name,
    pub owner: Owner,
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventKind {
    Granted(Box<Grants>),
    Refused(Option<Box<Refusal>>),
    Failed(Error),
    Revoked(Option<Token>),
    Ended(Option<Token>),
    /// The outcome of an update, with its tag.
    Confirmed {
        tag: i64,
        reply: i64,
    },
    Unconfirmed {
        tag: i64,
        error: Error,
    },
}

impl EventKind {
    pub fn tag(&self) -> Option<i64> {
        match *self {
            Self::Confirmed { tag, .. } | Self::Unconfirmed { tag, .. } => Some(tag),
            _ => None,
        }
    }
}

impl InboxEvent {
    pub fn grants(&self) -> Option<&Grants> {
        match &self.kind {
            EventKind::Granted(grants) => Some(grants),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub limit: Option<i64>,
    pub limit_is_set: bool,
    pub used: i64,
    pub holders: i64,
    /// A replica can't know.
    pub waiters: Option<i64>,
    pub token: Option<Token>,
    pub pause: Option<Pause>,
    /// What is left of a `SEM.PAUSE`.
    pub paused_ms: i64,
    /// The permits that are set aside for a starving waiter.
    pub reserved: i64,
    /// This field and the rest are there only if they were asked for.
    pub owner: Option<OwnerStatus>,
    pub leases: Option<Vec<(Owner, Lease)>>,
    pub queue: Option<Vec<WaiterStatus>>,
    pub group: Option<GroupStatus>,
}

impl Status {
    pub fn available(&self) -> Option<i64> {
        match self.pause.is_some() || self.paused_ms > 0 {
            true => Some(0),
            false => self.limit.map(|limit| (limit - self.used).max(0)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnerStatus {
    pub lease: Option<(Owner, Lease)>,
    pub position: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupStatus {
    pub used: i64,
    pub waiters: Option<i64>,
    pub limit: Option<i64>,
    pub paused_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WaiterStatus {
    pub owner: Owner,
    pub request: Request,
    pub waited_ms: i64,
    pub connection: Option<u64>,
    pub reason: Hindrance,
    /// The name that holds it up, unless the caller may not see that.
    pub blocked_by: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueStatus {
    pub name: Name,
    pub waiters: i64,
    pub waited_ms: i64,
    pub used: i64,
    pub limit: Option<i64>,
    /// The age of the oldest lease, if the call asked for it.
    pub held_ms: Option<i64>,
}
