//! Everything that outlasts one operation: waits, their answers, and the leases to remember.
//!
//! Commands come in as methods that take a [`Site`]. In between, whoever drives the scheduler:
//! - calls [`Scheduler::step`] and makes the [`Scheduler::due_visits`] at [`Scheduler::next_us`];
//! - unblocks the calls that [`Scheduler::end_turn`] gives, and sends each its [`Scheduler::reply`];
//! - writes the [`Scheduler::take_notes`] to a file, and says how far they are [`Scheduler::confirm`]ed.
//!
//! Only commands and visits write keys. No method's work grows with the number of waits or leases,
//! unless it says so.

mod counters;
mod delivery;
mod inboxes;
mod letter;
mod lines;
mod outbox;
mod recovery;
mod review;
mod roster;
mod site;

pub use counters::Counters;
use delivery::Delivery;
pub use delivery::Reply;
pub use inboxes::Address;
pub use letter::{Letter, News};
use lines::{Line, Lines};
pub use recovery::Recovery;
use review::Review;
pub use roster::Note;
use roster::{Roster, Ties};
pub use site::{Caller, Gauges, Lookout, Obstacle, Response, Site};

use crate::{
    Admission, BATCH, Call, Effects, Error, Fate, Grant, Lease, MAX_WAITS, Name, Now, Queue,
    Recipient, Request, Semaphore, Store, Ticket, Token, TokenFloor, Ttl, Waiter,
};

/// An eviction means that memory is short, so what it took goes back only after a while.
const RESTORE_AFTER_EVICTION_US: i64 = 1_000_000;

#[derive(Default)]
pub struct Scheduler {
    lines: Lines,
    delivery: Delivery,
    roster: Roster,
    review: Review,
    tokens: TokenFloor,
    last_ticket: u64,
    pub counters: Counters,
}

/// Commands.
impl Scheduler {
    pub fn acquire<S: Store>(
        &mut self,
        site: &mut Site<S>,
        owner: &[u8],
        request: &Request,
        caller: &Caller,
    ) -> Result<Response<Option<Grant>>, Error> {
        let (now, recipient, binds) = (site.terms.now, caller.recipient, caller.binds);
        let is_long = request.ttl.exceeds(site.terms.ordinary_ms);
        let is_full = self.delivery.waits() + self.delivery.inboxes.events() >= MAX_WAITS;
        let block_ms = caller.block_ms.filter(|_| caller.can_wait);
        let ticket = self.next_ticket();
        let call = block_ms.filter(|_| !is_full).map(|block_ms| {
            let (name, times_out_at_us) =
                (self.lines.shared(site.name), deadline_us(block_ms, now));
            Call { ticket, name, recipient, binds, times_out_at_us }
        });
        if is_full && is_long && recipient.is_inbox() {
            return Err(Error::Full);
        }
        let admission = self.run(site, Ties::of(recipient, binds), |semaphore| {
            semaphore.acquire(owner, request, caller.seniority_ms, call)
        });
        let is_refusal = matches!(admission, Ok(Admission::Refused) | Err(Error::Grace(_)));
        self.counters.refused += i64::from(is_refusal);
        if is_refusal && block_ms.is_some() {
            return Err(Error::Full);
        }
        Ok(match admission? {
            Admission::Granted(grant) if is_long && caller.can_wait => {
                let letter = Letter::new(site.name, owner, News::Answer(Ok(Some(grant))));
                self.delivery.hold(ticket, recipient, letter, true, now);
                Response::Later(ticket)
            }
            Admission::Granted(grant) => Response::Now(Some(grant)),
            Admission::Refused => Response::Now(None),
            Admission::Queued => Response::Later(ticket),
        })
    }

    /// Gives the new expiry, or `None` if the lease is lost. During a doubt only a caller that can
    /// wait for proof is served.
    pub fn refresh<S: Store>(
        &mut self,
        site: &mut Site<S>,
        owner: &[u8],
        (ttl, token): (Option<Ttl>, Option<Token>),
        caller: &Caller,
        is_in_doubt: bool,
    ) -> Result<Response<Option<i64>>, Error> {
        if is_in_doubt && !caller.can_wait {
            return Err(Error::RoleInDoubt);
        }
        let expiry = self.operate(site, |semaphore| Ok(semaphore.refresh(owner, ttl, token)))?;
        self.counters.refresh_lost += i64::from(expiry.is_none());
        Ok(match expiry {
            Some(at)
                if caller.can_wait && (is_in_doubt || self.roster.is_long(site.name, owner)) =>
            {
                Response::Later(self.hold_number(site, owner, at, caller))
            }
            _ => Response::Now(expiry),
        })
    }

    /// A failover that lost the release of a long lease would bring it back for long, so a caller
    /// that can wait is answered once the release is safe.
    pub fn release<S: Store>(
        &mut self,
        site: &mut Site<S>,
        owner: &[u8],
        token: Option<Token>,
        caller: &Caller,
    ) -> Result<Response<bool>, Error> {
        let must_confirm = caller.can_wait && self.roster.is_long(site.name, owner);
        let ended = self.operate(site, |semaphore| Ok(semaphore.release(owner, token)))?;
        Ok(match ended && must_confirm {
            true => Response::Later(self.hold_number(site, owner, 1, caller)),
            false => Response::Now(ended),
        })
    }

    /// Any other operation, whose result is the reply.
    pub fn operate<S: Store, T>(
        &mut self,
        site: &mut Site<S>,
        operation: impl FnOnce(&mut Semaphore<S>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.run(site, Ties::default(), operation)
    }

    /// Opens the connection's inbox if need be, and gives at most `most` events or waits for one.
    pub fn listen(
        &mut self,
        connection: u64,
        address: Address,
        (most, block_ms): (usize, Option<i64>),
        now: Now,
    ) -> Result<Response<Vec<Letter>>, Error> {
        let inbox = self.delivery.inboxes.open(connection, address)?;
        let events = self.delivery.inboxes.fetch(inbox, most, now);
        let Some(block_ms) = block_ms.filter(|_| events.is_empty()) else {
            return Ok(Response::Now(events));
        };
        let ticket = self.next_ticket();
        self.delivery.listen(ticket, inbox, most, deadline_us(block_ms, now));
        Ok(Response::Later(ticket))
    }

    pub fn find_inbox(&self, address: Address) -> Result<Recipient, Error> {
        self.delivery.inboxes.find(address)
    }

    pub fn queue(&self, name: &Name) -> Option<&Queue> {
        self.lines.get(name).map(|line| &line.queue)
    }

    /// The connection that will get a wait's answer.
    pub fn connection_of(&self, waiter: &Waiter) -> Option<u64> {
        let inbox = self.delivery.inboxes.get(waiter.call.recipient);
        inbox.map(|inbox| inbox.connection).or(waiter.call.recipient.connection_id())
    }

    pub fn gauges(&self) -> Gauges {
        Gauges {
            waits: self.delivery.waits(),
            inboxes: self.delivery.inboxes.count(),
            events: self.delivery.inboxes.events(),
            bound_leases: self.roster.bound_leases(),
            long_leases: self.roster.long_leases(),
        }
    }

    fn next_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        Ticket(self.last_ticket)
    }

    fn hold_number<S>(
        &mut self,
        site: &Site<S>,
        owner: &[u8],
        number: i64,
        caller: &Caller,
    ) -> Ticket {
        let (ticket, letter) =
            (self.next_ticket(), Letter::new(site.name, owner, News::Number(number)));
        self.delivery.hold(ticket, caller.recipient, letter, true, site.terms.now);
        ticket
    }

    /// The one path by which a semaphore is written. `ties` are those of a grant to the caller itself.
    fn run<S: Store, T>(
        &mut self,
        site: &mut Site<S>,
        ties: Ties,
        operation: impl FnOnce(&mut Semaphore<S>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (name, terms, now) = (site.name, site.terms, site.terms.now);
        let mut spare = Line::default();
        let known = self.lines.get_mut(name);
        let is_known = known.is_some();
        let line = known.unwrap_or(&mut spare);

        let mut semaphore =
            Semaphore::open(site.store, &mut line.queue, line.repair, &mut self.tokens, terms)?;
        if std::mem::take(&mut line.has_lost_leases) {
            semaphore.restore(self.roster.long_leases_of(name));
        }
        let outcome = operation(&mut semaphore);
        let effects = semaphore.finish();

        (site.tally, site.has_weights_or_slots) = (effects.tally, effects.has_weights_or_slots);
        (line.repair, line.retry_us) = (effects.repair, 0);
        line.clear_at_us = effects.clear_at.map(|at| now.steady_us_at(at));
        line.has_had_inbox_waits |= effects.queued.is_some() && ties.inbox.is_some();
        if is_known || !line.is_idle() {
            let pause = terms.pause.filter(|_| !line.queue.is_empty());
            let times_us = [
                effects.wake_at.map(|at| now.steady_us_at(at)),
                pause.map(|pause| now.steady_us + pause.left_ms * 1000),
                (!line.reclaims.is_empty()).then_some(now.steady_us),
            ];
            if !is_known {
                *self.lines.entry(name) = spare;
            }
            self.lines.plan(name, times_us.into_iter().flatten().min());
        }
        self.carry_out(site, ties, effects);
        outcome
    }

    fn carry_out<S>(&mut self, site: &Site<S>, own_ties: Ties, effects: Effects) {
        let (name, now, ordinary_ms) = (site.name, site.terms.now, site.terms.ordinary_ms);
        self.counters.add(&effects.tally);
        if let Some(waiter) = effects.queued {
            if self.delivery.queued == 0 {
                self.review.begin_later(now);
            }
            self.delivery.enqueue(waiter);
        }

        // Ties are made in the order of the grants, so a late reply can't undo a newer grant's.
        let mut hand_offs = effects
            .answers
            .iter()
            .filter_map(|(waiter, answer)| Some((&waiter.call, answer.ok()??.token)))
            .peekable();
        for change in &effects.changes {
            let ties = match change.fate {
                Fate::Granted(lease) => hand_offs
                    .next_if(|&(_, token)| Some(token) == lease.record.token)
                    .map_or(own_ties, |(call, _)| Ties::of(call.recipient, call.binds)),
                _ => Ties::default(),
            };
            if let Some((inbox, news)) =
                self.roster.follow(name, &change.owner, change.fate, ties, ordinary_ms)
            {
                self.delivery.notify(
                    inbox,
                    Letter::new(name, &change.owner, news),
                    &mut self.lines,
                    now,
                );
            }
        }

        for (waiter, answer) in effects.answers {
            let (call, letter) =
                (&waiter.call, Letter::new(name, &waiter.owner, News::Answer(answer)));
            self.delivery.dequeue(&waiter);
            if let Some(grant) = letter.grant() {
                self.counters.waits_ms.0.saturating_record(grant.waited_ms.unsigned_abs());
            }
            if letter.grant().is_some_and(|grant| grant.ttl.exceeds(ordinary_ms)) {
                self.delivery.hold(call.ticket, call.recipient, letter, false, now);
            } else {
                self.delivery.post(call.ticket, call.recipient, letter, &mut self.lines, now);
            }
        }

        if let Some(queue) = effects.reset {
            self.lines.dismiss(queue, Error::Reset);
            self.roster.reset(name);
        }
    }
}

/// Time passing.
impl Scheduler {
    /// When there is next something to do, on the steady clock. An idle scheduler gives `None`.
    pub fn next_us(&self) -> Option<i64> {
        if self.lines.has_dismissed() || self.roster.has_work() {
            return Some(0);
        }
        let review = (self.delivery.queued > 0).then(|| self.review.next_us());
        [self.lines.next_visit_us(), self.delivery.next_us(), review].into_iter().flatten().min()
    }

    /// Does one small piece of the work that is due and writes no key. Says whether there was any.
    pub fn step(&mut self, lookout: &mut impl Lookout, now: Now) -> bool {
        // A reset goes before the audit, which would drop its entries without a word.
        if let Some(event) = self.roster.follow_reset(now) {
            if let Some((inbox, letter)) = event {
                self.delivery.notify(inbox, letter, &mut self.lines, now);
            }
        } else if let Some(was_queued) = self.delivery.time_out_one(&mut self.lines, now) {
            self.counters.timed_out += i64::from(was_queued);
        } else if let Some((waiter, error)) = self.lines.next_dismissed() {
            self.delivery.turn_away(&waiter, Some(error), &mut self.lines, now);
        } else {
            return self.delivery.release_one(&mut self.lines, now)
                || self.delivery.undo_one(&mut self.lines, now)
                || self.roster.unbind_one(&mut self.lines, now)
                || self.delivery.queued > 0 && self.review.step(&mut self.lines, lookout, now)
                || self.roster.audit_one(&self.lines, lookout, now);
        }
        true
    }

    /// The server's housekeeping ran. It takes time in proportion to the open inboxes.
    pub fn tick(&mut self, now: Now) {
        self.roster.tick();
        let lines = &self.lines;
        let is_awaited = |letter: &Letter| {
            lines.get(&letter.name).is_some_and(|line| !line.queue.is_empty())
                && !lines.is_overdue(&letter.name, now)
        };
        for inbox in self.delivery.inboxes.close_neglected(now, is_awaited) {
            self.roster.close(inbox);
        }
    }

    /// The server has been stalled or paused until now, which is no fault of a listener's.
    pub fn excuse_listeners(&mut self, now: Now) {
        self.delivery.inboxes.served_since_us = now.steady_us;
    }

    /// The semaphores to [`Self::visit`] now, or to tell of an [`Obstacle`].
    pub fn due_visits(&self, now: Now) -> impl Iterator<Item = &Name> {
        self.lines.due(now)
    }

    /// Releases the grants that were taken back, and serves the queue.
    pub fn visit<S: Store>(&mut self, site: &mut Site<S>) -> Result<(), Error> {
        self.lines.unplan(site.name);
        let mut line = self.lines.get_mut(site.name);
        let reclaims = std::iter::from_fn(|| line.as_mut()?.reclaims.pop_front());
        let reclaims: Vec<_> = reclaims.take(BATCH).collect();
        self.operate(site, |semaphore| {
            semaphore.reclaim(reclaims.iter().map(|(owner, token)| (&**owner, *token)));
            Ok(())
        })
    }

    /// Whether this semaphore's keys lack long leases, which any operation puts back.
    pub fn must_restore(&self, name: &Name) -> bool {
        self.lines.get(name).is_some_and(|line| line.has_lost_leases)
    }

    /// A due visit could not be made.
    pub fn obstructed(&mut self, name: &Name, obstacle: Obstacle, now: Now) {
        let Some(line) = self.lines.get_mut(name) else { return };
        match obstacle {
            Obstacle::NoWrites => self.lines.postpone_all(now),
            Obstacle::Final(error) => self.lines.abandon(name, error),
            Obstacle::SlotOnTheMove => self.lines.postpone(name, now),
            Obstacle::Redirected(error) => {
                if error != Error::ClusterDown {
                    (line.reclaims, line.repair, line.has_lost_leases) = Default::default();
                }
                if line.has_had_inbox_waits {
                    let queue = std::mem::take(&mut line.queue);
                    self.lines.dismiss(queue, error);
                }
                self.lines.postpone(name, now);
            }
        }
    }

    /// Has one semaphore visited soon.
    pub fn plan_visit(&mut self, name: &Name, now: Now) {
        self.lines.entry(name).clear_at_us = Some(now.steady_us);
        self.lines.plan(name, None);
    }

    /// Something may have changed for every waiter: a pause, the clock, the role or the cluster.
    pub fn review_all(&mut self) {
        self.review.begin_now();
    }

    /// Many leases may be gone from the keys.
    pub fn audit_all(&mut self) {
        self.roster.audit_all();
    }

    /// A replica serves no queue, which the review finds, and remembers no lease, which the audit finds.
    /// It takes time in proportion to the held answers and the parked calls.
    pub fn demoted(&mut self, now: Now) {
        self.delivery.stand_down(now);
        self.review_all();
        self.audit_all();
    }
}

/// Connections and the turns of the event loop.
impl Scheduler {
    /// For a server that is known to send a reply only a turn after its client was unblocked.
    pub fn trust_server_to_defer(&mut self) {
        self.delivery.outbox.server_defers = true;
    }

    /// Whether it needs to hear of each turn.
    pub fn follows_turns(&self) -> bool {
        self.delivery.has_parked() || self.latest_held_us().is_some()
    }

    /// Whether the event loop must not sleep before it has ended another turn.
    pub fn needs_turn(&self) -> bool {
        !self.delivery.outbox.is_empty()
    }

    pub fn begin_turn(&mut self) {
        let mut outbox = std::mem::take(&mut self.delivery.outbox);
        outbox.begin_turn(|ticket| self.delivery.is_parked(ticket));
        self.delivery.outbox = outbox;
    }

    /// The calls to unblock now. A call may come twice, or be over already.
    pub fn end_turn(&mut self) -> Vec<Ticket> {
        self.delivery.outbox.end_turn()
    }

    /// The reply to a client that is being unblocked, by us or by `CLIENT UNBLOCK`.
    pub fn reply(&mut self, ticket: Ticket, now: Now) -> Option<Reply> {
        let (reply, was_cut_short) = self.delivery.reply(ticket, &mut self.lines, now)?;
        self.counters.timed_out += i64::from(was_cut_short);
        Some(reply)
    }

    /// For a server that can still drop a written reply with its client.
    pub fn keep_until_sent(&mut self, ticket: Ticket, letter: Letter) {
        self.delivery.keep_until_sent(ticket, letter);
    }

    /// For a letter that was given out, and then did not reach a caller that can use it.
    pub fn take_back(&mut self, letter: &Letter, now: Now) {
        self.lines.take_back(letter, now);
    }

    /// The server is done with a parked call. `client_left` also covers one that it failed itself.
    pub fn call_ended(&mut self, ticket: Ticket, client_left: bool, now: Now) {
        self.delivery.forget(ticket, client_left, &mut self.lines, now);
        if !self.delivery.has_parked() {
            self.delivery.outbox.close();
        }
    }

    pub fn connection_closed(&mut self, connection: u64) {
        let inbox = self.delivery.inboxes.close_with(connection);
        for recipient in inbox.into_iter().chain([Recipient::connection(connection)]) {
            self.roster.close(recipient);
        }
    }
}

/// Long leases.
impl Scheduler {
    /// When the newest answer that is still held was written.
    pub fn latest_held_us(&self) -> Option<i64> {
        self.delivery.latest_held_us()
    }

    /// All that was written before `until_us` is safe. Posts a batch of the answers that waited for it.
    pub fn confirm(&mut self, until_us: i64, now: Now) {
        self.delivery.confirmed_us = until_us.min(now.steady_us);
        (0..BATCH).take_while(|_| self.delivery.release_one(&mut self.lines, now)).for_each(drop);
    }

    pub fn has_notes(&self) -> bool {
        !self.roster.notes.is_empty()
    }

    pub fn take_notes(&mut self) -> Vec<Note> {
        std::mem::take(&mut self.roster.notes)
    }

    /// Has every long lease noted again, up to a [`Note::Complete`].
    pub fn note_all_again(&mut self) {
        self.roster.begin_copy();
    }

    /// Takes on a long lease that the keys got from another server.
    pub fn adopt(&mut self, name: &Name, owner: &[u8], lease: Lease) {
        // Keys that await a restore may show an older state than the roster does.
        if !(self.must_restore(name) && self.roster.is_long(name, owner)) {
            self.roster.adopt(name, owner, lease);
        }
    }

    /// Takes on what an earlier run noted. It takes time in proportion to that.
    pub fn recover(&mut self, recovery: Recovery, keys_may_lack_it: bool, now: Now) {
        for ((name, owner), lease) in recovery.held {
            self.roster.adopt(&name, &owner, lease);
            if keys_may_lack_it {
                self.restore(&name, now.steady_us);
            }
        }
        for (name, owner, token) in recovery.ended {
            self.lines.reclaim(&name, &owner, token, now);
        }
    }

    /// Whether some keys still lack long leases. It takes time in proportion to the busy semaphores.
    pub fn awaits_restore(&self) -> bool {
        self.lines.any_has_lost_leases()
    }

    pub fn key_evicted(&mut self, name: &Name, now: Now) {
        if self.roster.has_any_of(name) {
            self.restore(name, now.steady_us + RESTORE_AFTER_EVICTION_US);
        }
    }

    /// The wall clock stepped. A step forward takes time in proportion to the remembered leases.
    pub fn clock_stepped(&mut self, by_ms: i64, now: Now) {
        self.review_all();
        if by_ms > 0 {
            for name in self.roster.shift(by_ms) {
                self.restore(&name, now.steady_us);
            }
        }
    }

    fn restore(&mut self, name: &Name, by_us: i64) {
        self.lines.entry(name).has_lost_leases = true;
        self.lines.plan(name, Some(by_us));
    }
}

/// `BLOCK 0` is for ever.
fn deadline_us(block_ms: i64, now: Now) -> i64 {
    if block_ms == 0 { i64::MAX } else { now.steady_us + block_ms * 1000 }
}
