use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Request;

/// Names one parked call. Later calls have higher tickets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

#[derive(Clone, Debug)]
pub struct Waiter {
    pub ticket: Ticket,
    pub owner: Arc<[u8]>,
    pub request: Request,
    /// When this call was parked, on the steady clock.
    pub since_us: i64,
}

/// A position in serving order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    /// False for a holder that a grace period made wait. It needs no room, so it goes first.
    pub needs_room: bool,
    priority: Reverse<i32>,
    arrival: Ticket,
}

impl Place {
    /// Behind every waiter of this priority.
    pub fn last(priority: i32) -> Self {
        Self { needs_room: true, priority: Reverse(priority), arrival: Ticket(u64::MAX) }
    }

    pub fn with_need_of_room(self, needs_room: bool) -> Self {
        Self { needs_room, ..self }
    }
}

/// The calls that wait for one semaphore, at most one per owner.
#[derive(Debug, Default)]
pub struct Queue {
    line: BTreeMap<Place, Waiter>,
    places: BTreeMap<Arc<[u8]>, Place>,
    /// The set limit under which every waiter is known to be able to fit.
    pub(crate) screened_for: Option<i64>,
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
        self.line.values()
    }

    /// The owner's place, from 1. It takes time in proportion to the answer.
    pub fn position(&self, owner: &[u8]) -> Option<usize> {
        self.places.get(owner).map(|place| self.line.range(..=place).count())
    }

    /// Takes out a call that timed out or lost its connection. Whoever is next may fit now.
    pub fn leave(&mut self, owner: &[u8], ticket: Ticket) -> Option<Waiter> {
        let is_same_call = self.line.get(self.places.get(owner)?)?.ticket == ticket;
        if is_same_call { self.remove(owner) } else { None }
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Waiter> + use<> {
        self.places.clear();
        std::mem::take(&mut self.line).into_values()
    }

    pub(crate) fn contains(&self, owner: &[u8]) -> bool {
        self.places.contains_key(owner)
    }

    pub(crate) fn head(&self) -> Option<(Place, &Waiter)> {
        self.line.first_key_value().map(|(place, waiter)| (*place, waiter))
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (&Place, &Waiter)> {
        self.line.iter()
    }

    /// Where a call belongs. A retry at the same priority keeps its owner's place.
    pub(crate) fn place_for(&self, owner: &[u8], request: &Request, arrival: Ticket) -> Place {
        let new = Place { arrival, ..Place::last(request.priority) };
        let kept = self.places.get(owner).filter(|place| place.priority == new.priority);
        kept.map_or(new, |place| Place { arrival: place.arrival, ..new })
    }

    pub(crate) fn anyone_ahead_of(&self, place: Place) -> bool {
        self.head().is_some_and(|(head, _)| head < place)
    }

    pub(crate) fn insert(&mut self, place: Place, waiter: Waiter) {
        self.places.insert(Arc::clone(&waiter.owner), place);
        self.line.insert(place, waiter);
    }

    pub(crate) fn move_to(&mut self, owner: &[u8], place: Place) {
        if let Some(waiter) = self.remove(owner) {
            self.insert(place, waiter);
        }
    }

    pub(crate) fn remove(&mut self, owner: &[u8]) -> Option<Waiter> {
        self.line.remove(&self.places.remove(owner)?)
    }
}
