//! The one path by which a semaphore is written, and what follows from each operation.

use std::collections::VecDeque;
use std::sync::Arc;

use super::counters::Counters;
use super::delivery::Delivery;
use super::letter::{Letter, News};
use super::lines::{Line, Lines};
use super::review::Review;
use super::roster::{Roster, Ties};
use super::site::{Caller, Site};
use crate::{
    Call, Effects, Error, Fate, MAX_WAITS, Name, Now, Semaphore, Store, Ticket, TokenFloor, Waiter,
};

/// The scheduler's parts.
#[derive(Default)]
pub(super) struct Books {
    pub lines: Lines,
    pub delivery: Delivery,
    pub roster: Roster,
    pub review: Review,
    pub counters: Counters,
    pub tokens: TokenFloor,
    /// Claims that operations have just set aside. Their waits may now fit everywhere.
    pub set_aside: VecDeque<Arc<Waiter>>,
    /// Stands in for the line of a semaphore that has none, which most have not.
    spare: Line,
    last_ticket: u64,
}

/// `BLOCK 0` is for ever.
pub(super) fn deadline_us(block_ms: i64, now: Now) -> i64 {
    if block_ms == 0 { i64::MAX } else { now.steady_us + block_ms * 1000 }
}

impl Books {
    pub fn next_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        Ticket(self.last_ticket)
    }

    /// A call for this semaphore, and whether it may stand in the queue.
    pub fn admit_call(
        &mut self,
        name: &Name,
        caller: &Caller,
        is_long: bool,
        now: Now,
    ) -> Result<(Call, bool), Error> {
        let is_full = self.delivery.waits() + self.delivery.inboxes.events() >= MAX_WAITS;
        if is_full && is_long && caller.recipient.is_inbox() {
            return Err(Error::Full);
        }
        let block_ms = caller.block_ms.filter(|_| caller.can_wait && !is_full);
        let times_out_at_us = deadline_us(block_ms.unwrap_or(0), now);
        let (ticket, name) = (self.next_ticket(), self.lines.shared(name));
        Ok((
            Call { ticket, name, recipient: caller.recipient, times_out_at_us, joint: None },
            block_ms.is_some(),
        ))
    }

    /// For a call that was not granted, and did not stand in the queue.
    pub fn refuse(&mut self, caller: &Caller, error: Option<Error>) -> Result<(), Error> {
        if error.is_none_or(|error| matches!(error, Error::Grace(_))) {
            self.counters.refused += 1;
            if caller.can_wait && caller.block_ms.is_some() {
                return Err(Error::Full);
            }
        }
        error.map_or(Ok(()), Err)
    }

    pub fn enqueue(&mut self, waiter: Arc<Waiter>, now: Now) {
        if self.delivery.queued == 0 {
            self.review.begin_later(now);
        }
        self.delivery.enqueue(waiter);
    }

    /// Sends a wait that has left its queues the news of its grants.
    pub fn hand_off(&mut self, waiter: &Waiter, news: News, ordinary_ms: i64, now: Now) {
        let (call, letter) = (&waiter.call, Letter::new(waiter.first_name(), &waiter.owner, news));
        self.delivery.dequeue(waiter);
        if let Some((_, grant)) = letter.grants().next() {
            self.counters.hand_off(grant.waited_ms);
        }
        if letter.grants().any(|(_, grant)| grant.ttl.exceeds(ordinary_ms)) {
            self.delivery.hold(call.ticket, call.recipient, letter, false, now);
        } else {
            self.delivery.post(call.ticket, call.recipient, letter, &mut self.lines, now);
        }
    }

    /// `ties` are those of a grant to the caller itself.
    pub fn run<S: Store, T>(
        &mut self,
        site: &mut Site<S>,
        ties: Ties,
        operation: impl FnOnce(&mut Semaphore<S>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (name, terms, now) = (site.name, site.terms, site.terms.now);
        let known = self.lines.get_mut(name);
        let is_known = known.is_some();
        let line = known.unwrap_or_else(|| self.spare.blank());

        let mut semaphore =
            Semaphore::open(site.store, &mut line.queue, line.repair, &mut self.tokens, terms)?;
        if !is_known && self.roster.ignores_ordinary(ties) {
            semaphore.report_only_long_leases();
        }
        if std::mem::take(&mut line.has_lost_leases) {
            semaphore.restore(self.roster.long_leases_of(name));
        }
        let outcome = operation(&mut semaphore);
        let effects = semaphore.finish();

        site.tally += effects.tally;
        site.has_weights_or_slots |= effects.has_weights_or_slots;
        (line.repair, line.retry_us) = (effects.repair, 0);
        line.clear_at_us = effects.clear_at.map(|at| now.steady_us_at(at));
        line.has_had_inbox_waits |= ties.inbox.is_some() && !line.queue.is_empty();
        if is_known || !line.is_idle() {
            let pause = terms.pause.filter(|_| !line.queue.is_empty());
            let times_us = [
                effects.wake_at.map(|at| now.steady_us_at(at)),
                pause.map(|pause| now.steady_us + pause.left_ms * 1000),
                (!line.reclaims.is_empty() || !line.put_off.is_empty()).then_some(now.steady_us),
            ];
            if !is_known {
                *self.lines.entry(name) = std::mem::take(&mut self.spare);
            }
            self.lines.plan(name, times_us.into_iter().flatten().min());
        }
        self.counters.add(&effects.tally);
        if effects.concern_others() {
            self.carry_out(site, ties, effects);
        }
        outcome
    }

    fn carry_out<S>(&mut self, site: &Site<S>, own_ties: Ties, effects: Effects) {
        let (name, now, ordinary_ms) = (site.name, site.terms.now, site.terms.ordinary_ms);
        self.set_aside.extend(effects.set_aside);
        if let Some(waiter) = effects.queued {
            self.enqueue(waiter, now);
        }

        // Ties are made in the order of the grants, so a late reply can't undo a newer grant's.
        let granted = effects.answers.iter();
        let mut hand_offs = granted
            .filter_map(|(waiter, answer)| Some((waiter, answer.as_ref().ok()?.as_ref()?.token)))
            .peekable();
        for change in effects.changes {
            let ties = match &change.fate {
                Fate::Granted(lease) => hand_offs
                    .next_if(|&(_, token)| Some(token) == lease.record.token)
                    .map_or(own_ties, |(waiter, _)| {
                        Ties::of(waiter.call.recipient, waiter.request.binds)
                    }),
                _ => Ties::default(),
            };
            if let Some((inbox, news)) =
                self.roster.follow(name, &change.owner, change.fate, ties, ordinary_ms)
            {
                self.delivery.notify(
                    inbox,
                    Letter::new(name, &change.owner, news),
                    &mut self.lines,
                    now,
                );
            }
        }

        for (waiter, answer) in effects.answers {
            if waiter.call.joint.is_none() || self.lines.leave(&waiter, now) {
                self.hand_off(&waiter, News::Answer(answer), ordinary_ms, now);
            }
        }
        if let Some(queue) = effects.reset {
            self.lines.dismiss(queue, Error::Reset);
            self.roster.reset(name);
        }
    }
}
