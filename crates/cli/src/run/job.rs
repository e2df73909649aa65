//! Starts the command, and makes sure that it doesn't outlive the lease.
//!
//! Nothing here writes to stderr: a full pipe or a paused terminal would hold up the kill.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGTERM};
use nix::unistd::{Pid, setsid};
use redis_semaphore_client::{Error, Loss, Permit};
use tokio::time::{sleep_until, timeout_at};

use super::heritage::{self, Heritage};
use super::relay::{Reach, Relay};
use super::signals::{self, ENDING, Event};
use super::watcher::Watcher;
use super::{descendants, variables};
use crate::failure::Failure;
use crate::show::text::shown;

pub struct Job<'a> {
    pub words: &'a [OsString],
    pub permit: &'a Permit,
    /// The time from SIGTERM to SIGKILL.
    pub notice: Duration,
}

/// Kills whatever is left if we leave early, by an error or a panic.
struct KillOnDrop;

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        descendants::kill_all();
    }
}

impl Job<'_> {
    /// Returns the command's exit status, once the lease is no longer needed.
    pub async fn run(&self, watcher: &mut Watcher) -> Result<u8, Failure> {
        let killer = KillOnDrop;
        let mut relay = Relay::start();
        // The command must start in the caller's group, so we can leave that group only once the
        // command is running. A Ctrl-Z in between would stop the refreshes along with the job.
        signals::refuse_to_stop()?;
        if let Some(loss) = self.permit.loss() {
            return Err(Error::Lost(loss).into());
        }
        let command = self.start()?;
        let ended = loop {
            if watcher.front_is_gone() {
                return Ok(signals::status_of(SIGKILL));
            }
            let event = tokio::select! {
                biased;
                event = watcher.next() => event,
                loss = self.permit.lost() => break Err(loss),
                () = self.nearly_lost() => break Err(Loss::Deadline),
                never = relay.serve(command) => never,
            };
            if let Event::Signal { signal, sender, .. } = event {
                relay.received(signal, watcher.is_front(sender));
            } else if let Some(status) = descendants::reap(Some(command)).status {
                break Ok(status);
            }
        };
        let status = match ended {
            Ok(status) => status,
            Err(loss) => {
                drop(relay);
                self.terminate(Reach::None, watcher).await;
                return Err(Error::Lost(loss).into());
            }
        };
        let (aftermath, shell_status) = (relay.finish().await, descendants::shell_status(status));
        // The status is all that shows that a script has ended for a Ctrl-C that it trapped.
        let reports_signal = ENDING.map(signals::status_of).contains(&shell_status);
        if status.code().is_none() || reports_signal || aftermath.was_told_to_end {
            // It was cut short, so its children are most likely still doing its work.
            self.terminate(aftermath.sigterms_reach, watcher).await;
        } else {
            // What a command leaves behind when it is done, such as a daemon, is meant to stay.
            std::mem::forget(killer);
        }
        Ok(shell_status)
    }

    fn start(&self) -> Result<Pid, Failure> {
        let mut command = Command::new(&self.words[0]);
        variables::set(command.args(&self.words[1..]), self.permit);
        // For when the front and the keeper are killed together.
        heritage::tie_to_us(&mut command);
        let child = Heritage::callers().pass_to(&mut command).spawn().map_err(|cause| {
            Failure::CannotRun { program: shown(self.words[0].as_bytes()), cause }
        })?;
        // Outside the caller's group, we go on refreshing through Ctrl-Z, and survive the group's
        // SIGKILL. Inside its session we would pass for a shell that can resume the job, and the
        // kernel would not hang up on a stopped job whose real shell has died.
        setsid().map_err(io::Error::from)?;
        Ok(Pid::from_raw(child.id() as i32))
    }

    fn deadline(&self) -> Instant {
        self.permit.deadline().expect("our leases have a TTL")
    }

    /// Returns when there is only just time left to stop the command before the lease's deadline.
    async fn nearly_lost(&self) {
        while Instant::now() + self.notice < self.deadline() {
            sleep_until((self.deadline() - self.notice).into()).await;
        }
    }

    /// Asks every descendant to end that hasn't been asked, and waits as long as the lease allows.
    async fn terminate(&self, asked: Reach, watcher: &mut Watcher) {
        let kill_at = self.deadline().min(Instant::now() + self.notice);
        descendants::signal_all(SIGTERM, |process| !asked.covers(process));
        descendants::signal_all(SIGCONT, |_| true);
        let all_gone = async {
            while !descendants::reap(None).none_left && !watcher.front_is_gone() {
                watcher.next().await;
            }
        };
        timeout_at(kill_at.into(), all_gone).await.ok();
    }
}
