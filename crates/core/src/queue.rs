use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::name::digest;
use crate::{BATCH, Call, Error, Request, Ticket};

/// The one record of a wait, whatever will deliver its answer.
#[derive(Clone, Debug)]
pub struct Waiter {
    pub call: Call,
    pub owner: Box<[u8]>,
    pub request: Request,
    /// When this call came, on the steady clock.
    pub since_us: i64,
    pub(crate) place: Place,
}

/// A position in serving order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    /// False for a holder that a grace period made wait. It needs no room, so it goes first.
    pub needs_room: bool,
    priority: Reverse<i32>,
    /// When it came, less its seniority.
    arrival_us: i64,
    tie_break: Ticket,
}

impl Place {
    pub fn new(priority: i32, arrival_us: i64, ticket: Option<Ticket>) -> Self {
        let tie_break = ticket.unwrap_or(Ticket(u64::MAX));
        Self { needs_room: true, priority: Reverse(priority), arrival_us, tie_break }
    }

    pub fn with_need_of_room(self, needs_room: bool) -> Self {
        Self { needs_room, ..self }
    }
}

/// The calls that wait for one semaphore, at most one per owner.
#[derive(Debug, Default)]
pub struct Queue {
    line: BTreeMap<Place, Arc<Waiter>>,
    /// By a digest of the owner, so that a search among a million follows no pointers.
    by_owner: BTreeMap<(u64, Ticket), Arc<Waiter>>,
    /// The set limit under which each waiter is known to be able to fit.
    screened_for: Option<i64>,
    /// From here on that is not known yet.
    unscreened_from: Option<Place>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.line.len()
    }

    pub fn is_empty(&self) -> bool {
        self.line.is_empty()
    }

    /// The waiters in serving order.
    pub fn iter(&self) -> impl Iterator<Item = &Waiter> {
        self.line.values().map(|waiter| &**waiter)
    }

    /// The owner's place, from 1. It takes time in proportion to the answer.
    pub fn position(&self, owner: &[u8]) -> Option<usize> {
        self.find(owner).map(|waiter| self.line.range(..=waiter.place).count())
    }

    /// Takes out this very call, if it is there. Whoever is next may fit now.
    pub fn leave(&mut self, owner: &[u8], ticket: Ticket) -> Option<Arc<Waiter>> {
        self.line.remove(&self.by_owner.remove(&(digest(owner), ticket))?.place)
    }

    pub(crate) fn remove(&mut self, owner: &[u8]) -> Option<Arc<Waiter>> {
        self.leave(owner, self.find(owner)?.call.ticket)
    }

    pub(crate) fn pop(&mut self) -> Option<Arc<Waiter>> {
        let (_, head) = self.line.pop_first()?;
        self.by_owner.remove(&(digest(&*head.owner), head.call.ticket))
    }

    pub(crate) fn find(&self, owner: &[u8]) -> Option<&Arc<Waiter>> {
        let digest = (!self.is_empty()).then(|| digest(owner))?;
        let alike = self.by_owner.range((digest, Ticket(0))..);
        let mut alike = alike.take_while(|&(key, _)| key.0 == digest).map(|(_, waiter)| waiter);
        alike.find(|waiter| *waiter.owner == *owner)
    }

    pub(crate) fn head(&self) -> Option<(Place, &Arc<Waiter>)> {
        self.line.first_key_value().map(|(place, waiter)| (*place, waiter))
    }

    /// Where a call belongs. A retry at the same priority keeps its owner's place, if that is better.
    pub(crate) fn place_for(&self, owner: &[u8], new: Place) -> Place {
        let kept = self.find(owner).map(|older| older.place.with_need_of_room(true));
        kept.filter(|kept| kept.priority == new.priority).map_or(new, |kept| kept.min(new))
    }

    pub(crate) fn anyone_ahead_of(&self, place: Place) -> bool {
        self.head().is_some_and(|(head, _)| head < place)
    }

    pub(crate) fn insert(&mut self, waiter: Waiter) -> Arc<Waiter> {
        let waiter = Arc::new(waiter);
        self.by_owner.insert((digest(&*waiter.owner), waiter.call.ticket), Arc::clone(&waiter));
        self.line.insert(waiter.place, Arc::clone(&waiter));
        waiter
    }

    /// For a holder at the head whose lease has ended: it needs room now, like everyone else.
    pub(crate) fn send_head_back(&mut self) {
        if let Some(head) = self.pop().map(Arc::unwrap_or_clone) {
            self.insert(Waiter { place: head.place.with_need_of_room(true), ..head });
        }
    }

    pub(crate) fn is_screened_for(&self, set_limit: Option<i64>) -> bool {
        self.screened_for == set_limit && self.unscreened_from.is_none()
    }

    /// Looks at the next batch since the set limit changed, and takes out those who can never fit.
    pub(crate) fn screen(&mut self, set_limit: Option<i64>) -> Vec<(Arc<Waiter>, Error)> {
        if std::mem::replace(&mut self.screened_for, set_limit) != set_limit {
            self.unscreened_from = self.head().map(|(place, _)| place);
        }
        let Some(from) = self.unscreened_from else { return Vec::new() };
        let mut rest = self.line.range(from..).map(|(_, waiter)| waiter);
        let batch = rest.by_ref().take(BATCH).filter(|waiter| waiter.place.needs_room);
        let hopeless: Vec<_> = batch
            .filter_map(|waiter| {
                Some((Arc::clone(waiter), waiter.request.limit_under(set_limit).err()?))
            })
            .collect();
        self.unscreened_from = rest.next().map(|waiter| waiter.place);
        for (waiter, _) in &hopeless {
            self.leave(&waiter.owner, waiter.call.ticket);
        }
        hopeless
    }
}
