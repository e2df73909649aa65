//! A wait, and its entry in each of its semaphores' queues.

use std::cmp::Reverse;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::command::{Attachments, Recipient};
use crate::{CallId, Grant, Grants, GroupId, Name, Now, Owner, Part, Request};

/// One acquire, from its arrival until it is granted or refused.
#[derive(Debug)]
pub(crate) struct Wait {
    pub call: CallId,
    pub recipient: Recipient,
    /// When the call came, on the steady clock.
    pub since_us: i64,
    pub owner: Owner,
    pub parts: SmallVec<[Part; 1]>,
    pub as_array: bool,
}

impl Wait {
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.parts.iter().map(|part| &part.name)
    }

    /// Whether it is for several semaphores, so that no one of them can grant it alone.
    pub fn is_multi(&self) -> bool {
        self.parts.len() > 1
    }

    pub fn attachments(&self) -> Attachments {
        let inbox = match self.recipient {
            Recipient::Inbox(inbox) => Some(inbox),
            Recipient::Connection(_) => None,
        };
        let bound_to = self.parts[0].request.binds.then_some(self.recipient);
        Attachments { granted_to: self.call, bound_to, inbox }
    }

    pub fn granted(&self, parts: SmallVec<[Grant; 1]>, now: Now) -> Grants {
        let (owner, waited_ms) = (Arc::clone(&self.owner), now.ms_since(self.since_us));
        Grants { owner, waited_ms, parts, as_array: self.as_array }
    }
}

/// A wait's entry in one queue.
#[derive(Clone, Debug)]
pub(crate) struct Waiter {
    pub wait: Arc<Wait>,
    /// Which of the wait's names this queue is for.
    pub part: usize,
    pub place: Place,
}

impl Waiter {
    pub fn call(&self) -> CallId {
        self.wait.call
    }

    pub fn owner(&self) -> &Owner {
        &self.wait.owner
    }

    pub fn request(&self) -> &Request {
        &self.wait.parts[self.part].request
    }

    /// The permits that it still needs.
    pub fn need(&self) -> i64 {
        if self.place.needs_room { self.request().permits() } else { 0 }
    }

    /// The group whose turn it waits for. An owner that holds already waits for no turn.
    pub fn turn_group(&self) -> Option<&GroupId> {
        self.request().group_id().filter(|_| self.place.needs_room)
    }

    pub fn at(&self, place: Place) -> Self {
        Self { place, ..self.clone() }
    }
}

/// A position in serving order. All the waiters of one wait share theirs, so any two waits stand in the
/// same order in every queue, and can't deadlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    /// False for an owner that holds already. It needs no room, so it goes first.
    pub needs_room: bool,
    pub priority: Reverse<i32>,
    /// When it came, less its seniority.
    pub arrival_us: i64,
    pub tie_break: CallId,
}

impl Place {
    pub fn new(priority: i32, arrival_us: i64, tie_break: CallId) -> Self {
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
