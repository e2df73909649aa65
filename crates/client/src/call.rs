//! The background runtime, and the bridge to it from async and blocking code.

use std::future::pending;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::{panic, thread};

use futures_util::future::BoxFuture;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;
use tracing::Instrument;

static BACKGROUND: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().expect("a tokio runtime");
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name("redis-semaphore".into())
        .spawn(move || runtime.block_on(pending::<()>()))
        .expect("a background thread");
    handle
});

pub(crate) fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    BACKGROUND.spawn(task.in_current_span())
}

/// A future that can also be run from blocking code. It needs no runtime of the caller's.
#[must_use = "a call does nothing until you `.await` it or use `.blocking()`"]
pub struct Call<T>(BoxFuture<'static, T>);

impl<T: Send + 'static> Call<T> {
    pub(crate) fn new(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self(Box::pin(future))
    }

    pub(crate) fn in_background(task: impl Future<Output = T> + Send + 'static) -> Self {
        Self::new(async {
            spawn(task).await.unwrap_or_else(|error| panic::resume_unwind(error.into_panic()))
        })
    }

    /// Blocks this thread until the call is done.
    pub fn blocking(self) -> T {
        pollster::block_on(self)
    }
}

impl<T> Future for Call<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        self.0.as_mut().poll(context)
    }
}
