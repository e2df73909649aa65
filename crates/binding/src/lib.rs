//! What the Python and the Node.js client share: the Rust client's options, operations and failures as JSON.
//!
//! So both have every operation, and neither spells out a struct or decides a rule. Durations come in as
//! milliseconds, and go out in serde's own form, which each language turns into its usual unit.

mod failure;
mod operation;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use redis_semaphore_client::{AcquireOptions, Client, Error, Permit, Request};
use serde::de::DeserializeOwned;

pub use self::failure::Failure;
pub use self::operation::perform;

pub type Result<T, E = Box<Failure>> = std::result::Result<T, E>;

/// Reads [`AcquireOptions`].
pub fn request(client: &Client, options: &str) -> Result<Request> {
    thread_local! {
        /// A busy caller mostly asks for the same again.
        static LAST: RefCell<Option<(String, Arc<AcquireOptions>)>> = const { RefCell::new(None) };
    }
    LAST.with_borrow_mut(|last| {
        let (_, known) = match last {
            Some(known) if known.0 == options => known,
            _ => last.insert((options.into(), Arc::new(read(options)?))),
        };
        Ok(client.request(Arc::clone(known)))
    })
}

/// A refusal is a failure too.
pub async fn acquire(request: Request, timeout_ms: Option<f64>) -> Result<Permit> {
    Ok(request.acquire_or_refusal(timeout_ms.map_or(Duration::MAX, duration)).await??)
}

/// One that is too long to count is as good as for ever.
pub fn duration(ms: f64) -> Duration {
    Duration::try_from_secs_f64(ms.max(0.0) / 1000.0).unwrap_or(Duration::MAX)
}

fn read<T: DeserializeOwned>(json: &str) -> Result<T> {
    Ok(serde_json::from_str(json)
        .map_err(|error| Error::Invalid(format!("bad argument: {error}")))?)
}
