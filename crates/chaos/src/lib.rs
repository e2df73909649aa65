//! Fault injection. Clients work against a real Sentinel or Cluster deployment while a nemesis
//! breaks it. They write down what they believed, and a checker reads that history afterwards.
//!
//! The seed fixes the faults and each client's choices. It can't fix the scheduling, so a failed run
//! keeps its history and the servers' logs.

mod checker;
mod client;
mod deployment;
mod evidence;
mod fault;
mod history;
mod nemesis;
mod route;
mod run;
#[cfg(test)]
mod samples;
mod settings;
mod workload;

pub use checker::Violation;
pub use deployment::Topology;
pub use evidence::Evidence;
pub use fault::Fault;
pub use run::{Report, run};
pub use settings::Settings;
