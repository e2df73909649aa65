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
    #[error("SEMGRACE {} ms left of the grace period after {}", .0.left_ms, .0.reason)]
    Grace(Pause),
    #[error("UNBLOCKED a newer call by the same owner replaced this one")]
    Replaced,
    #[error("UNBLOCKED the semaphore was reset")]
    Reset,
    #[error("UNBLOCKED this server has become a replica")]
    Demoted,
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
