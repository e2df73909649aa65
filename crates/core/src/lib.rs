//! Every decision of the module, with no server and no clock of its own.
//!
//! A [`Node`] is one server's part of the semaphores. It takes [`Command`]s and [`Event`]s, reads and
//! writes keys through a [`Host`], and gives out [`Reply`]s and [`Action`]s. The Redis module and the
//! tests each provide a host, and drive the same node. docs/internals/design.md has a diagram of the parts.

#![forbid(unsafe_code)]

mod active;
mod bounds;
mod calls;
mod command;
mod error;
mod host;
mod inboxes;
pub mod journal;
pub mod leadership;
mod lease_index;
mod ledger;
mod name;
mod node;
mod pause;
pub mod protocol;
mod queue;
mod reply;
mod semaphore;
mod store;
mod time;
mod tokens;
mod view;
mod window;

use bounds::HOLD_US;
pub use bounds::{BATCH, MAX_NAMES, MAX_PERMITS, MAX_SLOTS, MAX_TOKEN, MAX_WAITS};
pub use command::{
    Acquire, CallId, Caller, Change, Command, LeaseRef, Membership, Part, Request, Settlement,
    StatusQuery, Tagged, Update, User,
};
pub use error::Error;
pub use host::{
    Access, Action, Clock, Event, Guard, Host, KeyspaceEvent, LogLevel, Needs, Persistence,
    Replication, Settings, Start,
};
pub use name::{GroupId, LeaseId, Name, Owner, Shown, quick_hash, slot_of};
pub use node::{Counters, Info, Node, Totals};
pub use pause::{Pause, Reason};
pub use reply::{
    EventKind, Grant, Grants, GroupStatus, Hindrance, InboxEvent, Outcome, OwnerStatus,
    QueueStatus, Refusal, Reply, Response, Status, WaiterStatus,
};
pub use store::{Details, GroupState, Key, Lease, Owners, SlotWord, Store, Summary, WindowTotals};
pub use time::{FOREVER, MAX_DURATION_MS, Now, Ttl, UnixMs};
pub use tokens::Token;
pub use window::{Term, Window};
