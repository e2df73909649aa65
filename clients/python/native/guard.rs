//! The `__exit__` of one entry into a block.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::pending::PendingCall;
use crate::permit::Permit;

/// A signal handler can raise before the first line of any Python function. So calling this begins
/// the release first, and only then runs the subclass's `leave`.
#[pyclass(frozen, subclass)]
pub struct Guard(Mutex<Option<Py<PendingCall>>>);

#[pymethods]
impl Guard {
    #[new]
    #[pyo3(signature = (*_arguments))]
    fn new(_arguments: &Bound<'_, PyTuple>) -> Self {
        Self(Mutex::default())
    }

    fn protect(&self, acquire: Py<PendingCall>) {
        let earlier = self.0.lock().unwrap().replace(acquire);
        drop(earlier);
    }

    fn give_back(&self, py: Python<'_>) {
        self.undo(py, Permit::give_back);
    }

    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        this.get().undo(this.py(), |permit| permit.begin_release(0.0));
        this.call_method(pyo3::intern!(this.py(), "leave"), arguments, keywords)
    }
}

impl Guard {
    /// Cancels the acquire, and ends the permit if it has delivered one.
    fn undo(&self, py: Python<'_>, end: fn(&Permit)) {
        let acquire = self.0.lock().unwrap().take();
        if let Some(delivered) = acquire.and_then(|acquire| acquire.get().cancel())
            && let Ok(permit) = delivered.bind(py).cast::<Permit>()
        {
            end(permit.get());
        }
    }
}
