//! Grace periods: the time for ordinary leases that the server may have forgotten to run out.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use crate::name::SLOTS;
use crate::{Name, Now, Pause, Reason};

/// The most evictions to forget in one tick.
const FORGOTTEN_PER_TICK: usize = 5_000;

/// The grace periods of one server. Their length is passed in, so a new setting applies at once.
#[derive(Debug, Default)]
pub(super) struct Grace {
    /// The period of every semaphore, and when it began.
    server: Option<(Reason, i64)>,
    /// When each semaphore lost a key. It goes by a digest of the name: memory is short just then.
    evicted_at: BTreeMap<u64, i64>,
    evictions: VecDeque<(u64, i64)>,
    /// For each cluster slot, when the period ends that another node last announced for it. It is
    /// empty while there is none.
    slot_ends_us: Vec<i64>,
    last_slot_end_us: i64,
    last_own_slot_end_us: Option<i64>,
}

fn after(reason: Reason, since_us: i64, length_ms: i64, now: Now) -> Option<Pause> {
    Pause::of(length_ms - now.ms_since(since_us).max(0), reason)
}

fn slot_pause(end_us: i64, length_ms: i64, now: Now) -> Option<Pause> {
    Pause::of((end_us - now.steady_us + 999) / 1000, Reason::SlotMove).filter(|_| length_ms > 0)
}

impl Grace {
    /// Starts a period for every semaphore. One that starts in the future applies in full until then.
    pub fn begin(&mut self, reason: Reason, since_us: i64) {
        self.server = Some((reason, since_us));
    }

    pub fn reason(&self) -> Option<Reason> {
        self.server.map(|(reason, _)| reason)
    }

    pub fn end_for_server(&mut self) {
        self.server = None;
    }

    pub fn begin_for(&mut self, name: &Name, length_ms: i64, now: Now) {
        // Each eviction forgets two, so that no rate of evictions outruns the ticks.
        self.forget_evictions(2, length_ms, now);
        self.evicted_at.insert(name.digest(), now.steady_us);
        self.evictions.push_back((name.digest(), now.steady_us));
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

    fn forget_evictions(&mut self, most: usize, length_ms: i64, now: Now) {
        let ended =
            self.evictions.iter().take_while(|&&(_, since_us)| now.ms_since(since_us) >= length_ms);
        for (digest, since_us) in self.evictions.drain(..ended.take(most).count()) {
            if self.evicted_at.get(&digest) == Some(&since_us) {
                self.evicted_at.remove(&digest);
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
        self.server.is_none() && self.evictions.is_empty() && !self.awaits_slots()
    }

    pub fn for_server(&self, length_ms: i64, now: Now) -> Option<Pause> {
        self.server.and_then(|(reason, since_us)| after(reason, since_us, length_ms, now))
    }

    pub fn for_semaphore(&self, name: &Name, length_ms: i64, now: Now) -> Option<Pause> {
        let slot_end_us = name.slot().and_then(|slot| self.slot_ends_us.get(usize::from(slot)));
        self.with(
            self.evicted_at.get(&name.digest()).copied(),
            slot_end_us.copied(),
            length_ms,
            now,
        )
    }

    /// The longest period that any semaphore is in.
    pub fn longest(&self, length_ms: i64, now: Now) -> Option<Pause> {
        let evicted_at_us = self.evictions.back().map(|&(_, since_us)| since_us);
        self.with(evicted_at_us, self.last_own_slot_end_us, length_ms, now)
    }

    fn with(
        &self,
        evicted_at_us: Option<i64>,
        slot_end_us: Option<i64>,
        length_ms: i64,
        now: Now,
    ) -> Option<Pause> {
        Pause::longest([
            evicted_at_us.and_then(|since_us| after(Reason::Eviction, since_us, length_ms, now)),
            slot_end_us.and_then(|end_us| slot_pause(end_us, length_ms, now)),
            self.for_server(length_ms, now),
        ])
    }

    /// Drops periods that are over, so that a longer setting doesn't bring them back.
    pub fn forget_ended(&mut self, length_ms: i64, now: Now) {
        self.forget_evictions(FORGOTTEN_PER_TICK, length_ms, now);
        if self.evictions.is_empty() {
            self.evictions.shrink_to_fit();
        }
        if self.last_slot_end_us <= now.steady_us {
            (self.slot_ends_us, self.last_own_slot_end_us) = Default::default();
        }
        if self.for_server(length_ms, now).is_none() {
            self.server = None;
        }
    }
}
