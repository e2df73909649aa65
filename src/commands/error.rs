use super::number::Number;
use crate::text::Shown;

/// Why a command fails. The text is the error reply.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Rule(#[from] redis_semaphore_core::Error),
    #[error("ERR unknown option '{}': this command takes {}", .0, .1.join(", "))]
    UnknownOption(Shown, &'static [&'static str]),
    #[error("ERR {0} is given more than once")]
    Repeated(&'static str),
    #[error("ERR {0}")]
    Conflict(&'static str),
    #[error("ERR {} takes an integer{} from {} to {}", .0.name, .0.unit, .0.min, .0.max)]
    BadNumber(&'static Number),
    #[error("ERR {0} takes 1 to {1} bytes")]
    BadLength(&'static str, usize),
    #[error(
        "NOPERM no permission for '{0}': a semaphore needs its name, and that with :owners and :fencing"
    )]
    NoPermission(Shown),
    #[error("CROSSSLOT in a cluster a semaphore's name needs a hash tag, such as '{{{0}}}'")]
    NoHashTag(Shown),
    #[error("CROSSSLOT the names must share a hash tag")]
    SeveralSlots,
    #[error("ERR '{0}' is listed twice, or is a key of another of the semaphores")]
    SharedKey(Shown),
    #[error("ERR FOR takes each of the listed names at most once, which '{0}' is not")]
    BadFor(Shown),
    #[error("TRYAGAIN this semaphore's slot is being moved")]
    SlotOnTheMove,
    #[error("READONLY this command needs the primary: a replica may be behind")]
    OnReplica,
    #[error("ERR a semaphore command can't run inside another")]
    Reentered,
}
