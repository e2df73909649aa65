//! One semaphore, opened for writing: its ledger and its queue together.
//!
//! Every operation finds all that could fail before it writes anything, and ends by serving the queue.

mod acquire;
mod serve;

use std::mem::take;
use std::sync::Arc;

pub(crate) use acquire::{Admission, Queueing, acquire, advance};
use serve::Held;

use crate::bounds::CROWD;
use crate::ledger::{LEAST_SLACK_MS, Ledger, LostWindow, Repair, SlotOwners};
use crate::queue::{Queue, Wait};
use crate::tokens::TokenFloor;
use crate::{
    BATCH, CallId, Error, Grant, GroupId, Key, Lease, LeaseRef, MAX_PERMITS, Name, Now, Owner,
    Pause, Reason, Settlement, Store, Term, Token, Ttl, UnixMs,
};

/// What the node's settings and its leadership ask of an operation on one semaphore.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub now: Now,
    /// Nothing is granted during one.
    pub pause: Option<Pause>,
    pub default_ttl: Ttl,
    /// If the semaphore's last token is this or a later one, it is known to have had neither weights
    /// nor slots since.
    pub plain_from: Option<Token>,
    pub term: Option<Term>,
    pub ordinary_ms: i64,
}

/// How a wait ends in one queue. `Ok(None)` is a cancelled one.
pub(crate) type Answer = Result<Option<Grant>, Error>;

/// What the node must see to after a transaction, beside what the ledger and the queue show.
#[derive(Default)]
pub(crate) struct Effects {
    /// Waits that have left the queue, in order.
    pub answers: Vec<(Arc<Wait>, Answer)>,
    /// Multi-acquires that may be able to [`advance`] now.
    pub advance: Vec<CallId>,
    /// Every lease and every wait has ended, and these are the waits.
    pub reset: Option<Box<Queue>>,
}

/// Nothing is complete until [`Self::commit`].
pub(crate) struct Semaphore<'a, S> {
    pub name: &'a Name,
    pub ledger: Ledger<S>,
    pub queue: Queue,
    pub effects: Effects,
    tokens: &'a TokenFloor,
    context: Context,
    /// What the owner has already, whose acquire the transaction is for.
    held: Option<Held>,
    /// The transaction is a multi-acquire's [`advance`].
    is_advancing: bool,
    /// When the head of the queue will fit, if time alone sees to that.
    fits_at: Option<UnixMs>,
    /// The head of the queue has not been looked at since the last change.
    unserved: bool,
    most_served: usize,
}

impl<'a, S: Store> Semaphore<'a, S> {
    /// Opens it as one that nobody waits for.
    #[inline(always)]
    pub fn open(
        name: &'a Name,
        store: S,
        tokens: &'a TokenFloor,
        context: Context,
    ) -> Result<Self, Error> {
        let mut ledger = Ledger::open(store, context.now)?;
        (ledger.term, ledger.ordinary_ms) = (context.term, context.ordinary_ms);
        Ok(Self {
            name,
            ledger,
            queue: Queue::default(),
            tokens,
            context,
            held: None,
            is_advancing: false,
            fits_at: None,
            effects: Effects::default(),
            unserved: true,
            most_served: BATCH,
        })
    }

    /// Goes on from where the last transaction on this semaphore left off.
    pub fn resume(&mut self, queue: Queue, repair: Option<Repair>) {
        self.queue = queue;
        self.queue.compare_totals(&self.ledger.summary);
        self.ledger.repair = repair;
    }

    /// Catches up with time, with waiters that left and with other programs' writes.
    fn settle(&mut self) {
        self.ledger.tidy();
        self.serve();
    }

    /// Settles, and gives the live lease.
    fn settled_lease(&mut self, lease: &LeaseRef) -> Option<Lease> {
        // A holder that is alone leaves nothing to purge and nobody to serve.
        if self.ledger.store.owner_count() == 1
            && self.queue.is_empty()
            && let Some(found) = self.ledger.lease(&lease.owner, lease.token)
        {
            self.ledger.follow_other_programs();
            return Some(found);
        }
        self.settle();
        self.ledger.lease(&lease.owner, lease.token)
    }

    /// The new expiry, or `None` if the lease is lost.
    pub fn refresh(&mut self, lease: &LeaseRef, ttl: Option<Ttl>) -> Option<UnixMs> {
        let found = self.settled_lease(lease)?;
        if found.details.is_revoked || self.may_have_lost_its_weight(&found) {
            return None;
        }
        let ttl = ttl.or(found.details.ttl).unwrap_or(self.context.default_ttl);
        Some(self.ledger.refresh(&lease.owner, found, ttl))
    }

    /// A lease whose details were evicted would count as one permit, whatever its holder uses. So it is
    /// not refreshed, and lapses within the grace period, even if that is by now a restart's.
    fn may_have_lost_its_weight(&mut self, lease: &Lease) -> bool {
        lease.details.token.is_none()
            && self.context.pause.is_some_and(|pause| pause.reason != Reason::RoleInDoubt)
            && self.context.plain_from.is_none_or(|from| {
                !self.ledger.store.last_token().is_ok_and(|last| last >= Some(from))
            })
    }

    /// Whether there was a live lease to revoke.
    pub fn revoke(&mut self, lease: &LeaseRef) -> bool {
        let Some(found) = self.settled_lease(lease) else { return false };
        if !found.details.is_revoked {
            self.ledger.revoke(&lease.owner, found, self.context.default_ttl);
        }
        true
    }

    /// Gives the permits that the lease had and those that it has now, or `None` if it is lost.
    pub fn resize(&mut self, lease: &LeaseRef, permits: i64) -> Result<Option<Resized>, Error> {
        let found = self.ledger.lease(&lease.owner, lease.token);
        if found.is_some_and(|found| found.details.slots.is_some()) {
            return Err(Error::ResizeWithSlots);
        }
        let Some(found) = self.settled_lease(lease) else { return Ok(None) };
        let from = found.details.permits;
        if permits == from || permits > from && !self.may_grow(&found, permits - from) {
            return Ok(Some(Resized { from, to: from }));
        }
        self.ledger.resize(&lease.owner, found, permits);
        self.serve();
        Ok(Some(Resized { from, to: permits }))
    }

    fn may_grow(&mut self, lease: &Lease, more: i64) -> bool {
        let (ledger, id) = (&mut self.ledger, lease.details.group.as_ref());
        let (group, summary) = (ledger.group(id), ledger.summary);
        let (limit, group_limit) =
            (summary.set_limit.or(summary.latest_limit), group.set_limit.or(group.latest_limit));
        !self.queue.is_contested()
            && self.context.pause.is_none()
            && !lease.details.is_revoked
            && [None, id].into_iter().all(|group| ledger.paused_until(group).is_none())
            && limit.is_some_and(|limit| ledger.used() + ledger.counted(None, None) <= limit - more)
            && group_limit.is_none_or(|limit| group.used + ledger.counted(id, None) <= limit - more)
    }

    /// Corrects what a call counted, and gives the permits in use.
    pub fn correct(
        &mut self,
        Settlement { token, delta, group, window_ms, .. }: &Settlement,
    ) -> i64 {
        self.settle();
        match delta.signum() {
            1 => self.ledger.count_excess(*delta, *window_ms, group.as_ref()),
            -1 => self.ledger.give_back(-delta, token / 1000, group.as_ref()),
            _ => {}
        }
        self.queue.note_settlement(*delta, self.context.now.lapsed_until());
        self.serve();
        let length_ms = window_ms.or_else(|| Some(self.ledger.window(None)?.latest_ms));
        self.ledger.used().saturating_add(self.ledger.counted(None, length_ms))
    }

    /// Pauses the name or a group for at least this long, or ends its pause. Gives the time that is left.
    pub fn pause(&mut self, group: Option<&GroupId>, length_ms: Option<i64>) -> i64 {
        self.ledger.tidy();
        let now = self.context.now;
        let until = length_ms.and_then(|length_ms| {
            self.ledger.paused_until(group).max((length_ms > 0).then(|| now.unix_ms() + length_ms))
        });
        self.ledger.pause_until(group, until);
        self.serve();
        until.map_or(0, |until| until - now.lapsed_until())
    }

    /// Whether a live lease ended. Without a token it also cancels the owner's wait.
    pub fn release(&mut self, lease: &LeaseRef) -> bool {
        if lease.token.is_none() {
            self.end_wait_of(&lease.owner, Ok(None));
        }
        self.ledger.follow_other_programs();
        let ended = self.ledger.release(&lease.owner, lease.token);
        self.ledger.purge(BATCH);
        self.serve();
        ended
    }

    /// What a wake-up does: undoes the grants that were taken back, puts back what the keys lost, and settles.
    pub fn catch_up(&mut self, reclaims: Vec<Reclaim>, lost: Lost, slot_owners: &mut SlotOwners) {
        // A timer can come again at once, and may share its turn with a large command.
        self.most_served = BATCH / 4;
        // The lost leases go back before the totals are checked, which would drop what is left of them.
        self.ledger.restore(&lost.leases, slot_owners);
        lost.windows.into_iter().for_each(|window| self.ledger.restore_window(window));
        self.ledger.tidy();
        reclaims.into_iter().for_each(|reclaim| self.reclaim(reclaim));
        self.serve();
    }

    fn reclaim(&mut self, reclaim: Reclaim) {
        match reclaim {
            Reclaim::Lease { owner, token, if_expiring_at } => {
                if let Some(lease) = self.ledger.lease(&owner, None)
                    && lease.is_no_later_than(token)
                    && if_expiring_at.is_none_or(|expires_at| expires_at == lease.expires_at)
                {
                    self.ledger.release(&owner, None);
                }
            }
            Reclaim::Call { token, permits, group } => {
                self.ledger.give_back(permits, token / 1000, group.as_ref());
            }
        }
    }

    /// Sets or removes the limit, or a group's, and says whether there was one.
    pub fn set_limit(
        &mut self,
        group: Option<&GroupId>,
        limit: Option<i64>,
        only_if_unset: bool,
    ) -> bool {
        self.ledger.tidy();
        let was_set = match group {
            Some(_) => self.ledger.group(group).set_limit.is_some(),
            None => self.ledger.summary.set_limit.is_some(),
        };
        match group {
            _ if was_set && only_if_unset => {}
            Some(id) => self.ledger.change_group_limit(id, limit),
            None => self.ledger.change_limit(limit),
        }
        if self.ledger.tally.limit_changed {
            self.queue.restart_screening();
        }
        self.serve();
        was_set
    }

    pub fn add_to_limit(&mut self, delta: i64) -> Result<i64, Error> {
        let limit = self.ledger.summary.set_limit.ok_or(Error::NoLimitToChange)?;
        let limit = limit.saturating_add(delta);
        if !(0..=MAX_PERMITS).contains(&limit) {
            return Err(Error::LimitOutOfRange);
        }
        self.set_limit(None, Some(limit), false);
        Ok(limit)
    }

    /// Purges about this many lapsed leases at most. Says how many it purged, and how many are left.
    pub fn clean_up(&mut self, most: usize) -> (i64, i64) {
        self.ledger.tidy();
        self.ledger.purge(most);
        self.serve();
        (self.ledger.tally.expired, self.ledger.backlog)
    }

    /// Ends every lease and every wait, and says how many leases were live.
    pub fn reset(&mut self) -> i64 {
        self.effects.reset = Some(Box::new(take(&mut self.queue)));
        self.ledger.release_all()
    }

    pub fn commit(&mut self) {
        self.ledger.commit();
        self.follow_groups();
        self.queue.remember_totals(&self.ledger.summary);
    }

    /// When the queue can next move by itself, on the steady clock.
    pub fn serve_at_us(&mut self) -> Option<i64> {
        let now = self.context.now;
        if self.queue.is_empty() {
            return None;
        } else if self.unserved {
            return Some(now.steady_us);
        }
        let lapse = self.queue.is_contested().then(|| self.ledger.next_lapse()).flatten();
        let change = self.queue.next_change().map(|at| at + now.lag_ms);
        let at = [lapse, change, self.fits_at].into_iter().flatten().min();
        let pause_end_us = self.context.pause.map(|pause| pause.ends_at_us(now));
        at.map(|at| now.steady_us_at(at)).into_iter().chain(pause_end_us).min()
    }

    /// When the keys need a write even if nobody waits, on the steady clock.
    pub fn tidy_at_us(&self) -> Option<i64> {
        let (store, now) = (&self.ledger.store, self.context.now);
        if self.ledger.repair.is_some() || self.ledger.must_go_on_purging() {
            return Some(now.steady_us);
        }
        // The server would free a crowd's expired keys at one go. We delete them just before, in a way
        // that leaves the freeing to a background thread.
        let deadline = (store.owner_count() > CROWD).then(|| store.deadline(Key::Owners)).flatten();
        let delete_at = deadline.map(|at| at - LEAST_SLACK_MS).filter(|&at| at > now.unix_ms());
        let sweep_at = self.ledger.sweep_at().map(|at| at + now.lag_ms);
        delete_at.into_iter().chain(sweep_at).min().map(|at| now.steady_us_at(at))
    }
}

/// A lease's permits before a resize and after it.
#[derive(Clone, Copy)]
pub(crate) struct Resized {
    pub from: i64,
    pub to: i64,
}

/// A grant to undo, because nobody is left to use it.
pub(crate) enum Reclaim {
    /// It is released, unless its owner has acquired again.
    Lease {
        owner: Owner,
        token: Token,
        /// For one that was not delivered. An owner that has refreshed it all the same was told that it holds.
        if_expiring_at: Option<UnixMs>,
    },
    /// What a window counted is given back.
    Call { token: Token, permits: i64, group: Option<GroupId> },
}

impl Reclaim {
    pub fn of(owner: Owner, token: Token) -> Self {
        Self::Lease { owner, token, if_expiring_at: None }
    }

    pub fn undelivered(owner: &Owner, grant: &Grant) -> Self {
        let (owner, token) = (Arc::clone(owner), grant.token);
        match grant.counted.clone() {
            Some((permits, group)) => Self::Call { token, permits, group },
            None => Self::Lease { owner, token, if_expiring_at: Some(grant.expires_at) },
        }
    }
}

/// What damaged keys may lack.
#[derive(Default)]
pub(crate) struct Lost {
    pub leases: Vec<(Owner, Lease)>,
    pub windows: Vec<LostWindow>,
}
