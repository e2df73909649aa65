//! Starts the command, and makes sure that it doesn't outlive the lease.
//!
//! Nothing here writes to stderr: a full pipe or a paused terminal would hold up the kill.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGTTOU};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, setpgid};
use redis_semaphore_client::{Error, Loss, Permit};
use tokio::time::{sleep_until, timeout_at};

use super::signals::{self, Event};
use super::watcher::Watcher;
use super::{descendants, stage, variables};
use crate::failure::Failure;

/// The signals that ask a process to end.
const ENDING: [Signal; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// Kills whatever is left if we leave early, by an error or a panic.
struct KillOnDrop;

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        descendants::kill_all();
    }
}

/// Returns the command's exit status, once the lease is no longer needed.
pub async fn run(permit: &Permit, watcher: &mut Watcher) -> Result<u8, Failure> {
    if let Some(loss) = permit.loss() {
        return Err(Error::Lost(loss).into());
    }
    let killer = KillOnDrop;
    let command = start(permit)?;
    let mut told_to_end = false;
    let outcome = loop {
        if watcher.front_is_gone() {
            return Ok(signals::status_of(SIGKILL));
        }
        let event = tokio::select! {
            biased;
            event = watcher.next() => event,
            loss = permit.lost() => break Err(loss),
            () = nearly_lost(permit) => break Err(Loss::Deadline),
        };
        if let Event::Signal { signal, .. } = event {
            kill(command, signal).ok();
            if ENDING.contains(&signal) {
                told_to_end |= !signals::is_ignored(signal);
                // A stopped job would never act on it, and would keep its lease for ever.
                descendants::signal_all(&[SIGCONT]);
            }
        } else if let Some(status) = descendants::reap(Some(command)).status {
            // Ctrl-C passes us by, so the status is all that shows that a script has trapped it.
            let reports_signal =
                ENDING.map(signals::status_of).contains(&descendants::shell_status(status));
            if status.code().is_none() || reports_signal || told_to_end {
                // It was cut short, so its children are most likely still doing its work.
                break Ok(descendants::shell_status(status));
            }
            // What a command leaves behind when it is done, such as a daemon, is meant to stay.
            std::mem::forget(killer);
            return Ok(descendants::shell_status(status));
        }
    };
    terminate(permit, watcher).await;
    drop(killer);
    Ok(outcome.map_err(Error::Lost)?)
}

fn start(permit: &Permit) -> std::io::Result<Pid> {
    let mut command = stage::command(stage::COMMAND);
    variables::set(&mut command, permit);
    let child = Pid::from_raw(command.spawn()?.id() as i32);
    // Outside the caller's group, we go on refreshing through Ctrl-Z, and survive the group's
    // SIGKILL. We may then write to the terminal only with SIGTTOU blocked.
    SigSet::from(SIGTTOU).thread_block()?;
    setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    Ok(child)
}

/// The time from SIGTERM to SIGKILL.
fn notice(permit: &Permit) -> Duration {
    permit.ttl().expect("our leases have a TTL") / 6
}

fn deadline(permit: &Permit) -> Instant {
    permit.deadline().expect("our leases have a TTL")
}

/// Returns when there is only just time left to stop the command before the lease's deadline.
async fn nearly_lost(permit: &Permit) {
    while Instant::now() + notice(permit) < deadline(permit) {
        sleep_until((deadline(permit) - notice(permit)).into()).await;
    }
}

/// Asks every descendant to end, and waits for that as long as the lease allows.
async fn terminate(permit: &Permit, watcher: &mut Watcher) {
    let kill_at = deadline(permit).min(Instant::now() + notice(permit));
    descendants::signal_all(&[SIGTERM, SIGCONT]);
    let all_gone = async {
        while !descendants::reap(None).none_left && !watcher.front_is_gone() {
            watcher.next().await;
        }
    };
    timeout_at(kill_at.into(), all_gone).await.ok();
}
