//! The way of an answer to its caller. Every call gets one, and a grant that can't arrive is taken back.
//!
//! A wait is *queued* until an operation, its timeout or its caller ends it. If the answer vouches for
//! a long lease it is then *held* until that is safe. Last it is *posted*: to an inbox, or to a parked
//! call, which the [`Outbox`] has unblocked at the end of a turn.

use std::collections::{BTreeMap, BTreeSet, LinkedList};
use std::sync::Arc;

use super::inboxes::{Inboxes, Leftover};
use super::lines::Lines;
use super::outbox::Outbox;
use super::{Letter, News};
use crate::{Error, Name, Now, Recipient, Ticket, Waiter};

/// How long an answer is held before its call fails. A replica's death takes about 2 s to settle.
const HOLD_US: i64 = 3_000_000;

/// A blocked client.
enum Parked {
    Queued(Arc<Waiter>),
    /// With the reply that it gets if the server cuts it short.
    Held(Letter),
    Answered(Letter),
    /// The reply is written, but the server drops it if the client goes within this turn.
    Written(Letter),
    Listening {
        inbox: Recipient,
        most: usize,
        times_out_at_us: i64,
    },
}

/// What to reply to a client that is being unblocked.
#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Letter(Letter),
    Events(Vec<Letter>),
}

struct Held {
    since_us: i64,
    ticket: Ticket,
    recipient: Recipient,
    letter: Letter,
}

#[derive(Default)]
pub(super) struct Delivery {
    pub inboxes: Inboxes,
    pub outbox: Outbox,
    parked: BTreeMap<Ticket, Parked>,
    /// We time calls out ourselves: the server would be up to `1/hz` late, and its timeout could
    /// deliver a grant that `WAIT` then doesn't cover.
    timeouts: BTreeMap<(i64, Ticket), Arc<Waiter>>,
    listener_timeouts: BTreeSet<(i64, Ticket)>,
    /// Oldest first.
    held: LinkedList<Held>,
    /// What was written before this time is safe.
    pub confirmed_us: i64,
    /// The waits that are in a queue, or were dismissed from one and have yet to be told.
    pub queued: usize,
}

impl Delivery {
    pub fn waits(&self) -> usize {
        self.queued + self.held.len()
    }

    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    pub fn is_parked(&self, ticket: Ticket) -> bool {
        self.parked.contains_key(&ticket)
    }

    pub fn latest_held_us(&self) -> Option<i64> {
        self.held.back().map(|held| held.since_us)
    }

    pub fn next_us(&self) -> Option<i64> {
        let held = self.held.front().map(|held| match held.since_us < self.confirmed_us {
            true => 0,
            false => self.gives_up_at_us(held.since_us),
        });
        let timeouts = [self.timeouts.keys().next(), self.listener_timeouts.first()];
        let timeouts = timeouts.into_iter().flatten().map(|&(at_us, _)| at_us);
        timeouts.chain(held).chain(self.inboxes.has_leftovers().then_some(0)).min()
    }

    /// A stall of our own is no failure of the disk or the replicas.
    fn gives_up_at_us(&self, held_since_us: i64) -> i64 {
        held_since_us.max(self.inboxes.served_since_us) + HOLD_US
    }

    pub fn enqueue(&mut self, waiter: Arc<Waiter>) {
        let (call, shared) = (&waiter.call, || Arc::clone(&waiter));
        self.queued += 1;
        if call.times_out_at_us < i64::MAX {
            self.timeouts.insert((call.times_out_at_us, call.ticket), shared());
        }
        match self.inboxes.get_mut(call.recipient) {
            Some(inbox) => _ = inbox.waits.insert(call.ticket, shared()),
            None => _ = self.parked.insert(call.ticket, Parked::Queued(shared())),
        }
    }

    /// For a wait that has left its queue. One of the next two calls follows, unless its caller is gone.
    pub fn dequeue(&mut self, waiter: &Waiter) {
        let call = &waiter.call;
        self.queued -= 1;
        self.timeouts.remove(&(call.times_out_at_us, call.ticket));
        if let Some(inbox) = self.inboxes.get_mut(call.recipient) {
            inbox.waits.remove(&call.ticket);
        }
    }

    /// Holds the answer to a call that is parked, or is about to be if `is_new`.
    pub fn hold(
        &mut self,
        ticket: Ticket,
        recipient: Recipient,
        letter: Letter,
        is_new: bool,
        now: Now,
    ) {
        if !recipient.is_inbox() && (is_new || self.is_parked(ticket)) {
            let cut_short = if letter.has_grants() { Ok(None) } else { Err(Error::Unconfirmed) };
            let reply = Letter { news: News::Answer(cut_short), ..letter.clone() };
            self.parked.insert(ticket, Parked::Held(reply));
        }
        self.held.push_back(Held { since_us: now.steady_us, ticket, recipient, letter });
    }

    pub fn post(
        &mut self,
        ticket: Ticket,
        recipient: Recipient,
        letter: Letter,
        lines: &mut Lines,
        now: Now,
    ) {
        if recipient.is_inbox() {
            return self.post_event(recipient, letter, lines, now);
        }
        match self.parked.get_mut(&ticket) {
            Some(call) => {
                *call = Parked::Answered(letter);
                self.outbox.post(ticket);
            }
            None => lines.take_back(&letter, now),
        }
    }

    /// Tells an inbox what became of a lease, but not before the grant, which may still be held.
    pub fn notify(&mut self, inbox: Recipient, letter: Letter, lines: &mut Lines, now: Now) {
        match self.held.back().map(|last| (last.since_us, last.ticket)) {
            Some((since_us, ticket)) => {
                self.held.push_back(Held { since_us, ticket, recipient: inbox, letter })
            }
            None => self.post_event(inbox, letter, lines, now),
        }
    }

    fn post_event(&mut self, inbox: Recipient, letter: Letter, lines: &mut Lines, now: Now) {
        match self.inboxes.post(inbox, letter, now) {
            Ok(listener) => listener.into_iter().for_each(|ticket| self.outbox.post(ticket)),
            Err(letter) => lines.take_back(&letter, now),
        }
    }

    /// Ends a wait that has left its queue without a grant.
    pub fn turn_away(
        &mut self,
        waiter: &Waiter,
        error: Option<Error>,
        lines: &mut Lines,
        now: Now,
    ) {
        let call = &waiter.call;
        self.dequeue(waiter);
        let news = News::Answer(error.map_or(Ok(None), Err));
        self.post(
            call.ticket,
            call.recipient,
            Letter::new(waiter.first_name(), &waiter.owner, news),
            lines,
            now,
        );
    }

    /// Takes a wait out of its queue for a caller that needs no answer any more.
    fn cancel(&mut self, waiter: &Waiter, lines: &mut Lines, now: Now) {
        if lines.leave(waiter, now) {
            self.dequeue(waiter);
        }
    }

    /// Sees to the first wait whose time is up. Says whether it was still queued, if there was one.
    pub fn time_out_one(&mut self, lines: &mut Lines, now: Now) -> Option<bool> {
        if let Some(&(_, ticket)) =
            self.listener_timeouts.first().filter(|due| due.0 <= now.steady_us)
        {
            self.listener_timeouts.pop_first();
            self.outbox.post(ticket);
            return Some(false);
        }
        let waiter =
            self.timeouts.first_entry().filter(|due| due.key().0 <= now.steady_us)?.remove();
        let was_queued = lines.leave(&waiter, now);
        if was_queued {
            self.turn_away(&waiter, None, lines, now);
        }
        Some(was_queued)
    }

    /// Undoes one thing that a closed inbox left, and says whether there was any.
    pub fn undo_one(&mut self, lines: &mut Lines, now: Now) -> bool {
        match self.inboxes.next_leftover() {
            Some(Leftover::Wait(waiter)) => self.cancel(&waiter, lines, now),
            Some(Leftover::Event(letter)) => lines.take_back(&letter, now),
            None => return false,
        }
        true
    }

    /// Posts the oldest held answer if it is safe, or fails its call if it is too late for that.
    pub fn release_one(&mut self, lines: &mut Lines, now: Now) -> bool {
        let Some(since_us) = self.held.front().map(|held| held.since_us) else { return false };
        let is_safe = since_us < self.confirmed_us;
        let is_due = is_safe || now.steady_us >= self.gives_up_at_us(since_us);
        let Some(mut held) = is_due.then(|| self.held.pop_front()).flatten() else { return false };
        if !is_safe {
            lines.take_back(&held.letter, now);
            held.letter.fail(Error::Unconfirmed);
        }
        self.post(held.ticket, held.recipient, held.letter, lines, now);
        true
    }

    /// No proof can come any more for what is held. Listeners must find the new primary, and not every
    /// server tells them.
    pub fn stand_down(&mut self, now: Now) {
        self.held.iter_mut().for_each(|held| held.letter.fail(Error::Demoted));
        for (&ticket, call) in &mut self.parked {
            if let Parked::Listening { inbox, times_out_at_us, .. } = *call {
                self.listener_timeouts.remove(&(times_out_at_us, ticket));
                self.inboxes.fetch(inbox, 0, now);
                *call = Parked::Answered(Letter::new(
                    &Name::new(0, b""),
                    b"",
                    News::Answer(Err(Error::Demoted)),
                ));
                self.outbox.post(ticket);
            }
        }
    }

    pub fn listen(&mut self, ticket: Ticket, inbox: Recipient, most: usize, times_out_at_us: i64) {
        if let Some(inbox) = self.inboxes.get_mut(inbox) {
            inbox.listener = Some(ticket);
        }
        if times_out_at_us < i64::MAX {
            self.listener_timeouts.insert((times_out_at_us, ticket));
        }
        self.parked.insert(ticket, Parked::Listening { inbox, most, times_out_at_us });
    }

    /// The reply to a client that is being unblocked. One without an answer was cut short by
    /// `CLIENT UNBLOCK`, which the second result tells.
    pub fn reply(&mut self, ticket: Ticket, lines: &mut Lines, now: Now) -> Option<(Reply, bool)> {
        Some(match self.parked.remove(&ticket)? {
            Parked::Queued(waiter) => {
                self.cancel(&waiter, lines, now);
                let nil = Letter::new(waiter.first_name(), &waiter.owner, News::Answer(Ok(None)));
                (Reply::Letter(nil), true)
            }
            Parked::Held(letter) => (Reply::Letter(letter), true),
            Parked::Answered(letter) | Parked::Written(letter) => (Reply::Letter(letter), false),
            Parked::Listening { inbox, most, times_out_at_us } => {
                self.listener_timeouts.remove(&(times_out_at_us, ticket));
                (Reply::Events(self.inboxes.fetch(inbox, most, now)), false)
            }
        })
    }

    pub fn keep_until_sent(&mut self, ticket: Ticket, letter: Letter) {
        self.parked.insert(ticket, Parked::Written(letter));
    }

    /// The server is done with a client's call, which may not have had its reply.
    pub fn forget(&mut self, ticket: Ticket, client_left: bool, lines: &mut Lines, now: Now) {
        match self.parked.remove(&ticket) {
            Some(Parked::Queued(waiter)) => self.cancel(&waiter, lines, now),
            Some(Parked::Answered(letter)) => lines.take_back(&letter, now),
            Some(Parked::Written(letter)) if client_left => lines.take_back(&letter, now),
            Some(Parked::Listening { inbox, times_out_at_us, .. }) => {
                self.listener_timeouts.remove(&(times_out_at_us, ticket));
                self.inboxes.fetch(inbox, 0, now);
            }
            _ => {}
        }
    }
}
