//! Puts back leases that the keys have lost.

use std::collections::BTreeMap;

use super::{Ending, Ledger};
use crate::{Lease, Store};

impl<S: Store> Ledger<'_, S> {
    /// Their holders are at work, so they go back whatever the limit.
    pub fn restore<'o>(&mut self, leases: impl IntoIterator<Item = (&'o [u8], &'o Lease)>) {
        let mut slot_owners: Option<BTreeMap<i64, Vec<u8>>> = None;
        for (owner, lease) in leases {
            let stored = self.store.record(owner);
            let is_there = self.lease(owner, lease.record.token).is_some_and(|there| {
                there.expires_at >= lease.expires_at
                    && there.record.permits >= lease.record.permits
                    && there.record.is_revoked >= lease.record.is_revoked
            });
            if is_there
                || stored.token > lease.record.token
                || lease.expires_at <= self.now.lapse_line()
            {
                continue;
            }
            for &slot in lease.record.slots() {
                // Older data may still show the slot's previous holder.
                let previous = slot_owners.get_or_insert_with(|| self.slot_owners()).remove(&slot);
                if let Some(previous) = previous.filter(|previous| {
                    previous != owner && self.store.record(previous).slots().contains(&slot)
                }) {
                    self.remove(&previous, Ending::Removed);
                }
            }
            self.count_out(&stored);
            self.store.put_owner(owner, lease.expires_at);
            self.store.put_record(owner, &lease.record);
            self.count_in(&lease.record);
            self.raise_token_to(lease);
            self.deadlines.refit();
            self.is_tidy = true;
        }
    }

    fn slot_owners(&mut self) -> BTreeMap<i64, Vec<u8>> {
        let mut owners = BTreeMap::new();
        for (owner, record) in self.store.records() {
            owners.extend(record.slots().iter().map(|&slot| (slot, owner.clone())));
        }
        owners
    }

    fn raise_token_to(&mut self, lease: &Lease) {
        if let (Some(token), Ok(stored)) = (lease.record.token, self.store.last_token())
            && stored < Some(token)
        {
            self.store.put_token(token);
            self.deadlines.token_issued(token, stored.is_none());
        }
    }
}
