//! The operations that write. Each checks all that can fail, then writes, then serves the queue.

mod claims;
mod serve;
mod terms;

use std::mem::take;
use std::sync::Arc;

pub(crate) use claims::Claim;
pub use terms::{Admission, Answer, Effects, Grant, Terms};

use crate::bounds::CROWD;
use crate::ledger::{LEAST_SLACK_MS, Ledger};
use crate::queue::Place;
use crate::{
    BATCH, Call, Error, GroupId, Key, Lease, MAX_PERMITS, Queue, Reason, Repair, Request, Store,
    Token, TokenFloor, Ttl, UnixMs, Waiter,
};

/// One semaphore at one moment. Nothing is complete until [`Self::finish`].
pub struct Semaphore<'a, S> {
    ledger: Ledger<'a, S>,
    queue: &'a mut Queue,
    tokens: &'a mut TokenFloor,
    terms: &'a Terms,
    queued: Option<Arc<Waiter>>,
    answers: Vec<(Arc<Waiter>, Answer)>,
    set_aside: Vec<Arc<Waiter>>,
    reset: Option<Queue>,
    /// The head of the queue has not been looked at since the last change.
    unserved: bool,
    most_served: usize,
}

impl<'a, S: Store> Semaphore<'a, S> {
    #[inline(always)]
    pub fn open(
        store: &'a mut S,
        queue: &'a mut Queue,
        repair: Option<Repair>,
        tokens: &'a mut TokenFloor,
        terms: &'a Terms,
    ) -> Result<Self, Error> {
        let mut ledger = Ledger::open(store, terms.now)?;
        ledger.repair = repair;
        queue.doubt_groups(Some(&ledger.summary));
        let (queued, answers, set_aside, reset) = Default::default();
        Ok(Self {
            ledger,
            queue,
            tokens,
            terms,
            queued,
            answers,
            set_aside,
            reset,
            unserved: true,
            most_served: BATCH,
        })
    }

    /// Saves reporting changes that concern no long lease.
    pub(crate) fn report_only_long_leases(&mut self) {
        self.ledger.unwatched_up_to_ms = Some(self.terms.ordinary_ms);
    }

    /// Grants, refuses or, if it `blocks`, queues the call. It counts as `seniority_ms` older.
    pub fn acquire(
        &mut self,
        owner: &[u8],
        request: &Request,
        seniority_ms: i64,
        call: Call,
        blocks: bool,
    ) -> Result<Admission, Error> {
        let (ticket, since_us) = (call.ticket, self.terms.now.steady_us);
        let (mut held, waits) = self.validate(owner, request, blocks)?;
        self.settle();
        if waits {
            held = self.ledger.lease(owner, None);
        }

        if self.terms.pause.is_none() && (held.is_some() || self.queue.is_empty()) {
            match self.admit(owner, request, held.as_ref())? {
                Some(grant) => return Ok(self.granted(owner, grant, waits)),
                None if !blocks => return Ok(Admission::Refused),
                None => {}
            }
        }

        // A call that doesn't wait is a newcomer, even if its owner has a place. It stands in the queue
        // just long enough to see whether its turn is now.
        let mut place = Place::new(request.priority, since_us - seniority_ms * 1000, ticket);
        if blocks && waits {
            place = self.queue.place_for(owner, place);
            self.answer(owner, Err(Error::Replaced));
        }
        let waiter = Waiter {
            call,
            owner: owner.into(),
            request: request.clone(),
            since_us,
            place: place.with_need_of_room(held.is_none()),
        };
        let waiter = self.enqueue(waiter, false);
        self.serve_up_to(Some(ticket));
        if let Some(index) =
            self.answers.iter().rposition(|(waiter, _)| waiter.call.ticket == ticket)
        {
            let grant = self.answers.remove(index).1?;
            return Ok(grant.map_or(Admission::Refused, |grant| self.granted(owner, grant, true)));
        }
        if blocks {
            self.queued = Some(waiter);
            return Ok(Admission::Queued);
        }
        self.queue.leave(owner, ticket);
        self.serve();
        Ok(Admission::Refused)
    }

    /// Finds what would make an acquire fail. Gives the owner's lease, and whether it waits already.
    fn validate(
        &mut self,
        owner: &[u8],
        request: &Request,
        blocks: bool,
    ) -> Result<(Option<Lease>, bool), Error> {
        let (held, waits) = (self.ledger.lease(owner, None), self.queue.find(owner).is_some());
        if request.only_if_new && (held.is_some() || waits) {
            return Err(Error::AlreadyPresent);
        }
        self.judge(request, held.as_ref())?;
        self.tokens.peek(self.ledger.store.last_token()?, self.ledger.now)?;
        self.terms
            .pause
            .filter(|_| !blocks)
            .map_or(Ok((held, waits)), |pause| Err(Error::Grace(pause)))
    }

    fn granted(&mut self, owner: &[u8], grant: Grant, queue_has_moved: bool) -> Admission {
        if queue_has_moved {
            self.answer(owner, Err(Error::Replaced));
            self.serve();
        }
        Admission::Granted(grant)
    }

    /// The new expiry, or `None` if the lease is lost.
    pub fn refresh(
        &mut self,
        owner: &[u8],
        ttl: Option<Ttl>,
        token: Option<Token>,
    ) -> Option<UnixMs> {
        let lease = self.settled_lease(owner, token)?;
        if lease.record.is_revoked || self.may_have_lost_its_weight(&lease) {
            return None;
        }
        let ttl = ttl.or(lease.record.ttl).unwrap_or(self.terms.default_ttl);
        Some(self.ledger.refresh(owner, lease, ttl))
    }

    /// Settles, and gives the owner's live lease.
    fn settled_lease(&mut self, owner: &[u8], token: Option<Token>) -> Option<Lease> {
        // A holder that is alone leaves nothing to purge and nobody to serve.
        if self.ledger.store.owner_count() == 1
            && self.queue.is_empty()
            && let Some(lease) = self.ledger.lease(owner, token)
        {
            self.ledger.follow_other_programs();
            return Some(lease);
        }
        self.settle();
        self.ledger.lease(owner, token)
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
        let Some(lease) = self.settled_lease(owner, token) else { return false };
        if !lease.record.is_revoked {
            self.ledger.revoke(owner, lease, self.terms.default_ttl);
        }
        true
    }

    pub fn permits_of(&mut self, owner: &[u8]) -> Option<i64> {
        self.ledger.lease(owner, None).map(|lease| lease.record.permits)
    }

    /// The permits that the lease now has, or `None` if it is lost.
    pub fn resize(
        &mut self,
        owner: &[u8],
        permits: i64,
        token: Option<Token>,
    ) -> Result<Option<i64>, Error> {
        if self.ledger.lease(owner, token).is_some_and(|lease| lease.record.slots.is_some()) {
            return Err(Error::ResizeWithSlots);
        }
        let Some(lease) = self.settled_lease(owner, token) else { return Ok(None) };
        let more = permits - lease.record.permits;
        if more == 0 || more > 0 && !self.may_grow(&lease, more) {
            return Ok(Some(lease.record.permits));
        }
        self.ledger.resize(owner, lease, permits);
        self.serve();
        Ok(Some(permits))
    }

    fn may_grow(&mut self, lease: &Lease, more: i64) -> bool {
        let (summary, group) =
            (self.ledger.summary, self.ledger.group(lease.record.group.as_ref()));
        self.queue.is_empty()
            && self.terms.pause.is_none()
            && !lease.record.is_revoked
            && summary
                .set_limit
                .or(summary.latest_limit)
                .is_some_and(|limit| self.ledger.used() <= limit - more)
            && group.set_limit.or(group.latest_limit).is_none_or(|limit| group.used <= limit - more)
    }

    /// Puts back leases that the keys have lost. It comes before any other operation.
    pub fn restore<'o>(&mut self, leases: impl IntoIterator<Item = (&'o [u8], &'o Lease)>) {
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
        // A timer can come again at once, and may share its turn with a large command.
        self.most_served = BATCH / 4;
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

    /// Sets or removes a group's limit, and says whether it had one.
    pub fn limit_group(&mut self, id: &GroupId, limit: Option<i64>, only_if_unset: bool) -> bool {
        self.ledger.tidy();
        let was_set = self.ledger.group(Some(id)).set_limit.is_some();
        if !(was_set && only_if_unset) {
            self.ledger.change_group_limit(id, limit);
        }
        if self.ledger.tally.limit_changed {
            self.queue.forget_screening();
        }
        self.serve();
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
        self.reset = Some(take(self.queue));
        self.ledger.release_all()
    }

    /// Catches up with time, with waiters that left and with other programs' writes.
    fn settle(&mut self) {
        self.ledger.tidy();
        self.serve();
    }

    #[inline(always)]
    pub fn finish(&mut self) -> Effects {
        self.ledger.commit();
        self.follow_groups();
        self.queue.see_totals(&self.ledger.summary, self.ledger.ungrouped_used());
        let now = self.terms.now.unix_ms();
        let wake_at = match (self.queue.is_empty(), self.unserved) {
            _ if self.ledger.repair.is_some() => Some(now),
            (true, _) => None,
            (false, true) => Some(now),
            (false, false) => self.ledger.next_change(),
        };
        let store = &self.ledger.store;
        let crowd_deadline = (store.owner_count() > CROWD).then(|| store.deadline(Key::Owners));
        let clear_at =
            crowd_deadline.flatten().map(|at| at - LEAST_SLACK_MS).filter(|&at| at > now);
        Effects {
            clear_at: if self.ledger.has_lasting_backlog() { Some(now) } else { clear_at },
            queued: self.queued.take(),
            answers: take(&mut self.answers),
            set_aside: take(&mut self.set_aside),
            changes: take(&mut self.ledger.changes),
            reset: self.reset.take(),
            wake_at,
            repair: self.ledger.repair,
            tally: self.ledger.tally,
            has_weights_or_slots: self.ledger.summary.has_weights_or_slots(),
        }
    }
}
