use std::fmt;

use super::arguments::Number;

/// A caller's bytes, cut short and escaped, so that they are safe in a reply or the log.
#[derive(Debug)]
pub struct Shown(Box<str>);

impl Shown {
    pub fn new(bytes: &[u8]) -> Self {
        let (start, rest) = bytes.split_at(bytes.len().min(100));
        Self(format!("{}{}", start.escape_ascii(), if rest.is_empty() { "" } else { "..." }).into())
    }
}

impl fmt::Display for Shown {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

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
    #[error("TRYAGAIN this semaphore's slot is being moved")]
    SlotOnTheMove,
    #[error("TRYAGAIN this server has stalled, and is checking that it is still the primary")]
    RoleInDoubt,
    #[error("READONLY this command needs the primary: a replica may be behind")]
    OnReplica,
    #[error("ERR a semaphore command can't run inside another")]
    Reentered,
}
