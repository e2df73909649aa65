//! Hands the Rust client's calls to Python, which waits for them as its thread, task or greenlet
//! must. `_native.pyi` describes this module.
//!
//! The client's background thread never takes the GIL, so no lease depends on the interpreter.

mod bell;
mod call;
mod client;
mod failure;
mod guard;
mod permit;
mod reports;
mod status;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        bell::Bell,
        call::{Call, Latch},
        client::Client,
        failure::Failure,
        guard::Guard,
        permit::Permit,
        reports::Reports,
    };
}
