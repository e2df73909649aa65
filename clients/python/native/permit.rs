//! A granted lease, which any thread may look at or release.

use std::ffi::CString;
use std::mem;
use std::sync::Mutex;
use std::task::Context;
use std::time::{Instant, SystemTime};

use futures_util::FutureExt;
use futures_util::future::{MaybeDone, maybe_done};
use pyo3::exceptions::PyResourceWarning;
use pyo3::prelude::*;
use redis_semaphore_binding::duration;
use redis_semaphore_client as core;
use redis_semaphore_client::{Call, Error, Loss, ProcessLocal, Result, Share};

use crate::exit;
use crate::failure::{failure, ours};
use crate::pending::PendingCall;
use crate::reports::Reports;

#[pyclass(frozen)]
pub struct Permit(ProcessLocal<Mutex<State>>);

struct State {
    held: Option<core::Permit>,
    /// They outlast the release, so that a rate's can be settled afterwards.
    shares: Vec<Share>,
    watch: Option<Call<Loss>>,
    loss_before_release: Option<Loss>,
    release: Option<MaybeDone<Call<Result<()>>>>,
}

/// A token, slots, the limit, the permits in use and the expiry.
type Grant = (u64, Vec<u64>, Option<u64>, u64, Option<f64>);

impl Permit {
    pub fn new(permit: core::Permit) -> Self {
        Self(ProcessLocal::new(Mutex::new(State {
            shares: permit.shares().to_vec(),
            held: Some(permit),
            watch: None,
            loss_before_release: None,
            release: None,
        })))
    }

    fn with_held<T>(&self, read: impl FnOnce(&core::Permit) -> T) -> PyResult<T> {
        let value = ours(&self.0)?.lock().unwrap().held.as_ref().map(read);
        value.ok_or_else(ended)
    }

    /// After the release only a rate's can be changed.
    fn change(
        &self,
        index: usize,
        change: impl FnOnce(&Share) -> Call<Result<u64>>,
    ) -> PyResult<PendingCall> {
        let State { held, shares, .. } = &*ours(&self.0)?.lock().unwrap();
        let share = shares.get(index).filter(|share| held.is_some() || share.is_rate());
        share.map(change).map(pending).ok_or_else(ended)
    }

    pub fn begin_release(&self, after_ms: f64) {
        let Some(state) = self.0.get() else { return };
        let state = &mut *state.lock().unwrap();
        let Some(held) = state.held.take() else { return };
        (state.watch, state.loss_before_release) = (None, held.loss());
        // The release is sent at its first poll.
        state.release.insert(maybe_done(held.release_after(duration(after_ms)))).now_or_never();
    }

    /// For work that never began.
    pub fn give_back(&self) {
        if let Some(held) = self.0.get().and_then(|state| state.lock().unwrap().held.take()) {
            held.give_back();
        }
    }
}

fn pending<T>(call: Call<Result<T>>) -> PendingCall
where
    T: for<'py> IntoPyObject<'py> + Send + 'static,
{
    PendingCall::of(async { Ok(call.await?) })
}

fn unix_time(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1000.0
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

    #[getter]
    fn time_left(&self) -> f64 {
        let until =
            |deadline: Instant| deadline.saturating_duration_since(Instant::now()).as_secs_f64();
        let left = self.with_held(|held| match held.loss() {
            None | Some(Loss::Revoked) => held.deadline().map_or(f64::INFINITY, until),
            Some(_) => 0.0,
        });
        left.unwrap_or_default()
    }

    fn refresh(&self) -> PyResult<PendingCall> {
        self.with_held(core::Permit::refresh).map(pending)
    }

    fn renew(&self) -> PyResult<PendingCall> {
        self.with_held(core::Permit::renew).map(pending)
    }

    fn resize(&self, index: usize, permits: u64) -> PyResult<PendingCall> {
        self.change(index, |share| share.resize(permits))
    }

    fn refund(&self, index: usize, permits: i64) -> PyResult<PendingCall> {
        self.change(index, |share| share.refund(permits))
    }

    fn settle(&self, index: usize, actual: u64) -> PyResult<PendingCall> {
        self.change(index, |share| share.settle(actual))
    }

    fn release(&self, after_ms: f64) -> Option<PendingCall> {
        self.begin_release(after_ms);
        let mut release = Box::pin(self.0.get()?.lock().unwrap().release.take()?);
        Some(PendingCall::of(async move {
            release.as_mut().await;
            Ok(release.as_mut().take_output().expect("it was awaited")?)
        }))
    }
}

/// Releases a permit that was collected while held, with a warning. This is not a Python `__del__`,
/// which would swallow what a signal handler raises in it.
impl Drop for State {
    fn drop(&mut self) {
        let Some(held) = self.held.take() else { return };
        // A permit that was never watched has no lease, or never reached the application.
        if self.watch.is_none() {
            return;
        }
        // A daemon thread may still be working under it, so it is released last of all.
        if exit::is_exiting() {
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
