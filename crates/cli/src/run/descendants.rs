//! This process's descendants, whatever group or session they have moved to.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{io, thread};

use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};
use rustix::process::{WaitOptions, wait};

/// Makes orphaned descendants our children, so that none slips away.
pub fn adopt_orphans() -> io::Result<()> {
    // Descendants are found through /proc. If that can't be read, it is better to fail now than
    // when there is something to stop.
    procfs::process::all_processes().map_err(io::Error::other)?;
    Ok(set_child_subreaper(true)?)
}

pub struct Reaped {
    /// How the child that was asked about ended, if it just did.
    pub status: Option<ExitStatus>,
    pub none_left: bool,
}

/// Collects every child that has ended.
pub fn reap(child: Option<Pid>) -> Reaped {
    let mut status = None;
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, ended))) if Some(Pid::from_raw(pid.as_raw_pid())) == child => {
                status = Some(ExitStatus::from_raw(ended.as_raw()));
            }
            Ok(Some(_)) => {}
            outcome => return Reaped { status, none_left: outcome.is_err() },
        }
    }
}

pub fn signal_all(signal: Signal, is_meant: impl Fn(Pid) -> bool) {
    let mut children = HashMap::<_, Vec<_>>::new();
    // A process that ends while we look is simply missing.
    for process in procfs::process::all_processes().into_iter().flatten().flatten() {
        if let Ok(stat) = process.stat() {
            children.entry(stat.ppid).or_default().push(stat.pid);
        }
    }
    let mut pending = children.remove(&getpid().as_raw()).unwrap_or_default();
    while let Some(pid) = pending.pop() {
        if is_meant(Pid::from_raw(pid)) {
            kill(Pid::from_raw(pid), signal).ok();
        }
        pending.extend(children.remove(&pid).unwrap_or_default());
    }
}

/// Returns when no descendant is left. It takes several rounds if they are forking.
pub fn kill_all() {
    let mut pause = Duration::from_millis(1);
    while !reap(None).none_left {
        signal_all(Signal::SIGKILL, |_| true);
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}

/// The status as a shell would give it.
pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
