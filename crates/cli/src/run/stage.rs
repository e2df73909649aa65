//! How each of the three processes starts the next, and how that one knows which it is.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};

use nix::unistd::Pid;

/// A process that we start finds its stage and its parent in its name, as in `sem-keeper:1234`.
pub const KEEPER: &str = "sem-keeper:";
pub const COMMAND: &str = "sem-command:";

/// The parent, if this process was started as that stage.
pub fn parent_if(stage: &str) -> Option<Pid> {
    env::args_os().next()?.to_str()?.strip_prefix(stage)?.parse().ok().map(Pid::from_raw)
}

/// This program again, with the same arguments.
pub fn command(stage: &str) -> Command {
    // This path still works after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(format!("{stage}{}", process::id())).args(env::args_os().skip(1));
    command
}
