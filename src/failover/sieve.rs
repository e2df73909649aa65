const WORDS: usize = 4096;

/// A set of digests in fixed memory. It may claim one that was never added, but forgets none.
pub struct Sieve(Vec<u64>);

impl Sieve {
    pub fn new() -> Self {
        Self(vec![0; WORDS])
    }

    pub fn add(&mut self, digest: u64) {
        let (word, bit) = place_of(digest);
        self.0[word] |= bit;
    }

    pub fn may_contain(&self, digest: u64) -> bool {
        let (word, bit) = place_of(digest);
        self.0[word] & bit != 0
    }
}

fn place_of(digest: u64) -> (usize, u64) {
    ((digest / 64) as usize % WORDS, 1 << (digest % 64))
}
