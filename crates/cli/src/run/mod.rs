//! `redis-sem run`, which is three processes, each the child of the one before:
//!
//! - The **launcher** is the one that the caller started. It passes signals down and the status up.
//! - The **supervisor**, which `ps` shows as `sem-keeper`, holds the lease. It stops the command
//!   when the lease or the launcher is gone.
//! - The **command** stays in the caller's process group, so the terminal, pipelines and job
//!   control treat it as if the caller had started it. [`relay`] forwards signals to it.
//!
//! No process can clean up after its own SIGKILL, so the launcher and the supervisor each do it for
//! the other. Both adopt orphans, which keeps all that the command starts among their descendants.

mod descendants;
mod inherited;
mod launcher;
mod relay;
mod signals;
mod supervisor;

use std::process::ExitCode;

use crate::arguments::Run;
use crate::failure::Failure;

pub fn run(url: &str, options: &Run) -> Result<ExitCode, Failure> {
    match launcher::pid() {
        Some(launcher) => supervisor::run(launcher, url, options),
        None => Ok(launcher::run()?),
    }
}
