//! The lowest free slot in O(log n), from a tree of 64-bit words.
//!
//! A bit at level 0 is a taken slot. A bit at a higher level says that the word below it is full.

use super::Ledger;
use crate::{SlotWord, Store};

const WORD_BITS: i64 = 64;
/// Enough for 2^48 slots.
const LEVELS: u32 = 8;

impl<S: Store> Ledger<S> {
    pub(super) fn take_lowest_slot(&mut self) -> i64 {
        let slot = self.lowest_free_slot();
        self.take_slot(slot);
        slot
    }

    fn lowest_free_slot(&mut self) -> i64 {
        let mut level = 0;
        let mut bits = self.store.slot_word(SlotWord { level, index: 0 });
        while bits == u64::MAX && level + 1 < LEVELS {
            level += 1;
            bits = self.store.slot_word(SlotWord { level, index: 0 });
        }
        (0..level).rev().fold(bits.trailing_ones().into(), |index, level| {
            index * WORD_BITS
                + i64::from(self.store.slot_word(SlotWord { level, index }).trailing_ones())
        })
    }

    pub(super) fn slot_is_taken(&mut self, slot: i64) -> bool {
        self.store.slot_word(SlotWord { level: 0, index: slot / WORD_BITS }) >> (slot % WORD_BITS)
            & 1
            == 1
    }

    pub(super) fn take_slot(&mut self, slot: i64) {
        self.summary.slots_taken += 1;
        self.mark(slot, true);
    }

    pub(super) fn free_slot(&mut self, slot: i64) {
        self.summary.slots_taken = (self.summary.slots_taken - 1).max(0);
        self.mark(slot, false);
    }

    fn mark(&mut self, mut position: i64, taken: bool) {
        for level in 0..LEVELS {
            let word = SlotWord { level, index: position / WORD_BITS };
            let bit = 1 << (position % WORD_BITS);
            let before = self.store.slot_word(word);
            let after = if taken { before | bit } else { before & !bit };
            self.store.put_slot_word(word, after);
            self.summary.balance += i64::from(after != 0) - i64::from(before != 0);
            if (before == u64::MAX) == (after == u64::MAX) {
                return;
            }
            position = word.index;
        }
    }
}
