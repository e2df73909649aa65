//! The Rust client's futures, polled by the event loop that made them.
//!
//! A future thus belongs to JavaScript: cancelling it takes effect at once, and a worker thread
//! that ends drops it, with any permit that it had won.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use napi::bindgen_prelude::ToNapiValue;
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode};
use napi::{Env, Status, Unknown};
use napi_derive::napi;

use crate::failure::Failure;

thread_local! {
    static TASKS: RefCell<BTreeMap<i64, Task>> = const { RefCell::new(BTreeMap::new()) };
    static LAST_ID: Cell<i64> = const { Cell::new(0) };
}

/// The JavaScript function that polls a task by its id. It doesn't keep the event loop alive.
type Callback = ThreadsafeFunction<i64, (), i64, Status, false, true>;

/// How the background thread tells an event loop which task to poll.
#[napi]
pub struct LoopWaker(Arc<Callback>);

#[napi]
impl LoopWaker {
    #[napi(constructor)]
    pub fn new(callback: Callback) -> Self {
        Self(Arc::new(callback))
    }

    /// Returns the task's result or throws its [`Failure`], once. Until then it returns null, and
    /// calls the callback whenever the task should be polled again.
    #[napi(catch_unwind)]
    pub fn poll<'env>(&self, env: &'env Env, id: i64) -> napi::Result<Option<Unknown<'env>>> {
        let Some(mut task) = take(id) else { return Ok(None) };
        let waker = Waker::from(Arc::new(TaskWaker { callback: Arc::clone(&self.0), id }));
        match task.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(Ok(value)) => return value.into_js(env).map(Some),
            Poll::Ready(Err(failure)) => env.throw(failure)?,
            Poll::Pending => keep(id, task),
        }
        Ok(None)
    }
}

#[napi]
pub fn cancel(id: i64) {
    drop(take(id));
}

fn keep(id: i64, task: Task) {
    TASKS.with_borrow_mut(|tasks| tasks.insert(id, task));
}

fn take(id: i64) -> Option<Task> {
    TASKS.with_borrow_mut(|tasks| tasks.remove(&id))
}

struct TaskWaker {
    callback: Arc<Callback>,
    id: i64,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        // This fails only if the event loop has ended.
        self.callback.call(self.id, ThreadsafeFunctionCallMode::NonBlocking);
    }
}

trait IntoJs {
    fn into_js(self: Box<Self>, env: &Env) -> napi::Result<Unknown<'_>>;
}

impl<T: ToNapiValue> IntoJs for T {
    fn into_js(self: Box<Self>, env: &Env) -> napi::Result<Unknown<'_>> {
        self.into_unknown(env)
    }
}

type Task = Pin<Box<dyn Future<Output = Result<Box<dyn IntoJs>, Failure>>>>;

/// A task's id, which costs far less than an object that wraps it. JavaScript must poll it to its
/// end, or cancel it.
#[napi(transparent)]
pub struct TaskId(i64);

impl TaskId {
    pub fn of<T: ToNapiValue + 'static>(
        task: impl Future<Output = Result<T, Failure>> + 'static,
    ) -> Self {
        let id = LAST_ID.get() + 1;
        LAST_ID.set(id);
        keep(id, Box::pin(async { Ok(Box::new(task.await?) as Box<dyn IntoJs>) }));
        Self(id)
    }

    /// Starts a task for one of the client's calls, and converts the result for JavaScript.
    pub fn map<T, U: ToNapiValue + 'static>(
        call: impl Future<Output = redis_semaphore_client::Result<T>> + 'static,
        convert: impl FnOnce(T) -> U + 'static,
    ) -> Self {
        Self::of(async { Ok(convert(call.await?)) })
    }
}
