//! The way of an outcome to its caller. Every call gets one, and a grant that can't arrive is taken back.
//!
//! A wait is *queued* until a transaction, its deadline or its caller ends it. An outcome that a fault
//! must not undo is then *unconfirmed* until the disk and the replicas have the write. Last it is posted
//! to an inbox, or the call is *answered*, and its client is unblocked at the end of a turn.

use super::Node;
use crate::calls::{Call, Stage, State, Unconfirmed};
use crate::command::{InboxId, Recipient};
use crate::lease_index::Notice;
use crate::queue::{Queue, Wait};
use crate::semaphore::Reclaim;
use crate::{
    Action, BATCH, CallId, Error, EventKind, Grant, Grants, Guard, HOLD_US, Host, InboxEvent,
    LeaseId, Outcome, Reply,
};

/// How safe a write must be before its reply leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Durability {
    /// In the journal, so that a crash of the process keeps it. This is for the end of a long lease, whose
    /// loss would err on the safe side. So a disk that fails or hangs doesn't fail the call.
    Written,
    /// That, and the primary's lease holds again. A grace period covers an ordinary lease from then on, so
    /// this waits for no replica that has died.
    Proven,
    /// In the journal, and on every replica in sync.
    Replicated,
    /// Synced to the disk, and on those replicas.
    Confirmed,
}

/// Where a reply that is held will go.
pub(super) struct Route {
    pub call: CallId,
    pub recipient: Recipient,
    /// For an update through an inbox: its lease and its tag.
    pub tagged: Option<(LeaseId, i64)>,
}

impl Route {
    pub fn to(call: CallId, recipient: Recipient) -> Self {
        Self { call, recipient, tagged: None }
    }
}

/// Ending a wait.
impl Node {
    pub(super) fn waits(&self) -> usize {
        self.calls.queued() + self.calls.unconfirmed()
    }

    /// A multi-acquire may be ended by several of its queues at once, and only the first of them counts.
    pub(super) fn end_wait(&mut self, wait: &Wait, outcome: Outcome) {
        if self.calls.wait(wait.call).is_none() {
            return;
        }
        self.calls.remove(wait.call);
        self.active.leave_queues(wait, self.now);
        if let Ok(Reply::Granted(grants)) = &outcome {
            self.counters.hand_off(grants.waited_ms);
        }
        match outcome {
            Ok(Reply::Granted(grants)) if self.must_confirm(&grants) => {
                let route = Route::to(wait.call, wait.recipient);
                self.hold(route, Reply::Granted(grants), Durability::Confirmed);
            }
            mut outcome => {
                if let Ok(Reply::Nil) = outcome {
                    outcome = Ok(self.cancelled(&wait.parts[0].name, wait.explains));
                }
                let lease = LeaseId::new(&wait.parts[0].name, &wait.owner);
                self.deliver(wait.call, wait.recipient, lease, outcome);
            }
        }
    }

    pub(super) fn dismiss(&mut self, queue: Queue, error: Error) {
        if !queue.is_empty() {
            self.dismissed.push_back((queue, error));
        }
    }

    /// Fails one wait of a dismissed queue, and says whether there was any.
    pub(super) fn fail_dismissed(&mut self) -> bool {
        let Some((queue, error)) = self.dismissed.front_mut() else { return false };
        let (wait, error) = (queue.pop(), *error);
        if queue.is_empty() {
            self.dismissed.pop_front();
        }
        if let Some(wait) = wait {
            self.end_wait(&wait, Err(error));
        }
        true
    }

    /// Sees to the first call whose deadline has come, and says whether there was one.
    pub(super) fn time_out_one(&mut self, host: &impl Host) -> bool {
        let due = self.calls.first_deadline().filter(|&(at_us, _)| at_us <= self.now.steady_us);
        let Some((_, id)) = due else { return false };
        if let Some(wait) = self.calls.wait(id).cloned() {
            self.counters.totals.timed_out += 1;
            let refusal = wait.explains.then(|| self.explain(host, &wait)).flatten();
            self.end_wait(&wait, Ok(refusal.map_or(Reply::Nil, |it| Reply::Refused(Box::new(it)))));
            return true;
        }
        let Some(call) = self.calls.remove(id) else { return true };
        // A stall of our own is no failure of the disk or the replicas.
        let extended_us = self.pace.serving_since_us + HOLD_US;
        match call.state {
            State::Listening { .. } => {
                self.calls.insert(id, Call { deadline_us: i64::MAX, ..call });
                self.unblocking.push(id);
            }
            State::Unconfirmed(_) if self.now.steady_us < extended_us => {
                self.calls.insert(id, Call { deadline_us: extended_us, ..call });
            }
            State::Unconfirmed(held) => {
                let may_skip_disk = held.stage == Stage::Written
                    && held.needs_replicas_us <= self.reached(Stage::Replicated);
                self.end_hold(
                    id,
                    call.recipient,
                    *held,
                    (!may_skip_disk).then_some(Error::Unconfirmed),
                );
            }
            _ => self.answer(id, call.recipient, Err(Error::CatchingUp)),
        }
        true
    }
}

/// Confirmation.
impl Node {
    /// Holds a reply until all that has been written so far is that durable.
    pub(super) fn hold(&mut self, route: Route, reply: Reply, durability: Durability) {
        let Route { call: id, recipient, tagged } = route;
        let stage =
            if durability == Durability::Confirmed { Stage::Synced } else { Stage::Written };
        if stage == Stage::Synced {
            self.journal.hurry();
        }
        let needs_replicas_us = match durability {
            Durability::Written => i64::MIN,
            // Any time at all is confirmed only once the doubt is over.
            Durability::Proven => i64::MIN + 1,
            Durability::Replicated | Durability::Confirmed => self.now.steady_us,
        };
        if durability != Durability::Written {
            self.pace.replicas_needed_us = self.now.steady_us;
        }
        self.pace.held_this_turn += 1;
        let state = State::Unconfirmed(Box::new(Unconfirmed {
            reply,
            tagged,
            stage,
            mark: self.journal.mark(),
            written_at_us: self.now.steady_us,
            needs_replicas_us,
            later_events: Vec::new(),
        }));
        self.calls.insert(id, Call { recipient, deadline_us: self.now.steady_us + HOLD_US, state });
    }

    /// The highest mark that has come through this stage.
    pub(super) fn reached(&mut self, stage: Stage) -> i64 {
        match stage {
            Stage::Written => self.journal.written(),
            Stage::Synced => self.journal.synced(),
            Stage::Replicated if !self.guards(Guard::Confirmation) => i64::MAX,
            Stage::Replicated => self.leadership.confirmed_us(self.now).saturating_sub(1),
        }
    }

    /// A call that has come through the stage that it waited for.
    pub(super) fn next_confirmed(&mut self) -> Option<CallId> {
        [Stage::Written, Stage::Synced, Stage::Replicated].into_iter().find_map(|stage| {
            let (mark, id) = self.calls.first_at(stage)?;
            (mark <= self.reached(stage)).then_some(id)
        })
    }

    /// Moves confirmed calls on. It takes a batch more than the turn has added, so it never falls behind.
    pub(super) fn confirm(&mut self) {
        for _ in 0..BATCH + 2 * std::mem::take(&mut self.pace.held_this_turn) {
            let Some(id) = self.next_confirmed() else { return };
            let Some(Call { recipient, deadline_us, state: State::Unconfirmed(mut held) }) =
                self.calls.remove(id)
            else {
                return;
            };
            if held.needs_replicas_us > self.reached(Stage::Replicated) {
                held.stage = Stage::Replicated;
                held.mark = held.needs_replicas_us;
                self.calls
                    .insert(id, Call { recipient, deadline_us, state: State::Unconfirmed(held) });
            } else {
                self.end_hold(id, recipient, *held, None);
            }
        }
    }

    fn end_hold(
        &mut self,
        id: CallId,
        recipient: Recipient,
        held: Unconfirmed,
        error: Option<Error>,
    ) {
        // No proof counts for a write from before a demotion, even if the server is a primary again.
        let was_demoted = self.pace.demoted_at_us.is_some_and(|at_us| held.written_at_us <= at_us);
        let error = was_demoted.then_some(Error::Demoted).or(error);
        if error.is_some() {
            self.take_back(&held.reply);
        }
        let lease = held.reply.grants().next().map(|it| LeaseId::new(&it.parts[0].name, &it.owner));
        let outcome = error.map_or(Ok(held.reply), Err);
        match (lease, held.tagged, recipient) {
            (Some(lease), ..) => self.deliver(id, recipient, lease, outcome),
            (_, Some((LeaseId { name, owner }, tag)), Recipient::Inbox(inbox)) => {
                let kind = match outcome {
                    Ok(Reply::Integer(reply)) => EventKind::Confirmed { tag, reply },
                    other => {
                        let error = other.err().unwrap_or(Error::Unconfirmed);
                        EventKind::Unconfirmed { tag, error }
                    }
                };
                self.post(inbox, InboxEvent { name, owner, kind });
            }
            _ => self.answer(id, recipient, outcome),
        }
        if let Recipient::Inbox(inbox) = recipient {
            held.later_events.into_iter().for_each(|event| self.post(inbox, event));
        }
    }

    /// The replicas acknowledge by themselves only once a second, so a new write has them asked.
    pub(super) fn must_ask_replicas(&self) -> bool {
        self.leadership.has_replicas()
            && self.pace.replicas_needed_us >= self.pace.replicas_asked_us
    }

    pub(super) fn awaits_confirmation(&self) -> bool {
        self.calls.unconfirmed() > 0 || self.pace.has_new_checkpoint
    }

    /// One write to the disk and one question to the replicas serve all the calls of a turn.
    pub(super) fn end_turn(&mut self, host: &impl Host) {
        self.write_journal();
        if self.awaits_confirmation() {
            self.pace.has_new_checkpoint = false;
            // While every call still waits for the disk, the replicas' answers can wait too.
            let awaits_replicas =
                self.calls.first_at(Stage::Replicated).is_some() || self.next_confirmed().is_some();
            if self.must_ask_replicas() || awaits_replicas && self.leadership.has_replicas() {
                let (own_offset, mut online) = host.offsets();
                self.leadership.on_offsets(&mut online, self.now);
                if self.must_ask_replicas() {
                    self.pace.replicas_asked_us = self.now.steady_us;
                    // A call that wrote nothing can't be confirmed by an answer that came before it.
                    let wrote_nothing = self.pace.written_us < self.pace.replicas_needed_us;
                    self.leadership.must_confirm(own_offset + i64::from(wrote_nothing), self.now);
                    self.send_to_peers(host);
                }
            }
            self.confirm();
        }
        self.actions.extend(self.unblocking.end_turn().into_iter().map(Action::Unblock));
    }
}

/// The last step, and what happens when it fails.
impl Node {
    /// For the outcome of an acquire, which may go to an inbox.
    fn deliver(&mut self, id: CallId, recipient: Recipient, lease: LeaseId, outcome: Outcome) {
        let Recipient::Inbox(inbox) = recipient else { return self.answer(id, recipient, outcome) };
        let kind = match outcome {
            Ok(Reply::Granted(grants)) => EventKind::Granted(Box::new(grants)),
            Ok(Reply::Refused(refusal)) => EventKind::Refused(Some(refusal)),
            Ok(_) => EventKind::Refused(None),
            Err(error) => EventKind::Failed(error),
        };
        self.post(inbox, InboxEvent { name: lease.name, owner: lease.owner, kind });
    }

    /// For a call whose client is blocked, and which is out of the table.
    pub(super) fn answer(&mut self, id: CallId, recipient: Recipient, outcome: Outcome) {
        let state = State::Answered(Box::new(outcome));
        self.calls.insert(id, Call { recipient, deadline_us: i64::MAX, state });
        self.unblocking.push(id);
    }

    fn post(&mut self, inbox: InboxId, event: InboxEvent) {
        match self.inboxes.post(inbox, event, self.now) {
            Ok(Some(listener)) => self.unblocking.push(listener),
            Ok(None) => {}
            Err(event) => self.take_back_event(&event),
        }
    }

    /// Tells an inbox what became of a lease, but not before the grant, which may still be unconfirmed.
    pub(super) fn notify(&mut self, lease: LeaseId, Notice { attachments, kind }: Notice) {
        let Some(inbox) = attachments.inbox else { return };
        let event = InboxEvent { name: lease.name, owner: lease.owner, kind };
        match self.calls.later_events(attachments.granted_to) {
            Some(later_events) => later_events.push(event),
            None => self.post(inbox, event),
        }
    }

    /// A user's permissions may have changed while it waited, so they are checked again.
    pub(super) fn fetch_events(
        &mut self,
        host: &impl Host,
        inbox: InboxId,
        most: usize,
    ) -> Vec<InboxEvent> {
        let mut events = self.inboxes.fetch(inbox, most, self.now);
        // Most events of one reply are for the same semaphore, which needs only one check.
        let mut permitted = None;
        for event in &mut events {
            let Some(grants) = event.grants() else { continue };
            let name = (!grants.as_array).then(|| event.name.clone());
            if name.is_some() && name == permitted || host.caller_may_hold(grants) {
                permitted = name;
            } else {
                self.take_back_event(event);
                event.kind = EventKind::Failed(Error::PermissionLost);
            }
        }
        events
    }

    pub(super) fn take_reply(&mut self, host: &impl Host, id: CallId) -> Outcome {
        let Some(call) = self.remove_blocked(id) else { return Ok(Reply::Nil) };
        let cut_short = match call.state {
            State::Answered(outcome) => {
                let reply = (*outcome)?;
                if matches!(&reply, Reply::Granted(grants) if !host.caller_may_hold(grants)) {
                    self.take_back(&reply);
                    return Err(Error::PermissionLost);
                }
                return Ok(reply);
            }
            State::Listening { inbox, most } => {
                return Ok(Reply::Events(self.fetch_events(host, inbox, most as usize)));
            }
            // The other states have no outcome yet, so this is `CLIENT UNBLOCK`.
            State::Queued(ref wait) => Ok(self.cancelled(&wait.parts[0].name, wait.explains)),
            State::Unconfirmed(ref held) if matches!(held.reply, Reply::Granted(_)) => {
                Ok(Reply::Nil)
            }
            State::Unconfirmed(_) => Err(Error::Unconfirmed),
            State::Deferred(ref it) => self.cancel_deferred(&it.1).ok_or(Error::CatchingUp),
            State::Listing(_) => Err(Error::CatchingUp),
        };
        self.counters.totals.timed_out += 1;
        self.undo(call.state);
        cut_short
    }

    pub(super) fn abandon_call(&mut self, id: CallId) {
        if let Some(call) = self.remove_blocked(id) {
            self.undo(call.state);
        }
    }

    fn remove_blocked(&mut self, id: CallId) -> Option<Call> {
        let call = self.calls.remove(id);
        if !self.calls.has_blocked_clients() {
            self.unblocking.clear();
        }
        call
    }

    /// For a call whose caller will never learn of its outcome.
    fn undo(&mut self, state: State) {
        match state {
            State::Queued(wait) => self.active.leave_queues(&wait, self.now),
            State::Listening { inbox, .. } => _ = self.inboxes.fetch(inbox, 0, self.now),
            State::Unconfirmed(held) => self.take_back(&held.reply),
            State::Answered(outcome) => outcome.iter().for_each(|reply| self.take_back(reply)),
            State::Deferred(_) | State::Listing(_) => {}
        }
    }

    /// Has the grants of a reply released that nobody will read.
    pub(super) fn take_back(&mut self, reply: &Reply) {
        reply.grants().for_each(|grants| self.take_back_grants(grants, false));
    }

    fn take_back_event(&mut self, event: &InboxEvent) {
        if let Some(grants) = event.grants() {
            self.take_back_grants(grants, true);
        }
    }

    /// A renewed lease stays: its owner knew of it before, and may be at work. So does what a window counted,
    /// if a retry may have taken that over with the leases. The index has all of an inbox's leases.
    fn take_back_grants(&mut self, grants: &Grants, is_from_inbox: bool) {
        let has_moved_on = |lease: &Grant| {
            let token = self.leases.token_of(&lease.name, &grants.owner);
            token.map_or(is_from_inbox, |token| token != lease.token)
        };
        let keeps_count = grants.parts.iter().filter(|it| it.counted.is_none()).any(has_moved_on);
        let stays = |grant: &Grant| grant.renewed || keeps_count && grant.counted.is_some();
        for grant in grants.parts.iter().filter(|grant| !stays(grant)) {
            let reclaim = Reclaim::undelivered(&grants.owner, grant);
            self.active.reclaim(&grant.name, reclaim, self.now);
        }
    }

    pub(super) fn close(&mut self, recipient: Recipient) {
        if matches!(recipient, Recipient::Inbox(_)) || self.leases.has_bound_to(recipient) {
            self.closed.push_back(recipient);
        }
    }

    /// Undoes one thing that a closed connection or inbox has left, and says whether there was any. The
    /// waits go first, or the permits of the rest would be granted to them.
    pub(super) fn clear_closed(&mut self) -> bool {
        let Some(&recipient) = self.closed.front() else { return false };
        if let Recipient::Inbox(inbox) = recipient {
            if let Some(call) = self.calls.first_of(inbox).and_then(|id| self.calls.remove(id)) {
                self.undo(call.state);
                return true;
            }
            if let Some(event) = self.inboxes.pop(inbox) {
                self.take_back_event(&event);
                return true;
            }
        }
        match self.leases.unbind_one(recipient) {
            Some((lease, Some(token))) => {
                self.active.reclaim(&lease.name, Reclaim::of(lease.owner, token), self.now)
            }
            Some((_, None)) => {}
            None => _ = self.closed.pop_front(),
        }
        true
    }

    /// Listeners must find the new primary, and not every server tells them. It takes time in proportion
    /// to the open inboxes.
    pub(super) fn fail_listeners(&mut self, error: Error) {
        for id in self.inboxes.listeners() {
            if let Some(call) = self.calls.remove(id) {
                self.undo(call.state);
                self.answer(id, call.recipient, Err(error));
            }
        }
    }
}
