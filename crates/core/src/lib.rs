//! Every decision of the module, with no server and no clock.
//!
//! Three machines take the time and what happened, and say what to do:
//! - [`Semaphore`] applies one operation to a [`Store`]: does it fit, and whose turn is it.
//! - [`Scheduler`] keeps all that outlasts an operation: waits, their deadlines and answers,
//!   inboxes, and the leases that are bound or long.
//! - [`Authority`] says whether this server may grant, and vouch for a lease.

#![forbid(unsafe_code)]

pub mod authority;
mod bounds;
mod call;
mod error;
mod ledger;
mod name;
mod pause;
mod queue;
mod request;
pub mod scheduler;
mod semaphore;
mod status;
mod store;
mod time;
mod tokens;

pub use authority::Authority;
pub use bounds::{BATCH, MAX_NAMES, MAX_PERMITS, MAX_SLOTS, MAX_TOKEN, MAX_WAITS};
pub use call::{Call, Joint, Recipient, Ticket};
pub use error::Error;
pub use ledger::{Change, Ending, Fate, Repair, Tally};
pub use name::Name;
pub use pause::{Pause, Reason};
pub use queue::{Queue, Waiter};
pub use request::{Membership, Request};
pub use scheduler::Scheduler;
pub use semaphore::{Admission, Answer, Effects, Grant, Semaphore, Terms};
pub use status::{GroupStatus, Status, View};
pub use store::{GroupId, GroupState, Key, Lease, Owners, Record, SlotWord, Store, Summary};
pub use time::{FOREVER, MAX_DURATION_MS, Now, Ttl, UnixMs};
pub use tokens::{Token, TokenFloor};
