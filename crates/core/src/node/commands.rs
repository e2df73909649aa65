//! Runs a command: now if its semaphores are up to date, and otherwise once they have caught up.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Node;
use super::delivery::{Durability, Route};
use crate::calls::{Call, State};
use crate::command::Recipient;
use crate::queue::Wait;
use crate::semaphore::{self, Admission, Queueing};
use crate::{
    Acquire, BATCH, CallId, Caller, Command, Error, GroupId, HOLD_US, Hindrance, Host, LeaseRef,
    MAX_WAITS, Name, Outcome, Part, Reply, Shown,
};

/// How far a command has come when it returns.
pub(super) enum Progress {
    Done(Reply),
    /// The call is in the table, and gets its reply later.
    Pending,
    /// It has done nothing, since it would be wrong until this semaphore has caught up.
    Behind(Name),
}

impl From<Reply> for Progress {
    fn from(reply: Reply) -> Self {
        Self::Done(reply)
    }
}

impl Node {
    /// Gives `None` if the call gets its reply later.
    pub(super) fn execute(
        &mut self,
        host: &impl Host,
        call: CallId,
        caller: &Caller,
        command: &Command,
    ) -> Option<Outcome> {
        let name = match self.run_command(host, call, caller, command) {
            Ok(Progress::Done(reply)) => return Some(Ok(reply)),
            Ok(Progress::Pending) => return None,
            Ok(Progress::Behind(name)) => name,
            Err(error) => return Some(Err(error)),
        };
        if caller.can_block {
            self.defer(call, caller, &name, command.clone());
            // Somebody is waiting for it, so it goes before the semaphores that are merely due.
            self.active.tidy_by(&name, 0, self.now);
            None
        } else if self.leases.is_damaged(&name) {
            Some(Err(Error::CatchingUp))
        } else {
            // A script or a transaction can't wait for the purge, and so has to make it.
            match self.write(host, &name, |semaphore| Ok(semaphore.clean_up(usize::MAX))) {
                Ok(_) => self.execute(host, call, caller, command),
                Err(error) => Some(Err(error)),
            }
        }
    }

    /// Has the command run at a wake-up of this semaphore, which the caller must schedule.
    fn defer(&mut self, call: CallId, caller: &Caller, name: &Name, command: Command) {
        let recipient = Recipient::Connection(caller.connection);
        let state = State::Deferred(Box::new((caller.clone(), command)));
        self.calls
            .insert(call, Call { recipient, deadline_us: self.now.steady_us + HOLD_US, state });
        self.active.entry(name).deferred.push_back(call);
    }

    fn run_command(
        &mut self,
        host: &impl Host,
        call: CallId,
        caller: &Caller,
        command: &Command,
    ) -> Result<Progress, Error> {
        for name in command.names() {
            if self.leases.is_damaged(name) && self.may_restore(host, name) {
                self.catch_up(host, name)?;
            }
            if self.leases.is_damaged(name) {
                return Ok(Progress::Behind(name.clone()));
            }
        }
        match command {
            Command::Acquire(acquire) => self.acquire(host, call, caller, acquire),
            Command::Update(update) => self.update(host, call, caller, update),
            Command::Revoke(lease) => self.revoke(host, call, caller, lease),
            Command::Reset(name) => self.reset(host, call, caller, name),
            Command::Check(lease) => self.check(host, lease).map(Progress::Done),
            Command::Status(query) => self.status(host, caller, query),
            Command::Queues { most, held_ms } => {
                Ok(self.list_queues(host, call, caller, *most, *held_ms))
            }
            Command::Listen { inbox, most, block_ms } => {
                self.listen(host, call, caller, inbox, *most, *block_ms)
            }
            Command::SetLimit { name, group, limit, only_if_unset } => {
                let was_set = self.write(host, name, |it| {
                    Ok(it.set_limit(group.as_ref(), Some(*limit), *only_if_unset))
                })?;
                let is_done = !(was_set && *only_if_unset);
                if is_done {
                    self.log_change(
                        caller,
                        name,
                        &format!("set {} to {limit}", whose_limit(group)),
                    );
                }
                Ok(Reply::from(is_done).into())
            }
            Command::UnsetLimit { name, group } => {
                let was_set =
                    self.write(host, name, |it| Ok(it.set_limit(group.as_ref(), None, false)))?;
                if was_set {
                    self.log_change(caller, name, &format!("unset {}", whose_limit(group)));
                }
                Ok(Reply::from(was_set).into())
            }
            Command::IncrLimit { name, delta } => {
                let limit = self.write(host, name, |semaphore| semaphore.add_to_limit(*delta))?;
                self.log_change(caller, name, &format!("set the limit to {limit}"));
                Ok(Reply::Integer(limit).into())
            }
            Command::Settle(settlement) => {
                let used = self.write(host, &settlement.name, |it| Ok(it.correct(settlement)))?;
                Ok(Reply::Integer(used).into())
            }
            Command::Pause { name, group, length_ms } => {
                let left_ms =
                    self.write(host, name, |it| Ok(it.pause(group.as_ref(), *length_ms)))?;
                Ok(Reply::Integer(left_ms).into())
            }
            Command::Cleanup(name) => self.clean_up(host, call, caller, name, None),
            Command::RestOfCleanup { name, lapsed } => {
                self.clean_up(host, call, caller, name, Some(*lapsed))
            }
            Command::EndGrace => Ok(Reply::from(self.end_grace()).into()),
        }
    }

    fn acquire(
        &mut self,
        host: &impl Host,
        mut call: CallId,
        caller: &Caller,
        acquire: &Acquire,
    ) -> Result<Progress, Error> {
        let ordinary_ms = self.ordinary_ms();
        let long_parts =
            || acquire.parts.iter().filter(|part| part.request.ttl.exceeds(ordinary_ms));
        let is_long = long_parts().next().is_some();
        let can_wait = caller.can_block || acquire.inbox.is_some();
        if !can_wait && long_parts().any(|part| !part.request.is_window) {
            return Err(Error::CannotWait);
        } else if is_long && self.journal.refuses_leases() {
            return Err(Error::JournalFailed);
        }
        self.evictions.may_restore = true;
        // Through an inbox, the wait is a call of its own, and the caller is answered at once.
        let mut recipient = Recipient::Connection(caller.connection);
        let mut pending = Progress::Pending;
        if let Some(inbox) = &acquire.inbox {
            recipient = Recipient::Inbox(self.inboxes.find(inbox, caller)?);
            call = self.calls.next_id();
            pending = Progress::Done(Reply::Waiting);
        }
        let block_ms = acquire.block_ms.filter(|_| can_wait);
        let is_full = self.waits() + self.inboxes.events() >= MAX_WAITS;
        if is_full && is_long && acquire.inbox.is_some() {
            return Err(Error::Full);
        }

        let blocks = block_ms.is_some() && !is_full;
        let mut admission = self.admit(host, call, recipient, acquire, blocks);
        if !self.to_advance.is_empty() && matches!(admission, Ok(Admission::Refused(_))) {
            // The multi-acquires that it would have waited behind may be about to leave the line.
            self.advance_multi_acquires(host);
            admission = self.admit(host, call, recipient, acquire, blocks);
        }
        let names = || acquire.parts.iter().map(|part| &part.name);
        let refusal = match admission {
            Ok(Admission::Granted(grants)) if can_wait && self.must_confirm(&grants) => {
                self.hold(
                    Route::to(call, recipient),
                    Reply::Granted(grants),
                    Durability::Confirmed,
                );
                return Ok(pending);
            }
            Ok(Admission::Granted(grants)) => return Ok(Reply::Granted(grants).into()),
            Ok(Admission::Queued(wait)) => {
                for name in names().filter(|_| acquire.inbox.is_some()) {
                    self.active.entry(name).has_had_inbox_waits = true;
                }
                let deadline_us = self.now.deadline_us(block_ms.unwrap_or(0));
                self.calls
                    .insert(call, Call { recipient, deadline_us, state: State::Queued(wait) });
                return Ok(pending);
            }
            Ok(Admission::Refused(refusal)) => {
                match names().find(|name| self.has_weighted_backlog(name)) {
                    Some(name) if refusal.reason != Hindrance::MaxWaiters => {
                        return Ok(Progress::Behind(name.clone()));
                    }
                    _ => Ok(refusal),
                }
            }
            Err(grace @ Error::Grace(_)) => Err(grace),
            Err(error) => return Err(error),
        };
        self.counters.totals.refused += 1;
        if block_ms.is_some() && is_full {
            return Err(Error::Full);
        }
        let refusal = refusal?;
        Ok(if acquire.explains { Reply::Refused(Box::new(refusal)) } else { Reply::Nil }.into())
    }

    #[inline(always)]
    fn admit(
        &mut self,
        host: &impl Host,
        call: CallId,
        recipient: Recipient,
        acquire: &Acquire,
        blocks: bool,
    ) -> Result<Admission, Error> {
        let Acquire { seniority_ms, most_waiters, explains, as_array, .. } = *acquire;
        let mut parts = SmallVec::new();
        for Part { name, request } in &acquire.parts {
            parts.push(Part { name: self.active.shared_name(name), request: request.clone() });
        }
        let (since_us, owner) = (self.now.steady_us, Arc::clone(&acquire.owner));
        let wait = Wait {
            call,
            recipient,
            since_us,
            owner,
            parts,
            as_array,
            explains,
            advances: Default::default(),
        };
        self.transact(host, acquire.parts.iter().map(|part| &part.name), |semaphores| {
            semaphore::acquire(semaphores, wait, Queueing { blocks, seniority_ms, most_waiters })
        })
    }

    /// Whether lapsed leases still keep permits from being used, which may be why a call doesn't fit.
    pub(super) fn has_weighted_backlog(&self, name: &Name) -> bool {
        self.active.get(name).is_some_and(|active| active.has_weighted_backlog)
    }

    /// Other writes purge too while it goes on, so its reply is the number that had `lapsed` when it began.
    fn clean_up(
        &mut self,
        host: &impl Host,
        call: CallId,
        caller: &Caller,
        name: &Name,
        lapsed: Option<i64>,
    ) -> Result<Progress, Error> {
        let most = if caller.can_block { BATCH } else { usize::MAX };
        let (purged, left) = self.write(host, name, |semaphore| Ok(semaphore.clean_up(most)))?;
        let lapsed = lapsed.unwrap_or(purged + left);
        if left == 0 || !caller.can_block {
            return Ok(Reply::Integer(lapsed).into());
        }
        self.defer(call, caller, name, Command::RestOfCleanup { name: name.clone(), lapsed });
        self.active.schedule(name, None, self.now);
        Ok(Progress::Pending)
    }

    fn revoke(
        &mut self,
        host: &impl Host,
        call: CallId,
        caller: &Caller,
        lease: &LeaseRef,
    ) -> Result<Progress, Error> {
        let was_live = self.write(host, &lease.name, |semaphore| Ok(semaphore.revoke(lease)))?;
        if was_live {
            let change = format!("revoked the lease of '{}'", Shown::new(&lease.owner));
            self.log_change(caller, &lease.name, &change);
        }
        let durability = self.is_long(lease).then_some(Durability::Written);
        Ok(self.reply_once(durability, call, caller, was_live.into()))
    }

    fn reset(
        &mut self,
        host: &impl Host,
        call: CallId,
        caller: &Caller,
        name: &Name,
    ) -> Result<Progress, Error> {
        let mark = self.journal.mark();
        let ended = self.write(host, name, |semaphore| Ok(semaphore.reset()))?;
        self.log_change(caller, name, &format!("reset it, which ended {ended} leases"));
        let durability = (self.journal.mark() > mark).then_some(Durability::Written);
        Ok(self.reply_once(durability, call, caller, Reply::Integer(ended)))
    }

    /// The longest lease that needs no confirmation. A setting that raises it counts only once the journal
    /// has it, since a restart goes by the journal, and may find the old setting in redis.conf.
    pub(super) fn ordinary_ms(&self) -> i64 {
        if self.journal.may_claim_all_leases() {
            return 0;
        }
        let unrecorded_ms = (self.settings.grace_ms() - self.journal.synced_grace_ms()).max(0);
        self.leadership.ordinary_ms() - unrecorded_ms
    }

    pub(super) fn is_long(&self, lease: &LeaseRef) -> bool {
        self.leases.is_long(&lease.name, &lease.owner)
    }

    /// Holds the reply until the write is that durable, unless the caller can't wait.
    fn reply_once(
        &mut self,
        durability: Option<Durability>,
        call: CallId,
        caller: &Caller,
        reply: Reply,
    ) -> Progress {
        let Some(durability) = durability.filter(|_| caller.can_block) else { return reply.into() };
        self.hold(Route::to(call, Recipient::Connection(caller.connection)), reply, durability);
        Progress::Pending
    }

    /// Opens the connection's inbox if need be, and gives its events or waits for one.
    fn listen(
        &mut self,
        host: &impl Host,
        call: CallId,
        caller: &Caller,
        inbox: &[u8],
        most: usize,
        block_ms: Option<i64>,
    ) -> Result<Progress, Error> {
        let inbox = self.inboxes.open(inbox, caller)?;
        let events = self.fetch_events(host, inbox, most);
        let Some(block_ms) = block_ms.filter(|_| caller.can_block && events.is_empty()) else {
            return Ok(Reply::Events(events).into());
        };
        self.inboxes.listen(inbox, call);
        let (recipient, deadline_us) =
            (Recipient::Connection(caller.connection), self.now.deadline_us(block_ms));
        let state = State::Listening { inbox, most: most as u32 };
        self.calls.insert(call, Call { recipient, deadline_us, state });
        Ok(Progress::Pending)
    }
}

fn whose_limit(group: &Option<GroupId>) -> String {
    match group {
        Some(id) => format!("the limit of group '{}'", Shown::new(id)),
        None => "the limit".into(),
    }
}
