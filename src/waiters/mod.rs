//! Parked calls, from `SEM.ACQUIRE ... BLOCK` to their reply.
//!
//! A call waits in its semaphore's queue, inside a [`Watch`]. Whichever command or timer makes room
//! writes the grant there and then, and leaves the answer with the [`Parked`] call. At the end of the
//! event loop's turn the [`Outbox`] has the client unblocked, and only then is the reply sent. If
//! the client is gone by then, its grant is reclaimed.
//!
//! The blocked client's callbacks may not write. They only take calls out of queues, and start a
//! timer for the rest.

mod bindings;
mod outbox;
mod patrol;
mod timers;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use redis_semaphore_core::{Answer, Error, Queue, Ticket, Token, UnixMs};

pub use bindings::Bindings;
use outbox::Outbox;
use patrol::Patrol;
use timers::Schedule;

use crate::clock;
use crate::commands::GrantReply;
use crate::server::{BlockedClient, Context, Reply, Timer, Topic};
use crate::state::State;
use crate::store::{Fingerprint, Name};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WatchId(usize);

/// A semaphore that needs attention even when no command comes.
struct Watch {
    name: Name,
    queue: Queue,
    /// Grants to release, because their clients are gone.
    reclaims: Vec<(Arc<[u8]>, Token)>,
    /// When to stop trying, on the steady clock. The leases then end with their TTL.
    reclaim_until_us: i64,
    /// The keys as the last operation left them.
    seen: Option<Fingerprint>,
    wake_at: Option<UnixMs>,
    /// With the time it is set for, which may be before `wake_at`.
    timer: Option<(Timer, UnixMs)>,
}

struct Parked {
    name: Name,
    owner: Arc<[u8]>,
    client: BlockedClient,
    client_id: u64,
    bind: bool,
    /// Set once the call has left the queue.
    answer: Option<Answer>,
}

#[derive(Default)]
pub struct Waiters {
    watches: BTreeMap<WatchId, Watch>,
    watch_ids: HashMap<Name, WatchId>,
    parked: BTreeMap<Ticket, Parked>,
    outbox: Outbox,
    patrol: Patrol,
    schedule: Schedule,
    last_watch: usize,
    last_ticket: u64,
}

impl Waiters {
    pub fn count(&self) -> usize {
        self.parked.len()
    }

    pub fn next_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        Ticket(self.last_ticket)
    }

    pub fn watch_of(&self, name: &Name) -> Option<WatchId> {
        self.watch_ids.get(name).copied()
    }

    pub fn queue(&self, name: &Name) -> Option<&Queue> {
        Some(&self.watches.get(&self.watch_of(name)?)?.queue)
    }

    pub fn queue_mut(&mut self, watch: WatchId) -> Option<&mut Queue> {
        Some(&mut self.watches.get_mut(&watch)?.queue)
    }

    pub fn client_id(&self, ticket: Ticket) -> Option<u64> {
        self.parked.get(&ticket).map(|call| call.client_id)
    }

    pub fn watch(&mut self, name: &Name, queue: Queue) -> WatchId {
        self.last_watch += 1;
        let id = WatchId(self.last_watch);
        let (name, reclaims) = (name.clone(), Vec::new());
        self.watch_ids.insert(name.clone(), id);
        self.watches.insert(
            id,
            Watch {
                name,
                queue,
                reclaims,
                reclaim_until_us: 0,
                seen: None,
                wake_at: None,
                timer: None,
            },
        );
        id
    }

    /// Blocks the calling client, whose call has just been queued.
    pub fn park(
        &mut self,
        context: &Context,
        ticket: Ticket,
        name: &Name,
        owner: &[u8],
        timeout_ms: i64,
        bind: bool,
    ) {
        context.subscribe(Topic::EventLoop);
        let client = BlockedClient::block(context, &name.phantoms()[0], timeout_ms, ticket);
        let (name, owner, client_id) = (name.clone(), owner.into(), context.client_id());
        self.parked.insert(ticket, Parked { name, owner, client, client_id, bind, answer: None });
    }

    pub fn answer(&mut self, ticket: Ticket, answer: Answer) {
        if let Some(call) = self.parked.get_mut(&ticket) {
            call.answer = Some(answer);
            self.outbox.post(ticket);
        }
    }

    pub fn begin_turn(&mut self) {
        self.outbox.begin_turn(|ticket| self.parked.contains_key(&ticket));
    }

    /// The clients to unblock at the end of this turn.
    pub fn take_due(&mut self) -> Vec<BlockedClient> {
        self.outbox
            .end_turn()
            .iter()
            .filter_map(|ticket| Some(self.parked.get(ticket)?.client.clone()))
            .collect()
    }

    /// The client is gone, or was answered by the server.
    pub fn abandon(&mut self, context: &Context, ticket: Ticket) {
        let Some(call) = self.take(context, ticket) else { return };
        // A renewed lease stays: its owner knew of it before, and may be at work.
        if let Some(Ok(Some(grant))) = call.answer
            && !grant.renewed
        {
            self.reclaim(context, &call.name, call.owner, grant.token);
        }
    }

    pub fn forget(&mut self, context: &Context, ticket: Ticket) {
        self.abandon(context, ticket);
        if self.parked.is_empty() {
            self.outbox.close();
            context.unsubscribe_from_event_loop();
        }
    }

    /// Has a timer release this very grant.
    pub fn reclaim(&mut self, context: &Context, name: &Name, owner: Arc<[u8]>, token: Token) {
        const PATIENCE_US: i64 = 60_000_000;
        let id = self.watch_of(name).unwrap_or_else(|| self.watch(name, Queue::default()));
        if let Some(watch) = self.watches.get_mut(&id) {
            watch.reclaims.push((owner, token));
            watch.reclaim_until_us = clock::steady_us() + PATIENCE_US;
        }
        self.wake(context, id);
    }

    /// A replica serves no queue. The server has answered the waiters by now, or is about to.
    pub fn stand_down(&mut self, context: &Context) {
        for id in self.watches.keys().copied().collect::<Vec<_>>() {
            self.dismiss(context, id, Error::Demoted);
        }
    }

    /// Answers all of a semaphore's waiters with an error, and stops watching it.
    fn dismiss(&mut self, context: &Context, id: WatchId, error: Error) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        for waiter in watch.queue.drain() {
            self.answer(waiter.ticket, Err(error));
        }
        self.unwatch(context, id);
    }

    /// Ends a call, and takes it out of its queue if it is still there.
    fn take(&mut self, context: &Context, ticket: Ticket) -> Option<Parked> {
        let call = self.parked.remove(&ticket)?;
        if call.answer.is_none()
            && let Some(id) = self.watch_of(&call.name)
            && let Some(watch) = self.watches.get_mut(&id)
        {
            let was_head = watch.queue.iter().next().is_some_and(|head| head.ticket == ticket);
            watch.queue.leave(&call.owner, ticket);
            if watch.is_idle() {
                self.unwatch(context, id);
            } else if was_head {
                self.wake(context, id);
            }
        }
        Some(call)
    }
}

impl Watch {
    fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.reclaims.is_empty()
    }
}

impl State {
    /// Sends the answer that is waiting for this call. Without one, the call has timed out.
    pub fn reply_to_waiter(&mut self, context: &Context, ticket: Ticket) {
        match self.waiters.take(context, ticket) {
            Some(Parked {
                answer: Some(Ok(Some(grant))), name, owner, bind, client_id, ..
            }) => {
                if bind {
                    self.bindings.bind(context, client_id, &name, &owner, &grant);
                }
                GrantReply { owner: &owner, grant }.send(context);
            }
            Some(Parked { answer: Some(Err(error)), .. }) => context.reply_error(error),
            call => {
                self.metrics.timed_out += i64::from(call.is_some_and(|call| call.answer.is_none()));
                None::<i64>.send(context);
            }
        }
    }
}
