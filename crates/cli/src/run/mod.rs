//! `redis-sem run`, which is three processes, each the child of the one before:
//!
//! - The **front** is the one that the caller started. It passes signals down and the status up.
//! - The **keeper** holds the lease, and stops the command when the lease or the front is gone.
//! - The **command** stays in the caller's process group, so the terminal, pipelines and job
//!   control treat it as if the caller had started it. Beside it stands a [`witness`].
//!
//! No process can clean up after its own SIGKILL, so the front and the keeper each do it for the
//! other. Both adopt orphans, which keeps all that the command starts among their descendants.

mod descendants;
mod front;
mod heritage;
mod job;
mod keeper;
mod relay;
mod signals;
mod stage;
mod terms;
mod variables;
mod watcher;
mod witness;

use std::process::ExitCode;

use crate::arguments::Run;
use crate::failure::Failure;

pub fn run(url: &str, options: &Run) -> Result<ExitCode, Failure> {
    match stage::front() {
        Some(front) => keeper::run(front, url, options),
        None => Ok(front::run()?),
    }
}
