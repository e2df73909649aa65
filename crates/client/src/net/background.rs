//! The thread that reads every reply and keeps every timer, with a tokio runtime of its own.

use std::future::pending;
use std::{io, thread};

use tokio::runtime::{Builder, Handle};

use super::fork;
use crate::error::{Error, Result};

/// The first call starts the thread. Any thread may call this.
pub fn runtime() -> Result<Handle> {
    start().map_err(|error| Error::System(format!("cannot start the client's thread: {error}")))
}

fn start() -> io::Result<Handle> {
    let started = &mut fork::process_state().runtime;
    if let Some(handle) = started {
        return Ok(handle.clone());
    }
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let thread = thread::Builder::new().name("redis-semaphore".into());
    thread.spawn(move || runtime.block_on(pending::<()>()))?;
    Ok(started.insert(handle).clone())
}
