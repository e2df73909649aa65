//! The operations that only read.

use crate::bounds::CROWD;
use crate::ledger::Ledger;
use crate::{Error, Key, Lease, Now, Owners, Queue, Store, Token, UnixMs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub limit: Option<i64>,
    pub limit_is_set: bool,
    pub used: i64,
    pub holders: i64,
    pub token: Option<Token>,
}

/// One semaphore's live leases at one moment. It never writes.
pub struct View<'a, S>(Ledger<'a, S>);

impl<'a, S: Store> View<'a, S> {
    pub fn open(store: &'a mut S, now: Now) -> Result<Self, Error> {
        Ledger::open(store, now).map(Self)
    }

    pub fn status(&mut self) -> Result<Status, Error> {
        let (summary, token) = (self.0.summary, self.0.store.last_token()?);
        let holders = self.0.store.live_count(self.0.now.lapse_line());
        Ok(Status {
            limit: summary.set_limit.or(summary.latest_limit.filter(|_| holders > 0)),
            limit_is_set: summary.set_limit.is_some(),
            used: holders.saturating_add(self.live_extra_permits(holders)),
            holders,
            token,
        })
    }

    /// The owner's live lease; with `token`, only that very grant.
    pub fn lease(&mut self, owner: &[u8], token: Option<Token>) -> Option<Lease> {
        self.0.lease(owner, token)
    }

    /// At most `most` live leases, soonest expiry first.
    pub fn leases(&mut self, most: usize) -> Vec<(Vec<u8>, Lease)> {
        self.read(Owners::Live(self.0.now.lapse_line()), most)
    }

    /// A batch of the leases that last beyond `after`, from `cursor` on, and the next cursor or 0.
    pub fn scan_leases(&mut self, after: UnixMs, cursor: u64) -> (Vec<(Vec<u8>, Lease)>, u64) {
        let store = &mut *self.0.store;
        if store.last_expiry().is_none_or(|last| last <= after) {
            return (Vec::new(), 0);
        }
        let (records, cursor) = store.scan_records(cursor);
        let with_expiry = |(owner, record): (Vec<u8>, _)| {
            let expires_at = store.expiry(&owner).filter(|&expires_at| expires_at > after)?;
            Some((owner, Lease { expires_at, record }))
        };
        (records.into_iter().filter_map(with_expiry).collect(), cursor)
    }

    /// Whether its keys must be deleted before they expire. Without our details the owners may be an
    /// application's own set, which no command has named as a semaphore.
    pub fn is_crowded(&self) -> bool {
        self.0.store.owner_count() > CROWD && self.0.store.exists(Key::Details)
    }

    /// Whether only a write can tell how much is in use, since another program removed owners.
    pub fn awaits_repair(&mut self) -> bool {
        self.0.summary.extra_permits > 0 && !self.0.can_recount() && self.0.may_have_drifted()
    }

    /// When an operation would next move this queue. It rests on the keys alone, and so misses no
    /// way in which another program may have changed them.
    pub fn next_move(&mut self, queue: &Queue, may_grant: bool) -> Option<UnixMs> {
        let ((place, head), now) = (queue.head()?, self.0.now.unix_ms());
        let (summary, next_lapse) = (self.0.summary, self.0.next_change());
        if next_lapse.is_some_and(|at| at <= now)
            || !queue.is_screened_for(summary.set_limit)
            || self.awaits_repair()
        {
            return Some(now);
        }
        let holders = self.0.store.owner_count();
        let used = holders.saturating_add(self.live_extra_permits(holders));
        let limit = head.request.limit_under(summary.set_limit);
        let is_stuck =
            place.needs_room && limit.is_ok_and(|limit| used > limit - head.request.permits());
        if may_grant && !is_stuck { Some(now) } else { next_lapse }
    }

    /// Whether there were owners when the details were last written, whatever has become of them.
    pub fn remembers_holders(&self) -> bool {
        self.0.store.field_count() > self.0.summary.balance.max(0)
    }

    /// Adds up whichever is fewer, the live leases or the lapsed ones.
    fn live_extra_permits(&mut self, holders: i64) -> i64 {
        let (now, total) = (self.0.now.lapse_line(), self.0.summary.extra_permits);
        if total == 0 {
            0
        } else if 2 * holders <= self.0.store.owner_count()
            || (self.0.can_recount() && self.0.may_have_drifted())
        {
            self.extra_permits(Owners::Live(now))
        } else {
            (total - self.extra_permits(Owners::Lapsed(now))).max(0)
        }
    }

    fn extra_permits(&mut self, which: Owners) -> i64 {
        self.read(which, usize::MAX)
            .iter()
            .fold(0, |sum, (_, lease)| sum.saturating_add(lease.record.permits - 1))
    }

    fn read(&mut self, which: Owners, most: usize) -> Vec<(Vec<u8>, Lease)> {
        let store = &mut *self.0.store;
        let owners = store.owners(which, most).into_iter();
        owners
            .map(|(owner, expires_at)| {
                let record = store.record(&owner);
                (owner, Lease { expires_at, record })
            })
            .collect()
    }
}
