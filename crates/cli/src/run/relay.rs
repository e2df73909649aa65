//! Sees that the command gets each signal once, however many of us it was sent to.

use std::collections::VecDeque;
use std::future::pending;
use std::time::Duration;

use nix::sys::signal::Signal::{self, SIGCONT, SIGHUP, SIGTERM};
use nix::sys::signal::kill;
use nix::unistd::{Pid, getpgid, getpgrp};
use tokio::time::{Instant, sleep_until, timeout};

use super::descendants;
use super::heritage::Heritage;
use super::signals::{ENDING, FORWARDED};
use super::witness::Witness;

/// How long a sender may take to go through all the processes that it signals.
const ROUND: Duration = Duration::from_millis(200);

pub struct Relay {
    /// Without one, as in an image that has no shell, every signal is forwarded.
    witness: Option<Witness>,
    callers_group: Pid,
    rounds: VecDeque<Round>,
    was_told_to_end: bool,
    sigterms_reach: Reach,
}

/// The copies of one signal that came close together.
struct Round {
    signal: Signal,
    ends: Instant,
    hit_front: bool,
    hit_keeper: bool,
    hit_witness: bool,
}

/// Which of our descendants the sender has signalled itself.
#[derive(Clone, Copy)]
pub enum Reach {
    None,
    Group(Pid),
    All,
}

impl Reach {
    pub fn covers(self, process: Pid) -> bool {
        match self {
            Self::None => false,
            Self::Group(group) => getpgid(Some(process)) == Ok(group),
            Self::All => true,
        }
    }
}

/// What the signals of the whole run mean for the command's descendants.
pub struct Aftermath {
    pub was_told_to_end: bool,
    pub sigterms_reach: Reach,
}

impl Relay {
    /// Call it while this process is still in the caller's group.
    pub fn start() -> Self {
        Self {
            witness: Witness::start(&FORWARDED).ok(),
            callers_group: getpgrp(),
            rounds: VecDeque::new(),
            was_told_to_end: false,
            sigterms_reach: Reach::None,
        }
    }

    pub fn received(&mut self, signal: Signal, is_from_front: bool) {
        let round = self.round_of(signal);
        *if is_from_front { &mut round.hit_front } else { &mut round.hit_keeper } = true;
    }

    /// Forwards what is due. Dropping the future loses nothing.
    pub async fn serve(&mut self, command: Pid) -> ! {
        loop {
            let due = self.rounds.front().map(|round| round.ends);
            tokio::select! {
                biased;
                signal = or_never(self.witness.as_mut().map(Witness::next)) => {
                    self.round_of(signal).hit_witness = true;
                }
                () = or_never(due.map(sleep_until)) => {
                    let round = self.rounds.pop_front().expect("it was due");
                    self.forward(&round, command);
                }
            }
        }
    }

    /// For when the command has ended, perhaps of a signal that we have yet to hear of.
    pub async fn finish(mut self) -> Aftermath {
        if let Some(mut witness) = self.witness.take() {
            while let Ok(Some(signal)) = timeout(ROUND, witness.next_on_leaving()).await {
                self.round_of(signal).hit_witness = true;
            }
        }
        while let Some(round) = self.rounds.pop_front() {
            self.close(&round);
        }
        Aftermath { was_told_to_end: self.was_told_to_end, sigterms_reach: self.sigterms_reach }
    }

    fn forward(&mut self, round: &Round, command: Pid) {
        let reach = self.close(round);
        if round.hit_front || round.hit_keeper {
            if !reach.covers(command) {
                kill(command, round.signal).ok();
            }
            if ENDING.contains(&round.signal) {
                // A stopped job would never act on it, and would keep its lease for ever.
                descendants::signal_all(SIGCONT, |_| true);
            }
        }
    }

    fn close(&mut self, round: &Round) -> Reach {
        let Round { signal, hit_front, hit_keeper, hit_witness, .. } = *round;
        let reach = match (hit_witness, hit_keeper) {
            (false, _) => Reach::None,
            (true, false) => Reach::Group(self.callers_group),
            (true, true) => Reach::All,
        };
        // Only the witness hears of Ctrl-C, which an interactive command may well outlive.
        let is_an_order = hit_front || hit_keeper || matches!(signal, SIGHUP | SIGTERM);
        self.was_told_to_end |=
            is_an_order && ENDING.contains(&signal) && !Heritage::callers().ignores(signal);
        if signal == SIGTERM {
            self.sigterms_reach = reach;
        }
        reach
    }

    fn round_of(&mut self, signal: Signal) -> &mut Round {
        let open = self.rounds.iter().position(|round| round.signal == signal);
        let place = open.unwrap_or_else(|| {
            let (ends, [hit_front, hit_keeper, hit_witness]) = (Instant::now() + ROUND, [false; 3]);
            self.rounds.push_back(Round { signal, ends, hit_front, hit_keeper, hit_witness });
            self.rounds.len() - 1
        });
        &mut self.rounds[place]
    }
}

async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
