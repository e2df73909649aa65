//! The serve loop, and the one rule by which a waiter is held up, for one name or several.

use std::sync::Arc;

use super::{Answer, Semaphore};
use crate::ledger::HoldUp;
use crate::queue::{Place, Wait, Waiter};
use crate::{BATCH, Error, Grant, Lease, Request, Store, UnixMs};

/// What an owner has of a name already, so that its call needs no room there.
#[derive(Clone, Debug)]
pub(super) enum Held {
    Lease(Lease),
    /// An earlier try of this multi-acquire was counted in the window at this time.
    Counted(UnixMs),
}

impl<S: Store> Semaphore<'_, S> {
    /// It stops at the first who doesn't fit, even if a smaller request behind would: letting that one pass
    /// could starve the large request for ever. It also stops at a multi-acquire, which the node then
    /// [advances](super::advance) in a transaction on all its names.
    pub(super) fn serve(&mut self) {
        self.unserved = false;
        self.fits_at = None;
        let groups_are_known = self.update_queue();
        if !self.queue.is_contested() || self.context.pause.is_some() {
            return;
        }
        for step in 0.. {
            let Some(next) = self.queue.next().cloned() else { break };
            if step >= self.most_served || self.effects.answers.len() >= BATCH || !groups_are_known
            {
                self.unserved = true;
                return;
            }
            match self.queue.lack_of_room(&next, &mut self.ledger) {
                // The queue knew less of its group than the keys do, since another program wrote to them.
                Ok(Some(hold_up)) if hold_up.is_groups => self.show_group(next.request()),
                Ok(Some(hold_up)) => {
                    self.fits_at = hold_up.until;
                    self.queue.note_hold_up(&next, hold_up);
                    self.reconsider_head(&next, hold_up);
                    break;
                }
                _ if next.wait.is_multi() => {
                    self.effects.advance.push(next.call());
                    break;
                }
                _ => self.serve_one(&next),
            }
        }
        self.reconsider_reservations();
    }

    /// A multi-acquire that keeps free permits from others may by now be held up at another name too, and
    /// should then wait there. Its own advance has just looked, and must not ask for another.
    fn reconsider_head(&mut self, head: &Waiter, hold_up: HoldUp) {
        let was_examined = self.queue.examined().is_some_and(|(call, _)| call == head.call());
        if head.wait.is_multi() && !hold_up.is_total() && !(self.is_advancing && was_examined) {
            self.effects.advance.push(head.call());
        }
    }

    /// Permits stay reserved only while their waiter is first in line, and no pause holds it up.
    fn reconsider_reservations(&mut self) {
        if !self.is_advancing {
            self.effects.advance.extend(self.queue.reserved().map(|reserved| reserved.call()));
        }
        if let Some((call, true)) = self.queue.examined()
            && (!self.is_advancing || self.queue.next().is_none_or(|next| next.call() != call))
        {
            self.effects.advance.push(call);
        }
    }

    /// Serves a wait for one name, whose turn it is.
    fn serve_one(&mut self, next: &Arc<Waiter>) {
        let held = self.held_by(next.owner(), next.request(), None);
        if held.is_none() && next.holds {
            // It stood first as a holder, but its lease has ended since.
            self.queue.leave(&next.wait);
            let place = Place { is_newcomer: true, ..next.place };
            return self.register(Waiter { place, holds: false, ..Waiter::clone(next) });
        }
        let answer = self.check(next.request(), held.as_ref()).and_then(|()| {
            self.give_turn(next);
            self.grant(&next.wait, next.request(), held).map(Some)
        });
        self.queue.leave(&next.wait);
        self.follow_groups();
        self.effects.answers.push((Arc::clone(&next.wait), answer));
    }

    /// `retried_at` is when an earlier try of this call was granted, if its owner still holds a lease of that.
    pub(super) fn held_by(
        &mut self,
        owner: &[u8],
        request: &Request,
        retried_at: Option<UnixMs>,
    ) -> Option<Held> {
        if !request.is_window {
            return self.ledger.lease(owner, None).map(Held::Lease);
        }
        let (at, now) = (retried_at?, self.context.now.lapsed_until());
        let is_in_window = at + request.window_ms()? > now;
        (is_in_window && self.ledger.window(None)?.counted_with(at, now) >= request.permits())
            .then_some(Held::Counted(at))
    }

    /// Finds what would make the request fail.
    pub(super) fn check(&mut self, request: &Request, held: Option<&Held>) -> Result<(), Error> {
        match held {
            Some(Held::Lease(lease)) => request.check_matches(lease),
            Some(Held::Counted(_)) => Ok(()),
            None => {
                request.limit_under(self.ledger.summary.set_limit)?;
                request.group_limit_under(self.ledger.group(request.group_id()).set_limit).map(drop)
            }
        }
    }

    /// What would hold the waiter up if it stood here, and whether it would be first in line.
    pub(super) fn hold_up_of(
        &mut self,
        waiter: &Waiter,
        heeds_no_line: bool,
    ) -> Result<(Option<HoldUp>, bool), Error> {
        let lack = self.queue.lack_of_room(waiter, &mut self.ledger)?;
        let is_first =
            heeds_no_line || waiter.holds || !self.queue.is_contested() || self.is_first(waiter);
        Ok((
            self.ledger.hold_up_in_line(waiter.request(), lack, self.context.pause, is_first),
            is_first,
        ))
    }

    fn is_first(&mut self, waiter: &Waiter) -> bool {
        let usage = self.ledger.group_use(waiter.request().group_id());
        self.queue.update_group(None, self.ledger.group_use(None));
        let ahead = self.queue.ahead_of(waiter, &usage, self.context.now.lapsed_until()).cloned();
        // Names may rank groups differently. So among multi-acquires that all fit and are about to be
        // tried, the places decide, or each could give way to the next for ever.
        ahead.is_none_or(|ahead| {
            waiter.wait.is_multi()
                && ahead.wait.is_multi()
                && waiter.place < ahead.place
                && self.queue.lack_of_room(&ahead, &mut self.ledger) == Ok(None)
        })
    }

    pub(super) fn has_passed(&mut self, waiter: &Waiter) -> bool {
        let usage = self.ledger.group_use(waiter.request().group_id());
        self.queue.has_passed(waiter, &usage, self.context.now.lapsed_until())
    }

    pub(super) fn give_turn(&mut self, waiter: &Waiter) {
        let (now, id) = (self.context.now, waiter.request().group_id());
        let usage =
            self.queue.has_multis().then(|| (self.ledger.group_use(id), now.lapsed_until()));
        self.queue.note_grant(waiter, self.ledger.summary.set_limit, now.lapsed_until());
        self.queue.give_turn(waiter, usage, now.steady_us);
    }

    /// For a request that has been checked, and fits.
    pub(super) fn grant(
        &mut self,
        wait: &Wait,
        request: &Request,
        held: Option<Held>,
    ) -> Result<Grant, Error> {
        let summary = &self.ledger.summary;
        let limit = summary.set_limit.or(request.limit).or(summary.latest_limit);
        let (token, now) = (self.ledger.issue_token(self.tokens)?, self.context.now.unix_ms());
        let mut grant = Grant {
            name: self.name.clone(),
            token,
            expires_at: request.ttl.expiry_from(now),
            ttl: request.ttl,
            used: 0,
            limit,
            slots: None,
            renewed: held.is_some(),
            counted: request.is_window.then(|| (request.permits(), request.group_id().cloned())),
        };
        match (request.window_ms(), held) {
            (Some(length_ms), held) => {
                // A retry's permits move to now, which is when its work can begin.
                if let Some(Held::Counted(at)) = held {
                    self.ledger.give_back(request.permits(), at, request.group_id());
                }
                self.ledger.count_call(request, length_ms, token);
                self.ledger.tally.granted += 1;
            }
            (None, held) => {
                let held = held.as_ref().and_then(Held::lease);
                let lease = self.ledger.grant(
                    &wait.owner,
                    request,
                    held,
                    wait.attachments(),
                    wait.counted(),
                    token,
                );
                grant.slots = lease.details.slots.filter(|_| request.slot);
            }
        }
        grant.used = self.ledger.used_for(request);
        Ok(grant)
    }

    pub(super) fn register(&mut self, waiter: Waiter) {
        let usage = self.ledger.group_use(waiter.request().group_id());
        self.queue.register(waiter, usage, self.context.now.lapsed_until());
        self.follow_groups();
    }

    pub(super) fn end_wait_of(&mut self, owner: &[u8], answer: Answer) {
        if let Some(wait) = self.queue.find(owner).map(|waiter| Arc::clone(&waiter.wait)) {
            self.queue.leave(&wait);
            self.effects.answers.push((wait, answer));
        }
    }

    /// Works through a batch of what a changed limit, the time or another program has left the queue to do.
    /// Says whether the queue knows every group's state, without which it can't tell whose turn it is.
    fn update_queue(&mut self) -> bool {
        self.follow_groups();
        let ledger = &mut self.ledger;
        let now = ledger.now.lapsed_until();
        let groups_are_known = self.queue.catch_up(now, |id| ledger.group_use(Some(id)));
        self.queue.remember_totals(&ledger.summary);
        self.unserved = !groups_are_known;
        if !self.queue.agrees_with(&ledger.summary) {
            let hopeless = self.queue.screen(ledger.summary.set_limit);
            self.effects
                .answers
                .extend(hopeless.into_iter().map(|(wait, error)| (wait, Err(error))));
            self.unserved |= !self.queue.agrees_with(&ledger.summary);
        }
        groups_are_known
    }

    /// Tells the queue of the groups that the ledger has changed.
    #[inline]
    pub(super) fn follow_groups(&mut self) {
        if std::mem::take(&mut self.ledger.was_rebuilt) {
            self.queue.mark_groups_stale();
        }
        if !self.queue.has_groups() {
            return self.ledger.changed_groups.clear();
        }
        while let Some(id) = self.ledger.changed_groups.pop() {
            if self.queue.has_group(&id) {
                self.queue.update_group(Some(&id), self.ledger.group_use(Some(&id)));
            }
        }
        if self.queue.group_waiters(None) > 0 {
            self.queue.update_group(None, self.ledger.group_use(None));
        }
    }

    fn show_group(&mut self, request: &Request) {
        self.queue.update_group(request.group_id(), self.ledger.group_use(request.group_id()));
    }
}

impl Held {
    pub fn lease(&self) -> Option<&Lease> {
        match self {
            Self::Lease(lease) => Some(lease),
            Self::Counted(_) => None,
        }
    }
}
