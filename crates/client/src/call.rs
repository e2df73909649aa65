//! The bridge to the background thread, from async and blocking code.

use std::panic;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

use crate::background::spawn;
use crate::error::Result;

/// A future that can also be run from blocking code. It needs no runtime of the caller's.
#[must_use = "a call does nothing until you `.await` it or use `.blocking()`"]
pub struct Call<T>(BoxFuture<'static, T>);

impl<T: Send + 'static> Call<T> {
    pub(crate) fn new(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self(Box::pin(future))
    }

    /// Blocks this thread until the call is done.
    pub fn blocking(self) -> T {
        pollster::block_on(self)
    }
}

impl<T: Send + 'static> Call<Result<T>> {
    pub(crate) fn in_background(task: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self::new(async {
            spawn(task)?.await.unwrap_or_else(|error| panic::resume_unwind(error.into_panic()))
        })
    }
}

impl<T> Future for Call<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        self.0.as_mut().poll(context)
    }
}
