//! The totals that move with every lease: extra permits, slots, and each group's use.

use std::sync::Arc;

use super::Ledger;
use crate::{GroupId, GroupState, Record, Store};

impl<S: Store> Ledger<'_, S> {
    /// For a record whose slots are not marked yet.
    pub(super) fn count_in(&mut self, record: &Record) {
        record.slots().iter().for_each(|&slot| self.take_slot(slot));
        self.count_permits(record, 1);
    }

    pub(super) fn count_out(&mut self, record: &Record) {
        record.slots().iter().for_each(|&slot| self.free_slot(slot));
        self.count_permits(record, -1);
    }

    pub(super) fn count_permits(&mut self, record: &Record, sign: i64) {
        add(&mut self.summary.wide_leases, sign * i64::from(record.slots().len() > 1));
        self.add_permits(record.group.as_ref(), sign * record.permits, sign * (record.permits - 1));
    }

    pub(super) fn add_permits(
        &mut self,
        group: Option<&GroupId>,
        permits: i64,
        extra_permits: i64,
    ) {
        add(&mut self.summary.extra_permits, extra_permits);
        if let Some(id) = group {
            add(&mut self.summary.grouped_permits, permits);
            self.change_group(id, |state| add(&mut state.used, permits));
        }
    }

    pub fn group(&mut self, id: Option<&GroupId>) -> GroupState {
        id.filter(|_| self.summary.has_groups())
            .map_or_else(GroupState::default, |id| self.store.group(id))
    }

    pub fn change_group(&mut self, id: &GroupId, change: impl FnOnce(&mut GroupState)) {
        let before = self.store.group(id);
        let mut after = before;
        change(&mut after);
        after.latest_limit.take_if(|_| after.used == 0);
        if after != before {
            let is_stored = |state: GroupState| i64::from(state != GroupState::default());
            let is_limited = |state: GroupState| i64::from(state.set_limit.is_some());
            self.store.put_group(id, after);
            self.summary.balance += is_stored(after) - is_stored(before);
            self.summary.limited_groups =
                (self.summary.limited_groups + is_limited(after) - is_limited(before)).max(0);
            self.changed_groups.push((Arc::clone(id), after));
        }
    }

    pub fn change_group_limit(&mut self, id: &GroupId, limit: Option<i64>) {
        if self.store.group(id).set_limit != limit {
            self.change_group(id, |state| state.set_limit = limit);
            self.tally.limit_changed = true;
            self.deadlines.refit();
        }
    }

    /// Permits in use by callers without a group.
    pub fn ungrouped_used(&self) -> i64 {
        (self.used() - self.summary.grouped_permits).max(0)
    }
}

fn add(total: &mut i64, amount: i64) {
    *total = total.saturating_add(amount).max(0);
}
