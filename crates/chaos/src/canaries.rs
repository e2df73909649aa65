//! Whether a worker holds a lease of the right kind at the right moment is chance. So around each
//! fault, *canaries* fill new semaphores with a lease of each kind, and a *contender* keeps asking
//! for those semaphores. If a server forgets a canary's lease, the contender gets in, and the
//! checker finds the two in the history together.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use testbed::{TIMEOUT, wait_for};

use crate::client::{Client, SHORT_TIMEOUT};
use crate::context::Context;
use crate::history::{Grant, Group, Semaphore, Ttl, sleep_ms};
use crate::request::{Outcome, Part, Request};

const ROUND_MS: i64 = 300;

/// How a canary keeps the contender out. Each kind depends on the server remembering a different
/// part of the lease.
#[derive(Clone, Copy, PartialEq)]
pub enum CanaryKind {
    Mutex,
    /// All three permits.
    Weight,
    /// One permit of three, and all once it has grown. The contender keeps away until then.
    Growth,
    /// Two slots of three. The contender gets in, but must get the other.
    Slots,
    /// One permit of two, which is all that its group may have. It must come first in its call.
    Group,
}

pub struct Canaries<'a> {
    context: &'a Context,
    /// Their semaphores' names start with this, and so share its slot.
    prefix: &'a str,
    /// What the contender asks for.
    contested: Mutex<Vec<Request>>,
    must_grow: AtomicBool,
}

impl<'a> Canaries<'a> {
    pub fn new(context: &'a Context, prefix: &'a str) -> Self {
        Self { context, prefix, contested: Mutex::default(), must_grow: AtomicBool::new(false) }
    }

    /// Asks once, in one call, for a new semaphore of each kind.
    pub fn try_take<const N: usize>(&self, kinds: [CanaryKind; N], ttl: Ttl) -> Option<[Grant; N]> {
        let request = Request {
            parts: kinds.map(|kind| self.new_part(kind)).into(),
            owner: self.context.unique("canary"),
            ttl: ttl.min(self.context.owners().longest_allowed),
            group: (kinds[0] == CanaryKind::Group).then_some(Group { id: 0, limit: 1 }),
            is_window: false,
            options: String::new(),
        };
        let Outcome::Granted(grants) = Client::new(self.context, TIMEOUT).acquire(&request) else {
            return None;
        };
        let complete = grants.iter().zip(kinds).filter(|&(_, kind)| kind != CanaryKind::Growth);
        complete.for_each(|(grant, _)| self.contest(grant));
        grants.try_into().ok()
    }

    pub fn take<const N: usize>(&self, kinds: [CanaryKind; N], ttl: Ttl) -> [Grant; N] {
        wait_for("a canary gets in", || self.try_take(kinds, ttl))
    }

    fn new_part(&self, kind: CanaryKind) -> Part {
        let (permits, limit) = match kind {
            CanaryKind::Mutex => (1, 1),
            CanaryKind::Weight => (3, 3),
            CanaryKind::Growth => (1, 3),
            CanaryKind::Slots => (2, 3),
            CanaryKind::Group => (1, 2),
        };
        let name = format!("{}:{}", self.prefix, self.context.unique("canary"));
        let semaphore = Arc::new(Semaphore { name, limit });
        Part { semaphore, permits, wants_slots: kind == CanaryKind::Slots }
    }

    pub fn contest(&self, canary: &Grant) {
        let semaphore = Arc::clone(&canary.semaphore);
        self.contested.lock().unwrap().push(Request {
            parts: vec![Part { semaphore, permits: 1, wants_slots: !canary.slots.is_empty() }],
            owner: String::new(),
            ttl: Ttl::Ms(100),
            group: canary.group,
            is_window: false,
            options: String::new(),
        });
    }

    /// Asks once for the rest of the permits.
    pub fn grow(&self, client: &mut Client, canary: &mut Grant) {
        client.resize(canary, canary.semaphore.limit);
        self.contest(canary);
    }

    /// Makes the refreshed canary that can grow do so at its next refresh.
    pub fn request_growth(&self) {
        self.must_grow.store(true, Ordering::Relaxed);
    }

    /// Refreshes the canary until `stop`, and stays with the same server until that sends it away.
    pub fn keep_alive(&self, mut canary: Grant, stop: &AtomicBool) -> Grant {
        let (mut client, ttl) = (Client::new(self.context, TIMEOUT), canary.ttl);
        let can_grow = canary.permits < canary.semaphore.limit;
        while !stop.load(Ordering::Relaxed) {
            client.refresh(&mut canary, ttl);
            if can_grow && self.must_grow.swap(false, Ordering::Relaxed) {
                self.grow(&mut client, &mut canary);
            }
            sleep_ms(ROUND_MS);
        }
        canary
    }

    pub fn run_contender(&self, stop: &AtomicBool) {
        while !stop.load(Ordering::Relaxed) {
            self.challenge();
            sleep_ms(ROUND_MS);
        }
    }

    /// Asks for each semaphore, on whichever side of a partition. Gives whether all were answered.
    pub fn challenge(&self) -> bool {
        let mut contender = Client::new(self.context, SHORT_TIMEOUT);
        let contested = self.contested.lock().unwrap().clone();
        contested.into_iter().all(|request| {
            match contender.acquire(&Request { owner: self.context.unique("contender"), ..request })
            {
                Outcome::Granted(grants) => {
                    sleep_ms(1);
                    contender.stop_holding(grants);
                    true
                }
                Outcome::Busy => true,
                Outcome::Failed => false,
            }
        })
    }
}
