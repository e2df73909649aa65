//! The one exception of this module, which `errors.py` turns into the public ones.

use std::time::Duration;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use redis_semaphore_client::{Error, ProcessLocal};

pyo3::create_exception!(_native, Failure, PyException, "Holds a kind, a code and a message.");

pub fn ours<T>(value: &ProcessLocal<T>) -> PyResult<&T> {
    value.get().ok_or_else(|| Failure::new_err(("forked", "", "it belongs to the parent process")))
}

pub fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|error| failure(Error::Invalid(error.to_string())))
}

pub fn failure(error: Error) -> PyErr {
    let kind = match &error {
        Error::Invalid(_) => "invalid",
        Error::Lost(loss) => return Failure::new_err(("lost", "", loss.to_string())),
        Error::Unreachable { .. } | Error::Tls(_) => "unreachable",
        Error::NoModule | Error::OldModule => "denied",
        Error::Cancelled | Error::NotExclusive(_) => "refused",
        _ if error.is_transient() => "transient",
        _ => "permanent",
    };
    Failure::new_err((kind, error.code().unwrap_or_default().to_owned(), error.to_string()))
}
