//! Decides when answered calls are unblocked.
//!
//! Never inside the command that answered them, for two reasons. The server frees a client whose
//! connection has closed only at the very end of the turn, and a grant that was sent to it before
//! then could not be reclaimed. And on Redis 7.0, `CLIENT UNBLOCK ... ERROR` later in the same turn
//! would send a second reply.

use std::collections::VecDeque;

use crate::Ticket;

/// Each reply costs the server a system call.
const PER_TURN: usize = 64;

#[derive(Default)]
pub(super) struct Outbox {
    tickets: VecDeque<Ticket>,
    /// How many of them were posted before this turn.
    ripe: usize,
    /// A call that was unblocked at the end of the last turn.
    sample: Option<Ticket>,
    /// Some servers send the reply a turn after the unblocking, which is all the delay we need.
    pub server_defers: bool,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.tickets.is_empty()
    }

    pub fn post(&mut self, ticket: Ticket) {
        self.tickets.push_back(ticket);
    }

    pub fn begin_turn(&mut self, is_unanswered: impl FnOnce(Ticket) -> bool) {
        self.server_defers |= self.sample.take().is_some_and(is_unanswered);
    }

    /// The calls to unblock now.
    pub fn end_turn(&mut self) -> Vec<Ticket> {
        let ready = if self.server_defers { self.tickets.len() } else { self.ripe };
        let due: Vec<_> = self.tickets.drain(..ready.min(PER_TURN)).collect();
        (self.ripe, self.sample) = (self.tickets.len(), due.first().copied());
        due
    }

    /// No call is left, and the event loop's turns are no longer followed.
    pub fn close(&mut self) {
        *self = Self { server_defers: self.server_defers, ..Self::default() };
    }
}
