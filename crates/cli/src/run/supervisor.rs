//! The supervisor: the process that acquires the lease, runs the command under it, and stops the
//! command when the lease or the launcher is gone.

use std::ffi::{OsStr, OsString};
use std::future::pending;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{io, thread};

use humantime::format_duration;
use nix::sys::prctl::{set_name, set_pdeathsig};
use nix::sys::signal::Signal::{self, SIGCONT, SIGKILL, SIGTERM};
use nix::unistd::{Pid, getppid, setsid};
use redis_semaphore_client::{Client, Error, Loss, Permit, Share};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{sleep_until, timeout, timeout_at};

use super::descendants;
use super::inherited::{self, InheritedSignals};
use super::relay::{Recipients, Relay};
use super::signals::{self, ENDING, Event, PARENT_DIED, Signals};
use crate::arguments::Run;
use crate::failure::Failure;
use crate::show::text::shown;
use crate::streams::say;
use crate::wait;
use crate::wanted::MOST_NAMES;

/// How much longer the exit waits for a release that has met an outage.
const RELEASE_WAIT: Duration = Duration::from_secs(14);
/// The server's default TTL, unless its operator has changed it. We learn the real one only from
/// the grant.
const DEFAULT_TTL: Duration = Duration::from_secs(30);

pub fn run(launcher: Pid, url: &str, options: &Run) -> Result<ExitCode, Failure> {
    let mut listener = SignalListener::start(launcher)?;
    let client = wait::open(url)?;
    wait::run_and_clean_up(&client, acquire_and_run(&client, options, &mut listener))
}

async fn acquire_and_run(
    client: &Client,
    options: &Run,
    listener: &mut SignalListener,
) -> Result<u8, Failure> {
    let lease = lease_length(options);
    // A `--kill-after` that is too long is reported before the wait, if the TTL is known by then.
    lease.map(|lease| kill_after(options, lease)).transpose()?;
    let permit = tokio::select! {
        biased;
        signal = listener.interruption() => return Ok(signals::status_of(signal)),
        permit = wait::acquire(client, &options.wait, lease, None) => permit?,
    };
    let granted = Instant::now();
    let ttl = permit
        .shares()
        .iter()
        .find(|share| !share.is_rate())
        .and_then(Share::ttl)
        .or(lease)
        .unwrap_or(DEFAULT_TTL);
    let kill_after = kill_after(options, ttl)?;
    let outcome = Job { argv: &options.command, permit: &permit, kill_after }.run(listener).await;
    if let Err(Failure::Client(lost)) = outcome {
        return Err(lost.into());
    }
    let linger = options.hold_at_least.unwrap_or_default().saturating_sub(granted.elapsed());
    if let Err(Failure::CannotRun { .. }) = outcome {
        permit
            .shares()
            .iter()
            .filter(|share| share.is_rate())
            .for_each(|rate| drop(rate.settle(0)));
    }
    permit.release_after(linger).await?;
    // The client goes on trying a release that has met an outage, and a failover may be nearly over.
    if timeout(RELEASE_WAIT.min(ttl / 2), client.idle()).await.is_err() {
        say("the server doesn't answer the release, so the lease is left to end with its TTL");
    }
    outcome
}

/// Returns the TTL to ask for, or none for the server's default.
///
/// With `--hold-at-least`, the lease is at least that long from its grant on. If it were lengthened
/// only when the command ends, a crash of this machine or of the server could let the command run
/// again too soon.
fn lease_length(options: &Run) -> Option<Duration> {
    match options.hold_at_least {
        Some(hold) => Some(hold.max(options.ttl.unwrap_or(DEFAULT_TTL))),
        None => options.ttl,
    }
}

/// The time from SIGTERM to SIGKILL under a lease of this length.
fn kill_after(options: &Run, lease: Duration) -> Result<Duration, Error> {
    match options.kill_after {
        // With a longer delay, SIGTERM would be due before a refresh that hangs had been retried.
        Some(kill_after) if kill_after > lease / 3 => Err(Error::Invalid(format!(
            "--kill-after can be at most a third of the TTL, which is {}: add --ttl '{}'",
            format_duration(lease),
            format_duration(kill_after.saturating_mul(3)),
        ))),
        Some(kill_after) => Ok(kill_after),
        None if options.hold_at_least.is_some() => Ok(options.ttl.unwrap_or(DEFAULT_TTL) / 6),
        None => Ok(lease / 6),
    }
}

/// Starts the command, and makes sure that it doesn't outlive the lease.
///
/// Nothing here writes to stderr, because a full pipe or a paused terminal would hold up the kill.
struct Job<'a> {
    argv: &'a [OsString],
    permit: &'a Permit,
    /// The time from SIGTERM to SIGKILL.
    kill_after: Duration,
}

/// Kills every descendant if the supervisor returns early, by an error or a panic.
struct KillOnDrop;

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        descendants::kill_all();
    }
}

impl Job<'_> {
    /// Returns the command's exit status, once the lease is no longer needed.
    async fn run(&self, listener: &mut SignalListener) -> Result<u8, Failure> {
        let killer = KillOnDrop;
        let mut relay = Relay::start();
        // The command must start in the caller's group, so we can leave that group only once the
        // command is running. A Ctrl-Z in between would stop the refreshes along with the job.
        signals::ignore_job_control()?;
        if let Some(loss) = self.permit.loss() {
            return Err(Error::Lost(loss).into());
        }
        let command = self.start()?;
        let ended = loop {
            if listener.launcher_is_gone() {
                return Ok(signals::status_of(SIGKILL));
            }
            let event = tokio::select! {
                biased;
                event = listener.next() => event,
                loss = self.permit.lost() => break Err(loss),
                () = self.nearly_lost() => break Err(Loss::Deadline),
                never = relay.serve(command) => never,
            };
            if let Event::Signal { signal, sender, .. } = event {
                relay.on_signal(signal, listener.is_launcher(sender));
            } else if let Some(status) = descendants::reap(Some(command)).status {
                break Ok(status);
            }
        };
        let status = match ended {
            Ok(status) => status,
            Err(loss) => {
                drop(relay);
                self.terminate(Recipients::None, listener).await;
                return Err(Error::Lost(loss).into());
            }
        };
        let (summary, shell_status) = (relay.finish().await, descendants::shell_status(status));
        // A script that traps Ctrl-C exits normally, so only its status (128 + the signal) shows
        // that it was interrupted.
        let reports_signal = ENDING.map(signals::status_of).contains(&shell_status);
        if status.code().is_none() || reports_signal || summary.was_told_to_end {
            // The command was cut short, so its children are most likely still doing its work.
            self.terminate(summary.sigterm_recipients, listener).await;
        } else {
            // What a command leaves behind when it is done, such as a daemon, is meant to stay.
            std::mem::forget(killer);
        }
        Ok(shell_status)
    }

    fn start(&self) -> Result<Pid, Failure> {
        let mut command = Command::new(&self.argv[0]);
        set_lease_variables(command.args(&self.argv[1..]), self.permit);
        // If the launcher and the supervisor are killed together, only the kernel is left to stop
        // the command.
        inherited::kill_when_we_die(&mut command);
        let child =
            InheritedSignals::of_caller().pass_to(&mut command).spawn().map_err(|cause| {
                Failure::CannotRun { program: shown(self.argv[0].as_bytes()), cause }
            })?;
        // The supervisor leaves the caller's process group, so that it goes on refreshing through
        // Ctrl-Z and survives a SIGKILL to that group. It leaves the session too. The kernel hangs
        // up on a stopped job whose shell has died only if the job has no parent elsewhere in the
        // session, and the supervisor would be such a parent.
        setsid().map_err(io::Error::from)?;
        Ok(Pid::from_raw(child.id() as i32))
    }

    /// Returns when there is only just time left to stop the command before the lease's deadline. A job under
    /// rates alone has none.
    async fn nearly_lost(&self) {
        while let Some(deadline) = self.permit.deadline() {
            if Instant::now() + self.kill_after >= deadline {
                return;
            }
            sleep_until((deadline - self.kill_after).into()).await;
        }
        pending().await
    }

    /// Sends SIGTERM to every descendant that hasn't had one, and waits for all of them to end, for
    /// as long as `kill_after` and the lease allow.
    async fn terminate(&self, already_signalled: Recipients, listener: &mut SignalListener) {
        let kill_at = Instant::now() + self.kill_after;
        let kill_at = self.permit.deadline().map_or(kill_at, |deadline| deadline.min(kill_at));
        descendants::signal_all(SIGTERM, |process| !already_signalled.covers(process));
        descendants::signal_all(SIGCONT, |_| true);
        let all_gone = async {
            while !descendants::reap(None).none_left && !listener.launcher_is_gone() {
                listener.next().await;
            }
        };
        timeout_at(kill_at.into(), all_gone).await.ok();
    }
}

/// Tells the command of its leases through the `SEM_*` variables.
fn set_lease_variables(command: &mut Command, permit: &Permit) {
    command.env_remove(crate::arguments::URL_VARIABLE);
    // An outer `run` may have set any of them.
    for place in 1..=MOST_NAMES {
        for stem in ["NAME", "TOKEN", "SLOT", "SLOTS"] {
            command.env_remove(variable(stem, place));
        }
    }
    command.env("SEM_OWNER", OsStr::from_bytes(permit.owner()));
    for (share, place) in permit.shares().iter().zip(1..) {
        command.env(variable("NAME", place), OsStr::from_bytes(share.name()));
        command.env(variable("TOKEN", place), share.token().to_string());
        let slots = Vec::from_iter(share.slots().iter().map(u64::to_string));
        if let Some(first) = slots.first() {
            command.env(variable("SLOT", place), first);
            command.env(variable("SLOTS", place), slots.join(","));
        }
    }
}

fn variable(stem: &str, place: usize) -> String {
    if place == 1 { format!("SEM_{stem}") } else { format!("SEM_{stem}_{place}") }
}

/// Receives the supervisor's signals, and notices when the launcher has died.
struct SignalListener {
    launcher: Pid,
    events: UnboundedReceiver<Event>,
}

impl SignalListener {
    fn start(launcher: Pid) -> io::Result<Self> {
        let (signals, (sender, events)) = (Signals::block()?, unbounded_channel());
        set_name(c"sem-keeper")?;
        set_pdeathsig(PARENT_DIED)?;
        descendants::adopt_orphans()?;
        thread::spawn(
            move || while signals.next().is_ok_and(|event| sender.send(event).is_ok()) {},
        );
        Ok(Self { launcher, events })
    }

    async fn next(&mut self) -> Event {
        self.events.recv().await.expect("signals can be read")
    }

    fn is_launcher(&self, process: Pid) -> bool {
        process == self.launcher
    }

    fn launcher_is_gone(&self) -> bool {
        getppid() != self.launcher
    }

    /// Waits for a signal that should end the wait for the lease, which is any that the caller
    /// doesn't ignore. The launcher's death counts as SIGKILL.
    async fn interruption(&mut self) -> Signal {
        while !self.launcher_is_gone() {
            match self.next().await {
                Event::Signal { signal, .. } if !InheritedSignals::of_caller().ignores(signal) => {
                    return signal;
                }
                _ => {}
            }
        }
        SIGKILL
    }
}
