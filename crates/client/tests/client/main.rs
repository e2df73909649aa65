//! The client against real servers.

mod access;
mod acquiring;
mod cancelling;
mod connections;
#[path = "../../examples/workers.rs"]
#[allow(dead_code, reason = "its `main` is not ours")]
mod example;
mod failover;
mod grace;
mod holding;
mod inspecting;
mod losing;
mod order;
mod renewing;
mod revoking;
mod sentinel;
mod support;
mod tls;
