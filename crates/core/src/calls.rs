//! The one table of calls that have not had their reply yet, and the deadlines of them all.
//!
//! A call is taken out of the table to be changed, and put back. So the indices are kept in two places
//! only, [`Calls::insert`] and [`Calls::remove`].

use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::sync::Arc;

use crate::command::{InboxId, Recipient};
use crate::lease_index::EntryId;
use crate::queue::Wait;
use crate::{
    CallId, Caller, Command, InboxEvent, LeaseId, Name, Outcome, QueueStatus, Reply, UnixMs,
};

/// The most clients to unblock in one turn. Each reply costs the server a system call.
const UNBLOCKED_PER_TURN: usize = 64;

pub(crate) struct Call {
    pub recipient: Recipient,
    /// On the steady clock; `i64::MAX` is never. We time calls out ourselves: the server would be up to
    /// `1/hz` late, and its timeout could deliver a grant that `WAIT` then doesn't cover.
    pub deadline_us: i64,
    pub state: State,
}

pub(crate) enum State {
    /// An acquire that stands in its queues.
    Queued(Arc<Wait>),
    /// A command that runs once its semaphore has caught up with a restore or a purge.
    Deferred(Box<(Caller, Command)>),
    /// `SEM.QUEUES`, which takes several turns among many queues.
    Listing(Box<Listing>),
    /// `SEM.LISTEN`.
    Listening { inbox: InboxId, most: u32 },
    /// The command has had its effect, and the reply waits until a fault can no longer undo that.
    Unconfirmed(Box<Unconfirmed>),
    /// The client has yet to be unblocked.
    Answered(Box<Outcome>),
}

pub(crate) struct Unconfirmed {
    pub reply: Reply,
    /// For an update whose reply goes to an inbox: its lease and its tag.
    pub tagged: Option<(LeaseId, i64)>,
    /// The stage that it waits for now, and how far that must have come.
    pub stage: Stage,
    pub mark: i64,
    /// When the command wrote, on the steady clock.
    pub written_at_us: i64,
    /// The replicas must have all that was written until then.
    pub needs_replicas_us: i64,
    /// What has become of the lease meanwhile. An inbox hears of that only after the grant.
    pub later_events: Vec<InboxEvent>,
}

/// The marks of the first two are the journal's, and that of the last is a time on the steady clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Written,
    Synced,
    Replicated,
}

pub(crate) struct Listing {
    pub caller: Caller,
    pub most: usize,
    /// None once it has looked at everything.
    pub search: Option<Search>,
    /// When each of the longest waits or holds so far began. The shortest of them is on top.
    pub longest: BinaryHeap<(i64, Name)>,
    pub lists_holds: bool,
    /// The shortest first.
    pub described: Vec<QueueStatus>,
}

pub(crate) enum Search {
    Queues {
        after: Name,
    },
    /// For leases that were acquired by this time. `oldest` is of the name that it has come to.
    Leases {
        after: EntryId,
        acquired_by: UnixMs,
        oldest: Option<UnixMs>,
    },
}

#[derive(Default)]
pub(crate) struct Calls {
    by_id: BTreeMap<CallId, Call>,
    by_deadline: BTreeSet<(i64, CallId)>,
    by_inbox: BTreeSet<(InboxId, CallId)>,
    by_mark: BTreeSet<(Stage, i64, CallId)>,
    queued: usize,
    last_id: u64,
}

impl Calls {
    pub fn next_id(&mut self) -> CallId {
        self.last_id += 1;
        CallId(self.last_id)
    }

    pub fn insert(&mut self, id: CallId, call: Call) {
        if call.deadline_us < i64::MAX {
            self.by_deadline.insert((call.deadline_us, id));
        }
        if let Recipient::Inbox(inbox) = call.recipient {
            self.by_inbox.insert((inbox, id));
        }
        match &call.state {
            State::Queued(_) => self.queued += 1,
            State::Unconfirmed(it) => _ = self.by_mark.insert((it.stage, it.mark, id)),
            _ => {}
        }
        self.by_id.insert(id, call);
    }

    pub fn remove(&mut self, id: CallId) -> Option<Call> {
        let call = self.by_id.remove(&id)?;
        self.by_deadline.remove(&(call.deadline_us, id));
        if let Recipient::Inbox(inbox) = call.recipient {
            self.by_inbox.remove(&(inbox, id));
        }
        match &call.state {
            State::Queued(_) => self.queued -= 1,
            State::Unconfirmed(it) => _ = self.by_mark.remove(&(it.stage, it.mark, id)),
            _ => {}
        }
        Some(call)
    }

    pub fn state(&self, id: CallId) -> Option<&State> {
        self.by_id.get(&id).map(|call| &call.state)
    }

    /// The call's wait, if it still stands in its queues.
    pub fn wait(&self, id: CallId) -> Option<&Arc<Wait>> {
        match self.state(id)? {
            State::Queued(wait) => Some(wait),
            _ => None,
        }
    }

    /// The later events of this call, if it is unconfirmed.
    pub fn later_events(&mut self, id: CallId) -> Option<&mut Vec<InboxEvent>> {
        match &mut self.by_id.get_mut(&id)?.state {
            State::Unconfirmed(held) => Some(&mut held.later_events),
            _ => None,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (CallId, &Call)> {
        self.by_id.iter().map(|(&id, call)| (id, call))
    }

    pub fn first_deadline(&self) -> Option<(i64, CallId)> {
        self.by_deadline.first().copied()
    }

    pub fn first_of(&self, inbox: InboxId) -> Option<CallId> {
        self.by_inbox.range((inbox, CallId(0))..=(inbox, CallId(u64::MAX))).next().map(|it| it.1)
    }

    /// The call with the lowest mark at this stage, and that mark.
    pub fn first_at(&self, stage: Stage) -> Option<(i64, CallId)> {
        let &(found, mark, id) = self.by_mark.range((stage, i64::MIN, CallId(0))..).next()?;
        (found == stage).then_some((mark, id))
    }

    pub fn queued(&self) -> usize {
        self.queued
    }

    pub fn unconfirmed(&self) -> usize {
        self.by_mark.len()
    }

    pub fn has_blocked_clients(&self) -> bool {
        self.by_id.len() > self.by_inbox.len()
    }

    /// Panics unless the indices agree with the table.
    pub fn check_invariants(&self) {
        let mut afresh = Self::default();
        for (id, call) in self.iter() {
            afresh
                .by_deadline
                .extend((call.deadline_us < i64::MAX).then_some((call.deadline_us, id)));
            match &call.state {
                State::Queued(_) => afresh.queued += 1,
                State::Unconfirmed(it) => _ = afresh.by_mark.insert((it.stage, it.mark, id)),
                _ => assert!(matches!(call.recipient, Recipient::Connection(_))),
            }
            let may_last = matches!(call.state, State::Unconfirmed(_) | State::Deferred(_));
            assert!(!may_last || call.deadline_us < i64::MAX, "only a caller waits for ever");
        }
        assert!(afresh.by_deadline == self.by_deadline && afresh.by_mark == self.by_mark);
        assert_eq!(afresh.queued, self.queued);
    }
}

/// Decides when the clients of answered calls are unblocked.
///
/// That is never inside the command that answered them, for two reasons. The server frees a client whose
/// connection has closed only at the very end of the turn, and a grant that was sent to it before then
/// could not be taken back. And on Redis 7.0, `CLIENT UNBLOCK ... ERROR` later in the same turn would send
/// a second reply. So a client is unblocked at the end of the next turn, unless the server itself waits a
/// turn before it replies.
#[derive(Default)]
pub(crate) struct Unblocking {
    calls: VecDeque<CallId>,
    /// How many of them were answered before this turn.
    from_earlier_turns: usize,
    /// A call that was unblocked at the end of the last turn. If it is still there, the server defers.
    sample: Option<CallId>,
    server_defers: bool,
}

impl Unblocking {
    pub fn new(server_defers: bool) -> Self {
        Self { server_defers, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn push(&mut self, call: CallId) {
        self.calls.push_back(call);
    }

    pub fn begin_turn(&mut self, calls: &Calls) {
        self.server_defers |= self.sample.take().is_some_and(|call| calls.state(call).is_some());
    }

    /// The calls to unblock now.
    pub fn end_turn(&mut self) -> Vec<CallId> {
        let ready = if self.server_defers { self.calls.len() } else { self.from_earlier_turns };
        let due: Vec<_> = self.calls.drain(..ready.min(UNBLOCKED_PER_TURN)).collect();
        self.from_earlier_turns = self.calls.len();
        self.sample = due.first().copied();
        due
    }

    /// No client is blocked any more, and the turns are no longer followed.
    pub fn clear(&mut self) {
        *self = Self::new(self.server_defers);
    }
}
