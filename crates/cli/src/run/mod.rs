//! `redis-sem run`, which is three processes, each the child of the one before:
//!
//! - The **front** is the one that the caller started. It passes signals down and the status up.
//! - The **keeper** holds the lease, and stops the command when the lease or the front is gone.
//! - The **command** stays in the caller's process group, so the terminal, pipelines and job
//!   control treat it as if the caller had started it.
//!
//! No process can clean up after its own SIGKILL, so the front and the keeper each do it for the
//! other. Both adopt orphans, which keeps all that the command starts among their descendants.

mod exec;
mod family;
mod front;
mod job;
mod keeper;
mod progress;
mod signals;

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitCode};

use nix::unistd::Pid;

use crate::arguments::{Run, Stage};
use crate::failure::Failure;

pub fn run(url: &str, options: &Run, stage: &Stage) -> Result<ExitCode, Failure> {
    match (stage.exec_for, stage.keeper_for) {
        (Some(keeper), _) => exec::become_command(Pid::from_raw(keeper), &options.command),
        (_, Some(front)) => keeper::run(Pid::from_raw(front), url, options),
        _ => Ok(front::run()?),
    }
}

/// This program again, with the same arguments and one more that names its part.
fn next_stage(flag: &str) -> Command {
    // This path still works after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("redis-sem").arg(format!("{flag}={}", process::id())).args(env::args_os().skip(1));
    command
}
