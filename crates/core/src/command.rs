//! What callers ask of a node: the commands, parsed and checked.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{Error, GroupId, Lease, Name, Owner, Token, Ttl};

/// Names one call, which is one command from its arrival until its reply. Later calls have higher ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// Names one opening of an inbox. An inbox that is opened again gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct InboxId(pub u64);

/// Where a call's reply goes, and what a lease can be bound to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Recipient {
    Connection(u64),
    Inbox(InboxId),
}

/// What ties a lease to the call that it was granted to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Attachments {
    pub granted_to: CallId,
    /// With `BIND`, the lease is released when this closes.
    pub bound_to: Option<Recipient>,
    /// The inbox that hears when the lease is revoked or ended.
    pub inbox: Option<InboxId>,
}

/// An ACL user's name. The server's own clients have none.
pub type User = Option<SmallVec<[u8; 32]>>;

/// Who sent a command.
#[derive(Clone, Debug)]
pub struct Caller {
    pub connection: u64,
    pub db: i32,
    pub user: User,
    /// False inside `MULTI` or a script, where the reply must come at once.
    pub can_block: bool,
}

#[derive(Clone, Debug)]
pub enum Command {
    /// `SEM.ACQUIRE` or `SEM.MACQUIRE`.
    Acquire(Acquire),
    Update(Update),
    Revoke(LeaseRef),
    Check(LeaseRef),
    Listen {
        inbox: Box<[u8]>,
        most: usize,
        block_ms: Option<i64>,
    },
    Status(StatusQuery),
    Queues {
        /// In place of the queues, it lists the semaphores with a lease that is at least this old.
        held_ms: Option<i64>,
        most: usize,
    },
    SetLimit {
        name: Name,
        group: Option<GroupId>,
        limit: i64,
        only_if_unset: bool,
    },
    UnsetLimit {
        name: Name,
        group: Option<GroupId>,
    },
    IncrLimit {
        name: Name,
        delta: i64,
    },
    Settle(Settlement),
    /// Without a length it ends the pause.
    Pause {
        name: Name,
        group: Option<GroupId>,
        length_ms: Option<i64>,
    },
    Cleanup(Name),
    /// What is left of a cleanup that found this many lapsed leases, too many for one turn.
    RestOfCleanup {
        name: Name,
        lapsed: i64,
    },
    Reset(Name),
    EndGrace,
}

impl Command {
    pub(crate) fn only_reads(&self) -> bool {
        matches!(self, Self::Check(_) | Self::Status(_))
    }

    /// The semaphores that it reads or writes.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        let (name, parts) = match self {
            Self::Acquire(acquire) => (None, &acquire.parts[..]),
            Self::Update(Update { lease, .. }) | Self::Revoke(lease) | Self::Check(lease) => {
                (Some(&lease.name), &[][..])
            }
            Self::Status(StatusQuery { name, .. })
            | Self::SetLimit { name, .. }
            | Self::UnsetLimit { name, .. }
            | Self::IncrLimit { name, .. }
            | Self::Settle(Settlement { name, .. })
            | Self::Pause { name, .. }
            | Self::Cleanup(name)
            | Self::RestOfCleanup { name, .. }
            | Self::Reset(name) => (Some(name), &[][..]),
            Self::Listen { .. } | Self::Queues { .. } | Self::EndGrace => (None, &[][..]),
        };
        name.into_iter().chain(parts.iter().map(|part| &part.name))
    }
}

/// An owner's lease. With a token it means only that very grant.
#[derive(Clone, Debug)]
pub struct LeaseRef {
    pub name: Name,
    pub owner: Owner,
    pub token: Option<Token>,
}

/// `SEM.REFRESH`, `SEM.RESIZE` or `SEM.RELEASE`.
#[derive(Clone, Debug)]
pub struct Update {
    pub lease: LeaseRef,
    pub change: Change,
    /// Where the reply goes if it has to wait, so that the connection needn't.
    pub inbox: Option<Tagged>,
}

#[derive(Clone, Copy, Debug)]
pub enum Change {
    Refresh(Option<Ttl>),
    Resize(i64),
    Release,
}

/// An inbox, and the number by which the caller will know its call's event there.
#[derive(Clone, Debug)]
pub struct Tagged {
    pub inbox: InboxName,
    pub tag: i64,
}

pub type InboxName = SmallVec<[u8; 64]>;

/// `SEM.SETTLE`: a correction of what a call counted in a window.
#[derive(Clone, Debug)]
pub struct Settlement {
    pub name: Name,
    pub token: Token,
    pub delta: i64,
    pub group: Option<GroupId>,
    /// How long an excess counts. By default it is the latest call's window.
    pub window_ms: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct StatusQuery {
    pub name: Name,
    pub owner: Option<Owner>,
    /// With `FULL`, the most leases and the most waiters to list.
    pub most: Option<usize>,
    pub group: Option<GroupId>,
}

/// Permits from one semaphore or several, all or none.
#[derive(Clone, Debug)]
pub struct Acquire {
    pub owner: Owner,
    /// One for each name, so never empty. No two share a key.
    pub parts: SmallVec<[Part; 1]>,
    /// How long it waits in line; 0 is for ever.
    pub block_ms: Option<i64>,
    pub seniority_ms: i64,
    pub inbox: Option<InboxName>,
    /// It is refused if so many of its group wait at its first name.
    pub most_waiters: Option<i64>,
    /// A refusal says why.
    pub explains: bool,
    /// `SEM.MACQUIRE` replies with an array, even for one name.
    pub as_array: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub name: Name,
    pub request: Request,
}

/// A caller's tenant, with its `GROUPLIMIT` and its `GROUPWEIGHT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub id: GroupId,
    pub limit: Option<i64>,
    pub weight: i64,
    /// This is the first name of its call.
    pub is_first: bool,
}

impl Membership {
    /// Makes a call one of this group's. The group takes turns at every name, and has its limit at the first.
    pub fn join(parts: &mut [Part], id: GroupId, limit: Option<i64>, weight: i64) {
        let Some((first, rest)) = parts.split_first_mut() else { return };
        if !rest.is_empty() {
            let elsewhere =
                Arc::new(Self { id: Arc::clone(&id), limit: None, weight, is_first: false });
            rest.iter_mut().for_each(|part| part.request.group = Some(Arc::clone(&elsewhere)));
        }
        first.request.group = Some(Arc::new(Self { id, limit, weight, is_first: true }));
    }
}

/// What a caller asks of one semaphore.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub limit: Option<i64>,
    pub ttl: Ttl,
    /// There is no lease. The permits count against the name for `ttl`, in its window.
    pub is_window: bool,
    /// `None` is one permit, or what the owner holds already.
    pub permits: Option<i64>,
    pub group: Option<Arc<Membership>>,
    pub priority: i32,
    pub only_if_new: bool,
    pub slot: bool,
    /// The lease is to end with the connection or the inbox.
    pub binds: bool,
}

impl Request {
    /// For one permit.
    pub fn new(limit: Option<i64>, ttl: Ttl) -> Self {
        Self {
            limit,
            ttl,
            is_window: false,
            permits: None,
            group: None,
            priority: 0,
            only_if_new: false,
            slot: false,
            binds: false,
        }
    }

    pub fn permits(&self) -> i64 {
        self.permits.unwrap_or(1)
    }

    pub fn window_ms(&self) -> Option<i64> {
        self.is_window.then(|| self.ttl.ms_or_minus_one())
    }

    pub fn group_id(&self) -> Option<&GroupId> {
        self.group.as_ref().map(|member| &member.id)
    }

    /// The limit in force for a new lease. It is an error if the request could never be granted.
    pub(crate) fn limit_under(&self, set_limit: Option<i64>) -> Result<i64, Error> {
        self.check_under(set_limit.or(self.limit).ok_or(Error::NoLimit)?)
    }

    /// The same for its group, which need not have one.
    pub(crate) fn group_limit_under(&self, set_limit: Option<i64>) -> Result<Option<i64>, Error> {
        let limit = self.group.as_ref().and_then(|member| set_limit.or(member.limit));
        limit.map(|limit| self.check_under(limit)).transpose()
    }

    fn check_under(&self, limit: i64) -> Result<i64, Error> {
        // A limit of 0 shuts the semaphore for now, and callers wait for it to open.
        if limit > 0 && self.permits() > limit {
            return Err(Error::OverLimit { permits: self.permits(), limit });
        }
        Ok(limit)
    }

    /// A holder's new acquire only renews its lease, so it must describe the lease as it is.
    pub(crate) fn check_matches(&self, held: &Lease) -> Result<(), Error> {
        let details = &held.details;
        // A lease that an owner took on its own, or through release 0.2.0, has no group at a later name.
        let is_other_group = |member: &Arc<Membership>| {
            details.group.as_ref().map_or(member.is_first, |id| *id != member.id)
        };
        if details.is_revoked {
            Err(Error::HeldButRevoked)
        } else if self.permits.is_some_and(|permits| permits != details.permits) {
            Err(Error::HeldWithOtherPermits { permits: details.permits })
        } else if self.slot && details.slots.is_none() {
            Err(Error::HeldWithoutSlot)
        } else if self.group.as_ref().is_some_and(is_other_group) {
            Err(Error::HeldInOtherGroup)
        } else {
            Ok(())
        }
    }
}
