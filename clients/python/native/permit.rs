//! A granted lease, which any thread may look at or release.

use std::ffi::CString;
use std::mem;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Context;

use futures_util::FutureExt;
use futures_util::future::{MaybeDone, maybe_done};
use pyo3::exceptions::PyResourceWarning;
use pyo3::prelude::*;
use redis_semaphore_client as core;
use redis_semaphore_client::{Error, Loss, ProcessLocal, Result, Share};

use crate::failure::{failure, ours};
use crate::pending::PendingCall;
use crate::reports::Reports;
use crate::status::unix_time;

static IS_EXITING: AtomicBool = AtomicBool::new(false);

#[pyclass(frozen)]
pub struct Permit(ProcessLocal<Mutex<State>>);

struct State {
    held: Option<core::Permit>,
    /// The shares by position. A share keeps the connections open, so after the release only rates'
    /// shares are kept, for refunds.
    shares: Vec<Option<Share>>,
    are_rates: Vec<bool>,
    watch: Option<core::Call<Loss>>,
    loss_before_release: Option<Loss>,
    release: Option<MaybeDone<core::Call<Result<()>>>>,
}

/// A token, slots, the limit, the permits in use and the expiry.
type Grant = (u64, Vec<u64>, Option<u64>, u64, Option<f64>);

impl Permit {
    pub fn new(permit: core::Permit, are_rates: Vec<bool>) -> Self {
        Self(ProcessLocal::new(Mutex::new(State {
            shares: permit.shares().iter().cloned().map(Some).collect(),
            held: Some(permit),
            are_rates,
            watch: None,
            loss_before_release: None,
            release: None,
        })))
    }

    fn with_held<T>(&self, read: impl FnOnce(&core::Permit) -> T) -> PyResult<T> {
        let value = ours(&self.0)?.lock().unwrap().held.as_ref().map(read);
        value.ok_or_else(ended)
    }

    fn share(&self, index: usize) -> PyResult<Share> {
        let share = ours(&self.0)?.lock().unwrap().shares.get(index).cloned();
        share.flatten().ok_or_else(ended)
    }
}

fn ended() -> PyErr {
    failure(Error::Lost(Loss::Ended))
}

#[pymethods]
impl Permit {
    fn grants(&self) -> PyResult<(String, Vec<Grant>)> {
        let grant = |share: &Share| {
            let expiry = share.expires_at().map(unix_time);
            (share.token(), share.slots().to_vec(), share.limit(), share.used(), expiry)
        };
        self.with_held(|held| (held.owner().to_string(), held.shares().iter().map(grant).collect()))
    }

    #[getter]
    fn is_open(&self) -> bool {
        self.with_held(|_| ()).is_ok()
    }

    #[getter]
    fn loss(&self) -> Option<String> {
        let state = self.0.get()?.lock().unwrap();
        let loss = state.held.as_ref().and_then(core::Permit::loss);
        loss.or(state.loss_before_release.clone()).map(|loss| loss.to_string())
    }

    fn watch(&self, reports: &Reports, key: usize) -> PyResult<bool> {
        let waker = reports.waker(key)?;
        let state = &mut *ours(&self.0)?.lock().unwrap();
        let Some(held) = &state.held else { return Ok(false) };
        let lost = state.watch.insert(held.lost());
        Ok(lost.poll_unpin(&mut Context::from_waker(&waker)).is_ready())
    }

    fn refresh(&self) -> PyResult<PendingCall> {
        self.with_held(core::Permit::refresh).map(PendingCall::of)
    }

    fn renew(&self) -> PyResult<PendingCall> {
        self.with_held(core::Permit::renew).map(PendingCall::of)
    }

    fn resize(&self, index: usize, permits: u64) -> PyResult<PendingCall> {
        Ok(PendingCall::of(self.share(index)?.resize(permits)))
    }

    fn refund(&self, index: usize, permits: u64) -> PyResult<PendingCall> {
        Ok(PendingCall::of(self.share(index)?.refund(permits)))
    }

    pub fn begin_release(&self) {
        let Some(state) = self.0.get() else { return };
        let state = &mut *state.lock().unwrap();
        let Some(held) = state.held.take() else { return };
        (state.watch, state.loss_before_release) = (None, held.loss());
        // The release is sent at its first poll.
        state.release.insert(maybe_done(held.release())).now_or_never();
        for (share, is_rate) in state.shares.iter_mut().zip(&state.are_rates) {
            share.take_if(|_| !is_rate);
        }
    }

    fn release(&self) -> Option<PendingCall> {
        self.begin_release();
        let mut release = Box::pin(self.0.get()?.lock().unwrap().release.take()?);
        Some(PendingCall::of(async move {
            release.as_mut().await;
            release.as_mut().take_output().expect("it was awaited")
        }))
    }

    #[staticmethod]
    fn keep_all_at_exit() {
        IS_EXITING.store(true, Relaxed);
    }
}

/// Releases a permit that was collected while held, with a warning. This is not a Python `__del__`,
/// which would swallow what a signal handler raises in it.
impl Drop for State {
    fn drop(&mut self) {
        let Some(held) = self.held.take() else { return };
        // A permit that was never watched never reached the application, so it is released without
        // a warning.
        if self.watch.is_none() {
            return;
        }
        // At exit the lease is left to lapse, because a daemon thread may still be working under
        // it.
        if IS_EXITING.load(Relaxed) {
            return mem::forget(held);
        }
        let (name, owner) = (held.shares()[0].name(), held.owner());
        let message = format!("the lease on {name:?} of {owner:?} was never released: ending it");
        Python::try_attach(|py| {
            let unwinding = PyErr::take(py);
            let (category, message) = (py.get_type::<PyResourceWarning>(), CString::new(message));
            if let Err(error) = PyErr::warn(py, &category, &message.unwrap_or_default(), 1) {
                error.write_unraisable(py, None);
            }
            unwinding.into_iter().for_each(|error| error.restore(py));
        });
    }
}
