//! The connections to one deployment, and every call that needs no lease.

use std::time::Duration;

use futures_util::TryFutureExt;
use pyo3::prelude::*;
use redis_semaphore_client as core;
use redis_semaphore_client::{Credentials, Options, ProcessLocal, Refusal, Request, Semaphore};

use crate::failure::{duration, failure, ours};
use crate::pending::PendingCall;
use crate::permit::Permit;
use crate::status::{GroupStatus, Holder, Status};

#[pyclass(frozen)]
pub struct Client(ProcessLocal<core::Client>);

/// What an acquire asks of one name: its settings, its permits and whether it takes slots.
#[derive(FromPyObject)]
struct Part(LimiterSpec, u64, bool);

/// Mirrors the Python class: the name, the kind, the limit, the TTL, the heartbeat's period and its
/// longest pause.
#[derive(FromPyObject)]
struct LimiterSpec(Vec<u8>, String, Option<u64>, f64, Option<f64>, Option<f64>);

/// The priority, the label, the group and the group's limit.
#[derive(FromPyObject)]
struct QueueOptions(i32, Option<String>, Option<String>, Option<u64>);

#[derive(IntoPyObject)]
enum Outcome {
    Granted(Permit),
    /// What is left of a grace period, and what began it.
    Refused((f64, Option<String>)),
}

impl Client {
    fn semaphore(&self, name: &[u8]) -> PyResult<Semaphore> {
        Ok(ours(&self.0)?.semaphore(name))
    }

    /// Adds a name to the request, or begins one.
    fn add(&self, request: Option<Request>, part: &Part) -> PyResult<Request> {
        let (client, Part(spec, permits, slot)) = (ours(&self.0)?, part);
        let LimiterSpec(name, kind, limit, ttl, period, pause) = spec;
        let ttl = Duration::from_millis((ttl * 1000.0).round() as u64);
        let mut semaphore = match (kind.as_str(), *limit) {
            ("mutex", _) => client.mutex(name).semaphore().clone(),
            ("rate", Some(limit)) => client.rate_limiter(name, limit, ttl).semaphore().clone(),
            (_, Some(limit)) => client.semaphore(name).limit(limit),
            (_, None) => client.semaphore(name),
        }
        .ttl(ttl);
        if let Some(period) = period {
            semaphore = semaphore.refresh_every(duration(*period)?);
        }
        if let Some(pause) = pause {
            semaphore = semaphore.retry_refresh_within(duration(*pause)?);
        }
        let mut request = match request {
            Some(request) => request.and(semaphore),
            None => semaphore.request(),
        };
        if *permits != 1 {
            request = request.permits(*permits);
        }
        Ok(if *slot { request.slot() } else { request })
    }
}

#[pymethods]
impl Client {
    #[new]
    fn new(
        url: &str,
        first_contact_timeout: f64,
        credentials: Option<Py<PyAny>>,
        sentinel_credentials: Option<Py<PyAny>>,
        address_map: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let mut options = Options::default().first_contact(duration(first_contact_timeout)?);
        if let Some(provider) = credentials {
            options = options.credentials(move || ask_for_login(&provider));
        }
        if let Some(provider) = sentinel_credentials {
            options = options.sentinel_credentials(move || ask_for_login(&provider));
        }
        if let Some(map) = address_map {
            options = options.map_addresses(move |address| {
                in_python(|py| map.call1(py, (address,))?.extract(py))
            });
        }
        Ok(Self(ProcessLocal::new(core::Client::open_with(url, options).map_err(failure)?)))
    }

    #[getter]
    fn is_ours(&self) -> bool {
        self.0.get().is_some()
    }

    fn acquire(
        &self,
        parts: Vec<Part>,
        queue_options: QueueOptions,
        timeout: Option<f64>,
    ) -> PyResult<PendingCall> {
        let mut request = self.add(None, &parts[0])?;
        for part in &parts[1..] {
            request = self.add(Some(request), part)?;
        }
        let QueueOptions(priority, label, group, group_limit) = queue_options;
        if priority != 0 {
            request = request.priority(priority);
        }
        request = label.into_iter().fold(request, Request::label);
        request = group.into_iter().fold(request, Request::group);
        request = group_limit.into_iter().fold(request, Request::group_limit);
        let are_rates =
            parts.iter().map(|Part(LimiterSpec(_, kind, ..), ..)| kind == "rate").collect();
        let acquire = request.acquire_or_refusal(timeout.map_or(Ok(Duration::MAX), duration)?);
        let call = PendingCall::of(acquire.map_ok(|outcome| match outcome {
            Ok(permit) => Outcome::Granted(Permit::new(permit, are_rates)),
            Err(Refusal::Grace { left, reason, .. }) => {
                Outcome::Refused((left.as_secs_f64(), reason))
            }
            Err(_) => Outcome::Refused((0.0, None)),
        }));
        Ok(call.undone_by(|outcome| {
            if let Ok(permit) = outcome.cast::<Permit>() {
                permit.get().begin_release();
            }
        }))
    }

    fn used(&self, name: &[u8]) -> PyResult<PendingCall> {
        Ok(PendingCall::of(self.semaphore(name)?.status().map_ok(|status| status.used)))
    }

    fn details(&self, name: &[u8], most: u32) -> PyResult<PendingCall> {
        Ok(PendingCall::of(self.semaphore(name)?.details(most).map_ok(Status::from)))
    }

    fn lease_of(&self, name: &[u8], owner: &str) -> PyResult<PendingCall> {
        let standing = self.semaphore(name)?.standing(owner);
        Ok(PendingCall::of(standing.map_ok(|standing| standing.lease.map(Holder::from))))
    }

    fn group_status(&self, name: &[u8], group: &str) -> PyResult<PendingCall> {
        Ok(PendingCall::of(self.semaphore(name)?.group(group).status().map_ok(GroupStatus::from)))
    }

    fn cleanup(&self, name: &[u8]) -> PyResult<PendingCall> {
        Ok(PendingCall::of(self.semaphore(name)?.cleanup()))
    }

    fn set_limit(&self, name: &[u8], limit: u64, group: Option<&str>) -> PyResult<PendingCall> {
        let semaphore = self.semaphore(name)?;
        Ok(PendingCall::of(match group {
            Some(group) => semaphore.group(group).set_limit(limit),
            None => semaphore.set_limit(limit),
        }))
    }

    fn set_limit_if_unset(&self, name: &[u8], limit: u64) -> PyResult<PendingCall> {
        Ok(PendingCall::of(self.semaphore(name)?.set_limit_if_unset(limit)))
    }

    fn add_to_limit(&self, name: &[u8], delta: i64) -> PyResult<PendingCall> {
        Ok(PendingCall::of(self.semaphore(name)?.add_to_limit(delta)))
    }

    fn unset_limit(&self, name: &[u8], group: Option<&str>) -> PyResult<PendingCall> {
        let semaphore = self.semaphore(name)?;
        Ok(PendingCall::of(match group {
            Some(group) => semaphore.group(group).unset_limit(),
            None => semaphore.unset_limit(),
        }))
    }

    fn idle(&self) -> PyResult<PendingCall> {
        let idle = ours(&self.0)?.idle();
        Ok(PendingCall::of(async {
            idle.await;
            Ok(())
        }))
    }
}

fn ask_for_login(provider: &Py<PyAny>) -> Result<Credentials, String> {
    let (username, password) = in_python(|py| provider.call0(py)?.extract(py))?;
    Ok(Credentials { username, password })
}

/// For the application's own functions, which the client runs apart from its background thread.
fn in_python<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
    let outcome = Python::try_attach(|py| call(py).map_err(|error| error.to_string()));
    outcome.unwrap_or_else(|| Err("the interpreter is ending".into()))
}
