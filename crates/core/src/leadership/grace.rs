//! Grace periods: the time for ordinary leases that the server may have forgotten to run out.
//!
//! A period's end is fixed when it begins, since no setting changes the leases that it covers. All the
//! ends here are on the steady clock.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use crate::name::SLOTS;
use crate::{Name, Now, Pause, Reason};

/// The most evictions to forget in one tick.
const FORGOTTEN_PER_TICK: usize = 5_000;

#[derive(Debug, Default)]
pub(super) struct Grace {
    /// The period of every semaphore, and its end.
    server: Option<(Reason, i64)>,
    /// That of a promotion is kept apart, since a handover may yet shorten it.
    promotion: Option<(Reason, i64)>,
    /// The periods of semaphores that lost a key. They go by a digest of the name: memory is short then.
    eviction_ends_us: BTreeMap<u64, i64>,
    /// The same, in the order of their ends.
    evictions: VecDeque<(u64, i64)>,
    /// For each cluster slot, when the period ends that another node last announced for it. It is
    /// empty while there is none.
    slot_ends_us: Vec<i64>,
    last_slot_end_us: i64,
    last_own_slot_end_us: Option<i64>,
}

fn pause_until(end_us: Option<i64>, reason: Reason, now: Now) -> Option<Pause> {
    Pause::of((end_us? - now.steady_us + 999) / 1000, reason)
}

impl Grace {
    /// Starts a period for every semaphore, unless a longer one is running.
    pub fn begin(&mut self, reason: Reason, end_us: i64) {
        if self.server.is_none_or(|(_, running_end_us)| running_end_us < end_us) {
            self.server = Some((reason, end_us));
        }
    }

    /// Starts the period of a promotion, or makes it last until then at least.
    pub fn begin_for_promotion(&mut self, end_us: i64) {
        let end_us =
            self.promotion.map_or(end_us, |(_, running_end_us)| running_end_us.max(end_us));
        self.promotion = Some((Reason::Promotion, end_us));
    }

    /// The promotion has turned out to lose nothing, so only the old primary's own period is left.
    pub fn shorten_for_handover(&mut self, end_us: i64) {
        if let Some((Reason::Promotion, _)) = self.promotion {
            self.promotion = Some((Reason::PlannedSwitch, end_us));
        }
    }

    pub fn begin_for(&mut self, name: &Name, end_us: i64, now: Now) {
        // Each eviction forgets two, so that no rate of evictions outruns the ticks.
        self.forget_evictions(2, now);
        let end_us = self.evictions.back().map_or(end_us, |&(_, last_us)| last_us.max(end_us));
        self.eviction_ends_us.insert(name.digest(), end_us);
        self.evictions.push_back((name.digest(), end_us));
    }

    /// Another node is in a grace period, which applies here to any of these slots that should come.
    pub fn announce(&mut self, slots: impl Iterator<Item = u16>, left_ms: i64, now: Now) {
        let end_us = now.steady_us + left_ms * 1000;
        self.slot_ends_us.resize(SLOTS, now.steady_us);
        self.last_slot_end_us = self.last_slot_end_us.max(end_us);
        for slot in slots {
            self.slot_ends_us[usize::from(slot) % SLOTS] = end_us;
        }
    }

    fn forget_evictions(&mut self, most: usize, now: Now) {
        let ended = self.evictions.iter().take_while(|&&(_, end_us)| end_us <= now.steady_us);
        for (digest, end_us) in self.evictions.drain(..ended.take(most).count()) {
            if self.eviction_ends_us.get(&digest) == Some(&end_us) {
                self.eviction_ends_us.remove(&digest);
            }
        }
    }

    pub fn awaits_slots(&self) -> bool {
        !self.slot_ends_us.is_empty()
    }

    pub fn follow_own_slots(&mut self, own: &[RangeInclusive<u16>]) {
        let ends_of = |slots: &RangeInclusive<u16>| {
            self.slot_ends_us.get(usize::from(*slots.start())..=usize::from(*slots.end()))
        };
        self.last_own_slot_end_us = own.iter().filter_map(ends_of).flatten().max().copied();
    }

    pub fn is_idle(&self) -> bool {
        self.server.or(self.promotion).is_none()
            && self.evictions.is_empty()
            && !self.awaits_slots()
    }

    pub fn for_semaphore(&self, name: &Name, now: Now) -> Option<Pause> {
        let slot_end_us = name.slot().and_then(|slot| self.slot_ends_us.get(usize::from(slot)));
        self.with(self.eviction_ends_us.get(&name.digest()).copied(), slot_end_us.copied(), now)
    }

    /// The longest period that any semaphore is in.
    pub fn longest(&self, now: Now) -> Option<Pause> {
        self.with(self.evictions.back().map(|&(_, end_us)| end_us), self.last_own_slot_end_us, now)
    }

    fn with(
        &self,
        eviction_end_us: Option<i64>,
        slot_end_us: Option<i64>,
        now: Now,
    ) -> Option<Pause> {
        Pause::longest([
            pause_until(eviction_end_us, Reason::Eviction, now),
            pause_until(slot_end_us, Reason::SlotMove, now),
            self.promotion.and_then(|(reason, end_us)| pause_until(Some(end_us), reason, now)),
            self.server.and_then(|(reason, end_us)| pause_until(Some(end_us), reason, now)),
        ])
    }

    pub fn forget_ended(&mut self, now: Now) {
        self.forget_evictions(FORGOTTEN_PER_TICK, now);
        if self.evictions.is_empty() {
            self.evictions.shrink_to_fit();
        }
        if self.last_slot_end_us <= now.steady_us {
            self.slot_ends_us = Vec::new();
            self.last_own_slot_end_us = None;
        }
        for period in [&mut self.server, &mut self.promotion] {
            period.take_if(|&mut (_, end_us)| end_us <= now.steady_us);
        }
    }
}
