//! The Sentinels as voters. Each greets every node about every 2 s, and names the primary.
//!
//! A server can't tell whether an address is its own. It needn't: while the Sentinels name the same
//! primary as when its replicas last vouched for it, they have promoted nobody.

use std::collections::BTreeMap;

use super::replicas::NEVER;
use crate::Now;

/// After a longer silence, hellos may come from a buffer, and a failover may be under way.
const SILENCE_US: i64 = 3_000_000;
/// A hello speaks for a moment this much earlier. When a partition begins, the last hellos may be
/// younger than a question whose answer is still on its way, and must not remove_from_sync that replica.
const ANSWER_US: i64 = 400_000;
/// A hello that comes later than this after the one before may have been held up by a partition.
/// That rests on the period of 2 s, which only `SENTINEL DEBUG` can change.
const PUNCTUAL_US: i64 = 2_250_000;
/// Hellos that were held up arrive closer together than this.
const BURST_US: i64 = 1_500_000;
/// A Sentinel that has been silent for this long, while the server had other proof, is forgotten.
const MEMORY_US: i64 = 60_000_000;
/// How long the news of a failover may take to reach every Sentinel, and us.
const SPREAD_US: i64 = 15_000_000;
const MOST_SENTINELS: usize = 64;

/// Whom the Sentinels take for the primary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SentinelConfig {
    pub address: Box<str>,
    pub epoch: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub sentinel: Box<str>,
    pub config: SentinelConfig,
    /// It rises as soon as the Sentinel takes part in an election, well before the config changes.
    pub election: u64,
}

impl Hello {
    /// Reads a message on `__sentinel__:hello`.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let text = str::from_utf8(message).ok().filter(|text| text.len() <= 2048)?;
        let [_, _, id, election, _, host, port, epoch] = text.split(',').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let config =
            SentinelConfig { address: format!("{host}:{port}").into(), epoch: epoch.parse().ok()? };
        Some(Self { sentinel: id.into(), config, election: election.parse().ok()? })
    }
}

#[derive(Debug)]
struct Sentinel {
    heard_at_us: i64,
    /// Its first hello, or the end of its last silence. It speaks only for the time since.
    back_since_us: i64,
    backed_at_us: i64,
    election: u64,
    /// The last hello that was late, or told of a new election.
    unsettled_at_us: i64,
    /// Up to when it also shows that no failover was under way.
    calm_at_us: i64,
}

impl Sentinel {
    fn new(election: u64, now_us: i64) -> Self {
        Self {
            heard_at_us: now_us,
            back_since_us: now_us,
            backed_at_us: NEVER,
            election,
            unsettled_at_us: NEVER,
            calm_at_us: NEVER,
        }
    }

    /// When a short partition heals, Sentinels that are amid a failover still name this server.
    fn hear(&mut self, election: u64, backs: bool, now_us: i64) {
        let gap_us = now_us - std::mem::replace(&mut self.heard_at_us, now_us);
        let has_voted = std::mem::replace(&mut self.election, election) != election;
        if gap_us > SILENCE_US {
            self.back_since_us = now_us;
        }
        if gap_us > PUNCTUAL_US || has_voted {
            self.unsettled_at_us = now_us;
        }
        if !backs {
            return;
        }
        let backed_before_us = std::mem::replace(&mut self.backed_at_us, now_us);
        if self.unsettled_at_us < now_us - BURST_US {
            self.calm_at_us = now_us;
        } else if gap_us > BURST_US && !has_voted {
            self.calm_at_us = backed_before_us;
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Sentinels {
    by_id: BTreeMap<Box<str>, Sentinel>,
    /// How many there were before a restart, and when that was.
    expected: Option<(usize, i64)>,
    pub trusted: Option<SentinelConfig>,
    /// Another config, and when it was first heard. The replicas will tell whether it means us.
    pub pending: Option<(SentinelConfig, i64)>,
    trusted_at_us: i64,
    /// When this server was last made the primary. A new config soon after is the news of that.
    pub chosen_at_us: Option<i64>,
}

impl Sentinels {
    pub fn count(&self) -> usize {
        self.by_id.len().max(self.expected.map_or(0, |(count, _)| count))
    }

    pub fn expect(&mut self, config: SentinelConfig, count: usize, now: Now) {
        (self.trusted, self.expected) = (Some(config), Some((count, now.steady_us)));
        self.trusted_at_us = now.steady_us;
    }

    /// Says whether the Sentinels have just moved on from the trusted config, in a failover.
    pub fn hear(&mut self, hello: Hello, is_primary: bool, now: Now) -> bool {
        let (config, now_us) = (hello.config, now.steady_us);
        let is_trusted = |trusted: &Option<SentinelConfig>| {
            trusted.as_ref().is_some_and(|trusted| trusted.address == config.address)
        };
        if self.trusted.is_none() && is_primary && config.epoch > 0 {
            // There has been a failover, and for all we know it replaced us.
            self.trusted = Some(SentinelConfig { address: "".into(), epoch: 0 });
        }
        let is_newer = self.trusted.as_ref().is_none_or(|trusted| config.epoch > trusted.epoch);
        let is_failover = is_newer && self.trusted.is_some() && !is_trusted(&self.trusted);
        let mut is_news = is_failover;
        let is_chosen = self.chosen_at_us.is_some_and(|at_us| now_us - at_us < SPREAD_US);
        if is_newer && (!is_failover || !is_primary || is_chosen) {
            self.chosen_at_us.take_if(|_| is_failover);
            (self.trusted, self.pending) = (Some(config.clone()), None);
        } else if is_failover
            || !is_trusted(&self.trusted) && now_us - self.trusted_at_us > SPREAD_US
        {
            // An older config is a Sentinel that lags, unless it lasts: then they were set up anew.
            let is_first =
                self.pending.as_ref().is_none_or(|(pending, _)| config.epoch > pending.epoch);
            is_news &= is_first;
            if is_first {
                self.pending = Some((config.clone(), now_us));
            }
        }
        if is_trusted(&self.trusted) {
            self.trusted_at_us = now_us;
        }
        if self.by_id.len() < MOST_SENTINELS || self.by_id.contains_key(&hello.sentinel) {
            let sentinel =
                self.by_id.entry(hello.sentinel).or_insert(Sentinel::new(hello.election, now_us));
            sentinel.hear(hello.election, is_trusted(&self.trusted), now_us);
        }
        is_news
    }

    /// Whether they have chosen another primary since the trusted one.
    pub fn have_failed_over(&self) -> bool {
        let epochs = self.pending.as_ref().zip(self.trusted.as_ref());
        epochs.is_some_and(|((pending, _), trusted)| pending.epoch > trusted.epoch)
    }

    pub fn trust_pending(&mut self) {
        if let Some((pending, heard_at_us)) = self.pending.take() {
            (self.trusted, self.trusted_at_us) = (Some(pending), heard_at_us);
        }
    }

    /// What they said so far no longer counts. A Sentinel that has switched to a new primary falls
    /// silent for 2 s, but connects anew at once.
    pub fn discard_backing(&mut self) {
        self.by_id
            .values_mut()
            .for_each(|sentinel| (sentinel.backed_at_us, sentinel.calm_at_us) = (NEVER, NEVER));
    }

    /// A stall of this server is a silence of them all.
    pub fn discard_buffered(&mut self, now: Now) {
        self.by_id.values_mut().for_each(|sentinel| sentinel.back_since_us = now.steady_us);
    }

    /// The time for which each backs the trusted primary, and no later than `latest_us`. If it
    /// `must_be_calm`, also with no failover under way.
    pub fn backing_us(&self, latest_us: i64, must_be_calm: bool) -> Vec<i64> {
        let spoke_at_us = |sentinel: &Sentinel| {
            if must_be_calm { sentinel.calm_at_us } else { sentinel.backed_at_us }
        };
        let backing = |sentinel: &Sentinel| match (spoke_at_us(sentinel) - ANSWER_US).min(latest_us)
        {
            at_us if at_us > sentinel.back_since_us => at_us,
            _ => NEVER,
        };
        let mut times: Vec<_> = self.by_id.values().map(backing).collect();
        times.resize(self.count(), NEVER);
        if self.have_failed_over() {
            times.fill(NEVER);
        }
        times
    }

    pub fn forget_silent(&mut self, now: Now) {
        self.by_id.retain(|_, sentinel| now.steady_us - sentinel.heard_at_us < MEMORY_US);
        self.expected.take_if(|(_, since_us)| now.steady_us - *since_us >= MEMORY_US);
        if self.count() == 0 {
            *self = Self::default();
        }
    }
}
