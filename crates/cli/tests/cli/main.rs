//! The `redis-sem` binary against real servers.

#![cfg(target_os = "linux")]

mod breaking;
mod clearing;
mod deployments;
mod doctor;
mod exporter;
mod monitoring;
mod operating;
mod options;
mod packaging;
mod rates;
mod running;
mod several;
mod signalling;
mod steps;
mod stopping;
mod support;
mod terminal;
