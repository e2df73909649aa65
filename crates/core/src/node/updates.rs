//! A holder's commands on its lease: refresh, resize and release. They differ in what they write and in
//! how durable that must be, and share the way of the reply.

use super::Node;
use super::commands::Progress;
use super::delivery::{Durability, Route};
use crate::calls::{Call, State};
use crate::command::Recipient;
use crate::{
    Access, CallId, Caller, Change, Command, Error, FOREVER, Guard, Host, LeaseId, LeaseRef,
    MAX_WAITS, Reply, Ttl, Update,
};

/// A write that has been made, with its reply.
enum Written {
    Done(Reply, Option<Durability>),
    /// Nothing was written, since lapsed leases have yet to be purged.
    Behind,
}

impl Node {
    pub(super) fn update(
        &mut self,
        host: &impl Host,
        call: CallId,
        caller: &Caller,
        update: &Update,
    ) -> Result<Progress, Error> {
        let Update { lease, change, inbox } = update;
        let recipient = match inbox {
            Some(_) if self.waits() + self.inboxes.events() >= MAX_WAITS => Err(Error::Full),
            Some(tagged) => self.inboxes.find(&tagged.inbox, caller).map(Recipient::Inbox),
            None if caller.can_block => Ok(Recipient::Connection(caller.connection)),
            None => Err(Error::CannotWait),
        };
        if let Err(obstacle) = recipient
            && self.must_wait(host, update, obstacle)?
        {
            return Err(obstacle);
        }
        let can_wait = recipient.is_ok();
        let written = match *change {
            Change::Refresh(ttl) => self.refresh(host, lease, ttl, can_wait)?,
            Change::Resize(permits) => self.resize(host, lease, permits)?,
            Change::Release => self.release(host, lease, recipient.ok())?,
        };
        Ok(match (written, recipient, inbox) {
            (Written::Behind, ..) => Progress::Behind(lease.name.clone()),
            (Written::Done(reply, Some(durability)), Ok(recipient), Some(tagged)) => {
                let tagged = Some((LeaseId::new(&lease.name, &lease.owner), tagged.tag));
                let call = self.calls.next_id();
                self.hold(Route { call, recipient, tagged }, reply, durability);
                Reply::Waiting.into()
            }
            (Written::Done(reply, Some(durability)), Ok(recipient), None) => {
                self.hold(Route::to(call, recipient), reply, durability);
                Progress::Pending
            }
            (Written::Done(reply, _), ..) => reply.into(),
        })
    }

    /// Whether a call that can't wait, because of this obstacle, must be refused. It writes nothing.
    fn must_wait(
        &mut self,
        host: &impl Host,
        Update { lease, change, .. }: &Update,
        obstacle: Error,
    ) -> Result<bool, Error> {
        let mut view = self.view(host, &lease.name, Access::Peek)?;
        let Some(held) = view.lease(&lease.owner, lease.token) else { return Ok(false) };
        let (ordinary_ms, is_long) = (self.ordinary_ms(), self.is_long(lease));
        let has_grown = self.leases.has_grown(&lease.name, &lease.owner);
        Ok(match *change {
            Change::Refresh(_) if held.details.is_revoked => false,
            Change::Refresh(ttl) => {
                let default = Ttl::Millis(self.settings.default_ttl_ms);
                ttl.or(held.details.ttl).unwrap_or(default).exceeds(ordinary_ms) || has_grown
            }
            Change::Resize(permits) if permits > held.details.permits => ordinary_ms < i64::MAX,
            Change::Resize(permits) => has_grown || permits == held.details.permits && is_long,
            // Losing a release errs on the safe side, so only a caller who wanted to wait is turned away.
            Change::Release => is_long && obstacle == Error::NoInbox,
        })
    }

    /// While the primary's lease has expired, a refresh can't be vouched for. It waits if new proof may
    /// well be on its way, and otherwise fails.
    fn refresh(
        &mut self,
        host: &impl Host,
        lease: &LeaseRef,
        ttl: Option<Ttl>,
        can_wait: bool,
    ) -> Result<Written, Error> {
        let is_in_doubt =
            self.leadership.doubts_refreshes(self.now) && self.guards(Guard::PrimaryLease);
        if is_in_doubt && !(can_wait && self.leadership.doubt_is_young(self.now)) {
            return Err(Error::RoleInDoubt);
        }
        let was_long = self.is_long(lease);
        let Some(expiry) = self.write(host, &lease.name, |it| Ok(it.refresh(lease, ttl)))? else {
            self.counters.totals.refresh_lost += 1;
            return Ok(Written::Done(Reply::Nil, None));
        };
        let durability = if self.is_long(lease) {
            Some(Durability::Confirmed)
        } else if is_in_doubt {
            Some(Durability::Proven)
        } else {
            was_long.then_some(Durability::Written)
        };
        Ok(Written::Done(Reply::Integer(if expiry == FOREVER { -1 } else { expiry }), durability))
    }

    /// A fault that lost a lease's growth would let its holder go on with more than it counts for.
    fn resize(
        &mut self,
        host: &impl Host,
        lease: &LeaseRef,
        permits: i64,
    ) -> Result<Written, Error> {
        let Some(resized) = self.write(host, &lease.name, |it| it.resize(lease, permits))? else {
            return Ok(Written::Done(Reply::Nil, None));
        };
        if resized.to < permits && self.has_weighted_backlog(&lease.name) {
            return Ok(Written::Behind);
        }
        // Any reply vouches for the weight that it names, which a growth that was never confirmed may have
        // reached. Only a lease that has never grown is known to shrink from a weight that is safe.
        let errs_on_the_safe_side =
            resized.to < resized.from && !self.leases.has_grown(&lease.name, &lease.owner);
        let durability =
            if errs_on_the_safe_side { Durability::Written } else { Durability::Confirmed };
        Ok(Written::Done(Reply::Integer(resized.to), self.is_long(lease).then_some(durability)))
    }

    /// A fault that lost the release of a long lease would bring it back for long. Without replicas the
    /// call still doesn't block, since a client may send many and close its connection at once.
    fn release(
        &mut self,
        host: &impl Host,
        lease: &LeaseRef,
        recipient: Option<Recipient>,
    ) -> Result<Written, Error> {
        if lease.token.is_none() {
            self.cancel_deferred_acquires(lease);
        }
        let was_long = self.is_long(lease);
        let ended = self.write(host, &lease.name, |semaphore| Ok(semaphore.release(lease)))?;
        let durability = match recipient {
            _ if !(ended && was_long) => None,
            Some(_) if self.leadership.has_replicas() => Some(Durability::Replicated),
            Some(Recipient::Inbox(_)) => Some(Durability::Written),
            _ => {
                self.journal.write_before_replies();
                None
            }
        };
        Ok(Written::Done(ended.into(), durability))
    }

    /// A release ends its owner's wait, and these are about to become one.
    fn cancel_deferred_acquires(&mut self, lease: &LeaseRef) {
        let Some(active) = self.active.get(&lease.name) else { return };
        let is_owners = |&id: &CallId| match self.calls.state(id) {
            Some(State::Deferred(it)) => {
                matches!(&it.1, Command::Acquire(it) if it.owner == lease.owner)
            }
            _ => false,
        };
        for id in active.deferred.iter().copied().filter(is_owners).collect::<Vec<_>>() {
            if let Some(Call { recipient, state: State::Deferred(it), .. }) = self.calls.remove(id)
            {
                self.answer(id, recipient, self.cancel_deferred(&it.1).ok_or(Error::CatchingUp));
            }
        }
    }
}
