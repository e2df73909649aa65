//! A claim from its grant to its release: keep-alive, loss, and changes of its weight or cost.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bstr::BStr;
use tracing::{debug, trace};

use super::claim::{Change, Claim, Grant, Notice, Stage};
use super::tasks::{Caller, Task, Update, Updates};
use super::timers::Timer;
use super::timing::LONGEST_WAIT;
use super::{Action, Answer, ClaimId, Concern, Rules, Ticket};
use crate::error::{Error, Loss, Result};
use crate::options::{AcquireOptions, Part};
use crate::refusal::Refusal;

/// What a holder can read.
impl Rules {
    pub fn grant(&self, id: ClaimId, part: usize) -> &Grant {
        &self.claims[&id].grants[part]
    }

    pub fn deadline(&self, id: ClaimId) -> Option<Instant> {
        self.claims[&id].deadline()
    }

    /// It checks the deadline itself, because after a pause of the process the holder may run before the timer.
    pub fn loss(&mut self, id: ClaimId) -> Option<Loss> {
        let claim = self.claims.get(&id)?;
        let is_kept = matches!(claim.stage, Stage::Granted | Stage::Held);
        if is_kept && claim.deadline().is_some_and(|deadline| self.now >= deadline) {
            self.lose(id, Loss::Deadline);
        }
        self.claim(id).loss.clone()
    }
}

/// Keep-alive and loss.
impl Rules {
    /// Starts the refreshes that are due, and sets the timer for the next one or the deadline.
    pub(super) fn keep_alive(&mut self, id: ClaimId) {
        if self.loss(id).is_some() {
            return;
        }
        let (now, first_tick, claim) = (self.now, self.began, self.claim(id));
        let Claim { options, grants, .. } = claim;
        let (mut updates, mut next) = (Updates::new(), None::<Instant>);
        for (index, (part, lease)) in
            options.parts.iter().zip(grants).enumerate().filter(|it| !it.1.0.is_rate())
        {
            let due = lease.refresh_due(part, first_tick);
            if !lease.is_refreshing && due <= now {
                lease.is_refreshing = true;
                updates.push((index, Update::Refresh));
            }
            let wake_at = if lease.is_refreshing { lease.deadline() } else { Some(due) };
            next = next.into_iter().chain(wake_at).min();
        }
        match next {
            Some(at) => self.timers.set(Timer::KeepAlive(id), at),
            None => self.timers.clear(Timer::KeepAlive(id)),
        }
        self.start_updates(id, None, updates);
    }

    /// Refreshes one lease ahead of its schedule.
    pub fn refresh(&mut self, id: ClaimId, part: usize) -> Ticket {
        let ticket = self.next_ticket();
        self.start_updates(id, Some(Caller::Ticket(ticket)), [(part, Update::Refresh)].into());
        ticket
    }

    /// Why an update need not be sent any more.
    pub(super) fn why_needless(&mut self, id: ClaimId, update: Update) -> Option<Error> {
        let loss = match update {
            Update::Check => (self.claim(id).stage != Stage::Checking).then_some(Loss::Ended),
            Update::Refresh => {
                let is_kept = matches!(self.claim(id).stage, Stage::Granted | Stage::Held);
                self.loss(id).or((!is_kept).then_some(Loss::Ended))
            }
            // Once its wait is out of the queue, an id that was taken under `NX` is free for other callers.
            Update::Withdraw => {
                let claim = self.claim(id);
                (claim.options.new_owner.is_some() && claim.stage != Stage::Queued)
                    .then_some(Loss::Ended)
            }
            _ => None,
        };
        loss.map(Error::Lost)
    }

    fn on_refreshed(
        &mut self,
        id: ClaimId,
        part: usize,
        task: &Task,
        outcome: Result<Option<i64>>,
    ) {
        // The server refuses a refresh that follows the holder's own release, and that is no loss. Nor does a
        // refresh concern a later grant than the one that it named.
        let (is_over, claim) = (self.why_needless(id, Update::Refresh), self.claim(id));
        let is_current = claim
            .grants
            .get(part)
            .is_some_and(|lease| claim.has_handle || task.token == Some(lease.token));
        let outcome = match (is_over, outcome) {
            (Some(error), _) => Err(error),
            _ if !is_current => return,
            (None, Ok(Some(_))) => {
                trace!(name = ?claim.options.parts[part].name, owner = ?BStr::new(&claim.owner), "refreshed");
                claim.grants[part].since = claim.grants[part].since.max(task.sent);
                Ok(Answer::Done(0))
            }
            (None, Ok(None)) => Err(Error::Lost(Loss::Ended)),
            (None, Err(error)) if error.is_transient() => Err(error),
            (None, Err(error)) => Err(Error::Lost(Loss::Failed(error.into()))),
        };
        match &outcome {
            Ok(_) => {
                self.claim(id).grants[part].is_refreshing &= task.caller.is_some();
                self.keep_alive(id);
            }
            Err(Error::Lost(loss)) if is_current => self.lose(id, loss.clone()),
            Err(_) => {}
        }
        if let Some(Caller::Ticket(ticket)) = task.caller {
            self.answer(ticket, outcome);
        }
    }

    pub(super) fn on_notice(&mut self, id: ClaimId, notice: Notice) {
        let claim = self.claim(id);
        let is_about = |(_, part, lease): (usize, &Part, &Grant)| {
            part.name == notice.name && notice.token.is_none_or(|token| token == lease.token)
        };
        if matches!(claim.stage, Stage::Asked | Stage::Queued) {
            claim.notices.push(notice);
        } else if claim.leases().any(is_about) {
            self.lose(id, notice.loss);
        }
    }

    /// A loss is final. The holder may still be at work, so what is left of the leases stays until it lets go.
    pub(super) fn lose(&mut self, id: ClaimId, loss: Loss) {
        let claim = self.claim(id);
        if claim.loss.is_none() && claim.has_grant() {
            claim.loss = Some(loss.clone());
            self.timers.clear(Timer::KeepAlive(id));
            self.actions.push_back(Action::Lost(id));
            self.warn(id, Concern::Loss, format!("lease lost: {loss}"));
        }
    }
}

/// Changes.
impl Rules {
    /// The answer is the number of permits that the grant then has.
    pub fn change(&mut self, id: ClaimId, change: Change) -> Ticket {
        let (ticket, claim) = (self.next_ticket(), self.claim(id));
        match change {
            Change::To(part, _) | Change::By(part, _) if claim.options.parts[part].is_rate() => {
                self.settle(id, part, change, ticket);
            }
            _ => {
                claim.changes.push_back((ticket, change));
                if claim.changes.len() == 1 {
                    self.start_change(id);
                }
            }
        }
        ticket
    }

    fn settle(&mut self, id: ClaimId, part: usize, change: Change, ticket: Ticket) {
        let now = self.now;
        let call = &mut self.claim(id).grants[part];
        let cost = change.applied_to(call.permits);
        if cost > redis_semaphore_core::MAX_PERMITS as u64 {
            return self.answer(ticket, Err(Error::Invalid("a call costs at most 2^48".into())));
        }
        // An excess counts from its own time, so only what was counted at the grant can be given back.
        let delta = (cost as i64 - call.permits as i64).max(-(call.refundable as i64));
        let window = call.ttl.unwrap_or_default();
        let has_left_the_window = cost <= call.permits && now - call.since > window + window / 60;
        call.permits = cost;
        call.refundable -= delta.min(0).unsigned_abs();
        if has_left_the_window || delta == 0 {
            return self
                .answer(ticket, Ok(Answer::Done(if has_left_the_window { 0 } else { cost })));
        }
        let update = Update::Settle { token: call.token, delta };
        self.start_updates(id, Some(Caller::Ticket(ticket)), [(part, update)].into());
    }

    fn start_change(&mut self, id: ClaimId) {
        while let Some(&(ticket, change)) = self.claim(id).changes.front() {
            let started = match change {
                Change::To(part, _) | Change::By(part, _) => self.resize(id, part, change, ticket),
                Change::Renew => self.renew(id, ticket),
            };
            let Err(error) = started else { return };
            self.claim(id).changes.pop_front();
            self.answer(ticket, Err(error));
        }
    }

    fn end_change(&mut self, id: ClaimId) {
        self.claim(id).changes.pop_front();
        self.start_change(id);
    }

    fn resize(&mut self, id: ClaimId, part: usize, change: Change, ticket: Ticket) -> Result<()> {
        let Claim { stage, grants, .. } = self.claim(id);
        let lease = &mut grants[part];
        let wanted = change.applied_to(lease.permits);
        let update = match wanted {
            _ if !lease.slots.is_empty() => {
                Err(Error::Invalid("a lease with slots can't be resized".into()))
            }
            0 => Err(Error::Invalid("a lease keeps at least 1 permit: release it".into())),
            _ if matches!(change, Change::By(_, 1..)) => {
                Err(Error::Invalid("only a rate takes a negative refund: resize a lease".into()))
            }
            _ if *stage != Stage::Held => Err(Error::Lost(Loss::Ended)),
            _ if wanted > lease.permits => Ok(Update::Grow(wanted)),
            _ => Ok(Update::Shrink(wanted)),
        }?;
        // Others may get the permits as soon as the command is out, whatever becomes of its reply.
        lease.permits = lease.permits.min(wanted);
        self.start_updates(id, Some(Caller::Ticket(ticket)), [(part, update)].into());
        Ok(())
    }

    /// A renewal is a try by the same owner, which repeats the lease's permits and TTL so that nothing else changes.
    fn renew(&mut self, id: ClaimId, ticket: Ticket) -> Result<()> {
        self.why_needless(id, Update::Refresh).map_or(Ok(()), Err)?;
        let (now, claim) = (self.now, self.claim(id));
        let ([part], [lease], false) =
            (&claim.options.parts[..], &mut claim.grants[..], claim.options.bind)
        else {
            return Err(Error::Invalid(
                "only an unbound lease of one semaphore can be renewed".into(),
            ));
        };
        let parts = vec![Part { permits: Some(lease.permits), ttl: lease.ttl, ..part.clone() }];
        let options = AcquireOptions { parts, new_owner: None, ..(*claim.options).clone() };
        let mut renewal =
            Claim::new(Arc::new(options), Arc::clone(&claim.owner), Some(Duration::ZERO), now);
        (renewal.renews, renewal.caller) = (Some(id), Some(ticket));
        renewal.has_stray_attempt = !std::mem::replace(&mut lease.token_is_known, false);
        // The renewal keeps this claim from being forgotten, as a task would.
        claim.tasks += 1;
        let renewal_id = self.next_ticket();
        self.begin(renewal_id, renewal);
        Ok(())
    }

    pub(super) fn on_renewal(&mut self, renewal_id: ClaimId) {
        let renewal = self.claim(renewal_id);
        let (id, server, new) =
            (renewal.renews.expect("it is one"), renewal.server, renewal.grants[0].clone());
        let (caller, claim) = (renewal.caller.take(), self.claim(id));
        let lease = &mut claim.grants[0];
        let outcome = if claim.stage == Stage::Held {
            (lease.token, lease.token_is_known, lease.expires_at) =
                (new.token, true, new.expires_at);
            claim.server = server;
            // Different slots mean that the old lease ended just before the renewal, which was granted anew.
            if lease.slots != new.slots {
                self.lose(id, Loss::Ended);
            }
            self.loss(id).map_or(Ok(Answer::Done(0)), |loss| Err(Error::Lost(loss)))
        } else {
            self.give_back(renewal_id, None);
            Err(Error::Lost(Loss::Ended))
        };
        if let Some(ticket) = caller {
            self.answer(ticket, outcome);
        }
        self.finish(renewal_id);
    }

    pub(super) fn on_renewal_failure(
        &mut self,
        renewal_id: ClaimId,
        ticket: Ticket,
        outcome: Result<Refusal>,
    ) {
        let renewal = self.claim(renewal_id);
        let is_in_doubt = renewal.has_stray_attempt
            || matches!(outcome, Err(ref error) if error.may_have_worked());
        let id = renewal.renews.expect("it is one");
        self.claim(id).grants[0].token_is_known = !is_in_doubt;
        let error = match outcome {
            Ok(Refusal::Busy(_)) => Error::Lost(Loss::Ended),
            Ok(Refusal::Grace { left, .. }) => Error::Grace { left },
            Err(error) if error.code() == Some("SEMHELD") => Error::Lost(Loss::Revoked),
            Err(error) => error,
        };
        if let Error::Lost(loss) = &error {
            self.lose(id, loss.clone());
        }
        self.answer(ticket, Err(error));
    }
}

impl Change {
    fn applied_to(self, permits: u64) -> u64 {
        match self {
            Self::To(_, wanted) => wanted,
            Self::By(_, delta) => permits.saturating_add_signed(delta),
            Self::Renew => permits,
        }
    }
}

/// Releases.
impl Rules {
    /// Ends the leases, or with `linger` leaves them to lapse after that long. The answer is an error only if
    /// they were lost.
    pub fn release(&mut self, id: ClaimId, linger: Duration) -> Ticket {
        let (ticket, loss) = (self.next_ticket(), self.loss(id));
        let claim = self.claim(id);
        if claim.stage != Stage::Held {
            self.answer(ticket, Ok(Answer::Done(0)));
            return ticket;
        }
        let lingers = !linger.is_zero() && loss.is_none() && !claim.options.bind;
        // A release without a token also ends any grant that the stray attempt has won.
        let names_token = !claim.has_stray_attempt || claim.options.chosen_owner().is_some();
        let update = |lease: &Grant| match lingers {
            true => Update::Linger(linger.min(LONGEST_WAIT)),
            false => Update::Release {
                token: lease.known_token().filter(|_| names_token),
                ttl: lease.ttl,
            },
        };
        // After most losses the release is not awaited: the server may be silent, and its reply would change
        // nothing. But the next holder waits for a revoked lease's, so that must be out before a process exits.
        let is_awaited = matches!(loss, None | Some(Loss::Revoked));
        claim.caller = Some(ticket);
        self.finish(id);
        self.update_leases(id, is_awaited.then_some(Caller::Claim), update);
        if !is_awaited {
            self.on_released(id);
        }
        ticket
    }

    /// For a process that is about to end. A persistent lease is meant to outlast that.
    pub fn release_all(&mut self) {
        for id in Vec::from_iter(self.claims.keys().copied()) {
            match self.claims.get(&id) {
                Some(claim) if claim.stage == Stage::Held && claim.deadline().is_none() => {
                    self.finish(id)
                }
                Some(claim) if claim.stage == Stage::Held => _ = self.release(id, Duration::ZERO),
                Some(claim) if claim.renews.is_none() => self.cancel(id),
                _ => {}
            }
        }
    }

    fn on_released(&mut self, id: ClaimId) {
        let claim = self.claim(id);
        let Some(ticket) = claim.caller.take() else { return };
        let loss = claim.loss.clone().or(claim.was_gone.then_some(Loss::Ended));
        debug!(name = ?claim.options.parts[0].name, owner = ?BStr::new(&claim.owner), ?loss, "released");
        self.answer(ticket, loss.map_or(Ok(Answer::Done(0)), |loss| Err(Error::Lost(loss))));
    }

    /// The caller will never ask about this claim again.
    pub fn forget(&mut self, id: ClaimId) {
        self.claim(id).has_handle = false;
        self.forget_if_unused(id);
    }

    /// From now on no event and no timer concerns the claim.
    pub(super) fn finish(&mut self, id: ClaimId) {
        self.timers.clear(Timer::Wait(id));
        self.timers.clear(Timer::KeepAlive(id));
        self.one_less_under_way();
        let claim = self.claims.get_mut(&id).expect("it is under way");
        (claim.stage, claim.server) = (Stage::Over, None);
        let of_owner = self.by_owner.get_mut(&claim.owner).expect("it is listed");
        of_owner.retain(|other| *other != id);
        if of_owner.is_empty() {
            self.by_owner.remove(&claim.owner);
        }
        if let Some(renewed) = claim.renews {
            self.end_change(renewed);
            self.claim(renewed).tasks -= 1;
            self.forget_if_unused(renewed);
        }
        self.forget_if_unused(id);
    }

    pub(super) fn forget_if_unused(&mut self, id: ClaimId) {
        let claim = self.claim(id);
        if claim.stage == Stage::Over && claim.tasks == 0 && !claim.has_handle {
            self.claims.remove(&id);
        }
    }
}

/// The outcomes of updates.
impl Rules {
    pub(super) fn update_leases(
        &mut self,
        id: ClaimId,
        caller: Option<Caller>,
        update: impl Fn(&Grant) -> Update,
    ) {
        let updates =
            self.claim(id).leases().map(|(index, _, lease)| (index, update(lease))).collect();
        self.start_updates(id, caller, updates);
    }

    pub(super) fn on_update_ended(
        &mut self,
        id: ClaimId,
        part: usize,
        update: Update,
        task: &Task,
        outcome: Result<Option<i64>>,
    ) {
        let claim = self.claim(id);
        let mut failure = None;
        match (update, outcome) {
            (Update::Refresh, outcome) => return self.on_refreshed(id, part, task, outcome),
            (Update::Check, _) if claim.stage != Stage::Checking => {}
            (Update::Check, Ok(Some(_))) => claim.grants[part].since = task.sent,
            (Update::Check, outcome) => {
                claim.wait.failure =
                    Some(Box::new(outcome.err().unwrap_or(Error::Lost(Loss::Deadline))));
            }
            (Update::Shrink(wanted) | Update::Grow(wanted), Ok(Some(held))) => {
                claim.grants[part].permits = wanted.min(held as u64);
            }
            (Update::Shrink(_) | Update::Grow(_), Ok(None)) => {
                failure = Some(Error::Lost(Loss::Ended))
            }
            (Update::Grow(_), Err(error)) => failure = Some(error),
            // A retry finds nothing if the attempt before it worked, and only its reply was lost.
            (Update::Release { .. } | Update::Linger(_), Ok(None | Some(0))) => {
                claim.was_gone |= claim.has_handle && !task.may_have_worked;
            }
            (_, Ok(_)) | (Update::Withdraw, Err(Error::Lost(_))) => {}
            (_, Err(error)) => {
                let result = match update {
                    Update::Release { .. } | Update::Linger(_) | Update::Withdraw => {
                        ", so any lease ends with its TTL"
                    }
                    _ => "",
                };
                self.warn(
                    id,
                    Concern::GivenUp,
                    format!("{} failed{result}: {error}", update.word()),
                );
            }
        }
        match (task.caller, failure) {
            (Some(Caller::Ticket(ticket)), Some(error)) => self.answer(ticket, Err(error)),
            (Some(caller), _) => self.tell_of_success(id, part, caller),
            (None, _) => {}
        }
        if let Update::Shrink(_) | Update::Grow(_) = update {
            self.end_change(id);
        }
    }

    pub(super) fn tell_of_success(&mut self, id: ClaimId, part: usize, caller: Caller) {
        let claim = self.claim(id);
        if let Caller::Ticket(ticket) = caller {
            let permits = claim.grants[part].permits;
            return self.answer(ticket, Ok(Answer::Done(permits)));
        }
        claim.awaited -= 1;
        match claim.stage {
            _ if claim.awaited > 0 => {}
            Stage::Checking => self.on_checked(id),
            Stage::Returning => self.on_returned(id),
            _ => self.on_released(id),
        }
    }
}
