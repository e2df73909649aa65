//! What the commands ask of the scheduler.

use std::sync::Arc;

use super::books::deadline_us;
use super::roster::Ties;
use super::{
    Address, Caller, Counters, Gauges, Grants, Letter, News, Response, Scheduler, Site, joint,
};
use crate::{
    Admission, Error, FOREVER, Grant, Name, Now, Queue, Recipient, Request, Semaphore, Store,
    Ticket, Token, Ttl, Waiter,
};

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
    /// same database and slot as theirs. It must be given to one of the next two.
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

    /// Leaves this attempt, and all others, to visits.
    pub fn put_off_attempts(&mut self, wait: Arc<Waiter>, now: Now) {
        for claim in [wait].into_iter().chain(self.books.set_aside.drain(..)) {
            let name = claim.call.name.clone();
            self.books
                .lines
                .get_mut(&name)
                .into_iter()
                .for_each(|line| line.put_off.push_back(Arc::clone(&claim)));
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
                    && after >= before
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
