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

use crate::arguments::Run;
use crate::failure::Failure;

/// A process that we start finds its part and its parent in its name, as in `sem-keeper:1234`.
const KEEPER: &str = "sem-keeper:";
const COMMAND: &str = "sem-command:";

pub fn run(url: &str, options: &Run) -> Result<ExitCode, Failure> {
    if let Some(keeper) = parent_if_playing(COMMAND) {
        exec::become_command(keeper, &options.command)
    } else if let Some(front) = parent_if_playing(KEEPER) {
        keeper::run(front, url, options)
    } else {
        Ok(front::run()?)
    }
}

fn parent_if_playing(part: &str) -> Option<Pid> {
    env::args_os().next()?.to_str()?.strip_prefix(part)?.parse().ok().map(Pid::from_raw)
}

/// This program again, with the same arguments.
fn next_stage(part: &str) -> Command {
    // This path still works after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(format!("{part}{}", process::id())).args(env::args_os().skip(1));
    command
}
