use std::cmp::Reverse;

use crate::{Call, Name, Request, Ticket};

/// The one record of a wait, whatever will deliver its answer. A wait for several semaphores has one in
/// each of their queues: its *claims*.
#[derive(Clone, Debug)]
pub struct Waiter {
    pub call: Call,
    pub owner: Box<[u8]>,
    pub request: Request,
    /// When this call came, on the steady clock.
    pub since_us: i64,
    pub(crate) place: Place,
}

impl Waiter {
    /// The name that its answer goes by.
    pub fn first_name(&self) -> &Name {
        self.call.joint.as_ref().map_or(&self.call.name, |joint| &joint.parts[0].0)
    }

    /// Those of a wait for several semaphores.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.call.joint.iter().flat_map(|joint| &joint.parts).map(|(name, _)| name)
    }

    /// The permits that it still needs.
    pub(crate) fn need(&self) -> i64 {
        if self.place.needs_room { self.request.permits() } else { 0 }
    }

    pub(crate) fn at(&self, place: Place) -> Self {
        Self { place, ..self.clone() }
    }
}

/// A position in serving order. The claims of one wait share theirs, which is why none can deadlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    /// False for an owner that holds already. It needs no room, so it goes first.
    pub needs_room: bool,
    pub priority: Reverse<i32>,
    /// When it came, less its seniority.
    pub arrival_us: i64,
    pub tie_break: Ticket,
}

impl Place {
    pub fn new(priority: i32, arrival_us: i64, tie_break: Ticket) -> Self {
        Self { needs_room: true, priority: Reverse(priority), arrival_us, tie_break }
    }

    pub fn with_need_of_room(self, needs_room: bool) -> Self {
        Self { needs_room, ..self }
    }

    /// Behind every place of this priority.
    pub fn last_of_its_priority(self) -> Self {
        Self { arrival_us: i64::MAX, ..self }
    }
}
