//! Searches of the whole keyspace for semaphores.

use redis_semaphore_core::{Name, Now, Scheduler};

use super::lookout::{Keyspace, has_live_owner};
use crate::clock;
use crate::server::{Context, KeyScan};
use crate::store::OWNERS_SUFFIX;

/// A walk over every database, a few keys at a time.
struct Walk {
    db: i32,
    scan: KeyScan,
    found: Vec<Name>,
}

impl Walk {
    fn new() -> Self {
        Self { db: 0, scan: KeyScan::new(), found: Vec::new() }
    }

    /// Adds to what was found, and says whether there is more to look at.
    fn step(&mut self, context: &Context) -> bool {
        if !context.select_db(self.db) {
            return false;
        }
        let note = |key: &[u8]| {
            self.found.extend(key.strip_suffix(OWNERS_SUFFIX).map(|name| Name::new(self.db, name)))
        };
        if !self.scan.step(context, note) {
            (self.db, self.scan) = (self.db + 1, KeyScan::new());
        }
        true
    }
}

/// When the time is up, it assumes that there is one.
pub fn any_lease_may_be_live(context: &Context, budget_ms: i64, now: Now) -> bool {
    let (mut walk, ends_at_us) = (Walk::new(), clock::steady_us() + budget_ms * 1000);
    while walk.step(context) {
        // The step has left its database selected.
        if clock::steady_us() > ends_at_us
            || walk.found.drain(..).any(|name| has_live_owner(context, name.bytes(), now))
        {
            return true;
        }
    }
    false
}

/// Finds the long leases and the crowds that came with the data: by replication, from a file, or with
/// a slot. No command has told the scheduler of them.
#[derive(Default)]
pub struct Adoption {
    walk: Option<Walk>,
    /// Within the last semaphore that was found.
    cursor: u64,
    is_wanted: bool,
}

impl Adoption {
    /// A search that is under way may have passed the new data, so another follows it.
    pub fn request(&mut self) {
        self.is_wanted = true;
    }

    /// A search begins with the housekeeping, and in a small keyspace ends there too.
    pub fn is_at_work(&self) -> bool {
        self.walk.is_some()
    }

    /// Does a small piece of the work, and says whether there was any.
    pub fn step(&mut self, keyspace: &mut Keyspace, scheduler: &mut Scheduler) -> bool {
        if keyspace.context.is_replica() {
            *self = Self::default();
        }
        if self.walk.is_none() && std::mem::take(&mut self.is_wanted) {
            self.walk = Some(Walk::new());
        }
        let Some(walk) = &mut self.walk else { return false };
        let Some(name) = walk.found.last() else {
            self.walk.take_if(|walk| !walk.step(keyspace.context));
            return true;
        };
        let (now, ordinary_ms) = (keyspace.now, keyspace.authority.ordinary_ms());
        let after = now.unix_ms().saturating_add(ordinary_ms);
        let found =
            keyspace.peek(name, |view| (view.scan_leases(after, self.cursor), view.is_crowded()));
        let ((leases, cursor), is_crowded) = found.unwrap_or_default();
        for (owner, lease) in leases {
            scheduler.adopt(name, &owner, lease);
        }
        self.cursor = cursor;
        if cursor == 0 {
            if is_crowded {
                scheduler.plan_visit(name, now);
            }
            walk.found.pop();
        }
        true
    }
}
