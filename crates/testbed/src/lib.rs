//! The one harness that starts real servers: on loopback, on free ports, in temporary folders.
//!
//! `REDIS_SERVER` chooses the server binary and `SEMAPHORE_MODULE` the library. Both default to
//! what `make` sets up. Everything here panics when it fails, as a test should.

mod cluster;
mod connection;
mod partition;
pub mod paths;
mod port;
mod proxy;
mod reply;
mod sentinel;
mod server;
mod shim;
mod wait;

pub use cluster::Cluster;
pub use connection::Connection;
pub use partition::Partition;
pub use port::Port;
pub use proxy::Proxy;
pub use reply::Reply;
pub use sentinel::Sentinels;
pub use server::{Launch, Server};
pub use shim::Disk;
pub use wait::{TIMEOUT, wait_for, wait_until};
