//! Decides when answered calls are unblocked.
//!
//! Never inside the command that answered them, for two reasons. The server frees a client whose
//! connection has closed only at the very end of the turn, and a grant that was sent to it before
//! then could not be reclaimed. And on Redis 7.0, `CLIENT UNBLOCK ... ERROR` later in the same turn
//! would send a second reply.

use std::mem;

use redis_semaphore_core::Ticket;

use crate::server::wake_event_loop;

#[derive(Default)]
pub struct Outbox {
    this_turn: Vec<Ticket>,
    last_turn: Vec<Ticket>,
    /// The end of this turn is known to be still ahead.
    turn_is_open: bool,
    /// A call that was unblocked at the end of the last turn.
    sample: Option<Ticket>,
    /// Some servers send the reply a turn after the unblocking, which is all the delay we need.
    server_defers: bool,
    is_valkey: bool,
}

impl Outbox {
    pub fn new(is_valkey: bool) -> Self {
        Self { server_defers: is_valkey, is_valkey, ..Self::default() }
    }

    /// Whether a reply that our unblocking brought about can still be lost with its client.
    pub fn server_holds_replies(&self) -> bool {
        self.is_valkey
    }

    pub fn post(&mut self, ticket: Ticket) {
        self.this_turn.push(ticket);
        if !self.turn_is_open {
            wake_event_loop();
        }
    }

    pub fn begin_turn(&mut self, is_unanswered: impl FnOnce(Ticket) -> bool) {
        self.turn_is_open = true;
        self.server_defers |= self.sample.take().is_some_and(is_unanswered);
    }

    /// The calls to unblock now.
    pub fn end_turn(&mut self) -> Vec<Ticket> {
        self.turn_is_open = false;
        let mut due = mem::take(&mut self.last_turn);
        if self.server_defers {
            due.append(&mut self.this_turn);
        } else if !self.this_turn.is_empty() {
            self.last_turn = mem::take(&mut self.this_turn);
            wake_event_loop();
        }
        self.sample = due.first().copied();
        due
    }

    /// No call is left, and the event loop's turns are no longer followed.
    pub fn close(&mut self) {
        *self = Self { server_defers: self.server_defers, ..Self::new(self.is_valkey) };
    }
}
