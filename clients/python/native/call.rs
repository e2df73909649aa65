//! A call under way, which Python polls from its own thread.

use std::future::pending;
use std::mem;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use futures_util::future::BoxFuture;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use redis_semaphore_client::{ProcessLocal, Result};
use tokio::sync::watch;

use crate::bell::Bell;
use crate::failure::{duration, failure, ours};

/// Only a thread that has the GIL can make a Python value.
type Answer = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

/// Nothing happens until its first poll. No Python code runs while its lock is held.
#[pyclass(frozen, generic)]
pub struct Call {
    stage: ProcessLocal<Mutex<Stage>>,
    /// What `cancel` does to a result that has been delivered.
    undo: fn(&Bound<'_, PyAny>),
}

enum Stage {
    Running(BoxFuture<'static, Result<Answer>>),
    Answered(Result<Answer>),
    /// Kept, so that a caller who was interrupted can still give a permit back.
    Delivered(Py<PyAny>),
    Over,
}

impl Call {
    pub fn of<T>(future: impl Future<Output = Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let answer = async {
            let value = future.await?;
            Ok(Box::new(|py: Python<'_>| value.into_py_any(py)) as Answer)
        };
        Self {
            stage: ProcessLocal::new(Mutex::new(Stage::Running(Box::pin(answer)))),
            undo: |_| {},
        }
    }

    pub fn undone_by(self, undo: fn(&Bound<'_, PyAny>)) -> Self {
        Self { undo, ..self }
    }

    fn poll_with(&self, waker: &Waker) -> bool {
        let Some(stage) = self.stage.get() else { return true };
        let mut stage = stage.lock().unwrap();
        if let Stage::Running(future) = &mut *stage {
            let Poll::Ready(answer) = future.as_mut().poll(&mut Context::from_waker(waker)) else {
                return false;
            };
            *stage = Stage::Answered(answer);
        }
        true
    }

    fn replace(&self, next: Stage) -> PyResult<Stage> {
        Ok(mem::replace(&mut ours(&self.stage)?.lock().unwrap(), next))
    }
}

#[pymethods]
impl Call {
    fn poll(&self, bell: &Bell, key: usize) -> PyResult<bool> {
        Ok(self.poll_with(&bell.waker(key)?))
    }

    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let until = Instant::now() + duration(seconds)?;
        // On macOS, `thread::park` doesn't survive a fork.
        let alarm = Arc::new(Alarm::default());
        let waker = Waker::from(Arc::clone(&alarm));
        Ok(py.detach(|| {
            while !self.poll_with(&waker) {
                if !alarm.sleep(until) {
                    return false;
                }
            }
            true
        }))
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let Stage::Answered(answer) = self.replace(Stage::Over)? else {
            return Err(PyRuntimeError::new_err("the call has no result"));
        };
        let value = answer.map_err(failure)?(py)?;
        self.replace(Stage::Delivered(value.clone_ref(py)))?;
        Ok(value)
    }

    pub fn cancel(&self, py: Python<'_>) {
        if let Ok(Stage::Delivered(value)) = self.replace(Stage::Over) {
            (self.undo)(value.bind(py));
        }
    }
}

#[derive(Default)]
struct Alarm {
    has_rung: Mutex<bool>,
    change: Condvar,
}

impl Alarm {
    /// Whether it rang in time.
    fn sleep(&self, until: Instant) -> bool {
        let left = until.saturating_duration_since(Instant::now());
        let has_rung = self.has_rung.lock().unwrap();
        mem::take(&mut self.change.wait_timeout_while(has_rung, left, |rung| !*rung).unwrap().0)
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        *self.has_rung.lock().unwrap() = true;
        self.change.notify_one();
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

    fn opened(&self) -> PyResult<Call> {
        let mut state = ours(&self.0)?.subscribe();
        Ok(Call::of(async move {
            if state.wait_for(|&is_open| is_open).await.is_err() {
                pending::<()>().await;
            }
            Ok(())
        }))
    }
}
