//! Wakes an event loop through a pipe. One serves all of the loop's calls.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use redis_semaphore_client::ProcessLocal;

use crate::failure::ours;

#[pyclass(frozen)]
pub struct Bell(ProcessLocal<Arc<Wire>>);

struct Wire {
    reader: PipeReader,
    writer: PipeWriter,
    /// The pipe holds a byte whenever this isn't empty.
    rung: Mutex<Vec<usize>>,
}

impl Wire {
    fn ring(&self, key: usize) {
        let is_first = {
            let mut rung = self.rung.lock().unwrap();
            rung.push(key);
            rung.len() == 1
        };
        if is_first {
            // It can't fail: the pipe is nearly empty, and its reader lives as long as its writer.
            drop((&self.writer).write(&[0]));
        }
    }
}

impl Bell {
    pub fn waker(&self, key: usize) -> PyResult<Waker> {
        let wire = Arc::clone(ours(&self.0)?);
        Ok(waker_from(move || wire.ring(key)))
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        Ok(Self(ProcessLocal::new(Arc::new(Wire { reader, writer, rung: Mutex::default() }))))
    }

    #[getter]
    fn is_ours(&self) -> bool {
        self.0.get().is_some()
    }

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(ours(&self.0)?.reader.as_raw_fd())
    }

    /// If a signal handler raises in `wake`, the bell rings again for all who may not have heard.
    fn answer(&self, wake: &Bound<'_, PyAny>) -> PyResult<()> {
        let wire = ours(&self.0)?;
        drop((&wire.reader).read(&mut [0; 16]));
        let keys = mem::take(&mut *wire.rung.lock().unwrap());
        for (done, key) in keys.iter().enumerate() {
            if let Err(error) = wake.call1((key,)) {
                keys[done..].iter().for_each(|&key| wire.ring(key));
                return Err(error);
            }
        }
        Ok(())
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
