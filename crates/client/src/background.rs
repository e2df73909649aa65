//! The thread that does all I/O, with a tokio runtime of its own.

use std::future::pending;
use std::{io, thread};

use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;
use tracing::Instrument;

use crate::error::{Error, Result};
use crate::fork;

/// Runs a task on the background thread, which the first call starts. Any thread may call this.
pub fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> Result<JoinHandle<T>> {
    let runtime = runtime()
        .map_err(|error| Error::System(format!("cannot start the client's thread: {error}")))?;
    Ok(runtime.spawn(task.in_current_span()))
}

fn runtime() -> io::Result<Handle> {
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
