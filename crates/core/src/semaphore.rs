//! The operations that write. Each checks all that can fail, then writes, then serves the queue.

use std::sync::Arc;

use crate::ledger::Ledger;
use crate::queue::Place;
use crate::{
    BATCH, Error, Lease, MAX_PERMITS, Now, Pause, Queue, Request, Store, Summary, Tally, Ticket,
    Token, TokenFloor, Ttl, UnixMs, Waiter,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub token: Token,
    pub expires_at: UnixMs,
    pub ttl: Ttl,
    pub waited_ms: i64,
    pub used: i64,
    /// `None` only for a holder that renews after the set limit was removed.
    pub limit: Option<i64>,
    /// Only if the call asked for it.
    pub slot: Option<i64>,
    /// The owner held this lease before the call.
    pub renewed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Granted(Grant),
    Refused,
    Queued,
}

/// How a wait ends. `Ok(None)` is a cancelled one.
pub type Answer = Result<Option<Grant>, Error>;

/// What the caller must see to after an operation.
#[derive(Debug)]
pub struct Effects {
    /// Calls that have left the queue.
    pub answers: Vec<(Waiter, Answer)>,
    /// When to call [`Semaphore::reclaim`], unless another operation comes first.
    pub wake_at: Option<UnixMs>,
    pub tally: Tally,
    pub summary: Summary,
}

/// One semaphore at one moment. Nothing is complete until [`Self::finish`].
pub struct Semaphore<'a, S> {
    ledger: Ledger<'a, S>,
    queue: &'a mut Queue,
    tokens: &'a mut TokenFloor,
    pause: Option<Pause>,
    answers: Vec<(Waiter, Answer)>,
    /// The head of the queue has not been looked at since the last change.
    unserved: bool,
}

impl<'a, S: Store> Semaphore<'a, S> {
    /// Nothing is granted during a `pause`.
    pub fn open(
        store: &'a mut S,
        queue: &'a mut Queue,
        tokens: &'a mut TokenFloor,
        now: Now,
        pause: Option<Pause>,
    ) -> Result<Self, Error> {
        Ok(Self {
            ledger: Ledger::open(store, now)?,
            queue,
            tokens,
            pause,
            answers: Vec::new(),
            unserved: true,
        })
    }

    /// Grants, refuses or, given a ticket, queues the call.
    pub fn acquire(
        &mut self,
        owner: &[u8],
        request: &Request,
        ticket: Option<Ticket>,
    ) -> Result<Admission, Error> {
        let mut held = self.ledger.lease(owner, None);
        let waits = self.queue.contains(owner);
        if request.only_if_new && (held.is_some() || waits) {
            return Err(Error::AlreadyPresent);
        }
        self.limit_for(request, held)?;
        self.tokens.peek(self.ledger.store.last_token()?, self.ledger.now)?;
        if let (Some(pause), None) = (self.pause, ticket) {
            return Err(Error::Grace(pause));
        }

        self.settle();
        if waits {
            held = self.ledger.lease(owner, None);
        }
        let place = match ticket {
            Some(ticket) => self.queue.place_for(owner, request, ticket),
            // A call that doesn't wait is a newcomer, even if its owner has a place.
            None => Place::last(request.priority),
        };
        let may_enter =
            self.pause.is_none() && (held.is_some() || !self.queue.anyone_ahead_of(place));
        let grant = if may_enter { self.admit(owner, request, held)? } else { None };

        let replaces = waits && (grant.is_some() || ticket.is_some());
        if replaces {
            self.answer(owner, Err(Error::Replaced));
        }
        let admission = match (grant, ticket) {
            (Some(grant), _) => Admission::Granted(grant),
            (None, None) => Admission::Refused,
            (None, Some(ticket)) => {
                let waiter = Waiter {
                    ticket,
                    owner: owner.into(),
                    request: *request,
                    since_us: self.ledger.now.steady_us,
                };
                self.queue.insert(place.with_need_of_room(held.is_none()), waiter);
                Admission::Queued
            }
        };
        if replaces {
            self.serve();
        }
        // With its older call gone from the head, the queue may have moved up as far as this one.
        match self.answers.iter().position(|(waiter, _)| Some(waiter.ticket) == ticket) {
            Some(index) => {
                Ok(self.answers.remove(index).1?.map_or(Admission::Refused, Admission::Granted))
            }
            None => Ok(admission),
        }
    }

    /// The new expiry, or `None` if the lease is lost.
    pub fn refresh(
        &mut self,
        owner: &[u8],
        ttl: Option<Ttl>,
        token: Option<Token>,
        default: Ttl,
    ) -> Option<UnixMs> {
        self.settle();
        let lease = self.ledger.lease(owner, token)?;
        Some(self.ledger.refresh(owner, lease, ttl.or(lease.record.ttl).unwrap_or(default)))
    }

    /// Whether a live lease ended. Without a token it also cancels the owner's wait.
    pub fn release(&mut self, owner: &[u8], token: Option<Token>) -> bool {
        if token.is_none() {
            self.answer(owner, Ok(None));
        }
        self.ledger.follow_other_programs();
        let ended = self.ledger.release(owner, token);
        self.ledger.purge(BATCH);
        self.serve();
        ended
    }

    /// Releases these very grants, if there are any, and settles.
    pub fn reclaim<'o>(&mut self, grants: impl IntoIterator<Item = (&'o [u8], Token)>) {
        self.ledger.tidy();
        for (owner, token) in grants {
            self.ledger.release(owner, Some(token));
        }
        self.serve();
    }

    pub fn set_limit(&mut self, limit: i64, only_if_unset: bool) -> bool {
        let refused = only_if_unset && self.ledger.summary.set_limit.is_some();
        if !refused {
            self.change_limit(Some(limit));
        }
        !refused
    }

    pub fn add_to_limit(&mut self, delta: i64) -> Result<i64, Error> {
        let limit =
            self.ledger.summary.set_limit.ok_or(Error::NoLimitToChange)?.saturating_add(delta);
        if !(0..=MAX_PERMITS).contains(&limit) {
            return Err(Error::LimitOutOfRange);
        }
        self.change_limit(Some(limit));
        Ok(limit)
    }

    pub fn unset_limit(&mut self) -> bool {
        let was_set = self.ledger.summary.set_limit.is_some();
        self.change_limit(None);
        was_set
    }

    fn change_limit(&mut self, limit: Option<i64>) {
        self.ledger.change_limit(limit);
        self.settle();
    }

    /// Purges every lapsed lease, and says how many there were.
    pub fn clean_up(&mut self) -> i64 {
        self.ledger.tidy();
        self.ledger.purge(usize::MAX);
        self.serve();
        self.ledger.tally.expired
    }

    /// Ends every lease and every wait, and says how many leases were live.
    pub fn reset(&mut self) -> i64 {
        self.answers.extend(self.queue.drain().map(|waiter| (waiter, Err(Error::Reset))));
        self.ledger.release_all()
    }

    /// Catches up with time, with waiters that left and with other programs' writes.
    fn settle(&mut self) {
        self.ledger.tidy();
        self.serve();
    }

    pub fn finish(mut self) -> Effects {
        self.ledger.commit();
        let wake_at = match (self.queue.is_empty(), self.unserved) {
            (true, _) => None,
            (false, true) => Some(self.ledger.now.unix_ms()),
            (false, false) => self.ledger.next_change(),
        };
        Effects {
            answers: self.answers,
            wake_at,
            tally: self.ledger.tally,
            summary: self.ledger.summary,
        }
    }

    /// The one place where waiters are granted.
    ///
    /// It stops at the first who doesn't fit, even if a smaller request behind would: letting that
    /// one pass could starve the large request for ever.
    fn serve(&mut self) {
        self.dismiss_those_who_cannot_fit();
        self.unserved = false;
        while let (None, Some((place, head))) = (self.pause, self.queue.head()) {
            if self.answers.len() >= BATCH {
                self.unserved = true;
                return;
            }
            let limit = head.request.limit_under(self.ledger.summary.set_limit);
            if place.needs_room && limit.is_ok_and(|limit| !self.has_room(&head.request, limit)) {
                return;
            }
            let (owner, request, since_us) = (Arc::clone(&head.owner), head.request, head.since_us);
            let held = self.ledger.lease(&owner, None);
            if held.is_none() && !place.needs_room {
                self.queue.move_to(&owner, place.with_need_of_room(true));
                continue;
            }
            let waited_ms = self.ledger.now.ms_since(since_us);
            match self.admit(&owner, &request, held) {
                Ok(None) => return,
                outcome => self.answer(
                    &owner,
                    outcome.map(|grant| grant.map(|grant| Grant { waited_ms, ..grant })),
                ),
            }
        }
    }

    fn dismiss_those_who_cannot_fit(&mut self) {
        let set_limit = self.ledger.summary.set_limit;
        if std::mem::replace(&mut self.queue.screened_for, set_limit) == set_limit {
            return;
        }
        let hopeless = |(place, waiter): (&Place, &Waiter)| {
            let error = waiter.request.limit_under(set_limit).err().filter(|_| place.needs_room)?;
            Some((Arc::clone(&waiter.owner), error))
        };
        for (owner, error) in self.queue.entries().filter_map(hopeless).collect::<Vec<_>>() {
            self.answer(&owner, Err(error));
        }
    }

    /// The limit to check and report, unless the request is one that must fail.
    fn limit_for(&self, request: &Request, held: Option<Lease>) -> Result<Option<i64>, Error> {
        let summary = &self.ledger.summary;
        let Some(lease) = held else { return request.limit_under(summary.set_limit).map(Some) };
        request.check_matches(&lease)?;
        Ok(summary.set_limit.or(request.limit).or(summary.latest_limit))
    }

    fn has_room(&self, request: &Request, limit: i64) -> bool {
        self.ledger.used() <= limit - request.permits()
    }

    /// Grants the request if its owner holds already or there is room.
    fn admit(&mut self, owner: &[u8], request: &Request, held: Option<Lease>) -> Answer {
        let limit = self.limit_for(request, held)?;
        if held.is_none() && !limit.is_some_and(|limit| self.has_room(request, limit)) {
            return Ok(None);
        }
        let (token, lease) = self.ledger.grant(owner, request, held, self.tokens)?;
        Ok(Some(Grant {
            token,
            expires_at: lease.expires_at,
            ttl: request.ttl,
            waited_ms: 0,
            used: self.ledger.used(),
            limit,
            slot: lease.record.slot.filter(|_| request.slot),
            renewed: held.is_some(),
        }))
    }

    fn answer(&mut self, owner: &[u8], answer: Answer) {
        if let Some(waiter) = self.queue.remove(owner) {
            self.answers.push((waiter, answer));
        }
    }
}
