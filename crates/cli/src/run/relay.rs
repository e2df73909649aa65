//! Makes sure that the command gets each signal exactly once, whether it was sent to the launcher,
//! the supervisor, the process group or every process.

use std::collections::VecDeque;
use std::future::pending;
use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal::{self, SIGCONT, SIGHUP, SIGTERM};
use nix::sys::signal::kill;
use nix::unistd::{Pid, getpgid, getpgrp};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, sleep_until, timeout};

use super::descendants;
use super::inherited::InheritedSignals;
use super::signals::{ENDING, FORWARDED};

/// Copies of a signal that arrive within this time count as one. A sender that signals several
/// processes, such as systemd, needs some time to go through them.
const BURST_WINDOW: Duration = Duration::from_millis(200);

pub struct Relay {
    /// None if the witness could not start, as without a shell. Every signal is then forwarded.
    witness: Option<Witness>,
    callers_group: Pid,
    bursts: VecDeque<Burst>,
    was_told_to_end: bool,
    sigterm_recipients: Recipients,
}

/// The copies of one signal that arrived within [`BURST_WINDOW`], and which processes they reached.
struct Burst {
    signal: Signal,
    ends: Instant,
    hit_launcher: bool,
    hit_supervisor: bool,
    hit_witness: bool,
}

/// Which of our descendants a signal's sender has reached directly, so that we must not send it to
/// them again.
#[derive(Clone, Copy)]
pub enum Recipients {
    None,
    Group(Pid),
    All,
}

impl Recipients {
    pub fn covers(self, process: Pid) -> bool {
        match self {
            Self::None => false,
            Self::Group(group) => getpgid(Some(process)) == Ok(group),
            Self::All => true,
        }
    }
}

/// What the signals of the whole run mean for the command's descendants.
pub struct SignalSummary {
    pub was_told_to_end: bool,
    pub sigterm_recipients: Recipients,
}

impl Relay {
    /// Call this while this process is still in the caller's group, so that the witness starts in
    /// that group.
    pub fn start() -> Self {
        Self {
            witness: Witness::start(&FORWARDED).ok(),
            callers_group: getpgrp(),
            bursts: VecDeque::new(),
            was_told_to_end: false,
            sigterm_recipients: Recipients::None,
        }
    }

    pub fn on_signal(&mut self, signal: Signal, is_from_launcher: bool) {
        let burst = self.burst_of(signal);
        *if is_from_launcher { &mut burst.hit_launcher } else { &mut burst.hit_supervisor } = true;
    }

    /// Forwards each signal to the command when its burst is over. The future is safe to cancel.
    pub async fn serve(&mut self, command: Pid) -> ! {
        loop {
            let due = self.bursts.front().map(|burst| burst.ends);
            tokio::select! {
                biased;
                signal = or_never(self.witness.as_mut().map(Witness::next)) => {
                    self.burst_of(signal).hit_witness = true;
                }
                () = or_never(due.map(sleep_until)) => {
                    let burst = self.bursts.pop_front().expect("it was due");
                    self.forward(&burst, command);
                }
            }
        }
    }

    /// Sums up the signals once the command has ended. The command may have died of a signal that
    /// the witness has yet to report, so the last reports are read first.
    pub async fn finish(mut self) -> SignalSummary {
        if let Some(mut witness) = self.witness.take() {
            while let Ok(Some(signal)) = timeout(BURST_WINDOW, witness.next_after_closing()).await {
                self.burst_of(signal).hit_witness = true;
            }
        }
        while let Some(burst) = self.bursts.pop_front() {
            self.close(&burst);
        }
        SignalSummary {
            was_told_to_end: self.was_told_to_end,
            sigterm_recipients: self.sigterm_recipients,
        }
    }

    fn forward(&mut self, burst: &Burst, command: Pid) {
        let recipients = self.close(burst);
        if burst.hit_launcher || burst.hit_supervisor {
            if !recipients.covers(command) {
                kill(command, burst.signal).ok();
            }
            if ENDING.contains(&burst.signal) {
                // A stopped job would never act on it, and would keep its lease for ever.
                descendants::signal_all(SIGCONT, |_| true);
            }
        }
    }

    /// Records what the burst means for the summary, and returns whom its sender has reached.
    fn close(&mut self, burst: &Burst) -> Recipients {
        let Burst { signal, hit_launcher, hit_supervisor, hit_witness, .. } = *burst;
        let recipients = match (hit_witness, hit_supervisor) {
            (false, _) => Recipients::None,
            (true, false) => Recipients::Group(self.callers_group),
            (true, true) => Recipients::All,
        };
        // Ctrl-C and Ctrl-\ reach only the witness here. An interactive command may well outlive
        // them, so they don't count as a request to end.
        let is_request_to_end =
            hit_launcher || hit_supervisor || matches!(signal, SIGHUP | SIGTERM);
        self.was_told_to_end |= is_request_to_end
            && ENDING.contains(&signal)
            && !InheritedSignals::of_caller().ignores(signal);
        if signal == SIGTERM {
            self.sigterm_recipients = recipients;
        }
        recipients
    }

    fn burst_of(&mut self, signal: Signal) -> &mut Burst {
        let open = self.bursts.iter().position(|burst| burst.signal == signal);
        let place = open.unwrap_or_else(|| {
            let (ends, [hit_launcher, hit_supervisor, hit_witness]) =
                (Instant::now() + BURST_WINDOW, [false; 3]);
            self.bursts.push_back(Burst {
                signal,
                ends,
                hit_launcher,
                hit_supervisor,
                hit_witness,
            });
            self.bursts.len() - 1
        });
        &mut self.bursts[place]
    }
}

async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

/// A signal interrupts `read`, and the end of its input ends the script.
const WITNESS_SCRIPT: &str = r#"for s; do trap "echo $s; on=1" $s; done; echo
on=1; while [ "$on" ]; do on=; read -r _; done"#;

/// An idle process in the command's process group, which reports the signals that reach it.
///
/// A process can't tell whether a signal was sent to it alone. If the witness got it too, it went
/// to the whole group or to every process, and so the command has it already.
///
/// The witness is a shell and not this program, so that `kill $(pidof redis-sem)` doesn't reach it.
struct Witness {
    shell: Child,
    reports: UnboundedReceiver<Signal>,
}

impl Witness {
    /// Returns once the witness has set its traps.
    fn start(signals: &[Signal]) -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", WITNESS_SCRIPT, "signal-witness"]).env_clear();
        command.args(signals.iter().map(|&signal| (signal as i32).to_string()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut shell = InheritedSignals::none().pass_to(&mut command).spawn()?;
        let mut lines = BufReader::new(shell.stdout.take().expect("it is piped")).lines();
        let (sender, reports) = unbounded_channel();
        let witness = Self { shell, reports };
        lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        thread::Builder::new().spawn(move || {
            let numbers = lines.map_while(|line| line.ok()?.parse::<i32>().ok());
            numbers.flat_map(Signal::try_from).try_for_each(|signal| sender.send(signal))
        })?;
        Ok(witness)
    }

    async fn next(&mut self) -> Signal {
        match self.reports.recv().await {
            Some(signal) => signal,
            None => pending().await,
        }
    }

    /// Closes the witness's input, which ends it, and returns its next report, or none after the
    /// last.
    async fn next_after_closing(&mut self) -> Option<Signal> {
        self.shell.stdin.take();
        self.reports.recv().await
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // `descendants::reap` may have collected the shell already. Its pid could then belong to
        // another process, so it is killed only while it is known to run.
        if let Ok(None) = self.shell.try_wait() {
            drop(self.shell.kill().and_then(|()| self.shell.wait()));
        }
    }
}
