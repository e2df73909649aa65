//! The thread that does all I/O, with a tokio runtime of its own.

use std::future::pending;
use std::sync::LazyLock;
use std::thread;

use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;
use tracing::Instrument;

static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().expect("a tokio runtime");
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name("redis-semaphore".into())
        .spawn(move || runtime.block_on(pending::<()>()))
        .expect("a background thread");
    handle
});

pub fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    RUNTIME.spawn(task.in_current_span())
}
