use crate::Name;

const WORDS: usize = 4096;

/// The semaphores that have had weights or slots, in fixed memory. It may claim one that never had
/// any, but forgets none.
#[derive(Debug, Default)]
pub(super) struct WeightedNames(Vec<u64>);

impl WeightedNames {
    pub fn add(&mut self, name: &Name) {
        let (word, bit) = place_of(name);
        self.0.resize(WORDS, 0);
        self.0[word] |= bit;
    }

    pub fn may_contain(&self, name: &Name) -> bool {
        let (word, bit) = place_of(name);
        self.0.get(word).is_some_and(|word| word & bit != 0)
    }
}

fn place_of(name: &Name) -> (usize, u64) {
    let digest = name.digest();
    ((digest / 64) as usize % WORDS, 1 << (digest % 64))
}
