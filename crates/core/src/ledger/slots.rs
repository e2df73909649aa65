//! The lowest free slot in O(log n), from a tree of 64-bit words.
//!
//! A bit at level 0 is a taken slot. A bit at a higher level says that the word below it is full.

use super::Ledger;
use crate::{SlotWord, Store};

const WORD_BITS: i64 = 64;
/// Enough for 2^48 slots.
const LEVELS: u32 = 8;

impl<S: Store> Ledger<S> {
    /// Gives them in rising order.
    pub(super) fn take_lowest_slots(&mut self, count: usize) -> Vec<i64> {
        let mut slots = Vec::with_capacity(count);
        while slots.len() < count {
            let (first, found) = (self.lowest_free_slot(), slots.len());
            let word = SlotWord { level: 0, index: first / WORD_BITS };
            let taken = self.store.slot_word(word);
            let rest_of_word = first + 1..(word.index + 1) * WORD_BITS;
            slots.push(first);
            slots.extend(
                rest_of_word.filter(|&slot| taken & bit(slot) == 0).take(count - found - 1),
            );
            self.take_slots(&slots[found..]);
        }
        slots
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
        self.store.slot_word(SlotWord { level: 0, index: slot / WORD_BITS }) & bit(slot) != 0
    }

    pub(super) fn take_slots(&mut self, slots: &[i64]) {
        self.summary.slots_taken += slots.len() as i64;
        self.mark_all(slots, true);
    }

    pub(super) fn free_slots(&mut self, slots: &[i64]) {
        self.summary.slots_taken = (self.summary.slots_taken - slots.len() as i64).max(0);
        self.mark_all(slots, false);
    }

    /// Slots that share a word share its write.
    fn mark_all(&mut self, slots: &[i64], taken: bool) {
        for neighbours in slots.chunk_by(|low, high| low / WORD_BITS == high / WORD_BITS) {
            let bits = neighbours.iter().fold(0, |bits, &slot| bits | bit(slot));
            self.mark(neighbours[0] / WORD_BITS, bits, taken);
        }
    }

    fn mark(&mut self, mut index: i64, mut bits: u64, taken: bool) {
        for level in 0..LEVELS {
            let word = SlotWord { level, index };
            let before = self.store.slot_word(word);
            let after = if taken { before | bits } else { before & !bits };
            self.store.put_slot_word(word, after);
            self.summary.balance += i64::from(after != 0) - i64::from(before != 0);
            if (before == u64::MAX) == (after == u64::MAX) {
                return;
            }
            bits = bit(index);
            index /= WORD_BITS;
        }
    }
}

/// A position's bit in its word.
fn bit(position: i64) -> u64 {
    1 << (position % WORD_BITS)
}
