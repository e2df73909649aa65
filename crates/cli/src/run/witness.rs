//! A bystander in the command's process group, which says what signals reach it.
//!
//! A process can't tell whether a signal was meant for it alone. If the witness got it too, it went
//! to the whole group or to every process, and so the command has it already.
//!
//! The witness is a shell and not this program, so that `kill $(pidof redis-sem)` passes it by.

use std::future::pending;
use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread;

use nix::sys::signal::Signal;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::heritage::Heritage;

/// A signal interrupts `read`, and the end of its input ends the script.
const SCRIPT: &str = r#"for s; do trap "echo $s; on=1" $s; done; echo
on=1; while [ "$on" ]; do on=; read -r _; done"#;

pub struct Witness {
    shell: Child,
    reports: UnboundedReceiver<Signal>,
}

impl Witness {
    /// Returns once it is watching.
    pub fn start(signals: &[Signal]) -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "signal-witness"]).env_clear();
        command.args(signals.iter().map(|&signal| (signal as i32).to_string()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut shell = Heritage::blank().pass_to(&mut command).spawn()?;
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

    pub async fn next(&mut self) -> Signal {
        match self.reports.recv().await {
            Some(signal) => signal,
            None => pending().await,
        }
    }

    /// Sends it home, and gives each report that is still to come.
    pub async fn next_on_leaving(&mut self) -> Option<Signal> {
        self.shell.stdin.take();
        self.reports.recv().await
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // It may have been collected along with other children, and its pid is then not ours.
        if let Ok(None) = self.shell.try_wait() {
            drop(self.shell.kill().and_then(|()| self.shell.wait()));
        }
    }
}
