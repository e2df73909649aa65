//! The rules of the semaphore, with no server and no clock.
//!
//! A caller opens a [`Semaphore`] over a [`Store`] and a [`Queue`], passes in the time, runs one
//! operation, and gets back the [`Effects`] that it must act on: whom to answer and when to return.
//! [`Grace`] and [`Vigil`] decide when a server must grant nothing.

#![forbid(unsafe_code)]

mod error;
mod grace;
mod ledger;
mod queue;
mod request;
mod semaphore;
mod status;
mod store;
mod time;
mod tokens;
mod vigil;

pub use error::Error;
pub use grace::{Grace, Pause, Reason};
pub use ledger::{BATCH, Lease, Tally};
pub use queue::{Queue, Ticket, Waiter};
pub use request::{MAX_PERMITS, Request};
pub use semaphore::{Admission, Answer, Effects, Grant, Semaphore};
pub use status::{Status, View};
pub use store::{Key, Owners, Record, SlotWord, Store, Summary};
pub use time::{FOREVER, MAX_DURATION_MS, Now, Ttl, UnixMs};
pub use tokens::{MAX_TOKEN, Token, TokenFloor};
pub use vigil::Vigil;
