//! The signal settings that the caller left us, which the command must get as they were.
//!
//! Rust's runtime ignores SIGPIPE before `main`, and resets it in every child. Safe code can
//! neither read the original setting nor restore it, so this file holds the crate's `unsafe`.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::SigHandler::{SigDfl, SigIgn};
use nix::sys::signal::Signal::{self, SIGKILL, SIGSTOP};
use nix::sys::signal::{SigSet, signal};
use nix::unistd::{getpid, getppid};

#[derive(Clone, Copy)]
pub struct InheritedSignals {
    ignored: SigSet,
    blocked: SigSet,
}

static OF_CALLER: OnceLock<InheritedSignals> = OnceLock::new();

#[used]
// SAFETY: the loader calls each entry once, before `main`, and this one needs nothing set up.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = record;

extern "C" fn record() {
    let is_ignored = |&signal: &Signal| {
        // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only reads.
        unsafe {
            let mut action: nix::libc::sigaction = std::mem::zeroed();
            nix::libc::sigaction(signal as i32, std::ptr::null(), &raw mut action);
            action.sa_sigaction == nix::libc::SIG_IGN
        }
    };
    OF_CALLER.get_or_init(|| InheritedSignals {
        ignored: Signal::iterator().filter(is_ignored).collect(),
        blocked: SigSet::thread_get_mask().unwrap_or(SigSet::empty()),
    });
}

impl InheritedSignals {
    pub fn of_caller() -> Self {
        *OF_CALLER.get().expect("it is recorded before `main`")
    }

    /// Settings in which no signal is ignored or blocked.
    pub fn none() -> Self {
        Self { ignored: SigSet::empty(), blocked: SigSet::empty() }
    }

    pub fn ignores(&self, signal: Signal) -> bool {
        self.ignored.contains(signal)
    }

    pub fn pass_to(self, command: &mut Command) -> &mut Command {
        let restore = move || {
            for signal in Signal::iterator().filter(|signal| !matches!(signal, SIGKILL | SIGSTOP)) {
                set_ignored(signal, self.ignores(signal))?;
            }
            Ok(self.blocked.thread_set_mask()?)
        };
        // SAFETY: it only makes system calls, so it can run between fork and exec.
        unsafe { command.pre_exec(restore) }
    }
}

pub fn set_ignored(which: Signal, is_ignored: bool) -> io::Result<()> {
    // SAFETY: neither disposition runs code of ours, and the old handler is not used.
    unsafe { signal(which, if is_ignored { SigIgn } else { SigDfl }) }?;
    Ok(())
}

/// Has the kernel kill the child if this process dies.
pub fn kill_when_we_die(command: &mut Command) -> &mut Command {
    let us = getpid();
    let tie = move || {
        set_pdeathsig(SIGKILL)?;
        if getppid() == us { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: it only makes system calls, so it can run between fork and exec.
    unsafe { command.pre_exec(tie) }
}
