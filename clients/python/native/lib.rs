//! Hands the Rust client's calls to Python, which waits for them as its thread, task or greenlet
//! must. `_native.pyi` describes this module.
//!
//! The client's background thread never takes the GIL, so no lease depends on the interpreter.

mod client;
mod exit;
mod failure;
mod guard;
mod pending;
mod permit;
mod reports;
mod wakers;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        client::Client,
        exit::begin_exit,
        failure::Failure,
        guard::Guard,
        pending::{Latch, PendingCall},
        permit::Permit,
        reports::Reports,
        wakers::{LoopWaker, monotonic},
    };
}
