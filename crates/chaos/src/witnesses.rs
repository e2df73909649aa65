//! Whether an ordinary client holds a lease of the right kind at the right moment is chance. So
//! around each fault, *witnesses* fill new semaphores with a lease of each kind, and a *rival* keeps
//! asking for them. Both are in the history like any client.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use testbed::{PATIENCE, wait_for};

use crate::client::{Client, IMPATIENT, Outcome, Request};
use crate::history::{Grant, Semaphore, Term, sleep_ms};
use crate::stage::Stage;

const ROUND_MS: i64 = 300;

/// How a witness shuts the rival out. Each takes another part of the lease to be remembered.
#[derive(Clone, Copy)]
pub enum Claim {
    Mutex,
    /// All three permits.
    Weight,
    /// Slot 0 of two. The rival gets in, but must get the other.
    Slot,
}

pub struct Witnesses<'a> {
    stage: &'a Stage,
    /// Their semaphores' names start with this, and so share its slot.
    prefix: &'a str,
    /// What the rival asks for.
    contested: Mutex<Vec<Request>>,
}

impl<'a> Witnesses<'a> {
    pub fn new(stage: &'a Stage, prefix: &'a str) -> Self {
        Self { stage, prefix, contested: Mutex::default() }
    }

    /// Asks once, for a new semaphore.
    pub fn try_take(&self, claim: Claim, term: Term) -> Option<Grant> {
        let (limit, permits, options) = match claim {
            Claim::Mutex => (1, 1, ""),
            Claim::Weight => (3, 3, ""),
            Claim::Slot => (2, 1, "SLOT"),
        };
        let owner = self.stage.unique("witness");
        let semaphore = Arc::new(Semaphore { name: format!("{}:{owner}", self.prefix), limit });
        let term = term.min(self.stage.owners().longest_allowed);
        let request = Request { semaphore, owner, permits, term, options: options.into() };
        let grant = Client::new(self.stage, PATIENCE).acquire(&request).granted()?;
        self.contest(&grant);
        Some(grant)
    }

    pub fn take(&self, claim: Claim, term: Term) -> Grant {
        wait_for("a witness gets in", || self.try_take(claim, term))
    }

    pub fn contest(&self, witness: &Grant) {
        self.contested.lock().unwrap().push(Request {
            semaphore: Arc::clone(&witness.semaphore),
            owner: String::new(),
            permits: 1,
            term: Term::Ms(100),
            options: witness.slot.map_or("", |_| "SLOT").into(),
        });
    }

    /// Refreshes at the same server for as long as that will have it.
    pub fn keep(&self, mut witness: Grant, stop: &AtomicBool) -> Grant {
        let (mut client, term) = (Client::new(self.stage, PATIENCE), witness.term);
        while !stop.load(Ordering::Relaxed) {
            client.refresh(&mut witness, term);
            sleep_ms(ROUND_MS);
        }
        witness
    }

    pub fn run_rival(&self, stop: &AtomicBool) {
        while !stop.load(Ordering::Relaxed) {
            self.challenge();
            sleep_ms(ROUND_MS);
        }
    }

    /// Asks for each semaphore, on whichever side of a partition. Gives whether all were answered.
    pub fn challenge(&self) -> bool {
        let mut rival = Client::new(self.stage, IMPATIENT);
        let contested = self.contested.lock().unwrap().clone();
        contested.into_iter().all(|request| {
            match rival.acquire(&Request { owner: self.stage.unique("rival"), ..request }) {
                Outcome::Granted(grant) => {
                    sleep_ms(1);
                    rival.stop_believing(grant);
                    true
                }
                Outcome::Busy => true,
                Outcome::Failed => false,
            }
        })
    }
}
