//! One parked call: how it begins, and each way in which it ends.

use std::sync::Arc;

use redis_semaphore_core::{Answer, Now, Ticket};

use super::Waiters;
use crate::commands::GrantReply;
use crate::server::{BlockedClient, Context, Reply, Topic};
use crate::state::State;
use crate::store::Name;

const TIMEOUTS_PER_BATCH: usize = 1000;

pub(super) struct Parked {
    name: Name,
    owner: Arc<[u8]>,
    client: BlockedClient,
    client_id: u64,
    bind: bool,
    /// On the steady clock.
    times_out_at_us: Option<i64>,
    /// Set once the call has left the queue.
    answer: Option<Answer>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Blocked,
    Unblocked,
    /// Valkey holds the reply back for a turn, and drops it if the client goes meanwhile.
    ReplyHeld,
}

/// What a call asks of its wait.
pub struct Wait {
    pub ticket: Ticket,
    /// 0 is none.
    pub timeout_ms: i64,
    pub bind: bool,
}

impl Waiters {
    pub fn count(&self) -> usize {
        self.parked.len()
    }

    pub fn next_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        Ticket(self.last_ticket)
    }

    pub fn client_id(&self, ticket: Ticket) -> Option<u64> {
        self.parked.get(&ticket).map(|call| call.client_id)
    }

    /// Blocks the calling client, whose call has just been queued.
    pub fn park(&mut self, context: &Context, name: &Name, owner: &[u8], wait: Wait, now: Now) {
        context.subscribe(Topic::EventLoop);
        let call = Parked {
            name: name.clone(),
            owner: owner.into(),
            client: BlockedClient::block(context, &name.phantoms()[0], wait.ticket),
            client_id: context.client_id(),
            bind: wait.bind,
            times_out_at_us: (wait.timeout_ms > 0)
                .then_some(now.steady_us + wait.timeout_ms * 1000),
            answer: None,
            stage: Stage::Blocked,
        };
        if let Some(at_us) = call.times_out_at_us {
            self.agenda.add_timeout(at_us, wait.ticket);
            self.agenda.set_alarm(context, now);
        }
        self.parked.insert(wait.ticket, call);
    }

    /// For a call that has left its queue.
    pub fn answer(&mut self, ticket: Ticket, answer: Answer) {
        self.record_answer(ticket, answer);
        self.outbox.post(ticket);
    }

    fn record_answer(&mut self, ticket: Ticket, answer: Answer) {
        let Some(call) = self.parked.get_mut(&ticket) else { return };
        call.answer = Some(answer);
        if let Some(at_us) = call.times_out_at_us {
            self.agenda.remove_timeout(at_us, ticket);
        }
    }

    /// Ends the waits whose time is up, and says how many.
    pub(super) fn time_out(&mut self, context: &Context, now: Now) -> i64 {
        let due: Vec<_> = self.agenda.due_timeouts(now).take(TIMEOUTS_PER_BATCH).collect();
        for &ticket in &due {
            self.stop_waiting(context, ticket);
            self.outbox.post(ticket);
        }
        due.len() as i64
    }

    /// Takes a call out of its queue with nil for an answer, and says whether it was still there.
    fn stop_waiting(&mut self, context: &Context, ticket: Ticket) -> bool {
        let Some(call) = self.parked.get(&ticket).filter(|call| call.answer.is_none()) else {
            return false;
        };
        if let Some(id) = self.watch_of(&call.name)
            && let Some(watch) = self.watches.get_mut(&id)
        {
            let was_head = watch.queue.iter().next().is_some_and(|head| head.ticket == ticket);
            watch.queue.leave(&call.owner, ticket);
            if was_head {
                self.wake(context, id);
            }
        }
        self.record_answer(ticket, Ok(None));
        true
    }

    pub fn begin_turn(&mut self) {
        self.outbox.begin_turn(|ticket| self.parked.contains_key(&ticket));
    }

    /// The clients to unblock at the end of this turn.
    pub fn take_due(&mut self) -> Vec<BlockedClient> {
        let unblock = |ticket| {
            let call = self.parked.get_mut(&ticket)?;
            call.stage = Stage::Unblocked;
            Some(call.client.clone())
        };
        self.outbox.end_turn().into_iter().filter_map(unblock).collect()
    }

    /// The client is gone, or was answered by the server.
    pub fn abandon(&mut self, context: &Context, ticket: Ticket) {
        self.stop_waiting(context, ticket);
        // A renewed lease stays: its owner knew of it before, and may be at work.
        if let Some(Parked { answer: Some(Ok(Some(grant))), name, owner, .. }) =
            self.parked.remove(&ticket)
            && !grant.renewed
        {
            self.reclaim(context, &name, owner, grant.token);
        }
    }

    /// The server is done with the call.
    pub fn forget(&mut self, context: &Context, ticket: Ticket, client_left: bool) {
        if !client_left
            && self.parked.get(&ticket).is_some_and(|call| call.stage == Stage::ReplyHeld)
        {
            self.parked.remove(&ticket);
        }
        self.abandon(context, ticket);
        if self.parked.is_empty() {
            self.outbox.close();
            context.unsubscribe_from_event_loop();
        }
    }
}

impl State {
    /// Sends the call's answer. One that has none yet was cut short by `CLIENT UNBLOCK`.
    pub fn reply_to_waiter(&mut self, context: &Context, ticket: Ticket) {
        let waiters = &mut self.waiters;
        self.metrics.timed_out += i64::from(waiters.stop_waiting(context, ticket));
        let Some(call) = waiters.parked.get_mut(&ticket) else { return None::<i64>.send(context) };
        match call.answer.unwrap_or(Ok(None)) {
            Ok(grant) => {
                if let Some(grant) = grant.filter(|_| call.bind) {
                    self.bindings.bind(context, call.client_id, &call.name, &call.owner, &grant);
                }
                grant.map(|grant| GrantReply { owner: &call.owner, grant }).send(context);
            }
            Err(error) => context.reply_error(error),
        }
        if waiters.outbox.server_holds_replies() && call.stage == Stage::Unblocked {
            call.stage = Stage::ReplyHeld;
        } else {
            waiters.parked.remove(&ticket);
        }
    }
}
