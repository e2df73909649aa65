//! An acquire, for one name or several: all or none, at one instant.
//!
//! The `semaphores` here are always all those of the wait, in the order of its names. A wait that can't be
//! granted stands in line at one name that holds it up. When its turn comes there, the serve loop grants a
//! wait for one name. A multi-acquire is [advanced](advance): it is granted, or goes to stand at another.

use std::cmp::Reverse;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::Semaphore;
use crate::ledger::HoldUp;
use crate::name::digest;
use crate::queue::{Flow, Place, Wait, Waiter};
use crate::{Error, Grants, Hindrance, Refusal, Request, Store};

/// Names may rank groups differently, so multi-acquires could give way to each other in a circle, with no end
/// and no grant. One that has been advanced this often in vain is *restless*: it heeds only room, and no line.
const MOST_ADVANCES_IN_VAIN: u8 = 8;

pub(crate) enum Admission {
    Granted(Grants),
    Refused(Refusal),
    Queued(Arc<Wait>),
}

/// How a call may wait.
#[derive(Clone, Copy)]
pub(crate) struct Queueing {
    pub blocks: bool,
    pub seniority_ms: i64,
    pub most_waiters: Option<i64>,
}

/// A wait at one of its names.
struct Standing {
    waiter: Waiter,
    hold_up: Option<HoldUp>,
    is_first: bool,
}

type Standings = SmallVec<[Standing; 1]>;

/// Grants the call, refuses it or queues it.
pub(crate) fn acquire<S: Store>(
    semaphores: &mut [Semaphore<S>],
    wait: Wait,
    Queueing { blocks, seniority_ms, most_waiters }: Queueing,
) -> Result<Admission, Error> {
    find_held(semaphores, &wait);
    for (semaphore, part) in semaphores.iter_mut().zip(&wait.parts) {
        semaphore.validate(&wait.owner, &part.request, blocks)?;
    }
    semaphores.iter_mut().for_each(Semaphore::settle);
    // In that, an earlier call of this owner may have been granted.
    if semaphores.iter().any(|semaphore| !semaphore.effects.answers.is_empty()) {
        find_held(semaphores, &wait);
        check_all(semaphores, &wait)?;
    }
    if fits_uncontested(semaphores, &wait)? {
        return grant_all(semaphores, &wait).map(Admission::Granted);
    }

    // A call that doesn't block is a newcomer in the queues, even if its owner has a place.
    let (wait, first) = (Arc::new(wait), &semaphores[0].queue);
    let request = &wait.parts[0].request;
    let mut place = Place::new(request.priority, wait.since_us - seniority_ms * 1000, wait.call);
    let is_too_many = most_waiters.is_some_and(|most| {
        first.group_waiters(request.group_id()) as i64 >= most && first.find(&wait.owner).is_none()
    });
    if blocks {
        place = first.place_for(&wait.owner, place);
        replace_older_wait(semaphores, &wait);
    }
    let standings = examine(semaphores, &wait, place, false)?;
    let Some((station, hold_up)) = longest_hold_up(&standings) else {
        let grants = grant_in_turn(semaphores, &wait, &standings);
        replace_older_wait(semaphores, &wait);
        semaphores.iter_mut().for_each(Semaphore::serve);
        return grants.map(Admission::Granted);
    };
    if !blocks || is_too_many {
        let mut refusal = semaphores[station].refusal(hold_up);
        if is_too_many {
            let first = &semaphores[0];
            (refusal.reason, refusal.name) = (Hindrance::MaxWaiters, first.name.clone());
            refusal.waiters = first.queue.group_waiters(wait.parts[0].request.group_id()) as i64;
        }
        return Ok(Admission::Refused(refusal));
    }
    join(semaphores, &wait, &standings);
    semaphores.iter_mut().for_each(Semaphore::serve);
    Ok(take_own_answer(semaphores, &wait)?.map_or(Admission::Queued(wait), Admission::Granted))
}

/// Grants a multi-acquire, or has it wait where it is held up now.
pub(crate) fn advance<S: Store>(
    semaphores: &mut [Semaphore<S>],
    wait: &Arc<Wait>,
) -> Result<Option<Grants>, Error> {
    for semaphore in semaphores.iter_mut() {
        semaphore.is_advancing = true;
        semaphore.settle();
    }
    // A changed limit may just have ended it.
    let registered = semaphores.iter().map(|semaphore| semaphore.queue.get(wait).cloned());
    let Some(registered) = registered.collect::<Option<Vec<_>>>() else { return Ok(None) };
    find_held(semaphores, wait);
    check_all(semaphores, wait)?;
    let state = semaphores.iter_mut().zip(&wait.parts).fold(0, |state, (semaphore, part)| {
        digest((state, semaphore.queue.turns_given, semaphore.ledger.used_for(&part.request)))
    });
    let is_restless = wait.advances.count(state as u16) > MOST_ADVANCES_IN_VAIN;
    let standings = examine(semaphores, wait, registered[0].place, is_restless)?;

    let mut grants = None;
    if longest_hold_up(&standings).is_none() {
        semaphores.iter_mut().try_for_each(Semaphore::check_next_token)?;
        grants = Some(grant_in_turn(semaphores, wait, &standings)?);
    } else if standings.iter().zip(&registered).any(|(now, then)| now.waiter.holds != then.holds) {
        semaphores.iter_mut().for_each(|semaphore| _ = semaphore.queue.leave(wait));
        join(semaphores, wait, &standings);
    } else {
        take_station(semaphores, &standings, None, !is_restless);
    }
    for semaphore in semaphores {
        semaphore.effects.advance.retain(|&call| call != wait.call);
        semaphore.serve();
    }
    Ok(grants)
}

/// Finds what the owner has of each name already.
fn find_held<S: Store>(semaphores: &mut [Semaphore<S>], wait: &Wait) {
    let mut retried_at = None;
    for is_window in [false, true] {
        for (semaphore, part) in semaphores.iter_mut().zip(&wait.parts) {
            if part.request.is_window == is_window {
                semaphore.held = semaphore.held_by(&wait.owner, &part.request, retried_at);
                let lease = semaphore.held.as_ref().and_then(|held| held.lease());
                let lease = lease.filter(|lease| lease.details.counted == wait.counted());
                retried_at = retried_at.or(lease.and_then(|lease| lease.details.acquired_at));
            }
        }
    }
}

fn check_all<S: Store>(semaphores: &mut [Semaphore<S>], wait: &Wait) -> Result<(), Error> {
    for (semaphore, part) in semaphores.iter_mut().zip(&wait.parts) {
        let held = semaphore.held.clone();
        semaphore.check(&part.request, held.as_ref())?;
    }
    Ok(())
}

/// The usual case, in which no place is needed.
fn fits_uncontested<S: Store>(semaphores: &mut [Semaphore<S>], wait: &Wait) -> Result<bool, Error> {
    for (semaphore, part) in semaphores.iter_mut().zip(&wait.parts) {
        if !semaphore.queue.is_empty()
            || semaphore.context.pause.is_some()
            || semaphore.held.is_none() && semaphore.ledger.hold_up(&part.request, None)?.is_some()
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// How the wait stands at each name, with this place.
fn examine<S: Store>(
    semaphores: &mut [Semaphore<S>],
    wait: &Arc<Wait>,
    place: Place,
    is_restless: bool,
) -> Result<Standings, Error> {
    // An owner that holds some of its names goes first at the rest. Whoever it would wait behind there may
    // be waiting for what it holds.
    let place = Place { is_newcomer: semaphores.iter().all(|it| it.held.is_none()), ..place };
    let mut standings = Standings::new();
    for (part, semaphore) in semaphores.iter_mut().enumerate() {
        let waiter =
            Waiter { wait: Arc::clone(wait), part, place, holds: semaphore.held.is_some() };
        let (hold_up, is_first) = semaphore.hold_up_of(&waiter, is_restless)?;
        standings.push(Standing { waiter, hold_up, is_first });
    }
    Ok(standings)
}

/// The hold-up that is likely to last longest, and its name's index.
fn longest_hold_up(standings: &Standings) -> Option<(usize, HoldUp)> {
    hold_ups(standings).max_by_key(|&(index, hold_up)| (hold_up.weight(), Reverse(index)))
}

fn hold_ups(standings: &Standings) -> impl Iterator<Item = (usize, HoldUp)> {
    standings.iter().enumerate().filter_map(|(index, standing)| Some((index, standing.hold_up?)))
}

/// Registers a wait that is held up, and has it stand in line.
fn join<S: Store>(semaphores: &mut [Semaphore<S>], wait: &Arc<Wait>, standings: &Standings) {
    for (semaphore, standing) in semaphores.iter_mut().zip(standings) {
        semaphore.register(standing.waiter.clone());
    }
    if wait.is_multi() {
        take_station(semaphores, standings, Some(wait), false);
    }
}

/// Moves a multi-acquire's flow to a name that holds it up, and reserves its permits if it is starving.
/// A wait that is not the first of its flow decides nothing, and `joining` is one that is not in it yet.
fn take_station<S: Store>(
    semaphores: &mut [Semaphore<S>],
    standings: &Standings,
    joining: Option<&Arc<Wait>>,
    may_starve: bool,
) {
    let own = &standings[0].waiter;
    let found = semaphores.iter_mut().enumerate().find_map(|(index, semaphore)| {
        Some((index, semaphore.queue.take_flow(&standings[index].waiter)?))
    });
    let current = found.as_ref().map(|&(index, _)| index);
    let mut flow = found.map_or_else(Flow::new, |(_, flow)| flow);
    flow.extend(joining.map(|wait| (own.place, Arc::clone(wait))));
    let leads = flow.keys().next() == Some(&own.place);
    let is_starving = leads && may_starve && is_starving(semaphores, standings);

    // It goes where it is in nobody's way, if it can. A starving one stays, so that it gets there in the end.
    let choice = hold_ups(standings).max_by_key(|&(index, hold_up)| {
        let is_harmless = hold_up.is_total() || !standings[index].is_first;
        (
            is_starving && Some(index) == current,
            is_harmless,
            hold_up.weight(),
            Some(index) == current,
        )
    });
    let station = choice.map(|(index, _)| index).filter(|_| leads).or(current).unwrap_or(0);
    semaphores[station].queue.put_flow(flow);

    // A lease's permits could lie idle for a whole window, so they are reserved only against other leases.
    let awaits_window = hold_ups(standings).any(|(_, hold_up)| hold_up.until.is_some());
    for (index, (semaphore, standing)) in semaphores.iter_mut().zip(standings).enumerate() {
        let Standing { waiter, hold_up, .. } = standing;
        let may_reserve =
            hold_up.is_none() && !waiter.holds && (waiter.request().is_window || !awaits_window);
        if let Some(registered) = semaphore.queue.get(&own.wait).cloned() {
            semaphore.queue.set_reserved(&registered, is_starving && may_reserve);
        }
        let examined = semaphore.queue.examined();
        if leads && index == station && standing.is_first {
            // The starving waiter that it goes before must give its reservations up.
            let other = examined.filter(|&(call, is_starving)| is_starving && call != own.call());
            semaphore.effects.advance.extend(other.map(|(call, _)| call));
            semaphore.queue.set_examined(Some((own.call(), is_starving)));
        } else if examined.is_some_and(|(call, _)| call == own.call()) {
            semaphore.queue.set_examined(None);
        }
    }
}

/// Whether the wait is first in line wherever it is held up, by others' permits alone, and was passed there.
fn is_starving<S: Store>(semaphores: &mut [Semaphore<S>], standings: &Standings) -> bool {
    hold_ups(standings).all(|(index, hold_up)| {
        let Standing { waiter, is_first, .. } = &standings[index];
        let lacks_permits = matches!(hold_up.reason, Hindrance::Limit | Hindrance::Queue)
            && hold_up.limit != Some(0);
        lacks_permits && !hold_up.is_groups && *is_first && semaphores[index].has_passed(waiter)
    })
}

/// For a wait that nothing holds up, though others wait.
fn grant_in_turn<S: Store>(
    semaphores: &mut [Semaphore<S>],
    wait: &Wait,
    standings: &Standings,
) -> Result<Grants, Error> {
    for (semaphore, standing) in semaphores.iter_mut().zip(standings) {
        semaphore.give_turn(&standing.waiter);
        semaphore.queue.leave(wait);
    }
    grant_all(semaphores, wait)
}

fn grant_all<S: Store>(semaphores: &mut [Semaphore<S>], wait: &Wait) -> Result<Grants, Error> {
    let mut grants = SmallVec::new();
    for (semaphore, part) in semaphores.iter_mut().zip(&wait.parts) {
        let held = semaphore.held.take();
        grants.push(semaphore.grant(wait, &part.request, held)?);
    }
    Ok(wait.granted(grants, semaphores[0].context.now))
}

fn replace_older_wait<S: Store>(semaphores: &mut [Semaphore<S>], wait: &Wait) {
    semaphores
        .iter_mut()
        .for_each(|semaphore| semaphore.end_wait_of(&wait.owner, Err(Error::Replaced)));
}

/// What a serve loop has answered the call that is still running, which is then its own reply.
fn take_own_answer<S>(
    semaphores: &mut [Semaphore<S>],
    wait: &Wait,
) -> Result<Option<Grants>, Error> {
    let own = semaphores.iter_mut().find_map(|semaphore| {
        let index =
            semaphore.effects.answers.iter().rposition(|(other, _)| other.call == wait.call)?;
        Some((semaphore.effects.answers.remove(index).1, semaphore.context.now))
    });
    let Some((answer, now)) = own else { return Ok(None) };
    semaphores.iter_mut().for_each(|semaphore| _ = semaphore.queue.leave(wait));
    Ok(answer?.map(|grant| wait.granted(smallvec![grant], now)))
}

impl<S: Store> Semaphore<'_, S> {
    /// Finds what would make an acquire fail, and writes nothing.
    fn validate(&mut self, owner: &[u8], request: &Request, blocks: bool) -> Result<(), Error> {
        let held = self.held.clone();
        let has_lease = held.as_ref().is_some_and(|held| held.lease().is_some());
        if request.only_if_new && (has_lease || self.queue.find(owner).is_some()) {
            return Err(Error::AlreadyPresent);
        }
        self.check(request, held.as_ref())?;
        self.check_next_token()?;
        match self.context.pause {
            Some(pause) if !blocks => Err(Error::Grace(pause)),
            _ => Ok(()),
        }
    }

    fn check_next_token(&mut self) -> Result<(), Error> {
        self.tokens.peek(self.ledger.store.last_token()?, self.context.now).map(drop)
    }

    fn refusal(&self, hold_up: HoldUp) -> Refusal {
        hold_up.refusal(self.name, self.queue.len(), self.context.now)
    }
}
