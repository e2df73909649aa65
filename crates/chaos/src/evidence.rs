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
    pub errors: BTreeMap<String, usize>,
    /// Grants that a client received and, because of a cut, no replica did.
    pub lost_grants: usize,
    /// Faults after which a primary took office while a lease that it had forgotten was held.
    pub orphans: usize,
    /// A woken primary's answers to the nemesis: error codes, or [`Self::SERVED`].
    pub answers_on_waking: BTreeMap<String, usize>,
    /// For each grant or refresh that a client got from a replaced primary, how long after the
    /// promotion it was made.
    pub stale_by: BTreeMap<Fault, Vec<Micros>>,
    /// The longest time from the start of a fault until a semaphore granted again.
    pub longest_outage: Micros,
}

impl Evidence {
    pub const SERVED: &str = "served";

    pub(crate) fn gather(history: &History) -> Self {
        let grants = &history.grants;
        let outages = history
            .resumptions()
            .into_iter()
            .filter_map(|(episode, _, resumed)| Some(resumed? - episode.began));
        let mut evidence = Self {
            grants: grants.len(),
            refreshes: grants.iter().map(|grant| grant.refreshed.len()).sum(),
            errors: history.errors.clone(),
            longest_outage: outages.max().unwrap_or(0),
            ..Self::default()
        };
        for episode in &history.episodes {
            *evidence.faults.entry(episode.fault).or_default() += 1;
            evidence.promotions += usize::from(episode.promoted.is_some());
            evidence.orphans += usize::from(episode.left_an_orphan);
            evidence.lost_grants += grants.iter().filter(|grant| was_lost(grant, episode)).count();
            for delay in staleness(grants, episode) {
                evidence.stale_by.entry(episode.fault).or_default().push(delay);
            }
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
        writeln!(out, "error replies: {:?}", self.errors)?;
        writeln!(out, "acknowledged grants that replication lost: {}", self.lost_grants)?;
        writeln!(out, "faults that a forgotten lease outlived: {}", self.orphans)?;
        writeln!(out, "a woken primary's answers to buffered calls: {:?}", self.answers_on_waking)?;
        let stale: usize = self.stale_by.values().map(Vec::len).sum();
        writeln!(out, "grants and refreshes by a replaced primary: {stale}")?;
        for (fault, delays) in &self.stale_by {
            let (count, latest_ms) =
                (delays.len(), *delays.iter().max().unwrap_or(&0) as f64 / 1e3);
            writeln!(out, "  {fault:?}: {count}, up to {latest_ms:.1} ms after the promotion")?;
        }
        let outage_s = self.longest_outage as f64 / 1e6;
        write!(out, "longest time from a fault to the next grant: {outage_s:.1} s")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::Stamp;
    use crate::samples::grant;

    /// The evidence of a cut of port 1 from 100, a promotion at 200 and a healing at 300.
    fn evidence_of(grants: Vec<Grant>) -> Evidence {
        let episode = Episode {
            promoted: Some(200),
            healed: 300,
            ended: 400,
            surviving_tokens: [("s".into(), 5)].into(),
            ..Episode::begin(Fault::CutAndFreeze, 1, 100)
        };
        Evidence::gather(&History { episodes: vec![episode], grants, ..History::default() })
    }

    fn by_successor(token: i64) -> Grant {
        Grant { granted: Stamp { port: 2, at: 250 }, ..grant(token, 1, 250..260) }
    }

    #[test]
    fn only_the_old_primarys_grants_past_the_surviving_token_are_lost() {
        let (replicated, lost) = (grant(5, 1, 110..120), grant(6, 1, 130..140));
        let grants = vec![replicated, lost, by_successor(7), grant(8, 1, 500..510)];
        assert_eq!(evidence_of(grants).lost_grants, 1);
    }

    #[test]
    fn what_the_old_primary_vouches_for_after_the_promotion_is_stale() {
        let refreshed = vec![Stamp { port: 1, at: 190 }, Stamp { port: 1, at: 310 }];
        let early = Grant { refreshed, ..grant(1, 1, 150..350) };
        let grants = vec![early, by_successor(2), grant(3, 1, 320..330), grant(4, 1, 500..510)];
        assert_eq!(evidence_of(grants).stale_by[&Fault::CutAndFreeze], [110, 120]);
    }
}
