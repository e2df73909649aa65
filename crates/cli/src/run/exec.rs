//! The last step before the command: what would otherwise need unsafe code between fork and exec.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getppid};

use super::signals;
use crate::failure::Failure;
use crate::show::text::shown;

pub fn become_command(keeper: Pid, words: &[OsString]) -> Result<ExitCode, Failure> {
    // For when the front and the keeper are killed together.
    set_pdeathsig(Signal::SIGKILL).map_err(io::Error::from)?;
    if getppid() != keeper {
        return Ok(ExitCode::FAILURE);
    }
    signals::unblock()?;
    let cause = Command::new(&words[0]).args(&words[1..]).exec();
    Err(Failure::CannotRun { program: shown(words[0].as_bytes()), cause })
}
