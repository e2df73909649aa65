//! Whether an ordinary client holds a lease of the right kind at the right moment is chance. So
//! around each fault, *witnesses* fill new semaphores with a lease of each kind, and a *rival* keeps
//! asking for them. Both are in the history like any client.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use testbed::{PATIENCE, wait_for};

use crate::client::{Client, IMPATIENT};
use crate::history::{Grant, Group, Semaphore, Term, sleep_ms};
use crate::request::{Outcome, Part, Request};
use crate::stage::Stage;

const ROUND_MS: i64 = 300;

/// How a witness shuts the rival out. Each takes another part of the lease to be remembered.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    Mutex,
    /// All three permits.
    Weight,
    /// One permit of three, and all once it has grown. The rival keeps away until then.
    Growth,
    /// Two slots of three. The rival gets in, but must get the other.
    Slots,
    /// One permit of two, which is all that its group may have. It must be the first claim.
    Group,
}

pub struct Witnesses<'a> {
    stage: &'a Stage,
    /// Their semaphores' names start with this, and so share its slot.
    prefix: &'a str,
    /// What the rival asks for.
    contested: Mutex<Vec<Request>>,
    must_grow: AtomicBool,
}

impl<'a> Witnesses<'a> {
    pub fn new(stage: &'a Stage, prefix: &'a str) -> Self {
        Self { stage, prefix, contested: Mutex::default(), must_grow: AtomicBool::new(false) }
    }

    /// Asks once, in one call, for a new semaphore for each claim.
    pub fn try_take<const N: usize>(&self, claims: [Claim; N], term: Term) -> Option<[Grant; N]> {
        let request = Request {
            parts: claims.map(|claim| self.new_part(claim)).into(),
            owner: self.stage.unique("witness"),
            term: term.min(self.stage.owners().longest_allowed),
            group: (claims[0] == Claim::Group).then_some(Group { id: 0, limit: 1 }),
            options: String::new(),
        };
        let Outcome::Granted(grants) = Client::new(self.stage, PATIENCE).acquire(&request) else {
            return None;
        };
        let complete = grants.iter().zip(claims).filter(|&(_, claim)| claim != Claim::Growth);
        complete.for_each(|(grant, _)| self.contest(grant));
        grants.try_into().ok()
    }

    pub fn take<const N: usize>(&self, claims: [Claim; N], term: Term) -> [Grant; N] {
        wait_for("a witness gets in", || self.try_take(claims, term))
    }

    fn new_part(&self, claim: Claim) -> Part {
        let (permits, limit) = match claim {
            Claim::Mutex => (1, 1),
            Claim::Weight => (3, 3),
            Claim::Growth => (1, 3),
            Claim::Slots => (2, 3),
            Claim::Group => (1, 2),
        };
        let name = format!("{}:{}", self.prefix, self.stage.unique("witness"));
        let semaphore = Arc::new(Semaphore { name, limit });
        Part { semaphore, permits, wants_slots: claim == Claim::Slots }
    }

    pub fn contest(&self, witness: &Grant) {
        let semaphore = Arc::clone(&witness.semaphore);
        self.contested.lock().unwrap().push(Request {
            parts: vec![Part { semaphore, permits: 1, wants_slots: !witness.slots.is_empty() }],
            owner: String::new(),
            term: Term::Ms(100),
            group: witness.group,
            options: String::new(),
        });
    }

    /// Asks once for the rest of the permits.
    pub fn grow(&self, client: &mut Client, witness: &mut Grant) {
        client.resize(witness, witness.semaphore.limit);
        self.contest(witness);
    }

    /// Has the kept witness that can grow do so at its next refresh.
    pub fn order_growth(&self) {
        self.must_grow.store(true, Ordering::Relaxed);
    }

    /// Refreshes at the same server for as long as that will have it.
    pub fn keep(&self, mut witness: Grant, stop: &AtomicBool) -> Grant {
        let (mut client, term) = (Client::new(self.stage, PATIENCE), witness.term);
        let can_grow = witness.permits < witness.semaphore.limit;
        while !stop.load(Ordering::Relaxed) {
            client.refresh(&mut witness, term);
            if can_grow && self.must_grow.swap(false, Ordering::Relaxed) {
                self.grow(&mut client, &mut witness);
            }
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
                Outcome::Granted(grants) => {
                    sleep_ms(1);
                    rival.stop_believing(grants);
                    true
                }
                Outcome::Busy => true,
                Outcome::Failed => false,
            }
        })
    }
}
