//! The Rust client's futures, polled by the event loop that made them.
//!
//! A future thus belongs to JavaScript: cancelling it takes effect at once, and a worker thread
//! that ends drops it, with any permit that it had won.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use napi::bindgen_prelude::ToNapiValue;
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode};
use napi::{Env, Status, Unknown};
use napi_derive::napi;

use crate::failure::Failure;

/// It takes a call's id, and doesn't keep the event loop alive.
type Callback = ThreadsafeFunction<f64, (), f64, Status, false, true>;

/// How the background thread tells an event loop which call to poll.
#[napi]
pub struct Bell(Arc<Callback>);

#[napi]
impl Bell {
    #[napi(constructor)]
    pub fn new(callback: Callback) -> Self {
        Self(Arc::new(callback))
    }
}

struct Ring {
    callback: Arc<Callback>,
    id: f64,
}

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        // This fails only if the event loop has ended.
        self.callback.call(self.id, ThreadsafeFunctionCallMode::NonBlocking);
    }
}

trait Answer {
    fn into_js(self: Box<Self>, env: &Env) -> napi::Result<Unknown<'_>>;
}

impl<T: ToNapiValue> Answer for T {
    fn into_js(self: Box<Self>, env: &Env) -> napi::Result<Unknown<'_>> {
        self.into_unknown(env)
    }
}

type Task = Pin<Box<dyn Future<Output = Result<Box<dyn Answer>, Failure>>>>;

#[napi(object, object_from_js = false)]
pub struct Outcome<'env> {
    pub value: Option<Unknown<'env>>,
    pub failure: Option<Failure>,
}

#[napi]
pub struct Call(Option<Task>);

#[napi]
impl Call {
    /// Gives the outcome, once. Until there is one, each step forward rings the bell with this id.
    #[napi(catch_unwind)]
    pub fn poll<'env>(
        &mut self,
        env: &'env Env,
        bell: &Bell,
        id: f64,
    ) -> napi::Result<Option<Outcome<'env>>> {
        let Some(task) = &mut self.0 else { return Ok(None) };
        let waker = Waker::from(Arc::new(Ring { callback: Arc::clone(&bell.0), id }));
        let Poll::Ready(result) = task.as_mut().poll(&mut Context::from_waker(&waker)) else {
            return Ok(None);
        };
        self.0 = None;
        Ok(Some(match result {
            Ok(answer) => Outcome { value: Some(answer.into_js(env)?), failure: None },
            Err(failure) => Outcome { value: None, failure: Some(failure) },
        }))
    }

    #[napi]
    pub fn cancel(&mut self) {
        self.0 = None;
    }
}

impl Call {
    pub fn of<T: ToNapiValue + 'static>(
        task: impl Future<Output = Result<T, Failure>> + 'static,
    ) -> Self {
        Self(Some(Box::pin(async { Ok(Box::new(task.await?) as Box<dyn Answer>) })))
    }

    /// Converts a call's answer for JavaScript.
    pub fn map<T, U: ToNapiValue + 'static>(
        call: impl Future<Output = redis_semaphore_client::Result<T>> + 'static,
        convert: impl FnOnce(T) -> U + 'static,
    ) -> Self {
        Self::of(async { Ok(convert(call.await?)) })
    }
}
