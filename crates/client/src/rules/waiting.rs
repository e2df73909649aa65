//! A claim from its first attempt until its caller has the grant, or has been refused, or has gone.
//!
//! The claim outlives its caller. So it still gets the outcome of the command in flight, and gives back
//! whatever that has won.

use std::cmp::Reverse;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use tracing::debug;

use super::claim::{Claim, Grant, Grants, Owner, Stage};
use super::tasks::{Caller, Update, Updates};
use super::timers::Timer;
use super::timing::{
    CONFIRMATION_TIMEOUT, LONGEST_PAUSE, PATIENCE, RETRY_WINDOW, SHORT_GRACE,
    SHORTEST_RETRY_WINDOW, TIMEOUT_SLACK,
};
use super::{Action, Answer, ClaimId, Concern, Expected, Failure, Lane, Rules, ServerId};
use crate::error::{Error, Loss, Result};
use crate::options::AcquireOptions;
use crate::refusal::{Busy, Reason, Refusal};
use crate::resp::Reply;

/// After this many slow refreshes in a row, the link counts as too slow for the TTL.
const MOST_SLOW_REFRESHES: u32 = 3;

/// The caller's side.
impl Rules {
    /// Starts an acquire whose options have been checked. A timeout of zero makes it a try.
    pub fn acquire(
        &mut self,
        options: Arc<AcquireOptions>,
        owner: Owner,
        timeout: Option<Duration>,
    ) -> ClaimId {
        let id = self.next_ticket();
        self.begin(id, Claim { caller: Some(id), ..Claim::new(options, owner, timeout, self.now) });
        id
    }

    /// The caller of an acquire has gone without taking its grant.
    pub fn cancel(&mut self, id: ClaimId) {
        let Some(claim) = self.claims.get_mut(&id).filter(|claim| !claim.has_handle) else {
            return;
        };
        // A wait whose caller has had its answer is being taken back already.
        if claim.caller.take().is_some() {
            self.abandon(id);
        }
    }

    /// The caller is about to start its work. `None` means that it must wait for another [`Answer`].
    pub fn take_grant(&mut self, id: ClaimId) -> Option<Result<Grants>> {
        let (loss, now) = (self.loss(id), self.now);
        let Some(claim) = self.claims.get_mut(&id).filter(|claim| claim.stage == Stage::Granted)
        else {
            return Some(Err(Error::Cancelled));
        };
        match loss {
            None if !claim.has_stale_rate(now) => {
                debug!(name = ?claim.options.parts[0].name, owner = ?bstr::BStr::new(&claim.owner), "acquired");
                (claim.caller, claim.has_handle, claim.stage) = (None, true, Stage::Held);
                let grants = claim.grants.clone();
                if !claim.options.has_lease() {
                    self.finish(id);
                }
                Some(Ok(grants))
            }
            // The grant lay behind a stalled application, which is still first in line.
            None | Some(Loss::Deadline | Loss::Disconnected) => {
                claim.wait.retakes += 1;
                self.start_over(id, None);
                self.set_wait_timer(id);
                None
            }
            Some(loss) => {
                self.cancel(id);
                Some(Err(Error::Lost(loss)))
            }
        }
    }
}

/// Attempts.
impl Rules {
    pub(super) fn begin(&mut self, id: ClaimId, claim: Claim) {
        let is_free = claim.asked().next().is_none();
        self.by_owner.entry(Arc::clone(&claim.owner)).or_default().push(id);
        self.claims.insert(id, claim);
        self.under_way += 1;
        if is_free {
            self.on_grant(id, Reply::NIL);
        } else {
            self.set_wait_timer(id);
            self.attempt(id);
        }
    }

    fn attempt(&mut self, id: ClaimId) {
        let now = self.now;
        if self.must_await_layout() {
            let claim = self.claim(id);
            claim.enter(Stage::Routing, now);
            claim.server = None;
            return self.routing.park_claim(id);
        }
        let claim = self.claim(id);
        let (options, first) = (Arc::clone(&claim.options), claim.first_asked());
        let server = match self.primary_of(&options.parts[first].name) {
            Ok(server) => server,
            Err(error) => return self.on_attempt_failure(id, Failure::unsent(error)),
        };
        let (attempt, inbox) = (self.next_id(), self.inbox(server));
        let is_open = inbox.is_open();
        if !is_open {
            inbox.joining.push(id);
        }
        let claim = self.claims.get_mut(&id).expect("it is under way");
        claim.server = Some(server);
        claim.enter(if is_open { Stage::Asked } else { Stage::Joining }, now);
        if let Some(inbox) = self.servers[server].inbox.as_ref().filter(|_| is_open) {
            (claim.wait.attempt, claim.wait.sent) = (attempt, now);
            self.command.clear();
            claim.write_acquire(&mut self.command, &inbox.name, now);
            self.send(server, Lane::General, Expected::Acquire(id), self.reply_timeout());
        }
    }

    /// Lets claims go on that were held up together, or fails their attempts. They go out by seniority, all
    /// measured at one instant. So they keep their order exactly, and a permit that came free meanwhile goes to
    /// the first of them.
    pub(super) fn resume_waits(&mut self, mut ids: Vec<ClaimId>, failure: Option<Failure>) {
        let is_held_up =
            |claim: &Claim| matches!(claim.stage, Stage::Routing | Stage::Joining | Stage::Pausing);
        ids.retain(|id| self.claims.get(id).is_some_and(is_held_up));
        ids.sort_by_key(|id| (Reverse(self.claims[id].seniority(self.now)), *id));
        for id in ids {
            match &failure {
                Some(failure) => self.on_attempt_failure(id, failure.clone()),
                None => self.attempt(id),
            }
        }
    }

    pub(super) fn rejoin(&mut self) {
        let ids = take(&mut self.rejoining);
        self.resume_waits(ids, None);
    }

    pub(super) fn on_acquire_reply(&mut self, server: ServerId, id: ClaimId, reply: Result<Reply>) {
        match reply {
            Ok(reply) if reply.is_waiting() => self.on_queued(server, id),
            // The address may lead to another server by now, or the inbox is not what the client took it for.
            Err(error) if matches!(error.code(), Some("READONLY" | "SEMNOINBOX")) => {
                self.claim(id).server = None;
                self.close_all(server, error.clone());
                self.on_outcome(id, Err(error));
            }
            outcome => self.on_outcome(id, outcome),
        }
    }

    fn on_queued(&mut self, server: ServerId, id: ClaimId) {
        let claim = self.claims.get_mut(&id).expect("it awaits this reply");
        claim.enter(Stage::Queued, self.now);
        claim.wait.was_queued = true;
        let inbox = self.servers[server].inbox.as_mut().expect("the link closes with the inbox");
        match (inbox.take_early_outcome(claim.name(), &claim.owner), claim.caller) {
            (Some(Ok(reply)), _) => self.on_outcome(id, Ok(Reply(&reply))),
            (Some(Err(error)), _) => self.on_outcome(id, Err(error)),
            (None, Some(_)) => self.actions.push_back(Action::Queued(id)),
            (None, None) => self.abandon(id),
        }
    }

    /// Takes what a blocking acquire would have replied.
    pub(super) fn on_outcome(&mut self, id: ClaimId, outcome: Result<Reply>) {
        let busy = match outcome {
            Ok(reply) if reply.is_nil() => Ok(Busy::cancelled(self.claim(id).name().into())),
            Ok(reply) if reply.begins_with("refused") => reply.read(),
            Ok(reply) => return self.on_grant(id, reply),
            Err(error) => Err(error),
        };
        let claim = self.claim(id);
        match busy {
            Ok(busy)
                if busy.reason == Reason::Grace
                    && claim.caller.is_some()
                    && !claim.wait.asks_why =>
            {
                claim.wait.asks_why = true;
                self.attempt(id);
            }
            Ok(busy) => self.end_wait(id, Ok(Refusal::Busy(busy))),
            Err(error) => self.on_attempt_failure(id, error.into()),
        }
    }

    pub(super) fn on_attempt_failure(&mut self, id: ClaimId, failure: Failure) {
        self.routing.note_failure(&failure.error);
        let claim = self.claim(id);
        let had_stray_attempt = claim.has_stray_attempt;
        claim.has_stray_attempt |= match claim.stage {
            Stage::Asked => failure.error.outcome_is_unknown(),
            // A grant that the replicas didn't confirm may stand all the same.
            Stage::Queued => failure.error.is_transient(),
            _ => false,
        };
        // Only a lease of an earlier attempt can have an id that the client made up. Someone has revoked it.
        let is_own =
            had_stray_attempt && claim.options.chosen_owner().is_none() && claim.renews.is_none();
        if is_own && claim.caller.is_some() && failure.error.code() == Some("SEMHELD") {
            claim.wait.failure = Some(Box::new(Error::Lost(Loss::Deadline)));
            claim.stage = Stage::Returning;
            return self.withdraw(id, Some(Caller::Claim));
        }
        // That attempt has arrived late, and has taken this one's place in the queue.
        if is_own && claim.caller.is_some() && failure.error.is_replacement() {
            return self.attempt(id);
        }
        if !self.may_retry(id, &failure) {
            return self.end_wait(id, failure.error.grace().ok_or(failure.error));
        }
        self.warn(id, Concern::Delay, format!("acquire failed; retrying: {}", failure.error));
        let claim = self.claims.get_mut(&id).expect("it is under way");
        if claim.stage == Stage::Queued && self.now - claim.wait.sent > RETRY_WINDOW {
            claim.wait.backoff.failures = 0;
        }
        let pause = claim.wait.backoff.next_pause(LONGEST_PAUSE, &mut self.random);
        claim.enter(Stage::Pausing, self.now);
        (claim.server, claim.wait.failure) = (None, Some(Box::new(failure.error)));
        self.rejoining.push(id);
        if !self.timers.is_set(Timer::Rejoin) {
            self.timers.set(Timer::Rejoin, self.now + pause);
        }
    }

    fn may_retry(&self, id: ClaimId, Failure { error, was_sent }: &Failure) -> bool {
        let Claim { wait, caller, .. } = &self.claims[&id];
        let (elapsed, grace) = (self.now - wait.began, error.grace());
        let has_time = match wait.timeout {
            None => true,
            Some(timeout) if !wait.is_try() => {
                elapsed < timeout.max(SHORTEST_RETRY_WINDOW) && !wait.asks_why
            }
            Some(_) if grace.is_some() => elapsed < RETRY_WINDOW,
            // A try takes a refused connection for the answer, unless the primary may have moved.
            Some(_) if !was_sent && error.outcome_is_unknown() => {
                !wait.is_retry() && self.routing.may_move()
            }
            Some(_) => elapsed < PATIENCE,
        };
        let is_worth_it = match (error, grace) {
            (_, Some(Refusal::Grace { left, .. })) => left <= SHORT_GRACE,
            // A process that never had enough descriptors is unlikely to get them.
            (Error::System(_), _) => wait.was_queued,
            _ => error.is_transient(),
        };
        caller.is_some() && has_time && is_worth_it && self.trusts_the_url(wait.began)
    }
}

/// Deadlines.
impl Rules {
    /// How long a try, a release or a refund bears with silence.
    pub(super) fn patience(&self) -> Duration {
        self.timeouts.socket.unwrap_or(PATIENCE)
    }

    fn set_wait_timer(&mut self, id: ClaimId) {
        let Some(Claim { wait, .. }) = self.claims.get(&id) else { return };
        let at = match wait.timeout {
            None => return,
            Some(Duration::ZERO) => self.now + self.patience(),
            Some(timeout) => self.now.max(wait.began + timeout) + TIMEOUT_SLACK,
        };
        self.timers.set(Timer::Wait(id), at);
    }

    pub(super) fn on_wait_timer(&mut self, id: ClaimId) {
        let Claim { wait, stage, server, .. } = &self.claims[&id];
        if wait.is_try() {
            let (heard_at, patience) = match (stage, server) {
                (Stage::Asked, Some(server)) => {
                    (self.quiet_since(*server, Lane::General), self.patience())
                }
                // Only a confirmation makes a try wait.
                (Stage::Queued, _) => (None, self.patience().max(CONFIRMATION_TIMEOUT)),
                (Stage::Pausing, _) => (Some(self.now), self.patience()),
                _ => (Some(self.heard_at), self.patience()),
            };
            let at = heard_at.unwrap_or(wait.step_began).max(wait.step_began) + patience;
            if at > self.now {
                return self.timers.set(Timer::Wait(id), at);
            }
        }
        let error = match (stage, &wait.failure) {
            (Stage::Pausing | Stage::Routing | Stage::Returning, Some(error)) => (**error).clone(),
            _ => self.silence_of(*server),
        };
        self.answer_wait(id, error.grace().ok_or(error));
        self.abandon(id);
    }
}

/// Grants.
impl Rules {
    fn on_grant(&mut self, id: ClaimId, reply: Reply) {
        let now = self.now;
        let claim = self.claim(id);
        if let Err(error) = claim.read_grants(reply, now) {
            claim.has_stray_attempt = true;
            return self.end_wait(id, Err(error));
        }
        claim.enter(Stage::Checking, now);
        claim.wait.failure = None;
        if claim.renews.is_some() {
            return self.on_renewal(id);
        } else if claim.caller.is_none() {
            return self.abandon(id);
        } else if let Some(limit) = claim.mutex_limit_above_one() {
            return self.start_over(id, Some(Error::NotExclusive(limit)));
        }
        for notice in take(&mut claim.notices) {
            self.on_notice(id, notice);
        }
        self.check_grant(id);
    }

    /// Hands the grant over, unless it was slow to arrive. Such a lease may be over already, or the link may be
    /// too slow to keep it alive, so it is refreshed first.
    fn check_grant(&mut self, id: ClaimId) {
        let now = self.now;
        let claim = self.claim(id);
        if claim.has_stale_lease(now) {
            claim.enter(Stage::Checking, now);
            return self.update_leases(id, Some(Caller::Claim), |_| Update::Check);
        }
        claim.stage = Stage::Granted;
        self.timers.clear(Timer::Wait(id));
        self.keep_alive(id);
        self.answer(id, Ok(Answer::Granted));
    }

    /// The refreshes that [`Self::check_grant`] started are over.
    pub(super) fn on_checked(&mut self, id: ClaimId) {
        let now = self.now;
        let claim = self.claim(id);
        let took = now - claim.wait.step_began;
        let was_slow = claim.leases().any(|(_, _, lease)| took >= lease.refresh_timeout());
        claim.wait.slow_refreshes = if was_slow { claim.wait.slow_refreshes + 1 } else { 0 };
        match claim.wait.failure.take().map(|error| *error) {
            // An outage says nothing of the link's speed.
            Some(error) if error != Error::Lost(Loss::Deadline) => {
                claim.wait.slow_refreshes = 0;
                self.start_over(id, Some(error));
            }
            _ if claim.wait.slow_refreshes >= MOST_SLOW_REFRESHES => {
                let (took_ms, advised_ms) = (took.as_millis(), took.as_millis() * 10);
                let problem = format!(
                    "the TTL is too short for a server that takes {took_ms} ms to answer: \
                     make it at least {advised_ms} ms"
                );
                self.start_over(id, Some(Error::Invalid(problem)));
            }
            Some(lapse) => self.start_over(id, Some(lapse)),
            None => self.check_grant(id),
        }
    }

    /// Gives the grant back, and then tries again, or treats `failure` as the attempt's. A retry that came
    /// sooner would hold some names while it waits for the rest.
    fn start_over(&mut self, id: ClaimId, failure: Option<Error>) {
        let now = self.now;
        self.timers.clear(Timer::KeepAlive(id));
        let claim = self.claim(id);
        claim.enter(Stage::Returning, now);
        (claim.loss, claim.wait.failure) = (None, failure.map(Box::new));
        self.give_back(id, Some(Caller::Claim));
    }

    pub(super) fn on_returned(&mut self, id: ClaimId) {
        match self.claim(id).wait.failure.take() {
            Some(error) => self.on_attempt_failure(id, (*error).into()),
            None => self.attempt(id),
        }
    }

    /// No work has begun, so the rates get their permits back too.
    pub(super) fn give_back(&mut self, id: ClaimId, caller: Option<Caller>) {
        let claim = self.claim(id);
        let (options, grants) = (Arc::clone(&claim.options), take(&mut claim.grants));
        let mut updates = Updates::new();
        for (index, (part, Grant { token, ttl, refundable, .. })) in
            options.parts.iter().zip(grants).enumerate()
        {
            if !part.is_rate() {
                updates.push((index, Update::Release { token: Some(token), ttl }));
            } else if refundable > 0 {
                updates.push((index, Update::Settle { token, delta: -(refundable as i64) }));
            }
        }
        self.start_updates(id, caller, updates);
    }
}

/// Ends.
impl Rules {
    /// Ends a wait of which the server has no attempt in hand.
    fn end_wait(&mut self, id: ClaimId, outcome: Result<Refusal>) {
        self.answer_wait(id, outcome);
        self.clean_up(id);
    }

    fn answer_wait(&mut self, id: ClaimId, outcome: Result<Refusal>) {
        let claim = self.claim(id);
        let Some(ticket) = claim.caller.take() else { return };
        if claim.renews.is_some() {
            return self.on_renewal_failure(id, ticket, outcome);
        }
        debug!(name = ?claim.options.parts[0].name, ?outcome, "not acquired");
        if let Ok(grace @ Refusal::Grace { .. }) = &outcome {
            self.warn(id, Concern::Delay, format!("not acquired: {grace}"));
        }
        self.answer(ticket, outcome.map(|refusal| Answer::Refused(Box::new(refusal))));
    }

    /// Takes back a wait that no longer has a caller.
    fn abandon(&mut self, id: ClaimId) {
        self.timers.clear(Timer::Wait(id));
        let claim = self.claim(id);
        match claim.stage {
            // The release must not overtake the acquire, so it follows the reply.
            Stage::Asked => {}
            Stage::Queued if claim.renews.is_some() => {}
            // The claim stays for the outcome, which may be a grant all the same.
            Stage::Queued => {
                let first = claim.first_asked();
                self.start_updates(id, None, [(first, Update::Withdraw)].into());
            }
            _ => {
                self.give_back(id, None);
                self.clean_up(id);
            }
        }
    }

    fn clean_up(&mut self, id: ClaimId) {
        let claim = self.claim(id);
        // Under `NX`, a lease with this id may be another caller's by now.
        let owns_the_id = claim.renews.is_none() && claim.options.new_owner.is_none();
        if claim.has_stray_attempt && owns_the_id {
            self.withdraw(id, None);
        }
        self.finish(id);
    }

    /// Ends the owner's wait, and any lease that it has on these names.
    fn withdraw(&mut self, id: ClaimId, caller: Option<Caller>) {
        let updates = self.claim(id).asked().map(|(index, _)| (index, Update::Withdraw)).collect();
        self.start_updates(id, caller, updates);
    }
}
