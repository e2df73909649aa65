//! The connections to one deployment, and every call that needs no lease.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use redis_semaphore_binding::{self as binding, duration};
use redis_semaphore_client as core;
use redis_semaphore_client::{Credentials, Options, ProcessLocal};

use crate::failure::{failure, ours};
use crate::pending::PendingCall;
use crate::permit::Permit;
use crate::reports;

#[pyclass(frozen)]
pub struct Client(ProcessLocal<core::Client>);

#[pymethods]
impl Client {
    #[new]
    fn new(
        url: &str,
        first_contact_ms: f64,
        socket_timeout_ms: Option<f64>,
        credentials: Option<Py<PyAny>>,
        sentinel_credentials: Option<Py<PyAny>>,
        address_map: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let mut options =
            Options::default().first_contact(duration(first_contact_ms)).on_warning(reports::warn);
        if let Some(ms) = socket_timeout_ms {
            options = options.socket_timeout(duration(ms));
        }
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
        options: &str,
        timeout_ms: Option<f64>,
        tells_of_queue: bool,
    ) -> PyResult<PendingCall> {
        let mut request = binding::request(ours(&self.0)?, options);
        let news = tells_of_queue.then(Arc::<AtomicBool>::default);
        if let Some(is_queued) = news.clone() {
            request =
                request.map(|request| request.on_queued(move || is_queued.store(true, Relaxed)));
        }
        let acquire = async move { binding::acquire(request?, timeout_ms).await.map(Permit::new) };
        Ok(PendingCall::of(acquire).with_news(news))
    }

    fn perform(&self, order: String) -> PyResult<PendingCall> {
        Ok(PendingCall::of(binding::perform(ours(&self.0)?.clone(), order)))
    }
}

fn ask_for_login(provider: &Py<PyAny>) -> Result<Credentials, String> {
    #[derive(FromPyObject)]
    enum Password {
        Text(String),
        Bytes(Vec<u8>),
    }
    let (username, password): (_, Option<_>) = in_python(|py| provider.call0(py)?.extract(py))?;
    let password = password.map(|password| match password {
        Password::Text(text) => text.into_bytes(),
        Password::Bytes(bytes) => bytes,
    });
    Ok(Credentials { username, password })
}

/// For the application's own functions, which the client runs apart from its background thread.
fn in_python<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
    let outcome = Python::try_attach(|py| call(py).map_err(|error| error.to_string()));
    outcome.unwrap_or_else(|| Err("the interpreter is ending".into()))
}
