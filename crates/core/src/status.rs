//! The operations that only read.

use crate::ledger::Ledger;
use crate::{Error, Lease, Now, Owners, Store, Token};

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
        let holders = self.0.store.live_count(self.0.now.unix_ms());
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
        self.read(Owners::Live(self.0.now.unix_ms()), most)
    }

    /// Whether there were owners when the details were last written, whatever has become of them.
    pub fn remembers_holders(&self) -> bool {
        self.0.store.field_count() > self.0.summary.balance.max(0)
    }

    /// Adds up whichever is fewer, the live leases or the lapsed ones.
    fn live_extra_permits(&mut self, holders: i64) -> i64 {
        let (now, total) = (self.0.now.unix_ms(), self.0.summary.extra_permits);
        if total == 0 {
            0
        } else if 2 * holders <= self.0.store.owner_count() || self.0.may_have_drifted() {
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
