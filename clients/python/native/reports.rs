//! What the background thread has to tell Python: warnings, and which leases to look at.

use std::mem;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use arc_swap::ArcSwapOption;
use pyo3::prelude::*;
use redis_semaphore_client::{Concern, ProcessLocal, Warning};
use tokio::sync::Notify;

use crate::failure::ours;
use crate::pending::PendingCall;
use crate::wakers::waker_from;

/// While the interpreter is stuck, further warnings are dropped.
const MOST_WARNINGS: usize = 1000;

/// The queue of the newest `Reports`, which gets the warnings. It is behind no lock, because a
/// forked child could find a lock held.
static LATEST: ArcSwapOption<ProcessLocal<Queue>> = ArcSwapOption::const_empty();

#[pyclass(frozen)]
pub struct Reports(Arc<ProcessLocal<Queue>>);

#[derive(Default)]
struct Queue {
    pending: Mutex<(Vec<String>, Vec<usize>)>,
    arrival: Notify,
}

impl Reports {
    pub fn waker(&self, key: usize) -> PyResult<Waker> {
        ours(&self.0)?;
        let queue = Arc::clone(&self.0);
        Ok(waker_from(move || {
            let Some(queue) = queue.get() else { return };
            queue.pending.lock().unwrap().1.push(key);
            queue.arrival.notify_one();
        }))
    }
}

#[pymethods]
impl Reports {
    #[new]
    fn new() -> Self {
        let queue = Arc::new(ProcessLocal::new(Queue::default()));
        LATEST.store(Some(Arc::clone(&queue)));
        Self(queue)
    }

    #[getter]
    fn is_ours(&self) -> bool {
        self.0.get().is_some()
    }

    fn arrival(&self) -> PendingCall {
        let queue = Arc::clone(&self.0);
        PendingCall::of(async move {
            if let Some(queue) = queue.get() {
                queue.arrival.notified().await;
            }
            Ok(())
        })
    }

    fn take(&self) -> (Vec<String>, Vec<usize>) {
        self.0.get().map(|queue| mem::take(&mut *queue.pending.lock().unwrap())).unwrap_or_default()
    }
}

/// Takes the client's warnings, but for those about a loss, which Python logs in its own words.
pub fn warn(warning: &Warning) {
    if let Some(queue) = LATEST.load().as_deref().and_then(ProcessLocal::get) {
        let warnings = &mut queue.pending.lock().unwrap().0;
        if warning.concern != Concern::Loss && warnings.len() < MOST_WARNINGS {
            warnings.push(warning.to_string());
            queue.arrival.notify_one();
        }
    }
}
