//! The serve loop: the one place where waiters are granted, or have permits reserved.

use std::sync::Arc;

use super::{Answer, Semaphore};
use crate::queue::{Wait, Waiter};
use crate::{BATCH, CallId, Error, Grant, Lease, Request, Store};

/// What [`Semaphore::judge`] finds of a request that is no error.
pub(super) struct Verdict {
    /// The limit that a grant reports.
    pub limit: Option<i64>,
    pub fits: bool,
}

impl<S: Store> Semaphore<'_, S> {
    pub(super) fn serve(&mut self) {
        self.serve_up_to(None);
    }

    /// It stops at the first who doesn't fit, even if a smaller request behind would: letting that
    /// one pass could starve the large request for ever. It also stops once `last` is served.
    pub(super) fn serve_up_to(&mut self, last: Option<CallId>) {
        self.unserved = false;
        let groups_are_known = self.update_queue();
        if self.queue.is_empty() || self.context.pause.is_some() {
            return;
        }
        for step in 0.. {
            let had_excess =
                self.queue.unreserve_excess(self.ledger.used(), self.ledger.summary.set_limit);
            let Some(next) = self.queue.next(self.ledger.ungrouped_used()).cloned() else { return };
            if step >= self.most_served || self.effects.answers.len() >= BATCH || !groups_are_known
            {
                self.unserved = true;
                return;
            }
            if had_excess {
                continue;
            }
            if self.queue.lacks_room(&next, self.ledger.used(), self.ledger.summary.set_limit) {
                if !self.queue.make_way_for(&next) {
                    return;
                }
            } else if !self.serve_one(&next) || Some(next.call()) == last {
                return;
            }
        }
    }

    /// Serves a waiter for which the semaphore has room. Says whether the queue has moved.
    fn serve_one(&mut self, next: &Arc<Waiter>) -> bool {
        let (request, now_us) = (next.request(), self.context.now.steady_us);
        let could_fit = request.limit_under(self.ledger.summary.set_limit).is_ok();
        if next.wait.is_multi() && (could_fit || !next.place.needs_room) {
            self.queue.reserve(next, now_us);
            self.effects.advance.push(next.call());
            return true;
        }
        let held = self.ledger.lease(next.owner(), None);
        if held.is_none() && !next.place.needs_room {
            // It stood first as a holder, but its lease has ended since.
            self.queue.leave(&next.wait);
            self.enqueue(next.at(next.place.with_need_of_room(true)), false);
            return true;
        }
        let answer = match self.judge(request, held.as_ref()) {
            Ok(Verdict { fits: true, limit }) => {
                self.grant(&next.wait, request, held.as_ref(), limit).map(Some)
            }
            // Its group has less room than the queue knew, since another program wrote to the keys.
            Ok(_) => return self.reread_group(request),
            Err(error) => Err(error),
        };
        self.queue.give_turn(next, now_us);
        self.queue.leave(&next.wait);
        self.follow_groups();
        self.effects.answers.push((Arc::clone(&next.wait), answer));
        true
    }

    /// Whether the request fits, with no regard to who waits. An owner that holds always does.
    pub(super) fn judge(
        &mut self,
        request: &Request,
        held: Option<&Lease>,
    ) -> Result<Verdict, Error> {
        let summary = &self.ledger.summary;
        if let Some(lease) = held {
            request.check_matches(lease)?;
            let limit = summary.set_limit.or(request.limit).or(summary.latest_limit);
            return Ok(Verdict { limit, fits: true });
        }
        let limit = request.limit_under(summary.set_limit)?;
        let group = self.ledger.group(request.group_id());
        let fits = request.fits_in_group(group, group.used)?
            && self.ledger.used() <= limit - request.permits();
        Ok(Verdict { limit: Some(limit), fits })
    }

    pub(super) fn grant(
        &mut self,
        wait: &Wait,
        request: &Request,
        held: Option<&Lease>,
        limit: Option<i64>,
    ) -> Result<Grant, Error> {
        let (token, lease) =
            self.ledger.grant(&wait.owner, request, held, wait.attachments(), self.tokens)?;
        Ok(Grant {
            name: self.name.clone(),
            token,
            expires_at: lease.expires_at,
            ttl: request.ttl,
            used: self.ledger.used(),
            limit,
            slots: lease.details.slots.filter(|_| request.slot),
            renewed: held.is_some(),
        })
    }

    pub(super) fn enqueue(&mut self, waiter: Waiter, is_inactive: bool) {
        let group = self.ledger.group(waiter.request().group_id());
        self.queue.insert(waiter, group, is_inactive);
    }

    pub(super) fn end_wait_of(&mut self, owner: &[u8], answer: Answer) {
        if let Some(wait) = self.queue.find(owner).map(|waiter| Arc::clone(&waiter.wait)) {
            self.queue.leave(&wait);
            self.effects.answers.push((wait, answer));
        }
    }

    /// Works through a batch of what a changed limit or another program has left the queue to do. Says
    /// whether the queue knows every group's state, without which it can't tell whose turn it is.
    fn update_queue(&mut self) -> bool {
        self.follow_groups();
        let ledger = &mut self.ledger;
        let groups_are_known = self.queue.reread_groups(|id| ledger.store.group(id));
        self.queue.remember_totals(&ledger.summary, ledger.ungrouped_used());
        if !self.queue.agrees_with(&ledger.summary) {
            let hopeless = self.queue.screen(ledger.summary.set_limit, &mut self.effects.advance);
            self.effects
                .answers
                .extend(hopeless.into_iter().map(|(wait, error)| (wait, Err(error))));
            self.unserved = !self.queue.agrees_with(&ledger.summary);
        }
        groups_are_known
    }

    /// Tells the queue of the groups that the ledger has changed.
    #[inline]
    pub(super) fn follow_groups(&mut self) {
        if std::mem::take(&mut self.ledger.was_rebuilt) {
            self.queue.mark_groups_stale();
        }
        if !self.ledger.changed_groups.is_empty() {
            for (id, state) in self.ledger.changed_groups.drain(..) {
                self.queue.update_group(&id, state);
            }
        }
    }

    fn reread_group(&mut self, request: &Request) -> bool {
        let Some(id) = request.group_id() else { return false };
        let state = self.ledger.group(Some(id));
        self.queue.update_group(id, state);
        true
    }
}
