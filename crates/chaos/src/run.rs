//! A run deals its faults out to trials, each on a new deployment, and adds up what they found.

use std::fmt;
use std::mem;
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use itertools::Itertools;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::checker::Violation;
use crate::evidence::Evidence;
use crate::fault::{Fault, Topology};
use crate::history::Ttl;
use crate::settings::Settings;
use crate::shape::Shape;
use crate::trial::{Verdict, trial};

/// Keeps a history short enough to read, and a verdict from coming only at the end of a long run.
const MOST_FAULTS_IN_A_TRIAL: usize = 15;
const SHOWN_OF_EACH_KIND: usize = 4;

pub struct Report {
    pub topology: Topology,
    pub seed: u64,
    pub took: Duration,
    pub evidence: Evidence,
    pub violations: Vec<Violation>,
    /// For each trial with a violation: the folder with `history.json` and the servers' logs.
    pub kept: Vec<PathBuf>,
}

pub fn run(topology: Topology, settings: &Settings) -> Report {
    let (started, seed) = (Instant::now(), settings.seed);
    println!("{topology:?}: seed {seed}");
    let report = Mutex::new(Report {
        topology,
        seed,
        took: Duration::ZERO,
        evidence: Evidence::default(),
        violations: Vec::new(),
        kept: Vec::new(),
    });
    let trials = Mutex::new(plan(topology, settings).into_iter());
    let next = || trials.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..settings.at_once.get() {
            scope.spawn(|| {
                while let Some(Plan { shape, faults, seed }) = next() {
                    let verdict = trial(shape, settings, &faults, seed);
                    let found = Findings(&verdict.violations, verdict.kept.as_slice());
                    println!("{shape}: {faults:?}: {found}");
                    report.lock().unwrap().add(verdict, settings);
                }
            });
        }
    });
    Report { took: started.elapsed(), ..report.into_inner().unwrap() }
}

/// One trial.
#[derive(Debug, PartialEq)]
struct Plan {
    shape: Shape,
    faults: Vec<Fault>,
    seed: u64,
}

/// A fault that a trial's deployment doesn't allow is left for a later trial.
fn plan(topology: Topology, settings: &Settings) -> Vec<Plan> {
    let mut random = StdRng::seed_from_u64(settings.seed);
    let mut deck = Fault::all_for(topology);
    deck.retain(|fault| settings.only.is_empty() || settings.only.contains(fault));
    if settings.shards.is_some() {
        let pinned = Shape::draw(topology, settings, &mut random.clone());
        deck.retain(|&fault| pinned.allows(fault));
    }
    let mut left = Fault::deal(&deck, settings.faults.unwrap_or(deck.len()), &mut random);
    let length = left.len().div_ceil(settings.at_once.get()).clamp(1, MOST_FAULTS_IN_A_TRIAL);
    let mut plans = Vec::new();
    while !left.is_empty() {
        let seed = random.random();
        let shape = Shape::draw(topology, settings, &mut random);
        let faults: Vec<_> =
            left.extract_if(.., |fault| shape.allows(*fault)).take(length).collect();
        if !faults.is_empty() {
            plans.push(Plan { shape, faults, seed });
        }
    }
    plans
}

impl Report {
    fn add(&mut self, verdict: Verdict, settings: &Settings) {
        self.evidence.add(&verdict.history, Ttl::Ms(settings.ttl_ms()));
        self.violations.extend(verdict.violations);
        self.kept.extend(verdict.kept);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{:?}, seed {}, {} s", self.topology, self.seed, self.took.as_secs())?;
        write!(out, "{}\n{}", self.evidence, Findings(&self.violations, &self.kept))
    }
}

struct Findings<'a>(&'a [Violation], &'a [PathBuf]);

impl fmt::Display for Findings<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(violations, kept) = self;
        write!(out, "violations: {}", violations.len())?;
        let kinds = violations.iter().into_group_map_by(|violation| mem::discriminant(*violation));
        for violation in kinds.values().flat_map(|kind| kind.iter().take(SHOWN_OF_EACH_KIND)) {
            write!(out, "\n  {violation}")?;
        }
        kept.iter().try_for_each(|kept| write!(out, "\n  history and logs: {}", kept.display()))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn plans(topology: Topology, options: &str) -> Vec<Plan> {
        plan(topology, &Settings::parse_from(format!("chaos --seed 1 {options}").split(' ')))
    }

    #[test]
    fn the_seed_deals_every_fault_to_a_deployment_that_allows_it() {
        for (topology, shapes) in [(Topology::Sentinel, 54), (Topology::Cluster, 4)] {
            let dealt = plans(topology, "--faults 15000");
            assert_eq!(dealt, plans(topology, "--faults 15000"));
            assert_eq!(dealt.iter().map(|plan| plan.faults.len()).sum::<usize>(), 15_000);
            assert_eq!(dealt.iter().unique_by(|plan| plan.shape.to_string()).count(), shapes);
            assert!(dealt.iter().all(|plan| plan.faults.iter().all(|&it| plan.shape.allows(it))));
        }
    }

    #[test]
    fn options_pin_the_deployment() {
        let options = "--replicas 1 --sentinels 5 --quorum 4 --hello 300ms";
        let is_pinned = |plan: &Plan| plan.shape.to_string().ends_with(options);
        assert!(plans(Topology::Sentinel, options).iter().all(is_pinned));
        assert_eq!(plans(Topology::Cluster, "--shards 2 --only crash"), []);
    }
}
