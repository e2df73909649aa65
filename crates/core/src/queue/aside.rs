use std::collections::BTreeMap;
use std::sync::Arc;

use super::waiter::{Place, Waiter};

/// The claims that fit here and are held up by another semaphore. Their permits are set aside, and those
/// behind them may use the rest.
#[derive(Debug, Default)]
pub(super) struct Aside {
    pub claims: BTreeMap<Place, Arc<Waiter>>,
    pub permits: i64,
    pub ungrouped_permits: i64,
    /// How many claims have each `LIMIT`. All must still fit under the lowest.
    limits: BTreeMap<i64, usize>,
}

impl Aside {
    pub fn lowest_limit(&self) -> Option<i64> {
        self.limits.keys().next().copied()
    }

    pub fn insert(&mut self, claim: Arc<Waiter>) {
        self.count(&claim, 1);
        self.claims.insert(claim.place, claim);
    }

    pub fn remove(&mut self, place: &Place) -> Option<Arc<Waiter>> {
        self.claims.remove(place).inspect(|claim| self.count(claim, -1))
    }

    pub fn last_place(&self) -> Option<Place> {
        self.claims.keys().next_back().copied()
    }

    fn count(&mut self, claim: &Waiter, sign: i64) {
        self.permits += sign * claim.need();
        if claim.request.group.is_none() {
            self.ungrouped_permits += sign * claim.need();
        }
        let Some(limit) = claim.request.limit.filter(|_| claim.need() > 0) else { return };
        let count = self.limits.entry(limit).or_default();
        *count = count.saturating_add_signed(sign as isize);
        if *count == 0 {
            self.limits.remove(&limit);
        }
    }
}
