//! A thread for the work that would make the server wait for its disk.
//!
//! It is not one of the standard library's. Starting those gives the server's own thread a
//! thread-local with a destructor, which would keep an unloaded library mapped.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::{io, mem, ptr};

use super::guarded;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Shared {
    /// `None` asks the thread to end.
    jobs: Mutex<VecDeque<Option<Job>>>,
    changed: Condvar,
}

/// Runs jobs in order. Dropping it waits for them.
pub struct Worker {
    shared: Arc<Shared>,
    thread: libc::pthread_t,
}

impl Worker {
    pub fn start() -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        // SAFETY: all zeroes is a valid thread id and signal set. The thread inherits a mask that leaves
        // every signal to the server. `shared` outlives the thread, which is joined before it is dropped.
        unsafe {
            let (mut thread, mut all, mut before) = mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
            let data = Arc::as_ptr(&shared).cast_mut().cast();
            let error = libc::pthread_create(&mut thread, ptr::null(), work, data);
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
            if error == 0 {
                Ok(Self { shared, thread })
            } else {
                Err(io::Error::from_raw_os_error(error))
            }
        }
    }

    /// The job may allocate and wake the event loop, but not use the server in any other way.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.push(Some(Box::new(job)));
    }

    fn push(&self, job: Option<Job>) {
        self.shared.jobs.lock().unwrap_or_else(PoisonError::into_inner).push_back(job);
        self.shared.changed.notify_one();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.push(None);
        // SAFETY: the thread was started, and is joined once.
        unsafe { libc::pthread_join(self.thread, ptr::null_mut()) };
    }
}

extern "C" fn work(shared: *mut c_void) -> *mut c_void {
    // SAFETY: see `Worker::start`.
    let shared = unsafe { &*shared.cast::<Shared>() };
    let next = || {
        let jobs = shared.jobs.lock().ok()?;
        shared.changed.wait_while(jobs, |jobs| jobs.is_empty()).ok()?.pop_front()?
    };
    while let Some(job) = next() {
        guarded(job);
    }
    ptr::null_mut()
}
