//! An acquire, for one name or several: all or none, at one instant.
//!
//! The `semaphores` here are always all those of the wait, in the order of its names. A wait that can't
//! be granted at once joins every queue. The serve loop then grants a wait for one name. For a
//! multi-acquire it only reserves permits, and [`advance`] grants it once every queue has done that.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::Semaphore;
use crate::queue::{Place, Wait, Waiter};
use crate::{Error, Grants, Request, Store};

pub(crate) enum Admission {
    Granted(Grants),
    Refused,
    Queued(Arc<Wait>),
}

/// How a multi-acquire stands in one queue.
enum Standing {
    Reserved(Place),
    /// With the wait's place, if it has one yet.
    Waiting(Option<Place>),
    Gone,
    /// It must queue anew: its owner's lease has ended, or its group no longer has room.
    Outdated,
}

/// Grants the call, refuses it or, if it `blocks`, queues it as though it had come `seniority_ms` ago.
pub(crate) fn acquire<S: Store>(
    semaphores: &mut [Semaphore<S>],
    wait: Wait,
    seniority_ms: i64,
    blocks: bool,
) -> Result<Admission, Error> {
    for (semaphore, part) in semaphores.iter_mut().zip(&wait.parts) {
        semaphore.validate(&wait.owner, &part.request, blocks)?;
    }
    let (mut is_first, mut fits) = (true, true);
    for (semaphore, part) in semaphores.iter_mut().zip(&wait.parts) {
        semaphore.settle_for(&wait.owner);
        is_first &= semaphore.context.pause.is_none()
            && (semaphore.held.is_some() || semaphore.queue.is_empty());
        fits &= semaphore.fits(&part.request)?;
    }
    if is_first && fits {
        return grant_all(semaphores, &wait).map(Admission::Granted);
    } else if is_first && !blocks {
        return Ok(Admission::Refused);
    }

    // A call that doesn't block stands in the queues just long enough to see whether its turn is now. It
    // is a newcomer there, even if its owner has a place.
    let wait = Arc::new(wait);
    let priority = wait.parts[0].request.priority;
    let mut place = Place::new(priority, wait.since_us - seniority_ms * 1000, wait.call);
    if blocks {
        place = semaphores[0].queue.place_for(&wait.owner, place);
        for semaphore in semaphores.iter_mut() {
            semaphore.end_wait_of(&wait.owner, Err(Error::Replaced));
        }
    }
    join_all(semaphores, &wait, place);
    let granted = if wait.is_multi() { advance(semaphores, &wait) } else { Ok(None) };
    let granted = take_own_answer(semaphores, &wait).unwrap_or(granted);
    if blocks && matches!(granted, Ok(None)) {
        return Ok(Admission::Queued(wait));
    }
    for semaphore in semaphores {
        semaphore.queue.leave(&wait);
        if matches!(granted, Ok(Some(_))) {
            semaphore.end_wait_of(&wait.owner, Err(Error::Replaced));
        }
        semaphore.serve();
    }
    Ok(granted?.map_or(Admission::Refused, Admission::Granted))
}

/// Brings a multi-acquire's queues up to date, and grants it if every one has reserved its permits.
pub(crate) fn advance<S: Store>(
    semaphores: &mut [Semaphore<S>],
    wait: &Arc<Wait>,
) -> Result<Option<Grants>, Error> {
    // The first queue gives the wait its place, and the others take that over.
    let (mut place, mut is_ready) = (None, true);
    for index in 0..semaphores.len() {
        let place_here = match semaphores[index].standing_of(wait, place)? {
            Standing::Reserved(place) => Some(place),
            Standing::Waiting(place) => {
                is_ready = false;
                place
            }
            Standing::Gone => return Ok(None),
            Standing::Outdated => {
                queue_anew(semaphores, wait);
                return Ok(None);
            }
        };
        if index == 0 {
            place = place_here;
        }
    }
    is_ready.then(|| grant_all(semaphores, wait)).transpose()
}

fn join_all<S: Store>(semaphores: &mut [Semaphore<S>], wait: &Arc<Wait>, place: Place) {
    let mut is_inactive = false;
    for (part, semaphore) in semaphores.iter_mut().enumerate() {
        let place = place.with_need_of_room(semaphore.held.is_none());
        let waiter = Waiter { wait: Arc::clone(wait), part, place };
        let waits_for_turn = waiter.turn_group().is_some();
        semaphore.enqueue(waiter, is_inactive);
        semaphore.serve_up_to((!wait.is_multi()).then_some(wait.call));
        is_inactive |= waits_for_turn;
    }
}

fn queue_anew<S: Store>(semaphores: &mut [Semaphore<S>], wait: &Arc<Wait>) {
    let Some(first) = semaphores[0].queue.get(wait) else { return };
    let arrival_us = wait.since_us.min(first.place.arrival_us);
    let place = Place::new(first.request().priority, arrival_us, wait.call);
    for semaphore in semaphores.iter_mut() {
        semaphore.queue.leave(wait);
        semaphore.settle();
        semaphore.held = semaphore.ledger.lease(&wait.owner, None);
    }
    join_all(semaphores, wait, place);
}

/// For a wait that has just been found to fit everywhere.
fn grant_all<S: Store>(semaphores: &mut [Semaphore<S>], wait: &Wait) -> Result<Grants, Error> {
    let mut grants = SmallVec::new();
    for (semaphore, part) in semaphores.iter_mut().zip(&wait.parts) {
        let held = semaphore.held.take();
        let limit = semaphore.judge(&part.request, held.as_ref())?.limit;
        grants.push(semaphore.grant(wait, &part.request, held.as_ref(), limit)?);
        if !semaphore.queue.is_empty() {
            semaphore.follow_groups();
            semaphore.queue.leave(wait);
            semaphore.end_wait_of(&wait.owner, Err(Error::Replaced));
            semaphore.serve();
        }
    }
    Ok(wait.granted(grants, semaphores[0].context.now))
}

/// What a serve loop has answered the call that is still running, which is then its own reply.
fn take_own_answer<S>(
    semaphores: &mut [Semaphore<S>],
    wait: &Wait,
) -> Option<Result<Option<Grants>, Error>> {
    semaphores.iter_mut().find_map(|semaphore| {
        let index =
            semaphore.effects.answers.iter().rposition(|(other, _)| other.call == wait.call)?;
        let (answer, now) = (semaphore.effects.answers.remove(index).1, semaphore.context.now);
        Some(answer.map(|grant| grant.map(|grant| wait.granted(smallvec![grant], now))))
    })
}

impl<S: Store> Semaphore<'_, S> {
    /// Finds what would make an acquire fail, and writes nothing.
    fn validate(&mut self, owner: &[u8], request: &Request, blocks: bool) -> Result<(), Error> {
        self.held = self.ledger.lease(owner, None);
        if request.only_if_new && (self.held.is_some() || self.queue.find(owner).is_some()) {
            return Err(Error::AlreadyPresent);
        }
        self.fits(request)?;
        self.check_next_token()?;
        match self.context.pause {
            Some(pause) if !blocks => Err(Error::Grace(pause)),
            _ => Ok(()),
        }
    }

    /// Settles, in which an earlier call of this owner may be granted.
    fn settle_for(&mut self, owner: &[u8]) {
        self.settle();
        if !self.effects.answers.is_empty() {
            self.held = self.ledger.lease(owner, None);
        }
    }

    fn fits(&mut self, request: &Request) -> Result<bool, Error> {
        let held = self.held.clone();
        Ok(self.judge(request, held.as_ref())?.fits)
    }

    fn check_next_token(&mut self) -> Result<(), Error> {
        self.tokens.peek(self.ledger.store.last_token()?, self.context.now).map(drop)
    }

    /// Serves the queue. An inactive waiter first takes the wait's `place`, if that is known by now.
    fn standing_of(&mut self, wait: &Wait, place: Option<Place>) -> Result<Standing, Error> {
        if let (Some(waiter), Some(place)) = (self.queue.get(wait).cloned(), place)
            && self.queue.is_inactive(&waiter)
        {
            self.queue.leave(wait);
            self.enqueue(waiter.at(place.with_need_of_room(waiter.place.needs_room)), false);
        }
        self.settle();
        let Some(waiter) = self.queue.get(wait).cloned() else { return Ok(Standing::Gone) };
        if self.queue.has_lost_group_room(&waiter) {
            return Ok(Standing::Outdated);
        }
        // Nothing may be granted during a pause. From the line, the waiter is served anew when that ends.
        if self.context.pause.is_some() {
            self.queue.unreserve(waiter.place);
        }
        if !self.queue.is_reserved(&waiter) {
            return Ok(Standing::Waiting(self.queue.has_had_turn(&waiter).then_some(waiter.place)));
        }
        self.held = self.ledger.lease(&wait.owner, None);
        let fits = self.fits(waiter.request())?;
        self.check_next_token()?;
        let is_as_queued = waiter.place.needs_room || self.held.is_some();
        Ok(if fits && is_as_queued { Standing::Reserved(waiter.place) } else { Standing::Outdated })
    }
}
