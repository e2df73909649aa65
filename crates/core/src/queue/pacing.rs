//! Keeps a group's share of a window within its reach, while its calls wait at another name.
//!
//! A window that was spent in a burst comes free in a burst. A group whose calls are small, and may run only a
//! few at a time, can't take its share that fast, so the others would take it, window after window.
//!
//! So at a window that keeps filling, a group with a backlog has a *demand* for its share. While one with a demand
//! waits elsewhere, calls beyond a group's share are *paced*: they get what the others leave of the window's even
//! rate. That rate fills the window, so pacing spreads the calls out and loses none of the limit.

use std::collections::BTreeMap;

use super::{Queue, Waiter};
use crate::ledger::{HoldUp, Ledger};
use crate::{Error, Hindrance, Store, UnixMs};

/// A demand lasts for this much of a window after its group's last grant, so a group that is stuck loses it.
const DEMAND_LASTS_PERCENT: i64 = 25;
/// How far paced calls may run ahead of the even rate, as a part of the limit.
const SLACK: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Demand {
    pub priority: i32,
    pub weight: i64,
    pub until: UnixMs,
    /// None of its group's waiters stands in line at this name.
    pub is_away: bool,
}

/// The sums of the demands, for each priority.
#[derive(Debug, Default)]
pub(super) struct Demands(BTreeMap<i32, DemandTotals>);

#[derive(Clone, Copy, Debug, Default)]
struct DemandTotals {
    weight: i64,
    away: i64,
}

impl DemandTotals {
    fn add(&mut self, demand: Demand, sign: i64) {
        self.weight += sign * demand.weight;
        self.away += sign * i64::from(demand.is_away);
    }
}

impl Demands {
    pub fn replace(&mut self, old: Option<Demand>, new: Option<Demand>) {
        for (demand, sign) in [(new, 1), (old, -1)] {
            let Some(demand) = demand else { continue };
            let totals = self.0.entry(demand.priority).or_default();
            totals.add(demand, sign);
            if totals.weight == 0 {
                self.0.remove(&demand.priority);
            }
        }
    }

    /// Those at this priority, apart from the caller's `own`.
    fn of_others(&self, priority: i32, own: Option<Demand>) -> DemandTotals {
        let mut totals = self.0.get(&priority).copied().unwrap_or_default();
        if let Some(own) = own.filter(|own| own.priority == priority) {
            totals.add(own, -1);
        }
        totals
    }
}

/// A leaky bucket, which every grant fills and the even rate drains.
#[derive(Debug, Default)]
pub(super) struct Pace {
    /// The name counts as a bottleneck until one window after it was last full.
    bottleneck_until: UnixMs,
    limit: f64,
    permits_per_ms: f64,
    /// How many permits the grants were ahead of the even rate, and when.
    lead: f64,
    lead_at: UnixMs,
}

impl Pace {
    fn add(&mut self, permits: i64, now: UnixMs) {
        let drained = (now - self.lead_at).max(0) as f64 * self.permits_per_ms;
        self.lead = ((self.lead - drained).max(0.0) + permits as f64).clamp(0.0, self.limit);
        self.lead_at = now;
    }

    fn next_grant_at(&self) -> UnixMs {
        let wait_ms = (self.lead - SLACK * self.limit) / self.permits_per_ms;
        self.lead_at + wait_ms.ceil().max(0.0) as i64
    }
}

impl Queue {
    /// What holds the waiter up, apart from those who are in line before it.
    pub fn lack_of_room(
        &self,
        waiter: &Waiter,
        ledger: &mut Ledger<impl Store>,
    ) -> Result<Option<HoldUp>, Error> {
        if waiter.holds {
            return Ok(None);
        }
        let lack = ledger.hold_up(waiter.request(), self.reserved_against(waiter))?;
        Ok(lack.or_else(|| self.pacing(waiter, ledger)))
    }

    fn pacing(&self, waiter: &Waiter, ledger: &mut Ledger<impl Store>) -> Option<HoldUp> {
        let (more, request, now) = (self.more.as_ref()?, waiter.request(), ledger.now);
        let own_demand = self.group(request.group_id()).and_then(|group| group.demand);
        let others = more.groups.demands.of_others(request.priority, own_demand);
        if others.away == 0 || !request.is_window {
            return None;
        }
        let until = Some(more.pace.next_grant_at()).filter(|&at| at > now.lapsed_until())?;
        let weight = request.group.as_ref().map_or(1, |member| member.weight);
        let share = more.pace.limit * weight as f64 / (weight + others.weight) as f64;
        let group_used = ledger.group_use(request.group_id()).used(request, now.lapsed_until());
        (group_used as f64 >= share).then(|| HoldUp {
            reason: Hindrance::Queue,
            until: Some(until + now.lag_ms),
            used: ledger.used_for(request),
            limit: ledger.summary.set_limit.or(request.limit),
            is_groups: false,
        })
    }

    /// The first in line is held up by this.
    pub fn note_hold_up(&mut self, head: &Waiter, hold_up: HoldUp) {
        if let Some(more) = self.more.as_mut().filter(|_| hold_up.reason == Hindrance::Limit)
            && let Some((room_at, window_ms)) = hold_up.until.zip(head.request().window_ms())
        {
            more.pace.bottleneck_until = room_at + window_ms;
        }
    }

    /// This waiter is about to be granted.
    pub fn note_grant(&mut self, waiter: &Waiter, set_limit: Option<i64>, now: UnixMs) {
        let request = waiter.request();
        let Some(more) = self.more.as_mut().filter(|more| more.pace.bottleneck_until > now) else {
            return;
        };
        let Some((limit, window_ms)) = set_limit.or(request.limit).zip(request.window_ms()) else {
            return;
        };
        more.pace.limit = limit.max(1) as f64;
        more.pace.permits_per_ms = more.pace.limit / window_ms as f64;
        more.pace.add(waiter.need(), now);
        if let Some(member) = request.group.as_ref().filter(|_| waiter.wait.is_multi()) {
            let until = now + window_ms * DEMAND_LASTS_PERCENT / 100;
            let demand =
                Demand { priority: request.priority, weight: member.weight, until, is_away: false };
            more.groups.change(&member.id, |group| group.demand = Some(demand));
        }
    }

    /// A call has turned out to cost this much more than it was granted, or less.
    pub fn note_settlement(&mut self, delta: i64, now: UnixMs) {
        if let Some(more) = &mut self.more {
            more.pace.add(delta, now);
        }
    }
}
