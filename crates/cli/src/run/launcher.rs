//! The launcher: the process that the caller started. It starts the supervisor, passes signals
//! down to it, and exits with its status.

use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitCode};
use std::{env, io};

use nix::sys::signal::Signal::SIGINT;
use nix::sys::signal::{kill, raise};
use nix::unistd::Pid;

use super::descendants;
use super::inherited::InheritedSignals;
use super::signals::{self, Event, Signals};

/// The supervisor's `argv[0]` is this prefix and then the launcher's pid, as in `sem-keeper:1234`.
/// The docs tell users to look for that name.
const SUPERVISOR_PREFIX: &str = "sem-keeper:";

/// Returns the pid of the launcher that started this process, or none if this is the launcher.
pub fn pid() -> Option<Pid> {
    let name = env::args_os().next()?;
    name.to_str()?.strip_prefix(SUPERVISOR_PREFIX)?.parse().ok().map(Pid::from_raw)
}

pub fn run() -> io::Result<ExitCode> {
    let signals = Signals::block()?;
    descendants::adopt_orphans()?;
    let supervisor = Pid::from_raw(supervisor_command().spawn()?.id() as i32);

    let mut interrupted = false;
    let ended = loop {
        if let Event::Signal { signal, from_keyboard, .. } = signals.next()? {
            interrupted |= signal == SIGINT;
            if !from_keyboard {
                kill(supervisor, signal)?;
            }
        } else if let Some(status) = descendants::reap(Some(supervisor)).status {
            break status;
        }
    };
    if ended.code().is_none() {
        descendants::kill_all();
    }

    let status = descendants::shell_status(ended);
    if interrupted && status == signals::status_of(SIGINT) {
        // A shell ends its script or loop only if its child really died of the interrupt.
        raise(SIGINT)?;
        signals::unblock()?;
    }
    Ok(status.into())
}

/// Builds the command that runs this program again as the supervisor, with the same arguments.
fn supervisor_command() -> Command {
    // This path still works after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(format!("{SUPERVISOR_PREFIX}{}", process::id())).args(env::args_os().skip(1));
    InheritedSignals::of_caller().pass_to(&mut command);
    command
}
