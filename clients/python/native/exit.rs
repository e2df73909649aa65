//! What becomes of the leases when the interpreter ends.

#![allow(unsafe_code, reason = "the last moment of an interpreter has no safe hook")]

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use redis_semaphore_client::release_all_before_exit;

use crate::wakers::ThreadWaker;

/// How long an exit waits for the last releases to reach the server.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

static IS_EXITING: AtomicBool = AtomicBool::new(false);

pub fn is_exiting() -> bool {
    IS_EXITING.load(Relaxed)
}

/// For `atexit`. Daemon threads still run then, so their leases are released only once the interpreter has
/// stopped them for good.
#[pyfunction]
pub fn begin_exit() {
    static REGISTERED: Once = Once::new();
    IS_EXITING.store(true, Relaxed);
    // SAFETY: this thread has the GIL, and the callback uses nothing of Python's.
    REGISTERED.call_once(|| _ = unsafe { pyo3::ffi::Py_AtExit(Some(release_all)) });
}

extern "C" fn release_all() {
    let (until, thread) = (Instant::now() + EXIT_TIMEOUT, Arc::<ThreadWaker>::default());
    let (mut released, waker) = (pin!(release_all_before_exit()), Waker::from(Arc::clone(&thread)));
    while released.as_mut().poll(&mut Context::from_waker(&waker)).is_pending()
        && thread.sleep(until)
    {}
}
