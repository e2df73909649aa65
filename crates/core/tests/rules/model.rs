//! The promises written as plainly as possible: two lists, searched from the start every time.

use std::cmp::Reverse;

use redis_semaphore_core::{
    Admission, Answer, Error, FOREVER, Grant, MAX_PERMITS, Now, Pause, Request, Ticket, Token, Ttl,
    UnixMs,
};

#[derive(Clone, Debug)]
pub struct Lease {
    pub owner: u8,
    pub expires_at: UnixMs,
    /// The number of the grant, from 1, in place of a real token.
    pub token: Option<Token>,
    pub permits: i64,
    pub slot: Option<i64>,
    pub ttl: Option<Ttl>,
    pub is_revoked: bool,
}

#[derive(Clone, Debug)]
pub struct Waiter {
    pub ticket: Ticket,
    pub owner: u8,
    request: Request,
    /// When it came, less its seniority, and then its first ticket.
    arrival: (i64, Ticket),
    since: Now,
    holds: bool,
}

#[derive(Default)]
pub struct Model {
    pub leases: Vec<Lease>,
    pub queue: Vec<Waiter>,
    pub set_limit: Option<i64>,
    pub latest_limit: Option<i64>,
    pub now: Now,
    pub pause: Option<Pause>,
    pub answers: Vec<(Ticket, Answer)>,
    grants: Token,
}

impl Model {
    pub fn used(&self) -> i64 {
        self.leases.iter().map(|lease| lease.permits).sum()
    }

    pub fn lease(&self, owner: u8) -> Option<Lease> {
        self.leases.iter().find(|lease| lease.owner == owner).cloned()
    }

    pub fn acquire(
        &mut self,
        owner: u8,
        request: Request,
        seniority_ms: i64,
        ticket: Option<Ticket>,
    ) -> Result<Admission, Error> {
        let older = self.queue.iter().find(|waiter| waiter.owner == owner).cloned();
        if request.only_if_new && (older.is_some() || self.lease(owner).is_some()) {
            return Err(Error::AlreadyPresent);
        }
        self.check(owner, &request)?;
        if let (Some(pause), None) = (self.pause, ticket) {
            return Err(Error::Grace(pause));
        }
        let holds = self.lease(owner).is_some();
        let arrival_us = self.now.steady_us - seniority_ms * 1000;
        let Some(ticket) = ticket else {
            let rank = (Reverse(request.priority), arrival_us);
            let is_first = (self.queue.iter())
                .all(|waiter| rank < (Reverse(waiter.request.priority), waiter.arrival.0));
            let Some(grant) =
                (if holds || is_first { self.try_grant(owner, &request) } else { None })
            else {
                return Ok(Admission::Refused);
            };
            self.answer(owner, Err(Error::Replaced));
            self.serve();
            return Ok(Admission::Granted(grant));
        };
        self.answer(owner, Err(Error::Replaced));
        let arrival = older
            .filter(|older| older.request.priority == request.priority)
            .map_or((arrival_us, ticket), |older| older.arrival.min((arrival_us, ticket)));
        self.queue.push(Waiter { ticket, owner, request, arrival, since: self.now, holds });
        self.serve();
        match self.answers.iter().position(|&(answered, _)| answered == ticket) {
            Some(index) => Ok(Admission::Granted(self.answers.remove(index).1?.unwrap())),
            None => Ok(Admission::Queued),
        }
    }

    pub fn refresh(
        &mut self,
        owner: u8,
        ttl: Option<Ttl>,
        token: Option<Token>,
        default: Ttl,
    ) -> Option<UnixMs> {
        let (is_paused, now) = (self.pause.is_some(), self.now);
        let lease = self.find(owner, token)?;
        if lease.is_revoked || (is_paused && lease.token.is_none()) {
            return None;
        }
        let ttl = ttl.or(lease.ttl).unwrap_or(default);
        (lease.ttl, lease.expires_at) = (Some(ttl), ttl.expiry_from(now.unix_ms()));
        Some(lease.expires_at)
    }

    fn find(&mut self, owner: u8, token: Option<Token>) -> Option<&mut Lease> {
        self.leases
            .iter_mut()
            .find(|lease| lease.owner == owner && (token.is_none() || token == lease.token))
    }

    pub fn revoke(&mut self, owner: u8, token: Option<Token>, default: Ttl) -> bool {
        let latest = default.expiry_from(self.now.unix_ms());
        let Some(lease) = self.find(owner, token) else { return false };
        lease.is_revoked = true;
        if lease.expires_at == FOREVER {
            lease.expires_at = latest;
        }
        true
    }

    pub fn release(&mut self, owner: u8, token: Option<Token>) -> bool {
        if token.is_none() {
            self.answer(owner, Ok(None));
        }
        let before = self.leases.len();
        self.leases
            .retain(|lease| lease.owner != owner || (token.is_some() && token != lease.token));
        let ended = self.leases.len() < before;
        self.serve();
        ended
    }

    pub fn change_limit(&mut self, limit: Option<i64>) {
        if std::mem::replace(&mut self.set_limit, limit) == limit {
            return;
        }
        for waiter in self.queue.clone().into_iter().filter(|waiter| !waiter.holds) {
            if let Err(error) = self.check_new(&waiter.request) {
                self.answer(waiter.owner, Err(error));
            }
        }
        self.serve();
    }

    pub fn add_to_limit(&mut self, delta: i64) -> Result<i64, Error> {
        let limit = self.set_limit.ok_or(Error::NoLimitToChange)? + delta;
        if !(0..=MAX_PERMITS).contains(&limit) {
            return Err(Error::LimitOutOfRange);
        }
        self.change_limit(Some(limit));
        Ok(limit)
    }

    pub fn reset(&mut self) -> i64 {
        self.answers.extend(self.queue.drain(..).map(|waiter| (waiter.ticket, Err(Error::Reset))));
        self.leases.drain(..).count() as i64
    }

    pub fn serve(&mut self) {
        self.leases.retain(|lease| lease.expires_at > self.now.unix_ms());
        loop {
            self.queue.sort_by_key(|waiter| {
                (!waiter.holds, Reverse(waiter.request.priority), waiter.arrival)
            });
            let (None, Some(head)) = (self.pause, self.queue.first().cloned()) else { return };
            if head.holds && self.lease(head.owner).is_none() {
                self.queue[0].holds = false;
            } else if let Err(error) = self.check(head.owner, &head.request) {
                self.answer(head.owner, Err(error));
            } else if let Some(grant) = self.try_grant(head.owner, &head.request) {
                let waited_ms = (self.now.steady_us - head.since.steady_us) / 1000;
                self.answer(head.owner, Ok(Some(Grant { waited_ms, ..grant })));
            } else {
                return;
            }
        }
    }

    fn check(&self, owner: u8, request: &Request) -> Result<(), Error> {
        match self.lease(owner) {
            Some(Lease { is_revoked: true, .. }) => Err(Error::HeldButRevoked),
            Some(Lease { permits, .. })
                if request.permits.is_some_and(|asked| asked != permits) =>
            {
                Err(Error::HeldWithOtherPermits { permits })
            }
            Some(Lease { slot: None, .. }) if request.slot => Err(Error::HeldWithoutSlot),
            Some(_) => Ok(()),
            None => self.check_new(request),
        }
    }

    fn check_new(&self, request: &Request) -> Result<(), Error> {
        match (self.set_limit.or(request.limit), request.permits.unwrap_or(1)) {
            (None, _) => Err(Error::NoLimit),
            (Some(limit), permits) if limit != 0 && permits > limit => {
                Err(Error::OverLimit { permits, limit })
            }
            _ => Ok(()),
        }
    }

    fn try_grant(&mut self, owner: u8, request: &Request) -> Option<Grant> {
        let held = self.lease(owner);
        let (permits, slot) = match &held {
            Some(lease) => (lease.permits, lease.slot),
            None => {
                let permits = request.permits.unwrap_or(1);
                if self.used() + permits > self.set_limit.or(request.limit)? {
                    return None;
                }
                self.latest_limit = None;
                let is_free =
                    |slot: &i64| self.leases.iter().all(|lease| lease.slot != Some(*slot));
                (permits, (0..).find(is_free).filter(|_| request.slot))
            }
        };
        self.latest_limit = request.limit.or(self.latest_limit);
        self.grants += 1;
        let expires_at = request.ttl.expiry_from(self.now.unix_ms());
        self.leases.retain(|lease| lease.owner != owner);
        self.leases.push(Lease {
            owner,
            expires_at,
            token: Some(self.grants),
            permits,
            slot,
            ttl: Some(request.ttl),
            is_revoked: false,
        });
        Some(Grant {
            token: self.grants,
            expires_at,
            ttl: request.ttl,
            waited_ms: 0,
            used: self.used(),
            limit: self.set_limit.or(self.latest_limit),
            slot: slot.filter(|_| request.slot),
            renewed: held.is_some(),
        })
    }

    fn answer(&mut self, owner: u8, answer: Answer) {
        if let Some(index) = self.queue.iter().position(|waiter| waiter.owner == owner) {
            self.answers.push((self.queue.remove(index).ticket, answer));
        }
    }
}
