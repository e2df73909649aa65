//! What the background thread has to tell Python: warnings, and which leases to look at.

use std::sync::{Arc, Mutex, Once};
use std::task::Waker;
use std::{io, mem};

use arc_swap::ArcSwapOption;
use pyo3::prelude::*;
use redis_semaphore_client::ProcessLocal;
use tokio::sync::Notify;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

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
        static SUBSCRIBED: Once = Once::new();
        SUBSCRIBED.call_once(|| {
            let lines = tracing_subscriber::fmt::layer().with_writer(|| Warnings);
            let lines = lines.without_time().with_level(false).with_target(false);
            let subscriber = tracing_subscriber::registry().with(filter_fn(is_wanted)).with(lines);
            drop(tracing::subscriber::set_global_default(subscriber));
        });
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

/// Selects warnings and errors, except those about a loss, which Python logs in its own words.
fn is_wanted(metadata: &Metadata<'_>) -> bool {
    metadata.is_span()
        || *metadata.level() <= Level::WARN && metadata.fields().field("loss").is_none()
}

/// Each write is one whole line.
struct Warnings;

impl io::Write for Warnings {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if let Some(queue) = LATEST.load().as_deref().and_then(ProcessLocal::get) {
            let warnings = &mut queue.pending.lock().unwrap().0;
            if warnings.len() < MOST_WARNINGS {
                warnings.push(String::from_utf8_lossy(line).trim().into());
                queue.arrival.notify_one();
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
