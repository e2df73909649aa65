//! Which server a name's commands go to, and when to ask again.

use std::mem::take;
use std::sync::Arc;
use std::time::Instant;

use super::timers::Timer;
use super::timing::{LAYOUT_CHECK, LOOKUP_WAIT};
use super::{Action, Answer, ClaimId, Failure, Rules, ServerId, TaskId, Ticket};
use crate::error::{Error, Result};
use crate::layout::Layout;

#[derive(Default)]
pub struct Routing {
    layout: Option<Arc<Layout>>,
    /// A call has failed since the last lookup.
    may_be_stale: bool,
    /// The URL has led to a working set-up. Until then a failure is most likely a mistake, and is reported at once.
    pub is_established: bool,
    lookup_began: Option<Instant>,
    is_looking_up: bool,
    /// What waits for that lookup.
    parked_claims: Vec<ClaimId>,
    parked_tasks: Vec<TaskId>,
    askers: Vec<Ticket>,
}

impl Routing {
    pub fn is_fixed(&self) -> bool {
        self.layout.as_ref().is_some_and(|layout| layout.is_fixed())
    }

    /// Whether another server than the one that has just failed may be the primary.
    pub fn may_move(&self) -> bool {
        self.layout.as_ref().is_some_and(|layout| !layout.is_fixed())
    }

    pub fn note_failure(&mut self, error: &Error) {
        self.may_be_stale |= error.is_transient();
    }

    pub fn park_claim(&mut self, claim: ClaimId) {
        self.parked_claims.push(claim);
    }

    pub fn park_task(&mut self, task: TaskId) {
        self.parked_tasks.push(task);
    }
}

impl Rules {
    /// Asks who the primaries are just now.
    pub fn ask_for_layout(&mut self) -> Ticket {
        let ticket = self.next_ticket();
        match self.routing.layout.clone().filter(|layout| layout.is_fixed()) {
            Some(layout) => self.answer(ticket, Ok(Answer::Layout(layout))),
            None => {
                self.routing.askers.push(ticket);
                self.look_up();
            }
        }
        ticket
    }

    pub fn on_layout(&mut self, outcome: Result<Layout>) {
        self.routing.is_looking_up = false;
        let outcome = outcome.map(Arc::new);
        match &outcome {
            Ok(layout) => self.adopt(layout),
            // A server that is full or busy has still shown that the URL is right.
            Err(error @ Error::Server { .. }) => {
                self.routing.is_established |= error.is_transient()
            }
            Err(_) => {}
        }
        for ticket in take(&mut self.routing.askers) {
            self.answer(ticket, outcome.clone().map(Answer::Layout));
        }
        let failure = outcome.err().filter(|_| self.routing.layout.is_none());
        self.release_parked(failure.map(Failure::unsent));
    }

    fn adopt(&mut self, layout: &Arc<Layout>) {
        self.routing.may_be_stale = false;
        self.routing.is_established |=
            !matches!(**layout, Layout::Standalone { is_replica: true, .. });
        let Some(earlier) = self.routing.layout.replace(Arc::clone(layout)) else { return };
        // A primary that is frozen or cut off can't say that it has been replaced. One that has only given
        // some slots away tells their waiters itself.
        let primaries = layout.primaries();
        for address in earlier.primaries().into_iter().filter(|it| !primaries.contains(it)) {
            let server = self.server_at(address, false);
            self.close_all(server, Error::unreachable(address, "it is no longer the primary"));
        }
        self.routing.may_be_stale = false;
    }

    /// Lets all go on that waited for the lookup, or fails it.
    pub(super) fn release_parked(&mut self, failure: Option<Failure>) {
        self.timers.clear(Timer::Lookup);
        let (claims, tasks) =
            (take(&mut self.routing.parked_claims), take(&mut self.routing.parked_tasks));
        for task in tasks {
            match &failure {
                Some(failure) => self.on_task_failure(task, failure.clone()),
                None => self.attempt_task(task),
            }
        }
        self.resume_waits(claims, failure);
    }

    /// Whether a call must be parked until a lookup is over, which this starts if one is due.
    pub(super) fn must_await_layout(&mut self) -> bool {
        let age = self.routing.lookup_began.map(|began| self.now - began).unwrap_or_default();
        let is_due = match self.routing.layout.as_deref() {
            None => true,
            Some(Layout::Standalone { .. }) => return false,
            Some(_) if self.routing.may_be_stale => age > LOOKUP_WAIT,
            // After SENTINEL FAILOVER the old primary goes on serving for many seconds.
            Some(Layout::Sentinel { .. }) => age > LAYOUT_CHECK,
            Some(Layout::Cluster { .. }) => false,
        };
        if is_due && self.look_up() && self.routing.layout.is_some() {
            self.timers.set(Timer::Lookup, self.now + LOOKUP_WAIT);
        }
        self.routing.layout.is_none() || self.timers.is_set(Timer::Lookup)
    }

    /// Only for a call that needn't [await the layout](Self::must_await_layout).
    pub(super) fn primary_of(&mut self, name: &[u8]) -> Result<ServerId> {
        let layout = Arc::clone(self.routing.layout.as_ref().expect("the layout is known"));
        if !layout.is_fixed() {
            self.timers.set_no_later_than(Timer::Watch, self.now + LAYOUT_CHECK);
        }
        let address = layout.primary_of(name);
        let address = address
            .ok_or_else(|| Error::server("CLUSTERDOWN", "no node serves this name's slot"))?;
        Ok(self.server_at(address, false))
    }

    /// Looks the primaries up again and again, for as long as anything waits for one of them.
    pub(super) fn watch_layout(&mut self) {
        if self.tasks.values().any(|task| task.is_for_a_claim())
            || self.claims.values().any(|claim| claim.waits())
        {
            self.look_up();
            self.timers.set(Timer::Watch, self.now + LAYOUT_CHECK);
        }
    }

    /// Says whether it started one. All callers share one that is under way.
    fn look_up(&mut self) -> bool {
        if self.routing.is_looking_up {
            return false;
        }
        self.routing.is_looking_up = true;
        self.routing.lookup_began = Some(self.now);
        self.actions.push_back(Action::LookUp(self.routing.layout.clone()));
        true
    }

    /// Whether a call that began at this time may be retried at all.
    pub fn trusts_the_url(&self, began: Instant) -> bool {
        self.routing.is_established || self.now - began < self.timeouts.first_contact
    }
}
