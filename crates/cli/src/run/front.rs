//! The process that the caller sees.

use std::io;
use std::process::ExitCode;

use nix::sys::signal::Signal::SIGINT;
use nix::sys::signal::{kill, raise};
use nix::unistd::Pid;

use super::signals::{self, Event, Signals};
use super::{descendants, stage};

pub fn run() -> io::Result<ExitCode> {
    let signals = Signals::block()?;
    descendants::adopt_orphans()?;
    let keeper = Pid::from_raw(stage::keeper().spawn()?.id() as i32);

    let mut interrupted = false;
    let ended = loop {
        if let Event::Signal { signal, from_keyboard, .. } = signals.next()? {
            interrupted |= signal == SIGINT;
            if !from_keyboard {
                kill(keeper, signal)?;
            }
        } else if let Some(status) = descendants::reap(Some(keeper)).status {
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
