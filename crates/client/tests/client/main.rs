//! The client against real servers.

mod access;
mod acquiring;
mod cancelling;
mod confirming;
mod connections;
#[path = "../../examples/workers.rs"]
#[allow(dead_code, reason = "its `main` is not ours")]
mod example;
mod failover;
mod grace;
mod groups;
mod holding;
mod inspecting;
mod losing;
mod memory;
mod order;
mod rates;
mod refusals;
mod renewing;
mod resizing;
mod revoking;
mod sentinel;
mod several;
mod support;
mod tls;
