//! A wait, and its entry in each of its semaphores' queues.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16};

use smallvec::SmallVec;

use crate::command::{Attachments, Recipient};
use crate::name::digest;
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
    pub explains: bool,
    pub advances: Advances,
}

/// How often a multi-acquire has been advanced while nothing changed at its names.
#[derive(Debug, Default)]
pub(crate) struct Advances {
    state: AtomicU16,
    count: AtomicU8,
}

impl Advances {
    /// Counts one more, for this digest of its names' state.
    pub fn count(&self, state: u16) -> u8 {
        let before =
            if self.state.swap(state, Relaxed) == state { self.count.load(Relaxed) } else { 0 };
        self.count.store(before.saturating_add(1), Relaxed);
        before.saturating_add(1)
    }
}

impl Wait {
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.parts.iter().map(|part| &part.name)
    }

    /// Whether it is for several semaphores, so that no one of them can grant it alone.
    pub fn is_multi(&self) -> bool {
        self.parts.len() > 1
    }

    /// A digest of what it counts in windows, if anything.
    pub fn counted(&self) -> Option<u32> {
        let windows = self.parts.iter().filter(|part| part.request.is_window);
        let digests = windows.map(|Part { name, request }| {
            digest((name.bytes(), request.permits(), request.window_ms(), request.group_id()))
                as u32
        });
        digests.reduce(u32::wrapping_add)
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
    /// Its owner has this name's permits already.
    pub holds: bool,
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
        if self.holds { 0 } else { self.request().permits() }
    }
}

/// Multi-acquires that wait together, at one name, in the order of their places.
pub(crate) type Flow = BTreeMap<Place, Arc<Wait>>;

/// What the waits of a flow have in common.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FlowId {
    Alike(Option<GroupId>, SmallVec<[Name; 4]>),
    /// An owner that holds some of its names needs others than the rest do.
    Alone(CallId),
}

impl FlowId {
    pub fn of(waiter: &Waiter) -> Self {
        if !waiter.place.is_newcomer {
            return Self::Alone(waiter.call());
        }
        Self::Alike(waiter.request().group_id().cloned(), waiter.wait.names().cloned().collect())
    }
}

/// A position in serving order. All the waiters of one wait share theirs, so any two waits stand in the
/// same order in every queue, and can't deadlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    /// False for an owner that holds any of its names already, which goes first.
    pub is_newcomer: bool,
    pub priority: Reverse<i32>,
    /// When it came, less its seniority.
    pub arrival_us: i64,
    pub tie_break: CallId,
}

impl Place {
    pub fn new(priority: i32, arrival_us: i64, tie_break: CallId) -> Self {
        Self { is_newcomer: true, priority: Reverse(priority), arrival_us, tie_break }
    }

    /// Behind every place of this priority.
    pub fn last_of_its_priority(self) -> Self {
        Self { arrival_us: i64::MAX, ..self }
    }
}
