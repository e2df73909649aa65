//! Grants made with `BIND`, which end with their connection.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use redis_semaphore_core::{Grant, Now, Token, UnixMs};

use crate::server::{Context, Topic};
use crate::store::Name;

/// The most bindings to go through at a disconnect or a housekeeping tick.
const BATCH: usize = 1000;

type LeaseId = (Name, Arc<[u8]>);
/// A connection, and a serial number.
type BindingId = (u64, u64);

struct Binding {
    lease: LeaseId,
    token: Token,
    expires_at: UnixMs,
}

/// An entry that is out of date does no harm, since only its own token can be released through it.
#[derive(Default)]
pub struct Bindings {
    by_client: BTreeMap<BindingId, Binding>,
    by_lease: HashMap<LeaseId, BindingId>,
    by_expiry: BTreeSet<(UnixMs, BindingId)>,
    /// Closed connections that still have bindings.
    closed: Vec<u64>,
    last_serial: u64,
}

impl Bindings {
    pub fn count(&self) -> usize {
        self.by_client.len()
    }

    pub fn bind(
        &mut self,
        context: &Context,
        client_id: u64,
        name: &Name,
        owner: &[u8],
        grant: &Grant,
    ) {
        context.subscribe(Topic::Clients);
        self.unbind(name, owner);
        self.last_serial += 1;
        let binding = Binding {
            lease: (name.clone(), owner.into()),
            token: grant.token,
            expires_at: grant.expires_at,
        };
        self.insert((client_id, self.last_serial), binding);
    }

    pub fn unbind(&mut self, name: &Name, owner: &[u8]) {
        if let Some(id) = self.find(name, owner) {
            self.remove(id);
        }
    }

    pub fn refreshed(&mut self, name: &Name, owner: &[u8], expires_at: UnixMs) {
        if let Some(id) = self.find(name, owner)
            && let Some(binding) = self.remove(id)
        {
            self.insert(id, Binding { expires_at, ..binding });
        }
    }

    /// Says whether the connection had bound any lease.
    pub fn connection_closed(&mut self, client_id: u64) -> bool {
        let had_any = self.first_of(client_id).is_some();
        self.closed.extend(had_any.then_some(client_id));
        had_any
    }

    /// The next batch of grants whose connection has closed.
    pub fn take_orphans(&mut self) -> Vec<(Name, Arc<[u8]>, Token)> {
        let mut orphans = Vec::new();
        while let Some(&client_id) = self.closed.last().filter(|_| orphans.len() < BATCH) {
            match self.first_of(client_id).and_then(|id| self.remove(id)) {
                Some(Binding { lease: (name, owner), token, .. }) => {
                    orphans.push((name, owner, token))
                }
                None => _ = self.closed.pop(),
            }
        }
        orphans
    }

    fn first_of(&self, client_id: u64) -> Option<BindingId> {
        self.by_client.range((client_id, 0)..=(client_id, u64::MAX)).next().map(|(&id, _)| id)
    }

    /// Keeps a long-lived connection from collecting the leases that it let lapse.
    pub fn forget_lapsed(&mut self, now: Now) {
        let lapsed =
            self.by_expiry.iter().take_while(|&&(expires_at, _)| expires_at <= now.unix_ms());
        for id in lapsed.take(BATCH).map(|&(_, id)| id).collect::<Vec<_>>() {
            self.remove(id);
        }
        if self.by_lease.is_empty() {
            self.by_lease.shrink_to_fit();
        }
    }

    fn find(&self, name: &Name, owner: &[u8]) -> Option<BindingId> {
        if self.by_lease.is_empty() {
            None
        } else {
            self.by_lease.get(&(name.clone(), owner.into())).copied()
        }
    }

    fn insert(&mut self, id: BindingId, binding: Binding) {
        self.by_lease.insert(binding.lease.clone(), id);
        self.by_expiry.insert((binding.expires_at, id));
        self.by_client.insert(id, binding);
    }

    fn remove(&mut self, id: BindingId) -> Option<Binding> {
        let binding = self.by_client.remove(&id)?;
        self.by_lease.remove(&binding.lease);
        self.by_expiry.remove(&(binding.expires_at, id));
        Some(binding)
    }
}
