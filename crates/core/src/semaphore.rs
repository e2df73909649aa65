//! The operations that write. Each checks all that can fail, then writes, then serves the queue.

use std::sync::Arc;

use crate::bounds::CROWD;
use crate::ledger::{LEAST_SLACK_MS, Ledger};
use crate::queue::Place;
use crate::{
    BATCH, Call, Change, Error, Key, Lease, MAX_PERMITS, Now, Pause, Queue, Reason, Repair,
    Request, Store, Tally, Token, TokenFloor, Ttl, UnixMs, Waiter,
};

/// What the server's settings and its authority ask of one operation.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub now: Now,
    /// Nothing is granted during one.
    pub pause: Option<Pause>,
    pub default_ttl: Ttl,
    /// A lease that is longer than this is *long*: no grace period would outlast it.
    pub ordinary_ms: i64,
    /// Grants from this token on are known to have been made among leases without weights or slots.
    pub plain_from: Option<Token>,
}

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
    /// The call that has joined the queue.
    pub queued: Option<Arc<Waiter>>,
    /// Calls that have left the queue, in order.
    pub answers: Vec<(Arc<Waiter>, Answer)>,
    pub changes: Vec<Change>,
    /// Every lease and every wait has ended, and these are the waits.
    pub reset: Option<Queue>,
    /// When to call [`Semaphore::reclaim`], unless another operation comes first.
    pub wake_at: Option<UnixMs>,
    /// The same, in order to delete a crowd's keys before they expire.
    pub clear_at: Option<UnixMs>,
    /// To be passed to the next operation.
    pub repair: Option<Repair>,
    pub tally: Tally,
    pub has_weights_or_slots: bool,
}

/// One semaphore at one moment. Nothing is complete until [`Self::finish`].
pub struct Semaphore<'a, S> {
    ledger: Ledger<'a, S>,
    queue: &'a mut Queue,
    tokens: &'a mut TokenFloor,
    terms: &'a Terms,
    queued: Option<Arc<Waiter>>,
    answers: Vec<(Arc<Waiter>, Answer)>,
    reset: Option<Queue>,
    /// The head of the queue has not been looked at since the last change.
    unserved: bool,
}

impl<'a, S: Store> Semaphore<'a, S> {
    pub fn open(
        store: &'a mut S,
        queue: &'a mut Queue,
        repair: Option<Repair>,
        tokens: &'a mut TokenFloor,
        terms: &'a Terms,
    ) -> Result<Self, Error> {
        let mut ledger = Ledger::open(store, terms.now)?;
        ledger.repair = repair;
        let (queued, answers, reset) = Default::default();
        Ok(Self { ledger, queue, tokens, terms, queued, answers, reset, unserved: true })
    }

    /// Grants, refuses or, given a call that waits, queues. It counts as `seniority_ms` older.
    pub fn acquire(
        &mut self,
        owner: &[u8],
        request: &Request,
        seniority_ms: i64,
        call: Option<Call>,
    ) -> Result<Admission, Error> {
        let (ticket, since_us) = (call.as_ref().map(|call| call.ticket), self.terms.now.steady_us);
        let mut held = self.ledger.lease(owner, None);
        let waits = self.queue.find(owner).is_some();
        if request.only_if_new && (held.is_some() || waits) {
            return Err(Error::AlreadyPresent);
        }
        self.limit_for(request, held)?;
        self.tokens.peek(self.ledger.store.last_token()?, self.ledger.now)?;
        if let (Some(pause), None) = (self.terms.pause, ticket) {
            return Err(Error::Grace(pause));
        }

        self.settle();
        if waits {
            held = self.ledger.lease(owner, None);
        }
        let place = Place::new(request.priority, since_us - seniority_ms * 1000, ticket);
        // A call that doesn't wait is a newcomer, even if its owner has a place.
        let place = if ticket.is_some() { self.queue.place_for(owner, place) } else { place };
        let may_enter =
            self.terms.pause.is_none() && (held.is_some() || !self.queue.anyone_ahead_of(place));
        let grant = if may_enter { self.admit(owner, request, held)? } else { None };

        let replaces = waits && (grant.is_some() || ticket.is_some());
        if replaces {
            self.answer(owner, Err(Error::Replaced));
        }
        let admission = match (grant, call) {
            (Some(grant), _) => Admission::Granted(grant),
            (None, None) => Admission::Refused,
            (None, Some(call)) => {
                let (owner, place) = (owner.into(), place.with_need_of_room(held.is_none()));
                let waiter = Waiter { call, owner, request: *request, since_us, place };
                self.queued = Some(self.queue.insert(waiter));
                Admission::Queued
            }
        };
        if replaces {
            self.serve();
        }
        // With its older call gone from the head, the queue may have moved up as far as this one.
        match self.answers.iter().position(|(waiter, _)| Some(waiter.call.ticket) == ticket) {
            Some(index) => {
                self.queued = None;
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
    ) -> Option<UnixMs> {
        self.settle();
        let lease = self.ledger.lease(owner, token)?;
        if lease.record.is_revoked || self.may_have_lost_its_weight(&lease) {
            return None;
        }
        let ttl = ttl.or(lease.record.ttl).unwrap_or(self.terms.default_ttl);
        Some(self.ledger.refresh(owner, lease, ttl))
    }

    /// A lease whose record was evicted would count as one permit, so it must lapse within the grace
    /// period, even if that is by now a restart's or another server's.
    fn may_have_lost_its_weight(&mut self, lease: &Lease) -> bool {
        lease.record.token.is_none()
            && self.terms.pause.is_some_and(|pause| pause.reason != Reason::Doubt)
            && self.terms.plain_from.is_none_or(|from| {
                !self.ledger.store.last_token().is_ok_and(|last| last >= Some(from))
            })
    }

    /// Whether there was a live lease to revoke.
    pub fn revoke(&mut self, owner: &[u8], token: Option<Token>) -> bool {
        self.settle();
        let Some(lease) = self.ledger.lease(owner, token) else { return false };
        if !lease.record.is_revoked {
            self.ledger.revoke(owner, lease, self.terms.default_ttl);
        }
        true
    }

    /// Puts back leases that the keys have lost. It comes before any other operation.
    pub fn restore<'o>(&mut self, leases: impl IntoIterator<Item = (&'o [u8], Lease)>) {
        self.ledger.restore(leases);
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
        self.reset = Some(std::mem::take(self.queue));
        self.ledger.release_all()
    }

    /// Catches up with time, with waiters that left and with other programs' writes.
    fn settle(&mut self) {
        self.ledger.tidy();
        self.serve();
    }

    pub fn finish(mut self) -> Effects {
        self.ledger.commit();
        let now = self.terms.now.unix_ms();
        let wake_at = match (self.queue.is_empty(), self.unserved) {
            _ if self.ledger.repair.is_some() => Some(now),
            (true, _) => None,
            (false, true) => Some(now),
            (false, false) => self.ledger.next_change(),
        };
        let store = &self.ledger.store;
        let crowd_deadline = (store.owner_count() > CROWD).then(|| store.deadline(Key::Owners));
        Effects {
            queued: self.queued,
            answers: self.answers,
            changes: self.ledger.changes,
            reset: self.reset,
            wake_at,
            clear_at: crowd_deadline.flatten().map(|at| at - LEAST_SLACK_MS).filter(|&at| at > now),
            repair: self.ledger.repair,
            tally: self.ledger.tally,
            has_weights_or_slots: self.ledger.summary.has_weights_or_slots(),
        }
    }

    /// The one place where waiters are granted.
    ///
    /// It stops at the first who doesn't fit, even if a smaller request behind would: letting that
    /// one pass could starve the large request for ever.
    fn serve(&mut self) {
        let set_limit = self.ledger.summary.set_limit;
        if !self.queue.is_screened_for(set_limit) {
            let hopeless = self.queue.screen(set_limit).into_iter();
            self.answers.extend(hopeless.map(|(waiter, error)| (waiter, Err(error))));
        }
        self.unserved = !self.queue.is_screened_for(set_limit);
        for step in 0.. {
            let (None, Some((place, head))) = (self.terms.pause, self.queue.head()) else { return };
            if step >= BATCH || self.answers.len() >= BATCH {
                self.unserved = true;
                return;
            }
            let limit = head.request.limit_under(set_limit);
            if place.needs_room && limit.is_ok_and(|limit| !self.has_room(&head.request, limit)) {
                return;
            }
            let head = Arc::clone(head);
            let held = self.ledger.lease(&head.owner, None);
            if held.is_none() && !place.needs_room {
                self.queue.send_head_back();
                continue;
            }
            let waited_ms = self.terms.now.ms_since(head.since_us);
            let answer = match self.admit(&head.owner, &head.request, held) {
                Ok(None) => return,
                outcome => outcome.map(|grant| grant.map(|grant| Grant { waited_ms, ..grant })),
            };
            self.queue.pop();
            self.answers.push((head, answer));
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
