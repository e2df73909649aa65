//! Parked calls, from `SEM.ACQUIRE ... BLOCK` to their reply.
//!
//! A call waits in its semaphore's queue, inside a [`Watch`]. Whichever command or timer makes room
//! writes the grant there and then, and leaves the answer with the [`Parked`] call. At the end of the
//! event loop's turn the [`Outbox`] has the client unblocked, and only then is the reply sent. If
//! the client is gone by then, its grant is reclaimed.
//!
//! The blocked client's callbacks may not write. They only take calls out of queues, and put the
//! rest on the [`Agenda`].

mod agenda;
mod bindings;
mod calls;
mod outbox;
mod patrol;
mod timers;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use redis_semaphore_core::{Error, Now, Queue, Ticket, Token, UnixMs};

use agenda::Agenda;
pub use bindings::Bindings;
use calls::Parked;
pub use calls::Wait;
use outbox::Outbox;
use patrol::Patrol;

use crate::clock;
use crate::server::Context;
use crate::store::{Fingerprint, Name};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WatchId(u64);

/// A semaphore that needs attention even when no command comes.
struct Watch {
    name: Name,
    queue: Queue,
    /// Grants to release, because their clients are gone.
    reclaims: Vec<(Arc<[u8]>, Token)>,
    /// Since when, on the steady clock, the cluster has not served its slot here.
    slot_lost_at_us: Option<i64>,
    /// The keys as the last operation left them.
    seen: Option<Fingerprint>,
    /// Its entry on the agenda.
    wake_at: Option<UnixMs>,
}

impl Watch {
    fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.reclaims.is_empty()
    }
}

#[derive(Default)]
pub struct Waiters {
    watches: BTreeMap<WatchId, Watch>,
    watch_ids: HashMap<Name, WatchId>,
    parked: BTreeMap<Ticket, Parked>,
    outbox: Outbox,
    agenda: Agenda,
    patrol: Patrol,
    last_watch: u64,
    last_ticket: u64,
}

impl Waiters {
    pub fn new(is_valkey: bool) -> Self {
        Self { outbox: Outbox::new(is_valkey), ..Self::default() }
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

    pub fn watch(&mut self, name: &Name, queue: Queue) -> WatchId {
        self.last_watch += 1;
        let id = WatchId(self.last_watch);
        let (name, reclaims) = (name.clone(), Vec::new());
        self.watch_ids.insert(name.clone(), id);
        self.watches.insert(
            id,
            Watch { name, queue, reclaims, slot_lost_at_us: None, seen: None, wake_at: None },
        );
        id
    }

    /// Records how an operation left the semaphore, and when it next needs a look.
    pub fn reschedule(
        &mut self,
        context: &Context,
        id: WatchId,
        seen: Option<Fingerprint>,
        wake_at: Option<UnixMs>,
        now: Now,
    ) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        (watch.seen, watch.slot_lost_at_us) = (seen, None);
        let wake_at = if watch.reclaims.is_empty() { wake_at } else { Some(now.unix_ms()) };
        self.patrol.start(context);
        self.wake_at(context, id, wake_at, now);
    }

    /// Has a timer release this very grant.
    pub fn reclaim(&mut self, context: &Context, name: &Name, owner: Arc<[u8]>, token: Token) {
        let id = self.watch_of(name).unwrap_or_else(|| self.watch(name, Queue::default()));
        if let Some(watch) = self.watches.get_mut(&id) {
            watch.reclaims.push((owner, token));
        }
        self.wake(context, id);
    }

    /// Has every semaphore looked at, for when the times that were set no longer hold.
    pub fn wake_all(&mut self, context: &Context) {
        if self.watches.is_empty() {
            return;
        }
        self.agenda.stop_alarm(context);
        self.patrol.stop(context);
        self.patrol.start(context);
        for id in self.watch_list() {
            self.wake(context, id);
        }
    }

    /// A replica serves no queue. The server has answered the waiters by now, or is about to.
    pub fn stand_down(&mut self, context: &Context) {
        for id in self.watch_list() {
            self.dismiss(context, id, Error::Demoted);
        }
    }

    fn watch_list(&self) -> Vec<WatchId> {
        self.watches.keys().copied().collect()
    }

    /// Answers all of a semaphore's waiters with an error, and stops watching it.
    fn dismiss(&mut self, context: &Context, id: WatchId, error: Error) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        for waiter in watch.queue.drain() {
            self.answer(waiter.ticket, Err(error));
        }
        self.unwatch(context, id);
    }

    /// Has the semaphore looked at as soon as possible.
    fn wake(&mut self, context: &Context, id: WatchId) {
        let now = clock::now();
        self.wake_at(context, id, Some(now.unix_ms()), now);
    }

    fn wake_at(&mut self, context: &Context, id: WatchId, wake_at: Option<UnixMs>, now: Now) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        if watch.is_idle() {
            return self.unwatch(context, id);
        }
        self.agenda.move_wake(id, std::mem::replace(&mut watch.wake_at, wake_at), wake_at);
        self.agenda.set_alarm(context, now);
    }

    /// The last one takes the timers with it, or `MODULE UNLOAD` would be refused.
    fn unwatch(&mut self, context: &Context, id: WatchId) {
        let Some(watch) = self.watches.remove(&id) else { return };
        self.watch_ids.remove(&watch.name);
        self.agenda.move_wake(id, watch.wake_at, None);
        if self.watches.is_empty() {
            self.watch_ids.shrink_to_fit();
            self.agenda.stop_alarm(context);
            self.patrol.stop(context);
        }
    }
}
