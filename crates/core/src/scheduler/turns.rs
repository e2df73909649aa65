//! Connections, and the turns of the event loop.

use super::{Letter, Reply, Scheduler};
use crate::{Now, Recipient, Ticket};

impl Scheduler {
    /// For a server that is known to send a reply only a turn after its client was unblocked.
    pub fn trust_server_to_defer(&mut self) {
        self.books.delivery.outbox.server_defers = true;
    }

    /// Whether it needs to hear of each turn.
    pub fn follows_turns(&self) -> bool {
        self.books.delivery.has_parked() || self.latest_held_us().is_some()
    }

    /// Whether the event loop must not sleep before it has ended another turn.
    pub fn needs_turn(&self) -> bool {
        !self.books.delivery.outbox.is_empty()
    }

    pub fn begin_turn(&mut self) {
        let mut outbox = std::mem::take(&mut self.books.delivery.outbox);
        outbox.begin_turn(|ticket| self.books.delivery.is_parked(ticket));
        self.books.delivery.outbox = outbox;
    }

    /// The calls to unblock now. A call may come twice, or be over already.
    pub fn end_turn(&mut self) -> Vec<Ticket> {
        self.books.delivery.outbox.end_turn()
    }

    /// The reply to a client that is being unblocked, by us or by `CLIENT UNBLOCK`.
    pub fn reply(&mut self, ticket: Ticket, now: Now) -> Option<Reply> {
        let (reply, was_cut_short) =
            self.books.delivery.reply(ticket, &mut self.books.lines, now)?;
        self.books.counters.timed_out += i64::from(was_cut_short);
        Some(reply)
    }

    /// For a server that can still drop a written reply with its client.
    pub fn keep_until_sent(&mut self, ticket: Ticket, letter: Letter) {
        self.books.delivery.keep_until_sent(ticket, letter);
    }

    /// For a letter that was given out, and then did not reach a caller that can use it.
    pub fn take_back(&mut self, letter: &Letter, now: Now) {
        self.books.lines.take_back(letter, now);
    }

    /// The server is done with a parked call. `client_left` also covers one that it failed itself.
    pub fn call_ended(&mut self, ticket: Ticket, client_left: bool, now: Now) {
        self.books.delivery.forget(ticket, client_left, &mut self.books.lines, now);
        if !self.books.delivery.has_parked() {
            self.books.delivery.outbox.close();
        }
    }

    pub fn connection_closed(&mut self, connection: u64) {
        let inbox = self.books.delivery.inboxes.close_with(connection);
        for recipient in inbox.into_iter().chain([Recipient::connection(connection)]) {
            self.books.roster.close(recipient);
        }
    }
}
