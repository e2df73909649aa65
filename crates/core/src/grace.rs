//! Grace periods: the time for leases that the server may have forgotten to run out.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use crate::Now;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Promotion,
    Restart,
    Eviction,
    Stall,
}

impl fmt::Display for Reason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Promotion => "a promotion to primary",
            Self::Restart => "a restart that may have lost leases",
            Self::Eviction => "the eviction of a semaphore's key",
            Self::Stall => "a stall, during which a replica may have been promoted",
        })
    }
}

/// What is left of a time without grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pause {
    pub left_ms: i64,
    pub reason: Reason,
}

impl Pause {
    pub(crate) fn after(reason: Reason, since_us: i64, length_ms: i64, now: Now) -> Option<Self> {
        let left_ms = length_ms - now.ms_since(since_us).max(0);
        (left_ms > 0).then_some(Self { left_ms, reason })
    }

    pub fn longest(pauses: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        pauses.into_iter().flatten().max_by_key(|pause| pause.left_ms)
    }
}

/// The grace periods of one server. Their length is passed in, so a new setting applies at once.
#[derive(Debug, Default)]
pub struct Grace {
    server: Option<(Reason, i64)>,
    /// When each semaphore lost a key. It goes by a digest of the name: memory is short just then.
    evicted_at: BTreeMap<u64, i64>,
    evictions: VecDeque<(u64, i64)>,
}

impl Grace {
    /// Starts a period for every semaphore. One that starts in the future applies in full until then.
    pub fn begin(&mut self, reason: Reason, since_us: i64) {
        self.server = Some((reason, since_us));
    }

    pub fn begin_for(&mut self, digest: u64, now: Now) {
        self.evicted_at.insert(digest, now.steady_us);
        self.evictions.push_back((digest, now.steady_us));
    }

    pub fn is_idle(&self) -> bool {
        self.server.is_none() && self.evictions.is_empty()
    }

    pub fn for_server(&self, length_ms: i64, now: Now) -> Option<Pause> {
        self.server.and_then(|(reason, since_us)| Pause::after(reason, since_us, length_ms, now))
    }

    pub fn for_semaphore(&self, digest: u64, length_ms: i64, now: Now) -> Option<Pause> {
        self.with_eviction(self.evicted_at.get(&digest).copied(), length_ms, now)
    }

    pub fn covers_eviction(&self, digest: u64) -> bool {
        self.evicted_at.contains_key(&digest)
    }

    /// The longest period that any semaphore is in.
    pub fn longest(&self, length_ms: i64, now: Now) -> Option<Pause> {
        self.with_eviction(self.evictions.back().map(|&(_, since_us)| since_us), length_ms, now)
    }

    fn with_eviction(&self, since_us: Option<i64>, length_ms: i64, now: Now) -> Option<Pause> {
        let eviction =
            since_us.and_then(|since_us| Pause::after(Reason::Eviction, since_us, length_ms, now));
        Pause::longest([self.for_server(length_ms, now), eviction])
    }

    /// Drops periods that are over, so that a longer setting doesn't bring them back. Says whether the
    /// server's was among them.
    pub fn forget_ended(&mut self, length_ms: i64, now: Now) -> bool {
        let ended =
            self.evictions.iter().take_while(|&&(_, since_us)| now.ms_since(since_us) >= length_ms);
        for (digest, since_us) in self.evictions.drain(..ended.take(10_000).count()) {
            if self.evicted_at.get(&digest) == Some(&since_us) {
                self.evicted_at.remove(&digest);
            }
        }
        if self.evictions.is_empty() {
            self.evictions.shrink_to_fit();
        }
        self.for_server(length_ms, now).is_none() && self.server.take().is_some()
    }
}
