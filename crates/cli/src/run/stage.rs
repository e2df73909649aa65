//! How the front starts the keeper, and how that knows what it is.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};

use nix::unistd::Pid;

use super::heritage::Heritage;

/// The keeper finds its parent in its name, as in `sem-keeper:1234`.
const KEEPER: &str = "sem-keeper:";

/// The front, if this process is a keeper.
pub fn front() -> Option<Pid> {
    env::args_os().next()?.to_str()?.strip_prefix(KEEPER)?.parse().ok().map(Pid::from_raw)
}

/// This program again, with the same arguments.
pub fn keeper() -> Command {
    // This path still works after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(format!("{KEEPER}{}", process::id())).args(env::args_os().skip(1));
    Heritage::callers().pass_to(&mut command);
    command
}
