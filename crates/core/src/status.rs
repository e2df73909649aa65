//! The operations that only read.

use crate::bounds::CROWD;
use crate::ledger::Ledger;
use crate::{Error, Key, Lease, Now, Owners, Queue, Record, Store, Token, UnixMs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub limit: Option<i64>,
    pub limit_is_set: bool,
    pub used: i64,
    pub holders: i64,
    pub token: Option<Token>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupStatus {
    pub used: i64,
    /// The set limit, or else the latest grant's while the group holds.
    pub limit: Option<i64>,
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

    /// It reads the lapsed leases or the live ones, whichever are fewer.
    pub fn group(&mut self, id: &[u8]) -> GroupStatus {
        let (state, now) = (self.0.store.group(id), self.0.now.lapse_line());
        let holders = self.0.store.live_count(now);
        let used = self.live_part(state.used, holders, |record| {
            if record.group.as_deref() == Some(id) { record.permits } else { 0 }
        });
        GroupStatus { used, limit: state.set_limit.or(state.latest_limit.filter(|_| used > 0)) }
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
        self.0.summary.has_weights_or_slots() && !self.0.can_recount() && self.0.may_have_drifted()
    }

    /// When an operation would next move this queue. It rests on the keys alone, and so misses no
    /// way in which another program may have changed them.
    pub fn next_move(&mut self, queue: &Queue, may_grant: bool) -> Option<UnixMs> {
        let (summary, next_lapse, now) =
            (self.0.summary, self.0.next_change(), self.0.now.unix_ms());
        if next_lapse.is_some_and(|at| at <= now)
            || !queue.agrees_with(&summary)
            || self.awaits_repair()
        {
            return Some(now);
        }
        let holders = self.0.store.owner_count();
        let used = holders.saturating_add(self.live_extra_permits(holders));
        // A removal that only the next write will count may have been in a group that waits.
        let has_drifted =
            summary.grouped_permits > 0 && (used != self.0.used() || self.0.is_out_of_balance());
        let can_move = queue.next(self.0.ungrouped_used()).is_some_and(|next| {
            let has_room = |limit| queue.has_room(used, next.need(), limit, summary.set_limit);
            !next.place.needs_room
                || next.request.limit_under(summary.set_limit).map_or(true, has_room)
        });
        if has_drifted || may_grant && can_move { Some(now) } else { next_lapse }
    }

    /// Whether there were owners when the details were last written, whatever has become of them.
    pub fn remembers_holders(&self) -> bool {
        self.0.store.field_count() > self.0.summary.balance.max(0)
    }

    fn live_extra_permits(&mut self, holders: i64) -> i64 {
        self.live_part(self.0.summary.extra_permits, holders, |record| record.permits - 1)
    }

    /// How much of a stored total the live leases have. It adds up whichever are fewer, they or the lapsed.
    fn live_part(&mut self, total: i64, holders: i64, share: impl Fn(&Record) -> i64) -> i64 {
        let now = self.0.now.lapse_line();
        let sum = |view: &mut Self, which| {
            let leases = view.read(which, usize::MAX);
            leases.iter().fold(0_i64, |sum, (_, lease)| sum.saturating_add(share(&lease.record)))
        };
        if total == 0 {
            0
        } else if 2 * holders <= self.0.store.owner_count()
            || (self.0.can_recount() && self.0.may_have_drifted())
        {
            sum(self, Owners::Live(now))
        } else {
            (total - sum(self, Owners::Lapsed(now))).max(0)
        }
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
