use std::net::IpAddr;

use crate::Pause;

/// Why a call fails. The text is the error reply, and never holds a caller's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("SEMNOLIMIT this semaphore has no set limit: pass LIMIT, or call SEM.SETLIMIT")]
    NoLimit,
    #[error("SEMNOLIMIT this semaphore has no set limit to add to: call SEM.SETLIMIT first")]
    NoLimitToChange,
    #[error("SEMLIMIT PERMITS {permits} can never fit under the limit of {limit}")]
    OverLimit { permits: i64, limit: i64 },
    #[error("SEMHELD this owner already holds or waits")]
    AlreadyPresent,
    #[error("SEMHELD this owner already holds, with PERMITS {permits}: release it first")]
    HeldWithOtherPermits { permits: i64 },
    #[error("SEMHELD this owner already holds, without a SLOT: release it first")]
    HeldWithoutSlot,
    #[error("SEMHELD this owner already holds, in another GROUP: release it first")]
    HeldInOtherGroup,
    #[error("ERR a lease with slots can't be resized")]
    ResizeWithSlots,
    #[error("SEMHELD this owner's lease is revoked: release it first")]
    HeldButRevoked,
    #[error("SEMHELD another connection has this inbox open")]
    InboxTaken,
    #[error("SEMHELD this connection has an inbox open under another name, user or database")]
    HasOtherInbox,
    #[error("SEMNOINBOX this user has no such inbox open in this database: call SEM.LISTEN first")]
    NoInbox,
    #[error(
        "SEMNOINBOX the inbox was closed, since a grant lay unread for 10 s while others waited"
    )]
    InboxTooSlow,
    #[error("SEMFULL this server has {} waits and undelivered events", crate::MAX_WAITS)]
    Full,
    #[error("SEMGRACE {} ms left of the grace period after {}", .0.left_ms, .0.reason)]
    Grace(Pause),
    #[error("UNBLOCKED a newer call by the same owner replaced this one")]
    Replaced,
    #[error("UNBLOCKED the semaphore was reset")]
    Reset,
    #[error("UNBLOCKED this server has become a replica")]
    Demoted,
    #[error("TRYAGAIN this server has no fresh proof that it is still the primary")]
    RoleInDoubt,
    #[error(
        "TRYAGAIN this server could not make the change safe from a failover or a crash in time"
    )]
    Unconfirmed,
    #[error(
        "SEMCONFIRM this lease must be confirmed before it is answered, and nothing can wait inside MULTI or \
         a script: pass INBOX, or send the call on its own"
    )]
    CannotWait,
    #[error("TRYAGAIN this lease must be confirmed in a file in dir, which takes no writes")]
    JournalFailed,
    #[error("TRYAGAIN this semaphore is still restoring or purging its leases")]
    CatchingUp,
    #[error("MOVED {slot} {ip}:{port}")]
    Moved { slot: u16, ip: IpAddr, port: u16 },
    #[error("CLUSTERDOWN the cluster is down")]
    ClusterDown,
    #[error("NOPERM the user lost its permission for this semaphore while it waited")]
    PermissionLost,
    #[error("ERR delta would take the limit outside 0 to {}", crate::MAX_PERMITS)]
    LimitOutOfRange,
    #[error("ERR the fencing key must hold an integer below {}", crate::MAX_TOKEN)]
    BadFencingValue,
    #[error(
        "WRONGTYPE the name, or its :owners or :fencing key, holds something that is not a semaphore's"
    )]
    WrongType,
    #[error("ERR this semaphore is stored in format {0}, which needs a newer module")]
    NewerFormat(i64),
}
