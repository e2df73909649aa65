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
//! All I/O and every refresh run on one background thread with its own tokio runtime, so a lease
//! outlives an application that blocks its own.

#![warn(missing_docs)]

mod background;
mod call;
mod client;
mod error;
mod fork;
mod grant;
mod group;
mod heartbeat;
mod inspection;
mod listing;
mod mutex;
mod network;
mod permit;
mod rate;
mod refusal;
mod reply;
mod request;
mod retry;
mod semaphore;
mod share;
mod spec;
mod status;
mod target;
mod wait;

pub use bstr::{BStr, BString};
pub use call::Call;
pub use client::Client;
pub use error::{Error, Loss, Result};
pub use fork::ProcessLocal;
pub use group::Group;
pub use inspection::{Permission, Queue, Server};
pub use mutex::Mutex;
pub use network::{Credentials, Options};
pub use permit::Permit;
pub use rate::RateLimiter;
pub use refusal::Refusal;
pub use request::Request;
pub use semaphore::Semaphore;
pub use share::Share;
pub use status::{Details, GroupStatus, Lease, Standing, Status, Waiter};
