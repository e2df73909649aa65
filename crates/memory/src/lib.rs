//! A server in memory: the core's real `Node`, with keys, a disk and an event loop that stand in for Redis.
//!
//! It has no clock and no sockets of its own. The client gives it the real time and serves `memory://` from
//! it. The tests of the core and of the client give it a simulated time, and make its parts fail.

#![forbid(unsafe_code)]

mod disk;
mod event_loop;
mod host;
mod keys;

pub use disk::MemoryDisk;
pub use event_loop::{Server, TICK_US};
pub use host::{ITEM_BYTES, MemoryHost, Replicated, SNAPSHOT};
pub use keys::{Contents, Keyspace, Memory};
