//! Everything that outlasts one operation: waits, their answers, and the leases to remember.
//!
//! Commands come in as methods that take a [`Site`]. Each, and each visit, is followed by the
//! [`Scheduler::next_attempt`]s. In between, whoever drives the scheduler:
//! - calls [`Scheduler::step`] and makes the [`Scheduler::due_visits`] at [`Scheduler::next_us`];
//! - unblocks the calls that [`Scheduler::end_turn`] gives, and sends each its [`Scheduler::reply`];
//! - writes the [`Scheduler::take_notes`] to a file, and says how far they are [`Scheduler::confirm`]ed.
//!
//! Only commands and visits write keys. No method's work grows with the number of waits or leases,
//! unless it says so.

mod books;
mod counters;
mod delivery;
mod inboxes;
mod joint;
mod letter;
mod lines;
mod outbox;
mod recovery;
mod review;
mod roster;
mod site;

use std::sync::Arc;

use books::{Books, deadline_us};
pub use counters::Counters;
pub use delivery::Reply;
pub use inboxes::Address;
pub use joint::Grants;
pub use letter::{Letter, News};
pub use recovery::Recovery;
pub use roster::Note;
use roster::Ties;
pub use site::{Caller, Gauges, Lookout, Obstacle, Response, Site};

use crate::{
    Admission, BATCH, Error, FOREVER, Grant, Lease, Name, Now, Queue, Recipient, Request,
    Semaphore, Store, Ticket, Token, Ttl, Waiter,
};

/// An eviction means that memory is short, so what it took goes back only after a while.
const RESTORE_AFTER_EVICTION_US: i64 = 1_000_000;

#[derive(Default)]
pub struct Scheduler {
    books: Books,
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
        let (now, is_long) = (site.terms.now, request.ttl.exceeds(site.terms.ordinary_ms));
        let (call, blocks) = self.books.admit_call(site.name, caller, is_long, now)?;
        let ticket = call.ticket;
        let admission =
            self.books.run(site, Ties::of(caller.recipient, request.binds), |semaphore| {
                semaphore.acquire(owner, request, caller.seniority_ms, call, blocks)
            });
        match admission {
            Ok(Admission::Granted(grant)) if is_long && caller.can_wait => {
                let letter = Letter::new(site.name, owner, News::Answer(Ok(Some(grant))));
                self.books.delivery.hold(ticket, caller.recipient, letter, true, now);
                Ok(Response::Later(ticket))
            }
            Ok(Admission::Granted(grant)) => Ok(Response::Now(Some(grant))),
            Ok(Admission::Queued) => Ok(Response::Later(ticket)),
            refusal => self.books.refuse(caller, refusal.err()).map(|()| Response::Now(None)),
        }
    }

    /// The same for several semaphores at once, with a request for each site.
    pub fn acquire_all<S: Store>(
        &mut self,
        sites: &mut [Site<S>],
        owner: &[u8],
        requests: &[Request],
        caller: &Caller,
    ) -> Result<Response<Option<Grants>>, Error> {
        joint::acquire(&mut self.books, sites, owner, requests, caller)
    }

    /// A wait for several semaphores that the operations so far may have let in. Its semaphores are in the
    /// same database and slot as theirs. It must be given to one of the next three.
    pub fn next_attempt(&mut self) -> Option<Arc<Waiter>> {
        while let Some(claim) = self.books.set_aside.pop_front() {
            if joint::is_worth_attempt(&self.books, &claim) {
                return Some(claim);
            }
        }
        None
    }

    /// `sites` are the wait's semaphores, in the order of its names.
    pub fn attempt<S: Store>(&mut self, sites: &mut [Site<S>], wait: &Waiter) {
        joint::attempt(&mut self.books, sites, wait);
    }

    /// For a wait one of whose semaphores can't be opened.
    pub fn fail_attempt(&mut self, wait: &Waiter, error: Error, now: Now) {
        joint::fail(&mut self.books, wait, error, now);
    }

    /// Leaves this attempt, and all others, to visits.
    pub fn put_off_attempts(&mut self, wait: Arc<Waiter>, now: Now) {
        for claim in [wait].into_iter().chain(self.books.set_aside.drain(..)) {
            let name = claim.call.name.clone();
            self.books
                .lines
                .get_mut(&name)
                .into_iter()
                .for_each(|line| line.put_off.push(Arc::clone(&claim)));
            self.books.lines.plan(&name, Some(now.steady_us));
        }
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
        self.books.counters.refresh_lost += i64::from(expiry.is_none());
        Ok(match expiry {
            Some(at)
                if caller.can_wait
                    && (is_in_doubt || self.books.roster.is_long(site.name, owner)) =>
            {
                Response::Later(self.hold_number(
                    site,
                    owner,
                    if at == FOREVER { -1 } else { at },
                    caller,
                ))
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
        let must_confirm = caller.can_wait && self.books.roster.is_long(site.name, owner);
        let ended = self.operate(site, |semaphore| Ok(semaphore.release(owner, token)))?;
        Ok(match ended && must_confirm {
            true => Response::Later(self.hold_number(site, owner, 1, caller)),
            false => Response::Now(ended),
        })
    }

    /// Gives the permits now held, or `None` if the lease is lost. A failover that lost a lease's growth
    /// would let its holder go on with the smaller weight, so that is answered once it is safe.
    pub fn resize<S: Store>(
        &mut self,
        site: &mut Site<S>,
        owner: &[u8],
        (permits, token): (i64, Option<Token>),
        caller: &Caller,
    ) -> Result<Response<Option<i64>>, Error> {
        let (before, after) = self.operate(site, |semaphore| {
            Ok((semaphore.permits_of(owner), semaphore.resize(owner, permits, token)?))
        })?;
        Ok(match after {
            Some(held)
                if caller.can_wait
                    && after > before
                    && self.books.roster.is_long(site.name, owner) =>
            {
                Response::Later(self.hold_number(site, owner, held, caller))
            }
            _ => Response::Now(after),
        })
    }

    /// Any other operation, whose result is the reply.
    pub fn operate<S: Store, T>(
        &mut self,
        site: &mut Site<S>,
        operation: impl FnOnce(&mut Semaphore<S>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.books.run(site, Ties::default(), operation)
    }

    /// Opens the connection's inbox if need be, and gives at most `most` events or waits for one.
    pub fn listen(
        &mut self,
        connection: u64,
        address: Address,
        (most, block_ms): (usize, Option<i64>),
        now: Now,
    ) -> Result<Response<Vec<Letter>>, Error> {
        let inbox = self.books.delivery.inboxes.open(connection, address)?;
        let events = self.books.delivery.inboxes.fetch(inbox, most, now);
        let Some(block_ms) = block_ms.filter(|_| events.is_empty()) else {
            return Ok(Response::Now(events));
        };
        let ticket = self.books.next_ticket();
        self.books.delivery.listen(ticket, inbox, most, deadline_us(block_ms, now));
        Ok(Response::Later(ticket))
    }

    pub fn find_inbox(&self, address: Address) -> Result<Recipient, Error> {
        self.books.delivery.inboxes.find(address)
    }

    pub fn queue(&self, name: &Name) -> Option<&Queue> {
        self.books.lines.get(name).map(|line| &line.queue)
    }

    /// The semaphores that have waiters in this database.
    pub fn queues(&self, db: i32) -> impl Iterator<Item = (&Name, &Queue)> {
        self.books.lines.waited_for(db)
    }

    pub fn counters(&self) -> &Counters {
        &self.books.counters
    }

    pub fn reset_counters(&mut self) {
        self.books.counters = Counters::default();
    }

    /// The connection that will get a wait's answer.
    pub fn connection_of(&self, waiter: &Waiter) -> Option<u64> {
        let inbox = self.books.delivery.inboxes.get(waiter.call.recipient);
        inbox.map(|inbox| inbox.connection).or(waiter.call.recipient.connection_id())
    }

    pub fn gauges(&self) -> Gauges {
        Gauges {
            waits: self.books.delivery.waits(),
            inboxes: self.books.delivery.inboxes.count(),
            events: self.books.delivery.inboxes.events(),
            bound_leases: self.books.roster.bound_leases(),
            long_leases: self.books.roster.long_leases(),
        }
    }

    fn hold_number<S>(
        &mut self,
        site: &Site<S>,
        owner: &[u8],
        number: i64,
        caller: &Caller,
    ) -> Ticket {
        let (ticket, letter) =
            (self.books.next_ticket(), Letter::new(site.name, owner, News::Number(number)));
        self.books.delivery.hold(ticket, caller.recipient, letter, true, site.terms.now);
        ticket
    }
}

/// Time passing.
impl Scheduler {
    /// When there is next something to do, on the steady clock. An idle scheduler gives `None`.
    pub fn next_us(&self) -> Option<i64> {
        if self.books.lines.has_dismissed() || self.books.roster.has_work() {
            return Some(0);
        }
        let review = (self.books.delivery.queued > 0).then(|| self.books.review.next_us());
        [self.books.lines.next_visit_us(), self.books.delivery.next_us(), review]
            .into_iter()
            .flatten()
            .min()
    }

    /// Does one small piece of the work that is due and writes no key. Says whether there was any.
    pub fn step(&mut self, lookout: &mut impl Lookout, now: Now) -> bool {
        // A reset goes before the audit, which would drop its entries without a word.
        if let Some(event) = self.books.roster.follow_reset(now) {
            if let Some((inbox, letter)) = event {
                self.books.delivery.notify(inbox, letter, &mut self.books.lines, now);
            }
        } else if let Some(was_queued) =
            self.books.delivery.time_out_one(&mut self.books.lines, now)
        {
            self.books.counters.timed_out += i64::from(was_queued);
        } else if let Some((waiter, error)) = self.books.lines.next_dismissed() {
            if waiter.call.joint.is_none() || self.books.lines.leave(&waiter, now) {
                self.books.delivery.turn_away(&waiter, Some(error), &mut self.books.lines, now);
            }
        } else {
            return self.books.delivery.release_one(&mut self.books.lines, now)
                || self.books.delivery.undo_one(&mut self.books.lines, now)
                || self.books.roster.unbind_one(&mut self.books.lines, now)
                || self.books.delivery.queued > 0
                    && self.books.review.step(&mut self.books.lines, lookout, now)
                || self.books.roster.audit_one(&self.books.lines, lookout, now);
        }
        true
    }

    /// The server's housekeeping ran. It takes time in proportion to the open inboxes.
    pub fn tick(&mut self, now: Now) {
        self.books.roster.tick();
        self.books.counters.tick(now);
        let lines = &self.books.lines;
        let is_awaited = |name: &Name| {
            lines.get(name).is_some_and(|line| !line.queue.is_empty())
                && !lines.is_overdue(name, now)
        };
        for inbox in self.books.delivery.inboxes.close_neglected(now, is_awaited) {
            self.books.roster.close(inbox);
        }
    }

    /// The server has been stalled or paused until now, which is no fault of a listener's.
    pub fn excuse_listeners(&mut self, now: Now) {
        self.books.delivery.inboxes.served_since_us = now.steady_us;
    }

    /// The semaphores to [`Self::visit`] now, or to tell of an [`Obstacle`].
    pub fn due_visits(&self, now: Now) -> impl Iterator<Item = &Name> {
        self.books.lines.due(now)
    }

    /// Releases the grants that were taken back, and serves the queue.
    pub fn visit<S: Store>(&mut self, site: &mut Site<S>) -> Result<(), Error> {
        self.books.lines.unplan(site.name);
        let mut line = self.books.lines.get_mut(site.name);
        self.books.set_aside.extend(line.iter_mut().flat_map(|line| line.put_off.drain(..)));
        let reclaims = std::iter::from_fn(|| line.as_mut()?.reclaims.pop_front());
        let reclaims: Vec<_> = reclaims.take(BATCH).collect();
        self.operate(site, |semaphore| {
            semaphore.reclaim(reclaims.iter().map(|(owner, token)| (&**owner, *token)));
            Ok(())
        })
    }

    /// Whether this semaphore's keys lack long leases, which any operation puts back.
    pub fn must_restore(&self, name: &Name) -> bool {
        self.books.lines.get(name).is_some_and(|line| line.has_lost_leases)
    }

    /// A due visit could not be made.
    pub fn obstructed(&mut self, name: &Name, obstacle: Obstacle, now: Now) {
        let Some(line) = self.books.lines.get_mut(name) else { return };
        match obstacle {
            Obstacle::NoWrites => self.books.lines.postpone_all(now),
            Obstacle::Final(error) => self.books.lines.abandon(name, error),
            Obstacle::SlotOnTheMove => self.books.lines.postpone(name, now),
            Obstacle::Redirected(error) => {
                if error != Error::ClusterDown {
                    (line.reclaims, line.repair, line.has_lost_leases) = Default::default();
                }
                if line.has_had_inbox_waits {
                    let queue = std::mem::take(&mut line.queue);
                    self.books.lines.dismiss(queue, error);
                }
                self.books.lines.postpone(name, now);
            }
        }
    }

    /// Has one semaphore visited soon.
    pub fn plan_visit(&mut self, name: &Name, now: Now) {
        self.books.lines.entry(name).clear_at_us = Some(now.steady_us);
        self.books.lines.plan(name, None);
    }

    /// Something may have changed for every waiter: a pause, the clock, the role or the cluster.
    pub fn review_all(&mut self) {
        self.books.review.begin_now();
    }

    /// Many leases may be gone from the keys.
    pub fn audit_all(&mut self) {
        self.books.roster.audit_all();
    }

    /// A replica serves no queue, which the review finds, and remembers no lease, which the audit finds.
    /// It takes time in proportion to the held answers and the parked calls.
    pub fn demoted(&mut self, now: Now) {
        self.books.delivery.stand_down(now);
        self.review_all();
        self.audit_all();
    }
}

/// Connections and the turns of the event loop.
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

/// Long leases.
impl Scheduler {
    /// When the newest answer that is still held was written.
    pub fn latest_held_us(&self) -> Option<i64> {
        self.books.delivery.latest_held_us()
    }

    /// All that was written before `until_us` is safe. Posts a batch of the answers that waited for it.
    pub fn confirm(&mut self, until_us: i64, now: Now) {
        self.books.delivery.confirmed_us = until_us.min(now.steady_us);
        (0..BATCH)
            .take_while(|_| self.books.delivery.release_one(&mut self.books.lines, now))
            .for_each(drop);
    }

    pub fn has_notes(&self) -> bool {
        !self.books.roster.notes.is_empty()
    }

    pub fn take_notes(&mut self) -> Vec<Note> {
        std::mem::take(&mut self.books.roster.notes)
    }

    /// Has every long lease noted again, up to a [`Note::Complete`].
    pub fn note_all_again(&mut self) {
        self.books.roster.begin_copy();
    }

    /// Takes on a long lease that the keys got from another server.
    pub fn adopt(&mut self, name: &Name, owner: &[u8], lease: Lease) {
        // Keys that await a restore may show an older state than the roster does.
        if !(self.must_restore(name) && self.books.roster.is_long(name, owner)) {
            self.books.roster.adopt(name, owner, lease);
        }
    }

    /// Takes on what an earlier run noted. It takes time in proportion to that.
    pub fn recover(&mut self, recovery: Recovery, keys_may_lack_it: bool, now: Now) {
        for ((name, owner), lease) in recovery.held {
            self.books.roster.adopt(&name, &owner, lease);
            if keys_may_lack_it {
                self.restore(&name, now.steady_us);
            }
        }
        for (name, owner, token) in recovery.ended {
            self.books.lines.reclaim(&name, &owner, token, now);
        }
    }

    /// Whether some keys still lack long leases. It takes time in proportion to the busy semaphores.
    pub fn awaits_restore(&self) -> bool {
        self.books.lines.any_has_lost_leases()
    }

    pub fn key_evicted(&mut self, name: &Name, now: Now) {
        if self.books.roster.has_any_of(name) {
            self.restore(name, now.steady_us + RESTORE_AFTER_EVICTION_US);
        }
    }

    /// The wall clock stepped. A step forward takes time in proportion to the remembered leases.
    pub fn clock_stepped(&mut self, by_ms: i64, now: Now) {
        self.review_all();
        if by_ms > 0 {
            for name in self.books.roster.shift(by_ms) {
                self.restore(&name, now.steady_us);
            }
        }
    }

    fn restore(&mut self, name: &Name, by_us: i64) {
        self.books.lines.entry(name).has_lost_leases = true;
        self.books.lines.plan(name, Some(by_us));
    }
}
