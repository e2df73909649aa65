//! The `redis-sem` binary against real servers.

#![cfg(target_os = "linux")]

mod deployments;
mod operating;
mod packaging;
mod running;
mod stopping;
mod support;
mod terminal;
