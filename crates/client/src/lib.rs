//! A client for the redis-semaphore module. It waits in line, keeps the lease alive, and tells you
//! when the lease is lost.
//!
//! Waiters are served by priority, then by arrival, across every process that uses the semaphore.
//! One wait can take [several limits](Request::and), [rates](RateLimiter) among them, and
//! [groups](Request::group) take turns.
//!
//! ```no_run
//! use redis_semaphore_client::Client;
//!
//! # async fn charge(_token: u64) {}
//! # async fn example() -> redis_semaphore_client::Result<()> {
//! let client = Client::open("redis://127.0.0.1:6379")?;
//! let permit = client.semaphore("semaphore:payments").limit(3).acquire().await?;
//! tokio::select! {
//!     () = charge(permit.token()) => {}
//!     loss = permit.lost() => eprintln!("stopped: {loss}"),
//! }
//! permit.release().await
//! # }
//! ```
//!
//! Every method that talks to the server returns a [`Call`]: await it, or use [`Call::blocking`].
//!
//! ```no_run
//! # use redis_semaphore_client::Client;
//! # let client = Client::open("redis://127.0.0.1:6379")?;
//! if let Some(permit) = client.mutex("semaphore:report").try_lock().blocking()? {
//!     println!("writing the report with token {}", permit.token());
//!     permit.release().blocking()?;
//! }
//! # Ok::<(), redis_semaphore_client::Error>(())
//! ```
//!
//! One background thread reads every reply and sends every refresh, with its own tokio runtime, so a lease
//! outlives an application that blocks its own. For tests, the URL `memory://` needs no server.

#![warn(missing_docs)]

// Imports run downwards. `rules` makes every decision, and has no I/O and no clock.
mod api;

mod discovery;

mod driver;

mod net;
mod rules;

mod memory;

mod error;
mod fields;
mod hello;
mod layout;
mod options;
mod refusal;
mod resp;
mod status;

pub use api::{
    Call, Client, Group, Mutex, PROBE_PREFIX, Permission, Permit, Queue, RateLimiter, Request,
    Semaphore, SentinelReport, Server, Share, release_all_before_exit,
};
pub use bstr::{BStr, BString};
pub use error::{Error, Loss, Result};
pub use fields::readable;
pub use net::fork::ProcessLocal;
pub use net::{Credentials, Options};
pub use options::{AcquireOptions, Kind, Part};
pub use redis_semaphore_core::slot_of;
pub use refusal::{Busy, Reason, Refusal};
pub use rules::{Concern, Warning};
pub use status::{Details, GroupStatus, Lease, Standing, Status, Waiter};
