use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{Name, Request};

/// Names one call that waits. Later calls have higher tickets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// A connection or an inbox: where answers go, and what a lease can be bound to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Recipient(u64);

impl Recipient {
    const INBOX: u64 = 1 << 63;

    pub fn connection(id: u64) -> Self {
        Self(id & !Self::INBOX)
    }

    pub(crate) fn inbox(serial: u64) -> Self {
        Self(serial | Self::INBOX)
    }

    pub(crate) fn is_inbox(self) -> bool {
        self.0 & Self::INBOX != 0
    }

    pub(crate) fn connection_id(self) -> Option<u64> {
        (!self.is_inbox()).then_some(self.0)
    }
}

/// An acquire, as one semaphore sees it.
#[derive(Clone, Debug)]
pub struct Call {
    pub ticket: Ticket,
    pub name: Name,
    pub recipient: Recipient,
    /// On the steady clock; `i64::MAX` is never.
    pub times_out_at_us: i64,
    pub joint: Option<Arc<Joint>>,
}

/// What the claims of a wait for several semaphores share.
#[derive(Debug)]
pub struct Joint {
    pub parts: Box<[(Name, Request)]>,
    /// Any of its queues may end the wait, and only the first to do so answers it.
    is_over: AtomicBool,
}

impl Joint {
    pub(crate) fn new(parts: Box<[(Name, Request)]>) -> Self {
        Self { parts, is_over: AtomicBool::new(false) }
    }

    pub(crate) fn is_over(&self) -> bool {
        self.is_over.load(Relaxed)
    }

    /// Says whether it was still waiting.
    pub(crate) fn end(&self) -> bool {
        !self.is_over.swap(true, Relaxed)
    }
}
