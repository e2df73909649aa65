//! Whole deployments in seeded schedules of one fault each. A failure names the seed that repeats it.
//!
//! `SCHEDULES=5000` runs that many for each fault, in place of the usual number, and `FAULT=Primary` only
//! the faults whose names contain that.

mod bus;
mod clients;
mod faults;
mod history;
mod replication;
mod sentinel;
mod server;
mod world;

use faults::Fault::{self, *};
use faults::Run;
use redis_semaphore_core::Guard;
use world::{Deployment, MS, SECOND, World};

const SCHEDULES_PER_FAULT: u64 = 50;
/// A search for two holders ends at the first that it finds.
const SCHEDULES_SEARCHED: u64 = 1_000;

/// The faults that must cost nothing, in any deployment.
const HARMLESS: [Fault; 6] =
    [SlowCommand, ReplicaDies, ReplicaFreezes, ReplicaLags, ReplicaIsCutOff, PlannedSwitch];
/// The faults that may pause grants, in any deployment.
const HARMFUL: [Fault; 7] = [
    PrimaryRestartsCleanly,
    PrimaryIsCutOff,
    PrimaryFreezes,
    PrimaryCrashes,
    PrimaryLosesItsFolder,
    PlannedSwitchInGrace,
    ClockSteps,
];

fn runs(
    deployment: Deployment,
    fault: Fault,
    ignored: Option<Guard>,
    count: u64,
) -> impl Iterator<Item = (u64, Run)> {
    (0..count).map(move |seed| {
        let mut run = Run::new(World::new(deployment, ignored, seed));
        run.play(fault);
        (seed, run)
    })
}

/// The promise that a run broke, if any.
fn broken_promise(run: &Run, fault: Fault) -> Option<&'static str> {
    let service = run.history.service;
    let is_harmless = HARMLESS.contains(&fault) || fault == VoterIsCutOff;
    // A long grant waits until a silent replica is out of sync, which may take a Sentinel's next hello.
    let longest_wait_us = match run.world.setup.deployment {
        Deployment::Sentinels => 2_700 * MS,
        _ => 2_200 * MS,
    };
    let promises = [
        (run.history.overlap.is_none(), "a mutex had two holders"),
        (run.world.now_us - service.open_at_us < SECOND, "grants did not resume"),
        (!is_harmless || service.failed_refreshes == 0, "a refresh failed"),
        (!is_harmless || service.longest_pause_us <= 2 * SECOND, "grants paused for over 2 s"),
        (!is_harmless || service.longest_wait_us <= longest_wait_us, "an answer was held too long"),
    ];
    promises.into_iter().find_map(|(is_kept, broken)| (!is_kept).then_some(broken))
}

fn check(deployment: Deployment, faults: &[&[Fault]]) {
    let mut failures = Vec::new();
    let count =
        std::env::var("SCHEDULES").map_or(SCHEDULES_PER_FAULT, |text| text.parse().unwrap());
    let only = std::env::var("FAULT").unwrap_or_default();
    for &fault in
        faults.iter().copied().flatten().filter(|fault| format!("{fault:?}").contains(&only))
    {
        let mut broken = runs(deployment, fault, None, count).filter_map(|(seed, run)| {
            let (promise, history) = (broken_promise(&run, fault)?, run.history);
            let facts = (history.overlap, history.service, run.world.setup);
            Some(format!("{fault:?}, seed {seed}: {promise}: {facts:?}"))
        });
        if let Some(first) = broken.next() {
            failures.push(format!("{first}, and {} more", broken.count()));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_primary_with_replicas_keeps_its_promises() {
    check(Deployment::Replicas, &[&HARMLESS, &HARMFUL]);
}

#[test]
fn sentinels_keep_the_promises() {
    let own = [VoterIsCutOff, ForcedFailover, PlannedSwitchIsOverruled];
    check(Deployment::Sentinels, &[&HARMLESS, &HARMFUL, &own]);
}

#[test]
fn a_cluster_keeps_the_promises() {
    let own = [VoterIsCutOff, ForcedFailover, SlotMovesInGrace];
    check(Deployment::Cluster, &[&HARMLESS, &HARMFUL, &own]);
}

fn assert_overlap_without(guard: Guard, deployment: Deployment, faults: &[Fault]) {
    for &fault in faults {
        let overlaps = runs(deployment, fault, Some(guard), SCHEDULES_SEARCHED)
            .any(|(_, run)| run.history.overlap.is_some());
        assert!(overlaps, "{fault:?} with {deployment:?} needs no {guard:?}");
    }
}

#[test]
fn without_the_primarys_lease_a_replaced_primary_makes_a_second_holder() {
    let faults = [PrimaryIsCutOff, PrimaryFreezes, PrimaryCrashes, ForcedFailover];
    assert_overlap_without(Guard::PrimaryLease, Deployment::Sentinels, &faults);
    assert_overlap_without(Guard::PrimaryLease, Deployment::Cluster, &[PrimaryIsCutOff]);
}

#[test]
fn without_confirmation_a_lost_long_lease_is_granted_again() {
    for deployment in [Deployment::Sentinels, Deployment::Cluster] {
        assert_overlap_without(Guard::Confirmation, deployment, &[PrimaryIsCutOff, ForcedFailover]);
    }
}

#[test]
fn without_the_grace_period_a_forgotten_lease_is_granted_again() {
    let faults = [PrimaryCrashes, PrimaryLosesItsFolder, PlannedSwitchInGrace, ClockSteps];
    assert_overlap_without(Guard::Grace, Deployment::Replicas, &faults);
    assert_overlap_without(Guard::Grace, Deployment::Sentinels, &[PrimaryIsCutOff, ForcedFailover]);
    assert_overlap_without(Guard::Grace, Deployment::Cluster, &[PrimaryIsCutOff, SlotMovesInGrace]);
}

#[test]
fn without_the_lag_a_small_step_of_the_clock_ends_a_lease_early() {
    assert_overlap_without(Guard::ClockLag, Deployment::Replicas, &[ClockSteps]);
}
