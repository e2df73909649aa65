//! Figures that show what a run put the servers through. No violation means little without them.

use std::collections::BTreeMap;
use std::fmt;

use crate::Fault;
use crate::history::{Episode, Grant, History, Micros};

#[derive(Debug, Default)]
pub struct Evidence {
    pub faults: BTreeMap<Fault, usize>,
    pub promotions: usize,
    pub grants: usize,
    pub refreshes: usize,
    /// Grants that a client received and, because of a cut, no replica did.
    pub lost_grants: usize,
    /// Faults after which only the grace period stood between a forgotten lease and a rival.
    pub orphans: usize,
    /// A woken primary's answers to the nemesis: error codes, or [`Self::SERVED`].
    pub answers_on_waking: BTreeMap<String, usize>,
    /// For each grant or refresh that a client got from a replaced primary, how long after the
    /// promotion it was made.
    pub stale_by: Vec<Micros>,
    /// The longest time from the start of a fault until a semaphore granted again.
    pub longest_outage: Micros,
}

impl Evidence {
    pub const SERVED: &str = "served";

    pub(crate) fn from(history: &History) -> Self {
        let grants = &history.grants;
        let outages = history
            .resumptions()
            .into_iter()
            .filter_map(|(episode, _, resumed)| Some(resumed? - episode.began));
        let mut evidence = Self {
            grants: grants.len(),
            refreshes: grants.iter().map(|grant| grant.refreshed.len()).sum(),
            longest_outage: outages.max().unwrap_or(0),
            ..Self::default()
        };
        for episode in &history.episodes {
            *evidence.faults.entry(episode.fault).or_default() += 1;
            evidence.promotions += usize::from(episode.promoted.is_some());
            evidence.orphans += usize::from(episode.left_an_orphan);
            evidence.lost_grants += grants.iter().filter(|grant| was_lost(grant, episode)).count();
            evidence.stale_by.extend(staleness(grants, episode));
            for answer in &episode.answers_on_waking {
                *evidence.answers_on_waking.entry(answer.clone()).or_default() += 1;
            }
        }
        evidence
    }
}

fn was_lost(grant: &Grant, episode: &Episode) -> bool {
    grant.granted.port == episode.primary
        && (episode.began..episode.healed).contains(&grant.not_before)
        && episode
            .surviving_tokens
            .get(&grant.semaphore.name)
            .is_some_and(|&last| grant.token > last)
}

fn staleness(grants: &[Grant], episode: &Episode) -> Vec<Micros> {
    let Some(promoted) = episode.promoted else { return Vec::new() };
    grants
        .iter()
        .flat_map(|grant| grant.refreshed.iter().chain([&grant.granted]))
        .filter(|stamp| {
            stamp.port == episode.primary && (promoted..episode.ended).contains(&stamp.at)
        })
        .map(|stamp| stamp.at - promoted)
        .collect()
}

impl fmt::Display for Evidence {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "faults: {} {:?}", self.faults.values().sum::<usize>(), self.faults)?;
        writeln!(out, "promotions: {}", self.promotions)?;
        writeln!(out, "grants: {}", self.grants)?;
        writeln!(out, "refreshes: {}", self.refreshes)?;
        writeln!(out, "acknowledged grants that replication lost: {}", self.lost_grants)?;
        writeln!(out, "faults that a forgotten lease outlived: {}", self.orphans)?;
        writeln!(out, "a woken primary's answers to buffered calls: {:?}", self.answers_on_waking)?;
        write!(out, "grants and refreshes by a replaced primary: {}", self.stale_by.len())?;
        if let Some(latest) = self.stale_by.iter().max() {
            write!(out, ", up to {:.1} ms after the promotion", *latest as f64 / 1e3)?;
        }
        let outage_s = self.longest_outage as f64 / 1e6;
        write!(out, "\nlongest time from a fault to the next grant: {outage_s:.1} s")
    }
}
