//! One future for async and for blocking code.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

/// A future that can also be run from blocking code. It needs no runtime of the caller's.
#[must_use = "a call does nothing until you `.await` it or use `.blocking()`"]
pub struct Call<T>(BoxFuture<'static, T>);

impl<T: Send + 'static> Call<T> {
    pub(crate) fn new(future: impl Future<Output = T> + Send + 'static) -> Self {
        // On a tokio task that has spent its budget, a write would wait for a scheduler that the caller may block.
        Self(Box::pin(tokio::task::unconstrained(future)))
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
