//! The wakers through which the client's background thread tells Python to poll a call again.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::task::{Wake, Waker};
use std::time::Instant;

use pyo3::prelude::*;
use redis_semaphore_client::ProcessLocal;

use crate::failure::ours;

/// Wakes an event loop through a pipe. One serves all of the loop's calls.
#[pyclass(frozen)]
pub struct LoopWaker(ProcessLocal<Arc<Pipe>>);

struct Pipe {
    reader: PipeReader,
    writer: PipeWriter,
    /// The keys of the calls to poll again. The pipe holds a byte whenever this isn't empty.
    woken: Mutex<Vec<usize>>,
}

impl Pipe {
    fn wake(&self, key: usize) {
        let is_first = {
            let mut woken = self.woken.lock().unwrap();
            woken.push(key);
            woken.len() == 1
        };
        if is_first {
            // It can't fail: the pipe is nearly empty, and its reader lives as long as its writer.
            drop((&self.writer).write(&[0]));
        }
    }
}

impl LoopWaker {
    pub fn for_key(&self, key: usize) -> PyResult<Waker> {
        let pipe = Arc::clone(ours(&self.0)?);
        Ok(waker_from(move || pipe.wake(key)))
    }
}

#[pymethods]
impl LoopWaker {
    #[new]
    fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        Ok(Self(ProcessLocal::new(Arc::new(Pipe { reader, writer, woken: Mutex::default() }))))
    }

    #[getter]
    fn is_ours(&self) -> bool {
        self.0.get().is_some()
    }

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(ours(&self.0)?.reader.as_raw_fd())
    }

    /// Calls `wake` with each key that has been woken. If a signal handler raises in `wake`, the
    /// keys that may not have been handled are woken again.
    fn dispatch(&self, wake: &Bound<'_, PyAny>) -> PyResult<()> {
        let pipe = ours(&self.0)?;
        drop((&pipe.reader).read(&mut [0; 16]));
        let keys = mem::take(&mut *pipe.woken.lock().unwrap());
        for (done, key) in keys.iter().enumerate() {
            if let Err(error) = wake.call1((key,)) {
                keys[done..].iter().for_each(|&key| pipe.wake(key));
                return Err(error);
            }
        }
        Ok(())
    }
}

/// Wakes one thread that is blocked on a call.
#[derive(Default)]
pub struct ThreadWaker {
    is_woken: Mutex<bool>,
    change: Condvar,
}

impl ThreadWaker {
    /// Returns whether it was woken before `until`.
    pub fn sleep(&self, until: Instant) -> bool {
        let left = until.saturating_duration_since(Instant::now());
        let is_woken = self.is_woken.lock().unwrap();
        mem::take(&mut self.change.wait_timeout_while(is_woken, left, |woken| !*woken).unwrap().0)
    }
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        *self.is_woken.lock().unwrap() = true;
        self.change.notify_one();
    }
}

pub fn waker_from(wake: impl Fn() + Send + Sync + 'static) -> Waker {
    struct Function<F>(F);

    impl<F: Fn()> Wake for Function<F> {
        fn wake(self: Arc<Self>) {
            self.0();
        }
    }

    Waker::from(Arc::new(Function(wake)))
}

#[pyfunction]
pub fn monotonic() -> f64 {
    static FIRST_READING: OnceLock<Instant> = OnceLock::new();
    FIRST_READING.get_or_init(Instant::now).elapsed().as_secs_f64()
}
