//! The one place where waiters are granted, or their claims set aside.

use std::sync::Arc;

use super::{Answer, Grant, Semaphore};
use crate::{BATCH, Error, Lease, Request, Store, Ticket, Waiter};

impl<S: Store> Semaphore<'_, S> {
    pub(super) fn serve(&mut self) {
        self.serve_up_to(None);
    }

    /// It stops at the first who doesn't fit, even if a smaller request behind would: letting that
    /// one pass could starve the large request for ever. It also stops once `last` is answered.
    pub(super) fn serve_up_to(&mut self, last: Option<Ticket>) {
        self.unserved = false;
        let is_up_to_date = self.catch_up();
        if self.queue.is_empty() || self.terms.pause.is_some() {
            return;
        }
        for step in 0.. {
            let had_excess =
                self.queue.put_back_excess(self.ledger.used(), self.ledger.summary.set_limit);
            let Some(next) = self.queue.next(self.ledger.ungrouped_used()).cloned() else { return };
            if step >= self.most_served || self.answers.len() >= BATCH || !is_up_to_date {
                self.unserved = true;
                return;
            }
            if had_excess {
                continue;
            }
            let goes_on = if self.serve_one(&next) {
                Some(next.call.ticket) != last
            } else {
                self.queue.make_way_for(&next)
            };
            if !goes_on {
                return;
            }
        }
    }

    /// Works through a batch of what a changed limit or another program has left to do. Says whether the
    /// groups' turns can be trusted.
    fn catch_up(&mut self) -> bool {
        self.follow_groups();
        let ledger = &mut self.ledger;
        let groups_are_known = self.queue.refresh_groups(|id| ledger.store.group(id));
        self.queue.see_totals(&ledger.summary, ledger.ungrouped_used());
        if !self.queue.agrees_with(&ledger.summary) {
            let hopeless =
                self.queue.screen(ledger.summary.set_limit, &mut self.set_aside).into_iter();
            self.answers.extend(hopeless.map(|(waiter, error)| (waiter, Err(error))));
            self.unserved = !self.queue.agrees_with(&ledger.summary);
        }
        groups_are_known
    }

    #[inline]
    pub(super) fn follow_groups(&mut self) {
        if self.ledger.was_rebuilt || !self.ledger.changed_groups.is_empty() {
            self.tell_queue_of_groups();
        }
    }

    fn tell_queue_of_groups(&mut self) {
        if std::mem::take(&mut self.ledger.was_rebuilt) {
            self.queue.doubt_groups(None);
        }
        for (id, state) in self.ledger.changed_groups.drain(..) {
            self.queue.update_group(&id, state);
        }
    }

    /// Says whether the queue has moved.
    fn serve_one(&mut self, next: &Arc<Waiter>) -> bool {
        let (set_limit, now) = (self.ledger.summary.set_limit, self.terms.now);
        let limit = next.request.limit_under(set_limit);
        let has_room =
            |limit| self.queue.has_room(self.ledger.used(), next.need(), limit, set_limit);
        if next.place.needs_room && limit.is_ok_and(|limit| !has_room(limit)) {
            return false;
        }
        if next.call.joint.is_some() && (limit.is_ok() || !next.place.needs_room) {
            self.set_aside.push(self.queue.set_aside(next, now.steady_us));
            return true;
        }
        let held = self.ledger.lease(&next.owner, None);
        if held.is_none() && !next.place.needs_room {
            self.queue.leave(&next.owner, next.call.ticket);
            self.enqueue(next.at(next.place.with_need_of_room(true)), false);
            return true;
        }
        let answer = match self.admit(&next.owner, &next.request, held.as_ref()) {
            // Its group has less room than the queue knew, since another program wrote to the keys.
            Ok(None) => return self.reread_group(&next.request),
            Ok(Some(grant)) => Ok(Some(Grant { waited_ms: now.ms_since(next.since_us), ..grant })),
            Err(error) => Err(error),
        };
        self.queue.give_turn(next, now.steady_us);
        self.queue.leave(&next.owner, next.call.ticket);
        self.follow_groups();
        self.answers.push((Arc::clone(next), answer));
        true
    }

    fn reread_group(&mut self, request: &Request) -> bool {
        let Some(member) = &request.group else { return false };
        let state = self.ledger.group(Some(&member.id));
        self.queue.update_group(&member.id, state);
        true
    }

    pub(super) fn enqueue(&mut self, waiter: Waiter, is_dormant: bool) -> Arc<Waiter> {
        let group = self.ledger.group(waiter.request.group.as_ref().map(|member| &member.id));
        self.queue.insert(waiter, group, is_dormant)
    }

    /// The limit to report, and whether the request fits, unless it is one that must fail.
    pub(super) fn judge(
        &mut self,
        request: &Request,
        held: Option<&Lease>,
    ) -> Result<(Option<i64>, bool), Error> {
        let summary = &self.ledger.summary;
        if let Some(lease) = held {
            request.check_matches(lease)?;
            return Ok((summary.set_limit.or(request.limit).or(summary.latest_limit), true));
        }
        let limit = request.limit_under(summary.set_limit)?;
        let group = self.ledger.group(request.group.as_ref().map(|member| &member.id));
        Ok((
            Some(limit),
            request.fits_in_group(group, group.used)?
                && self.ledger.used() <= limit - request.permits(),
        ))
    }

    /// Grants the request if its owner holds already or there is room.
    pub(super) fn admit(
        &mut self,
        owner: &[u8],
        request: &Request,
        held: Option<&Lease>,
    ) -> Answer {
        let (limit, fits) = self.judge(request, held)?;
        fits.then(|| self.grant(owner, request, held, limit)).transpose()
    }

    pub(super) fn grant(
        &mut self,
        owner: &[u8],
        request: &Request,
        held: Option<&Lease>,
        limit: Option<i64>,
    ) -> Result<Grant, Error> {
        let (token, lease) = self.ledger.grant(owner, request, held, self.tokens)?;
        Ok(Grant {
            token,
            expires_at: lease.expires_at,
            ttl: request.ttl,
            waited_ms: 0,
            used: self.ledger.used(),
            limit,
            slots: lease.record.slots.filter(|_| request.slot),
            renewed: held.is_some(),
        })
    }

    pub(super) fn answer(&mut self, owner: &[u8], answer: Answer) {
        if let Some(waiter) = self.queue.remove(owner) {
            self.answers.push((waiter, answer));
        }
    }
}
