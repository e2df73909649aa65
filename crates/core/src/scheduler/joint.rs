//! Waits for several semaphores: all or none, at one instant.
//!
//! Each semaphore's queue sets the wait's claim aside when its turn comes and it fits. Whenever that
//! happens, the wait gets an *attempt*, with all its semaphores open: if every claim is aside, all are
//! granted. `sites` are always in the order of the wait's names.

use std::sync::Arc;

use super::books::Books;
use super::letter::{Letter, News};
use super::roster::Ties;
use super::site::{Caller, Response, Site};
use crate::queue::Place;
use crate::semaphore::Claim;
use crate::{Call, Error, Grant, Joint, Name, Now, Queue, Request, Semaphore, Store, Waiter};

pub type Grants = Box<[(Name, Grant)]>;

pub(super) fn acquire<S: Store>(
    books: &mut Books,
    sites: &mut [Site<S>],
    owner: &[u8],
    requests: &[Request],
    caller: &Caller,
) -> Result<Response<Option<Grants>>, Error> {
    let (now, ordinary_ms) = (sites[0].terms.now, sites[0].terms.ordinary_ms);
    let is_long = requests.iter().any(|request| request.ttl.exceeds(ordinary_ms));
    let (call, blocks) = books.admit_call(sites[0].name, caller, is_long, now)?;
    let mut enters_at_once = true;
    for (site, request) in sites.iter_mut().zip(requests) {
        match check(books, site, owner, request, blocks) {
            Ok(is_free) => enters_at_once &= is_free,
            Err(error) => books.refuse(caller, Some(error))?,
        }
    }

    let parts = sites
        .iter()
        .zip(requests)
        .map(|(site, request)| (books.lines.shared(site.name), request.clone()));
    let call = Call { joint: Some(Arc::new(Joint::new(parts.collect()))), ..call };
    let mut place =
        Place::new(requests[0].priority, now.steady_us - caller.seniority_ms * 1000, call.ticket);
    if let Some(line) = books.lines.get(sites[0].name).filter(|_| blocks) {
        place = line.queue.place_for(owner, place);
    }
    let wait = Waiter {
        call,
        owner: owner.into(),
        request: requests[0].clone(),
        since_us: now.steady_us,
        place,
    };
    let is_ready = enters_at_once || {
        join(books, sites, &wait, blocks)?;
        advance(books, sites, &wait).inspect_err(|_| _ = books.lines.leave(&wait, now))?
    };

    let ticket = wait.call.ticket;
    if is_ready {
        let grants = take(books, sites, &wait)?;
        if !(is_long && caller.can_wait) {
            return Ok(Response::Now(Some(grants)));
        }
        let letter = Letter::new(wait.first_name(), owner, News::Grants(grants));
        books.delivery.hold(ticket, caller.recipient, letter, true, now);
    } else if blocks {
        books.enqueue(Arc::new(wait), now);
    } else {
        books.lines.leave(&wait, now);
        return books.refuse(caller, None).map(|()| Response::Now(None));
    }
    Ok(Response::Later(ticket))
}

/// Whether an attempt could move this claim's wait on.
pub(super) fn is_worth_attempt(books: &Books, claim: &Waiter) -> bool {
    let Some(joint) = claim.call.joint.as_ref().filter(|joint| !joint.is_over()) else {
        return false;
    };
    let mut all_are_aside = true;
    for (name, _) in &joint.parts {
        let queue = books.lines.get(name).map(|line| &line.queue);
        let Some((queue, claim)) =
            queue.and_then(|queue| Some((queue, queue.get(&claim.owner, claim.call.ticket)?)))
        else {
            return false;
        };
        if queue.is_dormant(claim) || queue.is_barred(claim) {
            return true;
        }
        all_are_aside &= queue.is_aside(claim);
    }
    all_are_aside
}

pub(super) fn attempt<S: Store>(books: &mut Books, sites: &mut [Site<S>], wait: &Waiter) {
    let (now, ordinary_ms) = (sites[0].terms.now, sites[0].terms.ordinary_ms);
    match advance(books, sites, wait)
        .and_then(|is_ready| is_ready.then(|| take(books, sites, wait)).transpose())
    {
        Ok(Some(grants)) => books.hand_off(wait, News::Grants(grants), ordinary_ms, now),
        Ok(None) => {}
        Err(error) => fail(books, wait, error, now),
    }
}

fn fail(books: &mut Books, wait: &Waiter, error: Error, now: Now) {
    if books.lines.leave(wait, now) {
        books.delivery.turn_away(wait, Some(error), &mut books.lines, now);
    }
}

fn parts(wait: &Waiter) -> &[(Name, Request)] {
    wait.call.joint.as_ref().map_or(&[], |joint| &joint.parts)
}

fn ties(wait: &Waiter) -> Ties {
    Ties::of(wait.call.recipient, wait.request.binds)
}

/// Finds what would make the call fail, before anything is written, and whether it need not queue here.
fn check<S: Store>(
    books: &mut Books,
    site: &mut Site<S>,
    owner: &[u8],
    request: &Request,
    blocks: bool,
) -> Result<bool, Error> {
    let mut nobody = Queue::default();
    let (queue, is_whole) = match books.lines.get_mut(site.name) {
        Some(line) => (&mut line.queue, !line.has_lost_leases),
        None => (&mut nobody, true),
    };
    let mut semaphore = Semaphore::open(site.store, queue, None, &mut books.tokens, site.terms)?;
    Ok(semaphore.check(owner, request, blocks)? && is_whole)
}

/// Puts a claim in each queue. They stay dormant while the first waits in its group.
fn join<S: Store>(
    books: &mut Books,
    sites: &mut [Site<S>],
    wait: &Waiter,
    replaces: bool,
) -> Result<(), Error> {
    let mut is_dormant = false;
    for (site, (name, request)) in sites.iter_mut().zip(parts(wait)) {
        let claim = Waiter {
            call: Call { name: name.clone(), ..wait.call.clone() },
            request: request.clone(),
            ..wait.clone()
        };
        is_dormant |= books
            .run(site, ties(wait), |semaphore| Ok(semaphore.join(claim, is_dormant, replaces)))?;
    }
    Ok(())
}

/// Brings each queue up to date, and says whether every claim is aside.
fn advance<S: Store>(
    books: &mut Books,
    sites: &mut [Site<S>],
    wait: &Waiter,
) -> Result<bool, Error> {
    let (owner, ticket) = (&*wait.owner, wait.call.ticket);
    let (mut place, mut is_ready) = (None, true);
    for (index, site) in sites.iter_mut().enumerate() {
        match books
            .run(site, Ties::default(), |semaphore| semaphore.advance(owner, ticket, place))?
        {
            Claim::Aside(at) if index == 0 => place = Some(at),
            Claim::Aside(_) => {}
            Claim::Waiting(at) => (place, is_ready) = (if index == 0 { at } else { place }, false),
            Claim::Gone => return Ok(false),
            Claim::Outdated => return rejoin(books, sites, wait).map(|()| false),
        }
    }
    Ok(is_ready)
}

/// For a wait whose own lease has ended, or whose group has lost the room that it had.
fn rejoin<S: Store>(books: &mut Books, sites: &mut [Site<S>], wait: &Waiter) -> Result<(), Error> {
    books.lines.take_out_claims(wait, sites[0].terms.now);
    let place = Place::new(
        wait.request.priority,
        wait.since_us.min(wait.place.arrival_us),
        wait.call.ticket,
    );
    join(books, sites, &wait.at(place), false)
}

fn take<S: Store>(
    books: &mut Books,
    sites: &mut [Site<S>],
    wait: &Waiter,
) -> Result<Grants, Error> {
    let waited_ms = sites[0].terms.now.ms_since(wait.since_us);
    wait.call.joint.as_ref().inspect(|joint| _ = joint.end());
    let take = |(site, (name, request)): (&mut Site<S>, &(Name, Request))| {
        let grant = books.run(site, ties(wait), |semaphore| {
            semaphore.take(&wait.owner, wait.call.ticket, request)
        })?;
        Ok((name.clone(), Grant { waited_ms, ..grant }))
    };
    sites.iter_mut().zip(parts(wait)).map(take).collect()
}
