//! One semaphore's part in a wait for several. The scheduler runs each step on all of them in turn.

use super::{Grant, Semaphore};
use crate::queue::Place;
use crate::{Error, Request, Store, Ticket, Waiter};

/// How a claim stands.
pub(crate) enum Claim {
    Aside(Place),
    /// With the wait's place, if it has one yet.
    Waiting(Option<Place>),
    Gone,
    /// The wait must queue anew: its owner's lease has ended, or its group no longer has room.
    Outdated,
}

impl<S: Store> Semaphore<'_, S> {
    /// Finds what would make the call fail, and says whether it could be granted without queueing. It
    /// writes nothing.
    pub(crate) fn check(
        &mut self,
        owner: &[u8],
        request: &Request,
        blocks: bool,
    ) -> Result<bool, Error> {
        let (held, _) = self.validate(owner, request, blocks)?;
        let is_first = held.is_some() || self.queue.is_empty();
        Ok(is_first && self.terms.pause.is_none() && self.judge(request, held.as_ref())?.1)
    }

    /// Queues a claim, and says whether it waits in a group.
    pub(crate) fn join(&mut self, claim: Waiter, is_dormant: bool, replaces: bool) -> bool {
        self.settle();
        if replaces {
            self.answer(&claim.owner, Err(Error::Replaced));
        }
        let place = claim.place.with_need_of_room(self.ledger.lease(&claim.owner, None).is_none());
        let claim = self.enqueue(Waiter { place, ..claim }, is_dormant);
        self.serve();
        claim.request.group.is_some() && place.needs_room
    }

    /// Serves the queue, after a dormant claim has taken the wait's place, if there is one.
    pub(crate) fn advance(
        &mut self,
        owner: &[u8],
        ticket: Ticket,
        place: Option<Place>,
    ) -> Result<Claim, Error> {
        let dormant =
            self.queue.get(owner, ticket).filter(|claim| self.queue.is_dormant(claim)).cloned();
        if let (Some(claim), Some(place)) = (dormant, place) {
            self.queue.leave(owner, ticket);
            self.enqueue(claim.at(place.with_need_of_room(claim.place.needs_room)), false);
        }
        self.settle();
        let Some(claim) = self.queue.get(owner, ticket).cloned() else { return Ok(Claim::Gone) };
        if self.queue.is_barred(&claim) {
            return Ok(Claim::Outdated);
        }
        // From the line, it is set aside anew when the pause ends.
        if self.terms.pause.is_some() {
            self.queue.put_back(claim.place);
        }
        if !self.queue.is_aside(&claim) {
            return Ok(Claim::Waiting(self.queue.has_had_turn(&claim).then_some(claim.place)));
        }
        let held = self.ledger.lease(owner, None);
        let (_, fits) = self.judge(&claim.request, held.as_ref())?;
        self.tokens.peek(self.ledger.store.last_token()?, self.ledger.now)?;
        let is_as_queued = claim.place.needs_room || held.is_some();
        Ok(if fits && is_as_queued { Claim::Aside(claim.place) } else { Claim::Outdated })
    }

    /// Grants a claim that has just been found to fit.
    pub(crate) fn take(
        &mut self,
        owner: &[u8],
        ticket: Ticket,
        request: &Request,
    ) -> Result<Grant, Error> {
        self.ledger.tidy();
        let held = self.ledger.lease(owner, None);
        let (limit, _) = self.judge(request, held.as_ref())?;
        let grant = self.grant(owner, request, held.as_ref(), limit)?;
        self.follow_groups();
        self.queue.leave(owner, ticket);
        self.answer(owner, Err(Error::Replaced));
        self.serve();
        Ok(grant)
    }
}
