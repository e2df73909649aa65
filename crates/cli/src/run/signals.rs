//! Signals are blocked and read, not handled, so that we learn who sent them.

use std::io;

use nix::libc::SI_KERNEL;
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::inherited;

pub const FORWARDED: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// The signals that ask a process to end.
pub const ENDING: [Signal; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
/// The signal that the supervisor gets when the launcher dies. It is SIGCONT so that it also wakes
/// a supervisor that is stopped.
pub const PARENT_DIED: Signal = SIGCONT;

pub enum Event {
    Signal {
        signal: Signal,
        sender: Pid,
        /// A key such as Ctrl-C signals the whole foreground group, the command included.
        from_keyboard: bool,
    },
    /// A child or the parent may have ended.
    ChildOrParent,
}

pub struct Signals(SignalFd);

impl Signals {
    /// Blocks the watched signals. It must run before any thread starts, because threads inherit
    /// the mask, and one that didn't block a signal would receive it.
    pub fn block() -> io::Result<Self> {
        // If the caller ignores SIGCHLD, the kernel would throw our children's statuses away.
        inherited::set_ignored(SIGCHLD, false)?;
        watched().thread_block()?;
        Ok(Self(SignalFd::with_flags(&watched(), SfdFlags::SFD_CLOEXEC)?))
    }

    pub fn next(&self) -> io::Result<Event> {
        let info = self.0.read_signal()?.expect("the descriptor blocks");
        let signal = Signal::try_from(info.ssi_signo as i32)?;
        let from_keyboard = info.ssi_code == SI_KERNEL && matches!(signal, SIGINT | SIGQUIT);
        Ok(match FORWARDED.contains(&signal) {
            true => {
                Event::Signal { signal, sender: Pid::from_raw(info.ssi_pid as i32), from_keyboard }
            }
            false => Event::ChildOrParent,
        })
    }
}

/// Keeps job control from stopping this process, but not the children that it starts from now on.
pub fn ignore_job_control() -> io::Result<()> {
    let stopping = [SIGTSTP, SIGTTIN, SIGTTOU];
    // A child inherits both settings. Because the signals are also blocked, one that reaches the
    // child before it has restored the caller's settings stays pending instead of being discarded.
    SigSet::from_iter(stopping).thread_block()?;
    stopping.into_iter().try_for_each(|signal| inherited::set_ignored(signal, true))
}

pub fn unblock() -> io::Result<()> {
    Ok(watched().thread_unblock()?)
}

/// The status with which a shell reports death by this signal.
pub fn status_of(signal: Signal) -> u8 {
    128 + signal as u8
}

fn watched() -> SigSet {
    FORWARDED.into_iter().chain([SIGCHLD, PARENT_DIED]).collect()
}
