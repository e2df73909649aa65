//! The one exception of this module, which `errors.py` turns into the public ones.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use redis_semaphore_binding as binding;
use redis_semaphore_client::{Error, ProcessLocal};

pyo3::create_exception!(_native, Failure, PyException, "Its one argument describes it, as JSON.");

pub fn ours<T>(value: &ProcessLocal<T>) -> PyResult<&T> {
    value.get().ok_or_else(|| failure(Error::System("it belongs to the parent process".into())))
}

pub fn failure(cause: impl Into<Box<binding::Failure>>) -> PyErr {
    Failure::new_err(cause.into().to_json())
}
