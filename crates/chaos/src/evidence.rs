//! Figures that show what a run put the servers through. Without them, finding no violation would
//! mean little.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;

use crate::checker::undue_costs;
use crate::fault::Fault;
use crate::history::{Episode, Grant, History, Micros, Ttl};

#[derive(Debug, Default)]
pub struct Evidence {
    pub faults: BTreeMap<Fault, Effects>,
    pub grants: usize,
    /// Those that were longer than the default TTL.
    pub long_grants: usize,
    pub group_grants: usize,
    /// Calls that were granted several semaphores.
    pub multi_acquire_grants: usize,
    pub resizes: usize,
    pub refreshes: usize,
    /// Grants of its target that a client received and, because of a cut, no replica did.
    pub lost_grants: usize,
    pub errors: BTreeMap<String, usize>,
    pub tallies: BTreeMap<String, usize>,
}

/// What the faults of one kind did.
#[derive(Debug, Default)]
pub struct Effects {
    pub count: usize,
    pub promotions: usize,
    /// How many cost more than they should while the machine stalled. Their pauses are left out.
    pub excused: usize,
    pub longest_pause: Micros,
    /// How long after a promotion was seen the old primary still granted or refreshed.
    pub stalest: Option<Micros>,
    /// Where every lease is confirmed: how long after each promotion the successor granted.
    pub resumed_after: Vec<Micros>,
}

impl Evidence {
    pub(crate) fn add(&mut self, history: &History, default_ttl: Ttl) {
        let grants = &history.grants;
        self.grants += grants.len();
        self.long_grants += grants.iter().filter(|grant| grant.ttl > default_ttl).count();
        self.group_grants += grants.iter().filter(|grant| grant.group.is_some()).count();
        self.multi_acquire_grants += grants.iter().duplicates_by(|grant| &grant.owner).count();
        self.resizes += grants.iter().map(|grant| grant.resized.len()).sum::<usize>();
        self.refreshes += grants.iter().map(|grant| grant.refreshed.len()).sum::<usize>();
        add_counts(&mut self.errors, &history.errors);
        add_counts(&mut self.tallies, &history.tallies);
        for episode in &history.episodes {
            self.lost_grants += grants.iter().filter(|grant| was_lost(grant, episode)).count();
            if let Some(variant) = episode.variant {
                *self.tallies.entry(format!("{:?}, {variant}", episode.fault)).or_default() += 1;
            }
            let effects = self.faults.entry(episode.fault).or_default();
            let is_excused = history.is_disturbed(episode) && !undue_costs(episode).is_empty();
            effects.count += 1;
            effects.promotions += usize::from(episode.promoted.is_some());
            effects.excused += usize::from(is_excused);
            effects.stalest = effects.stalest.max(staleness(grants, episode));
            if !is_excused {
                effects.resumed_after.extend(episode.resumed_after);
                effects.longest_pause = effects.longest_pause.max(episode.longest_pause());
            }
        }
    }
}

fn add_counts(totals: &mut BTreeMap<String, usize>, counts: &BTreeMap<String, usize>) {
    counts.iter().for_each(|(name, count)| *totals.entry(name.clone()).or_default() += count);
}

fn was_lost(grant: &Grant, episode: &Episode) -> bool {
    grant.port == episode.primary
        && grant.semaphore.name == episode.target
        && (episode.began..episode.healed).contains(&grant.not_before)
        && episode.surviving_token.is_some_and(|last| grant.token > last)
}

fn staleness(grants: &[Grant], episode: &Episode) -> Option<Micros> {
    let promoted = episode.promoted?;
    let stamps = grants.iter().flat_map(|grant| {
        let refreshes = grant.refreshed.iter().map(|stamp| (stamp.port, stamp.at));
        refreshes.chain([(grant.port, grant.not_before)])
    });
    stamps
        .filter(|(port, at)| *port == episode.primary && (promoted..episode.ended).contains(at))
        .map(|(_, at)| at - promoted)
        .max()
}

impl fmt::Display for Evidence {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = |time: Micros| format!("{:.2} s", time as f64 / 1e6);
        for (fault, effects) in &self.faults {
            let Effects { count, promotions, excused, .. } = effects;
            let pause = seconds(effects.longest_pause);
            write!(out, "{fault:?}: {count}, {promotions} promotions, longest pause {pause}")?;
            if let Some(stalest) = effects.stalest {
                write!(out, ", the old primary served {} on", seconds(stalest))?;
            }
            let resumed = effects.resumed_after.iter().copied().sorted().collect_vec();
            if let Some(&longest) = resumed.last() {
                let (median, longest) = (seconds(resumed[resumed.len() / 2]), seconds(longest));
                write!(out, ", the successor granted after {median} (median), {longest} at most")?;
            }
            if *excused > 0 {
                write!(out, ", {excused} excused by a stall of the machine")?;
            }
            writeln!(out)?;
        }
        let faults: usize = self.faults.values().map(|effects| effects.count).sum();
        writeln!(out, "faults: {faults}")?;
        let Self { grants, long_grants, group_grants, multi_acquire_grants, .. } = self;
        writeln!(out, "grants: {grants}, of which {long_grants} long, {group_grants} in a group")?;
        writeln!(out, "calls that were granted several semaphores: {multi_acquire_grants}")?;
        writeln!(out, "refreshes: {}, resizes: {}", self.refreshes, self.resizes)?;
        writeln!(out, "answered grants that a cut lost: {}", self.lost_grants)?;
        writeln!(out, "error replies: {:?}", self.errors)?;
        write!(out, "also: {:?}", self.tallies)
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
            surviving_token: Some(5),
            ..Episode::begin(Fault::CutAndFreeze, "s", 1, 100)
        };
        let history = History { episodes: vec![episode], grants, ..History::default() };
        let mut evidence = Evidence::default();
        evidence.add(&history, Ttl::Ms(3000));
        evidence
    }

    fn by_successor(token: i64) -> Grant {
        Grant { port: 2, ..grant(token, 1, 350..360) }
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
        let grants = vec![early, by_successor(2), grant(4, 1, 500..510)];
        assert_eq!(evidence_of(grants).faults[&Fault::CutAndFreeze].stalest, Some(110));
    }
}
