//! What goes into an operation, and what comes out.

use std::sync::Arc;

use crate::{Change, Error, Now, Pause, Queue, Repair, Tally, Token, Ttl, UnixMs, Waiter};

/// What the server's settings and its authority ask of one operation.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub now: Now,
    /// Nothing is granted during one.
    pub pause: Option<Pause>,
    pub default_ttl: Ttl,
    /// A lease that is longer than this is *long*: no grace period would outlast it.
    pub ordinary_ms: i64,
    /// Grants from this token on are known to have been made among leases without weights or slots.
    pub plain_from: Option<Token>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub token: Token,
    pub expires_at: UnixMs,
    pub ttl: Ttl,
    pub waited_ms: i64,
    pub used: i64,
    /// `None` only for a holder that renews after the set limit was removed.
    pub limit: Option<i64>,
    /// Only if the call asked for it.
    pub slots: Option<Arc<[i64]>>,
    /// The owner held this lease before the call.
    pub renewed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    Granted(Grant),
    Refused,
    Queued,
}

/// How a wait ends. `Ok(None)` is a cancelled one.
pub type Answer = Result<Option<Grant>, Error>;

/// What the caller must see to after an operation.
#[derive(Debug)]
pub struct Effects {
    /// The call that has joined the queue.
    pub queued: Option<Arc<Waiter>>,
    /// Calls that have left the queue, in order.
    pub answers: Vec<(Arc<Waiter>, Answer)>,
    /// Claims that fit here now, or that their group has no more room for. Their waits need an attempt.
    pub set_aside: Vec<Arc<Waiter>>,
    pub changes: Vec<Change>,
    /// Every lease and every wait has ended, and these are the waits.
    pub reset: Option<Queue>,
    /// When to call [`crate::Semaphore::reclaim`], unless another operation comes first.
    pub wake_at: Option<UnixMs>,
    /// The same, in order to delete a crowd's keys before they expire.
    pub clear_at: Option<UnixMs>,
    /// To be passed to the next operation.
    pub repair: Option<Repair>,
    pub tally: Tally,
    pub has_weights_or_slots: bool,
}

impl Effects {
    /// Whether any wait or any reported lease is affected.
    pub(crate) fn concern_others(&self) -> bool {
        self.queued.is_some()
            || self.reset.is_some()
            || !(self.answers.is_empty() && self.set_aside.is_empty() && self.changes.is_empty())
    }
}
