//! The commands that only read: `SEM.CHECK`, `SEM.STATUS` and `SEM.QUEUES`.

use std::collections::BinaryHeap;
use std::sync::Arc;

use super::Node;
use super::commands::Progress;
use crate::calls::{Call, Listing, Search, State};
use crate::command::Recipient;
use crate::lease_index::EntryId;
use crate::queue::{Queue, Waiter};
use crate::view::View;
use crate::{
    Access, CallId, Caller, Error, GroupStatus, Guard, Hindrance, Host, LeaseRef, Name,
    OwnerStatus, QueueStatus, Reply, StatusQuery, WaiterStatus,
};

/// The queues or leases that one step of a listing looks at.
const QUEUES_PER_STEP: usize = 64;
/// A listing that takes no more steps than this is done within its command.
const STEPS_AT_ONCE: usize = 8;

impl Node {
    pub(super) fn view<'a, H: Host>(
        &self,
        host: &'a H,
        name: &Name,
        access: Access,
    ) -> Result<View<H::Keys<'a>>, Error> {
        View::open(host.open(name, access)?, self.now, self.leadership.term())
    }

    pub(super) fn check(&mut self, host: &impl Host, lease: &LeaseRef) -> Result<Reply, Error> {
        if self.leadership.doubt(self.now).is_some() && self.guards(Guard::PrimaryLease) {
            return Err(Error::RoleInDoubt);
        }
        let mut view = self.view(host, &lease.name, Access::Read)?;
        Ok(view.lease(&lease.owner, lease.token).is_some().into())
    }

    pub(super) fn status(
        &mut self,
        host: &impl Host,
        caller: &Caller,
        query: &StatusQuery,
    ) -> Result<Progress, Error> {
        let name = &query.name;
        let mut view = self.view(host, name, Access::Read)?;
        if caller.can_block && view.awaits_purge() {
            drop(view);
            if self.obstacle(host, name).is_none() {
                return Ok(Progress::Behind(name.clone()));
            }
            view = self.view(host, name, Access::Read)?;
        }
        if view.awaits_repair() {
            self.active.tidy_by(name, self.now.steady_us, self.now);
        }
        let mut status = view.status()?;
        status.pause = self.pause(name);
        status.leases = query.most.map(|most| view.leases(most));

        let nobody = Queue::default();
        let queue = self.active.queue(name).unwrap_or(&nobody);
        let if_known = |count: usize| (!host.is_replica()).then_some(count as i64);
        status.waiters = if_known(queue.len());
        status.reserved = queue.reserved().map_or(0, |reserved| reserved.need());
        status.owner = query.owner.as_ref().map(|owner| OwnerStatus {
            lease: view.lease(owner, None).map(|lease| (Arc::clone(owner), lease)),
            position: queue.position(owner).and_then(if_known),
        });
        status.group = query.group.as_ref().map(|id| {
            let stored = view.group(id);
            let limit = stored.limit.or(queue.next_group_limit(id));
            GroupStatus { limit, waiters: if_known(queue.group_waiters(Some(id))), ..stored }
        });
        let listed = query.most.map(|most| Vec::from_iter(queue.iter().take(most).cloned()));
        drop(view);
        status.queue = listed.map(|waiters| self.describe_all(host, caller, &waiters));
        Ok(Reply::Status(Box::new(status)).into())
    }

    /// Neighbours that ask for the same are held up by the same, so the keys are read once for them all.
    fn describe_all(
        &mut self,
        host: &impl Host,
        caller: &Caller,
        waiters: &[Waiter],
    ) -> Vec<WaiterStatus> {
        let mut described = Vec::new();
        for alike in
            waiters.chunk_by(|one, next| one.wait.parts == next.wait.parts && one.place.is_newcomer)
        {
            let Waiter { wait, part, .. } = &alike[0];
            let own_name = &wait.parts[*part].name;
            let refusal = self.explain(host, wait);
            let (reason, name) =
                refusal.map_or((Hindrance::Queue, own_name.clone()), |it| (it.reason, it.name));
            let name =
                Some(name).filter(|it| it == own_name || host.user_may_read(&caller.user, it));
            described
                .extend(alike.iter().map(|waiter| self.describe(waiter, reason, name.clone())));
        }
        described
    }

    fn describe(
        &self,
        waiter: &Waiter,
        reason: Hindrance,
        blocked_by: Option<Name>,
    ) -> WaiterStatus {
        WaiterStatus {
            reason,
            blocked_by,
            owner: Arc::clone(waiter.owner()),
            request: waiter.request().clone(),
            waited_ms: self.now.ms_since(waiter.wait.since_us),
            connection: match waiter.wait.recipient {
                Recipient::Connection(connection) => Some(connection),
                Recipient::Inbox(inbox) => self.inboxes.connection_of(inbox),
            },
        }
    }

    /// `SEM.QUEUES` takes time in proportion to the queues, so among many it goes on in the background.
    pub(super) fn list_queues(
        &mut self,
        host: &impl Host,
        call: CallId,
        caller: &Caller,
        most: usize,
        held_ms: Option<i64>,
    ) -> Progress {
        let start = Name::before_all_in(caller.db);
        let search = match held_ms {
            None => Search::Queues { after: start },
            Some(ms) => Search::Leases {
                after: EntryId::window(&start, None),
                acquired_by: self.now.unix_ms() - ms,
                oldest: None,
            },
        };
        let mut listing = Box::new(Listing {
            caller: caller.clone(),
            most,
            search: Some(search),
            lists_holds: held_ms.is_some(),
            longest: BinaryHeap::new(),
            described: Vec::new(),
        });
        for _ in 0..if caller.can_block { STEPS_AT_ONCE } else { usize::MAX } {
            if let Some(reply) = self.step_listing(host, &mut listing) {
                return reply.into();
            }
        }
        let recipient = Recipient::Connection(caller.connection);
        self.calls.insert(
            call,
            Call { recipient, deadline_us: i64::MAX, state: State::Listing(listing) },
        );
        self.listings.push_back(call);
        Progress::Pending
    }

    /// Takes a step of the oldest listing, and says whether there was one.
    pub(super) fn continue_listing(&mut self, host: &impl Host) -> bool {
        let Some(id) = self.listings.pop_front() else { return false };
        let Some(mut call) = self.calls.remove(id) else { return true };
        if let State::Listing(listing) = &mut call.state
            && let Some(reply) = self.step_listing(host, listing)
        {
            self.answer(id, call.recipient, Ok(reply));
        } else {
            self.calls.insert(id, call);
            self.listings.push_front(id);
        }
        true
    }

    /// First it searches for the longest waits or holds, and then it describes their semaphores.
    fn step_listing(&mut self, host: &impl Host, listing: &mut Listing) -> Option<Reply> {
        if let Some(search) = listing.search.take() {
            listing.search = self.search_on(host, listing, search);
            return None;
        }
        for _ in 0..QUEUES_PER_STEP {
            let Some((since_us, name)) = listing.longest.pop() else {
                return Some(Reply::Queues(listing.described.drain(..).rev().collect()));
            };
            listing.described.extend(self.describe_queue(
                host,
                name,
                since_us,
                listing.lists_holds,
            ));
        }
        None
    }

    /// Gives where the search goes on, unless it is over.
    fn search_on(&self, host: &impl Host, listing: &mut Listing, search: Search) -> Option<Search> {
        let db = listing.caller.db;
        match search {
            Search::Queues { after } => {
                let in_db = self.active.after(&after).take_while(|(name, _)| name.db() == db);
                let mut last = None;
                for (name, active) in in_db.take(QUEUES_PER_STEP) {
                    last = Some(name);
                    rank(host, listing, name, active.queue.oldest_since_us());
                }
                last.map(|name| Search::Queues { after: name.clone() })
            }
            Search::Leases { after, acquired_by, mut oldest } => {
                let in_db =
                    self.leases.leases_after(&after).take_while(|(id, _)| id.name.db() == db);
                let mut last = &after;
                for (id, acquired_at) in in_db.take(QUEUES_PER_STEP) {
                    if id.name != last.name {
                        rank(host, listing, &last.name, oldest.take());
                    }
                    oldest =
                        acquired_at.filter(|&at| at <= acquired_by).into_iter().chain(oldest).min();
                    last = id;
                }
                if *last == after {
                    rank(host, listing, &last.name, oldest);
                    return None;
                }
                Some(Search::Leases { after: last.clone(), acquired_by, oldest })
            }
        }
    }

    /// `since` is on the steady clock for a wait, and a Unix time for a hold.
    fn describe_queue(
        &mut self,
        host: &impl Host,
        name: Name,
        since: i64,
        is_hold: bool,
    ) -> Option<QueueStatus> {
        let mut status =
            self.view(host, &name, Access::Peek).and_then(|mut it| it.status()).ok()?;
        if self.leases.is_damaged(&name) {
            status.used = status.used.max(self.leases.long_permits_of(&name));
        }
        let queue = self.active.queue(&name);
        let waits_since_us =
            if is_hold { queue.and_then(Queue::oldest_since_us) } else { Some(since) };
        let is_current = if is_hold { status.used > 0 } else { queue.is_some() };
        is_current.then(|| QueueStatus {
            waiters: queue.map_or(0, Queue::len) as i64,
            waited_ms: waits_since_us.map_or(0, |since_us| self.now.ms_since(since_us)),
            used: status.used,
            limit: status.limit.or_else(|| queue?.iter().next()?.request().limit),
            held_ms: is_hold.then(|| self.now.unix_ms() - since),
            name,
        })
    }
}

/// Keeps the name if it is among the longest so far, and the caller may read it.
fn rank(host: &impl Host, listing: &mut Listing, name: &Name, since: Option<i64>) {
    let Some(since) = since else { return };
    let is_among_longest = listing.longest.len() < listing.most
        || listing.longest.peek().is_some_and(|shortest| since < shortest.0);
    if is_among_longest && host.user_may_read(&listing.caller.user, name) {
        listing.longest.push((since, name.clone()));
        if listing.longest.len() > listing.most {
            listing.longest.pop();
        }
    }
}
