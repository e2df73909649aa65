//! A future of the Rust client, which Python polls from its own thread.

use std::future::pending;
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use futures_util::future::BoxFuture;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use redis_semaphore_binding::{Result, duration};
use redis_semaphore_client::ProcessLocal;
use tokio::sync::watch;

use crate::failure::{failure, ours};
use crate::wakers::{LoopWaker, ThreadWaker};

/// A result that has yet to become a Python value, which only a thread with the GIL can make.
type Unconverted = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

/// A call that starts at its first poll. No Python code runs while its lock is held.
#[pyclass(frozen, generic)]
pub struct PendingCall {
    state: ProcessLocal<Mutex<State>>,
    /// The future sets this to have its caller look at it before it is done.
    news: Option<Arc<AtomicBool>>,
}

enum State {
    Running(BoxFuture<'static, Result<Unconverted>>),
    Ready(Result<Unconverted>),
    /// The result is kept after its delivery, so that a caller who was interrupted can still give a
    /// permit back.
    Delivered(Py<PyAny>),
    Over,
}

impl PendingCall {
    pub fn of<T>(future: impl Future<Output = Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let result = async {
            let value = future.await?;
            Ok(Box::new(|py: Python<'_>| value.into_py_any(py)) as Unconverted)
        };
        Self { state: ProcessLocal::new(Mutex::new(State::Running(Box::pin(result)))), news: None }
    }

    pub fn with_news(self, news: Option<Arc<AtomicBool>>) -> Self {
        Self { news, ..self }
    }

    /// Drops the future, and gives the result if that has been delivered.
    pub fn cancel(&self) -> Option<Py<PyAny>> {
        match self.replace(State::Over) {
            Ok(State::Delivered(value)) => Some(value),
            _ => None,
        }
    }

    fn poll_with(&self, waker: &Waker) -> bool {
        let Some(state) = self.state.get() else { return true };
        let mut state = state.lock().unwrap();
        if let State::Running(future) = &mut *state {
            let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(waker)) else {
                return self.news.as_ref().is_some_and(|news| news.swap(false, Relaxed));
            };
            *state = State::Ready(result);
        }
        true
    }

    fn replace(&self, next: State) -> PyResult<State> {
        Ok(mem::replace(&mut ours(&self.state)?.lock().unwrap(), next))
    }
}

#[pymethods]
impl PendingCall {
    fn poll(&self, waker: &LoopWaker, key: usize) -> PyResult<bool> {
        Ok(self.poll_with(&waker.for_key(key)?))
    }

    #[getter]
    fn is_done(&self) -> bool {
        self.state.get().is_none_or(|state| !matches!(*state.lock().unwrap(), State::Running(_)))
    }

    /// It polls with the GIL held, so a grant is taken only when its caller can really go on.
    fn wait(&self, py: Python<'_>, seconds: f64) -> bool {
        let until = Instant::now() + duration(seconds * 1000.0);
        // A condition variable is used because on macOS `thread::park` doesn't survive a fork.
        let thread = Arc::new(ThreadWaker::default());
        let waker = Waker::from(Arc::clone(&thread));
        while !self.poll_with(&waker) {
            if !py.detach(|| thread.sleep(until)) {
                return false;
            }
        }
        true
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let State::Ready(result) = self.replace(State::Over)? else {
            return Err(PyRuntimeError::new_err("the call has no result"));
        };
        let value = result.map_err(failure)?(py)?;
        self.replace(State::Delivered(value.clone_ref(py)))?;
        Ok(value)
    }
}

/// An event that threads, tasks and greenlets alike can wait for.
#[pyclass(frozen)]
pub struct Latch(ProcessLocal<watch::Sender<bool>>);

#[pymethods]
impl Latch {
    #[new]
    fn new() -> Self {
        Self(ProcessLocal::new(watch::Sender::new(false)))
    }

    fn open(&self) {
        self.0.get().map(|state| state.send_replace(true));
    }

    fn opened(&self) -> PyResult<PendingCall> {
        let mut state = ours(&self.0)?.subscribe();
        Ok(PendingCall::of(async move {
            if state.wait_for(|&is_open| is_open).await.is_err() {
                pending::<()>().await;
            }
            Ok(())
        }))
    }
}
