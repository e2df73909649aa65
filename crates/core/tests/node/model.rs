//! The promises written as plainly as possible: two lists, searched from the start every time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use redis_semaphore_core::{
    CallId, Error, FOREVER, GroupId, MAX_PERMITS, Now, Pause, Request, Token, Ttl, UnixMs,
};

use crate::steps::WINDOW_MS;

#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub token: Token,
    pub expires_at: UnixMs,
    pub ttl: Ttl,
    pub waited_ms: i64,
    pub used: i64,
    pub limit: Option<i64>,
    pub slots: Option<Vec<i64>>,
    pub renewed: bool,
}

/// How an acquire ends. `Ok(None)` is nil.
pub type Answer = Result<Option<Grant>, Error>;

#[derive(Clone, Debug)]
pub struct Lease {
    pub owner: u8,
    pub expires_at: UnixMs,
    /// The number of the grant, from 1, in place of a real token.
    pub token: Option<Token>,
    pub permits: i64,
    pub slots: Vec<i64>,
    pub group: Option<GroupId>,
    pub ttl: Option<Ttl>,
    pub is_revoked: bool,
}

/// What a window has counted.
#[derive(Clone, Debug)]
pub struct Call {
    pub at: UnixMs,
    /// An excess has none.
    pub token: Option<Token>,
    pub permits: i64,
    pub group: Option<GroupId>,
}

#[derive(Clone, Debug)]
pub struct Waiter {
    pub call: CallId,
    pub owner: u8,
    pub request: Request,
    /// When it came, less its seniority, and then its first call.
    arrival: (i64, CallId),
    since: Now,
    holds: bool,
}

#[derive(Default)]
pub struct Model {
    pub leases: Vec<Lease>,
    pub calls: Vec<Call>,
    pub paused_until: BTreeMap<Option<GroupId>, UnixMs>,
    pub queue: Vec<Waiter>,
    pub set_limit: Option<i64>,
    pub latest_limit: Option<i64>,
    pub now: Now,
    pub pause: Option<Pause>,
    pub answers: Vec<(CallId, Answer)>,
    pub group_limits: BTreeMap<GroupId, i64>,
    latest_group_limits: BTreeMap<GroupId, Option<i64>>,
    /// When each group that waits was last served, and by which grant.
    turns: BTreeMap<Option<GroupId>, (i64, CallId)>,
    grants: Token,
}

fn group_of(request: &Request) -> Option<GroupId> {
    request.group.as_ref().map(|member| member.id.clone())
}

impl Model {
    /// Each lease's and each counted call's permits, with its group.
    fn uses(&self) -> impl Iterator<Item = (i64, &Option<GroupId>)> {
        let counted = self.calls.iter().filter(|call| self.now.unix_ms() <= call.at + WINDOW_MS);
        self.leases
            .iter()
            .map(|it| (it.permits, &it.group))
            .chain(counted.map(|it| (it.permits, &it.group)))
    }

    pub fn used(&self) -> i64 {
        self.uses().map(|(permits, _)| permits).sum()
    }

    pub fn used_by(&self, group: &Option<GroupId>) -> i64 {
        self.uses().filter(|(_, other)| *other == group).map(|(permits, _)| permits).sum()
    }

    pub fn held_by(&self, group: &Option<GroupId>) -> i64 {
        self.leases.iter().filter(|lease| lease.group == *group).map(|lease| lease.permits).sum()
    }

    fn is_paused(&self, group: &Option<GroupId>) -> bool {
        self.paused_until.get(group).is_some_and(|&until| until > self.now.unix_ms())
    }

    pub fn pause(&mut self, group: Option<GroupId>, length_ms: Option<i64>) -> i64 {
        let (now, was_paused) = (self.now.unix_ms(), self.is_paused(&group));
        let until = self.paused_until.entry(group).or_default();
        *until = length_ms
            .map_or(now, |length_ms| (now + length_ms).max(if was_paused { *until } else { 0 }));
        let left_ms = *until - now;
        self.serve();
        left_ms
    }

    /// A caller gives back no more than its call has left.
    pub fn settle(&mut self, index: usize, delta: i64) -> i64 {
        let call = &mut self.calls[index];
        if delta > 0 {
            let excess =
                Call { at: self.now.unix_ms(), token: None, permits: delta, ..call.clone() };
            self.calls.push(excess);
        } else {
            call.permits += delta;
        }
        self.serve();
        self.used()
    }

    /// A window's call is counted whatever its owner holds.
    fn renewed_by(&self, owner: u8, request: &Request) -> Option<Lease> {
        self.lease(owner).filter(|_| !request.is_window)
    }

    fn group_limit(&self, request: &Request) -> Option<i64> {
        let member = request.group.as_ref()?;
        self.group_limits.get(&member.id).copied().or(member.limit)
    }

    fn fits_in_group(&self, request: &Request) -> bool {
        !(request.group.is_some() && self.is_paused(&group_of(request)))
            && self
                .group_limit(request)
                .is_none_or(|limit| self.used_by(&group_of(request)) + request.permits() <= limit)
    }

    /// Holders come first. Then of each group's first, if its group has room: the highest priority, the
    /// fewest permits for its weight, the longest wait for a turn.
    pub fn next(&self) -> Option<&Waiter> {
        let first_of = |group| self.queue.iter().find(|waiter| group_of(&waiter.request) == group);
        let firsts = self.queue.iter().filter_map(|waiter| first_of(group_of(&waiter.request)));
        let rank = |waiter: &&Waiter| {
            let group = group_of(&waiter.request);
            let since =
                self.turns.get(&group).map_or(waiter.arrival, |&turn| turn.max(waiter.arrival));
            let weight = waiter.request.group.as_ref().map_or(1, |member| member.weight);
            (Reverse(waiter.request.priority), self.used_by(&group) * 6 / weight, since)
        };
        let may_come = |waiter: &&Waiter| {
            self.fits_in_group(&waiter.request) || self.check_group(&waiter.request).is_err()
        };
        self.queue.iter().find(|waiter| waiter.holds).or(firsts.filter(may_come).min_by_key(rank))
    }

    pub fn lease(&self, owner: u8) -> Option<Lease> {
        self.leases.iter().find(|lease| lease.owner == owner).cloned()
    }

    /// Unless it fails at once, its answer joins the others, now or later.
    pub fn acquire(
        &mut self,
        owner: u8,
        request: Request,
        seniority_ms: i64,
        (call, blocks): (CallId, bool),
    ) -> Result<(), Error> {
        let older = self.queue.iter().find(|waiter| waiter.owner == owner).cloned();
        if request.only_if_new && (older.is_some() || self.lease(owner).is_some()) {
            return Err(Error::AlreadyPresent);
        }
        self.check(owner, &request)?;
        if let (Some(pause), false) = (self.pause, blocks) {
            return Err(Error::Grace(pause));
        }
        let holds = self.renewed_by(owner, &request).is_some();
        let arrival_us = self.now.steady_us - seniority_ms * 1000;
        let kept = older.filter(|older| blocks && older.request.priority == request.priority);
        let arrival =
            kept.map_or((arrival_us, call), |older| older.arrival.min((arrival_us, call)));
        if blocks {
            self.answer(owner, Err(Error::Replaced));
        }
        self.queue.push(Waiter { call, owner, request, arrival, since: self.now, holds });
        self.serve_up_to(Some(call));
        if self.answers.iter().any(|&(answered, _)| answered == call) {
            self.answer(owner, Err(Error::Replaced));
        } else if !blocks {
            self.answer_call(call, Ok(None));
        }
        self.serve();
        Ok(())
    }

    pub fn resize(
        &mut self,
        owner: u8,
        permits: i64,
        token: Option<Token>,
    ) -> Result<Option<i64>, Error> {
        let Some(lease) = self.find(owner, token).cloned() else { return Ok(None) };
        if !lease.slots.is_empty() {
            return Err(Error::ResizeWithSlots);
        }
        let more = permits - lease.permits;
        let group_limit = lease
            .group
            .as_ref()
            .and_then(|id| self.group_limits.get(id).copied().or(self.latest_group_limits[id]));
        let may_grow = self.queue.is_empty()
            && self.pause.is_none()
            && !(self.is_paused(&None) || self.is_paused(&lease.group))
            && !lease.is_revoked
            && self
                .set_limit
                .or(self.latest_limit)
                .is_some_and(|limit| self.used() + more <= limit)
            && group_limit.is_none_or(|limit| self.used_by(&lease.group) + more <= limit);
        let permits = if more < 0 || may_grow { permits } else { lease.permits };
        self.find(owner, token).unwrap().permits = permits;
        self.serve();
        Ok(Some(permits))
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
        if std::mem::replace(&mut self.set_limit, limit) != limit {
            self.screen();
        }
    }

    pub fn limit_group(&mut self, id: &GroupId, limit: Option<i64>) -> bool {
        let before = self.group_limits.remove(id);
        self.group_limits.extend(limit.map(|limit| (id.clone(), limit)));
        if before != limit {
            self.screen();
        }
        before.is_some()
    }

    fn screen(&mut self) {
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
        self.answers.extend(self.queue.drain(..).map(|waiter| (waiter.call, Err(Error::Reset))));
        self.calls.iter_mut().for_each(|call| call.permits = 0);
        self.paused_until.clear();
        self.leases.drain(..).count() as i64
    }

    pub fn serve(&mut self) {
        self.serve_up_to(None);
    }

    fn serve_up_to(&mut self, last: Option<CallId>) {
        self.leases.retain(|lease| lease.expires_at > self.now.unix_ms());
        while self.answers.iter().all(|&(call, _)| Some(call) != last) {
            self.queue.sort_by_key(|waiter| {
                (!waiter.holds, Reverse(waiter.request.priority), waiter.arrival)
            });
            self.forget_idle_groups();
            let (None, Some(head)) = (self.pause, self.next().cloned()) else { return };
            if head.holds && self.lease(head.owner).is_none() {
                self.queue[0].holds = false;
            } else if let Err(error) = self.check(head.owner, &head.request) {
                self.answer(head.owner, Err(error));
            } else if let Some(grant) = self.try_grant(head.owner, &head.request) {
                let waited_ms = (self.now.steady_us - head.since.steady_us) / 1000;
                let turn = (self.now.steady_us, CallId(u64::MAX / 2 + self.grants as u64));
                self.turns.extend((!head.holds).then(|| (group_of(&head.request), turn)));
                self.answer_call(head.call, Ok(Some(Grant { waited_ms, ..grant })));
            } else {
                return;
            }
        }
    }

    fn check(&self, owner: u8, request: &Request) -> Result<(), Error> {
        match self.renewed_by(owner, request) {
            Some(Lease { is_revoked: true, .. }) => Err(Error::HeldButRevoked),
            Some(Lease { permits, .. })
                if request.permits.is_some_and(|asked| asked != permits) =>
            {
                Err(Error::HeldWithOtherPermits { permits })
            }
            Some(Lease { slots, .. }) if request.slot && slots.is_empty() => {
                Err(Error::HeldWithoutSlot)
            }
            Some(Lease { group, .. }) if request.group.is_some() && group != group_of(request) => {
                Err(Error::HeldInOtherGroup)
            }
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
            _ => self.check_group(request),
        }
    }

    fn check_group(&self, request: &Request) -> Result<(), Error> {
        let permits = request.permits();
        let too_low = self.group_limit(request).filter(|limit| (1..permits).contains(limit));
        too_low.map_or(Ok(()), |limit| Err(Error::OverLimit { permits, limit }))
    }

    fn try_grant(&mut self, owner: u8, request: &Request) -> Option<Grant> {
        let held = self.renewed_by(owner, request);
        let (permits, slots, group) = match &held {
            Some(lease) => (lease.permits, lease.slots.clone(), lease.group.clone()),
            None => {
                let permits = request.permits.unwrap_or(1);
                if self.used() + permits > self.set_limit.or(request.limit)?
                    || !self.fits_in_group(request)
                    || self.is_paused(&None)
                {
                    return None;
                }
                self.latest_limit = None;
                let is_free =
                    |slot: &i64| self.leases.iter().all(|lease| !lease.slots.contains(slot));
                (
                    permits,
                    (0..)
                        .filter(is_free)
                        .take(if request.slot { permits as usize } else { 0 })
                        .collect(),
                    group_of(request),
                )
            }
        };
        self.latest_limit = request.limit.or(self.latest_limit);
        if let Some(member) = request.group.as_ref().filter(|_| !request.is_window) {
            let holds = self.held_by(&group_of(request)) > 0;
            let latest = self.latest_group_limits.entry(member.id.clone()).or_default();
            *latest = member.limit.or(latest.filter(|_| holds));
        }
        self.grants += 1;
        let expires_at = request.ttl.expiry_from(self.now.unix_ms());
        let token = Some(self.grants);
        if request.is_window {
            self.calls.push(Call { at: self.now.unix_ms(), token, permits, group });
        } else {
            self.leases.retain(|lease| lease.owner != owner);
            let (slots, ttl) = (slots.clone(), Some(request.ttl));
            self.leases.push(Lease {
                owner,
                expires_at,
                token,
                permits,
                slots,
                group,
                ttl,
                is_revoked: false,
            });
        }
        Some(Grant {
            token: self.grants,
            expires_at,
            ttl: request.ttl,
            waited_ms: 0,
            used: self.used(),
            limit: self.set_limit.or(self.latest_limit),
            slots: request.slot.then_some(slots),
            renewed: held.is_some(),
        })
    }

    fn answer(&mut self, owner: u8, answer: Answer) {
        if let Some(waiter) = self.queue.iter().find(|waiter| waiter.owner == owner) {
            self.answer_call(waiter.call, answer);
        }
    }

    fn answer_call(&mut self, call: CallId, answer: Answer) {
        self.queue.retain(|waiter| waiter.call != call);
        self.answers.push((call, answer));
        self.forget_idle_groups();
    }

    fn forget_idle_groups(&mut self) {
        let waits = |group: &Option<GroupId>| {
            self.queue.iter().any(|waiter| !waiter.holds && group_of(&waiter.request) == *group)
        };
        self.turns.retain(|group, _| waits(group));
    }
}
