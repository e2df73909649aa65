//! Fault injection. Clients work against real Sentinel or Cluster deployments while a nemesis breaks
//! them. They record when they counted on each lease, and a checker reads that history afterwards.
//!
//! The seed fixes the faults and each client's choices. It can't fix the scheduling, so a failed
//! trial keeps its history and the servers' logs.

mod canaries;
mod checker;
mod client;
mod context;
mod deployment;
mod evidence;
mod fault;
mod history;
mod inbox;
mod nemesis;
mod operator;
mod rates;
mod request;
mod route;
mod run;
#[cfg(test)]
mod samples;
mod settings;
mod shape;
mod shipped;
mod trial;
mod watchers;
mod workload;

pub use checker::Violation;
pub use evidence::Evidence;
pub use fault::{Fault, Topology};
pub use run::{Report, run};
pub use settings::Settings;
