//! The words of the commands, and the shapes of their replies, as docs/reference/commands.md gives them.
//!
//! The module and the server behind `memory://` both go through here, so they accept and say the same.

mod acquire;
mod arguments;
mod commands;
mod replies;

pub use arguments::{Mistake, integer};
pub use commands::{count_names, parse};
pub use replies::{Output, write};

use crate::{Name, Owner, Ttl};

/// Which command it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Acquire,
    AcquireAll,
    Listen,
    Refresh,
    Resize,
    Release,
    Revoke,
    Check,
    Settle,
    Pause,
    Status,
    Queues,
    SetLimit,
    IncrLimit,
    UnsetLimit,
    Cleanup,
    Reset,
    EndGrace,
}

/// What only the server knows of a command that it has received.
pub trait Session {
    type Word: AsRef<[u8]>;

    /// The semaphore of this name in the caller's database.
    fn name(&mut self, text: &[u8]) -> Name;
    /// An id for a caller that gave none.
    fn new_owner(&mut self) -> Owner;
    fn default_ttl(&self) -> Ttl;
}
