//! Whole deployments in seeded schedules of one fault each. A failure names the seed that repeats it.
//!
//! `SCHEDULES=5000` runs that many for each fault, in place of the usual number, and `FAULT=Primary` only
//! the faults whose names contain that. `SEED=7` runs only that schedule, and prints the servers' logs.

mod bus;
mod clients;
mod faults;
mod history;
mod replication;
mod run;
mod sentinel;
mod server;
mod setup;
mod world;

use faults::Fault::{self, *};
use redis_semaphore_core::Guard;
use run::Run;
use setup::{Confirm, Deployment, Oddity};
use strum::VariantArray;
use world::{MS, World};

const SCHEDULES_PER_FAULT: u64 = 60;
/// A search for two holders ends at the first that it finds.
const SCHEDULES_SEARCHED: u64 = 2_000;

/// Each with its seed, and whether the deployment settled again.
fn runs(
    deployment: Deployment,
    fault: Fault,
    ignored: Option<Guard>,
    count: u64,
) -> impl Iterator<Item = (u64, Run, bool)> {
    let only = std::env::var("SEED").ok().map(|text| text.parse().unwrap());
    only.map_or(0..count, |seed| seed..seed + 1).filter_map(move |seed| {
        let mut world = World::new(deployment, ignored, seed);
        world.is_traced = only.is_some();
        let mut run = fault.can_strike(&world.setup).then(|| Run::new(world))?;
        let has_settled = run.play(fault);
        Some((seed, run, has_settled))
    })
}

/// Whether the primary must go on serving: nobody replaced it, and all along either a majority of its
/// voters backed it or all its replicas followed it.
fn must_keep_serving(run: &Run, fault: Fault) -> bool {
    let setup = run.world.setup;
    let has_sentinels = setup.deployment == Deployment::Sentinels;
    // Hellos that come faster than a timer's jitter can't be told from a burst, and prove nothing.
    let voters_prove = !has_sentinels || setup.hello_period_us >= 500 * MS;
    let has_a_voter_to_spare = setup.other_voters > if has_sentinels { 2 } else { 1 };
    let all_follow = setup.replicas > 0 && setup.oddity != Oddity::FirstSync;
    let was_replaced = run.world.promotions > usize::from(fault == PlannedSwitch);
    !was_replaced
        && voters_prove
        && match fault {
            SlowCommand | SlowCommandsBesideADeadReplica | IdleCommands => true,
            ReplicaDies | ReplicaFreezes | ReplicaLags | ReplicaIsCutOff => true,
            // Behind NAT, the new primary can't tell that Sentinel's own failover has chosen it.
            PlannedSwitch => setup.oddity != Oddity::Nat,
            // A cluster node that is in a minority stops by itself.
            VoterIsCutOff => has_a_voter_to_spare || has_sentinels && all_follow,
            SentinelIsInACrashLoop => has_a_voter_to_spare,
            AllSentinelsAreReplaced => all_follow && setup.oddity != Oddity::Nat,
            _ => false,
        }
}

/// Whether the server that took over must have had no grace period.
fn must_resume_at_once(run: &Run, fault: Fault) -> bool {
    let setup = run.world.setup;
    let is_lone = setup.deployment == Deployment::Replicas && setup.replicas == 0;
    let is_plain = matches!(setup.oddity, Oddity::None | Oddity::OneAddress);
    // An outage that ends amid the failover may leave the voters, or the replica, in doubt.
    let was_replaced = run.world.promotions == 1 && run.was_replaced_in_its_outage;
    setup.confirm == Confirm::All
        && match fault {
            PrimaryCrashes => is_lone || is_plain && was_replaced,
            PrimaryIsCutOff | PrimaryFreezes => is_plain && was_replaced,
            _ => false,
        }
}

/// The promise that a run broke, if any.
fn broken_promise(run: &Run, fault: Fault, has_settled: bool) -> Option<&'static str> {
    let (service, setup) = (run.history.service, run.world.setup);
    let must_serve = must_keep_serving(run, fault);
    let loses_a_replica =
        must_serve && setup.long_share == 1.0 && [ReplicaDies, ReplicaFreezes].contains(&fault);
    let is_switch =
        [PlannedSwitch, PlannedSwitchInGrace, PlannedSwitchIsOverruled].contains(&fault);
    let needs_an_operator = [
        // After `FAILOVER`, Sentinel may demote the new primary before it has seen that the old one is none.
        run.primaries().is_empty(),
        // Behind NAT without `replica-announce-ip`, that primary can't tell that Sentinel has chosen it.
        is_switch && setup.oddity == Oddity::Nat,
        setup.deployment == Deployment::Sentinels && setup.hello_period_us < 500 * MS,
    ];
    // Where every lease is confirmed, a refresh shares the wait for a silent replica, and may have to be repeated.
    let refreshes_wait = setup.confirm != Confirm::Long;
    let resumed_at_once = service.resumed_after_us.is_some_and(|after_us| after_us <= 2_000 * MS);
    let promises = [
        (run.history.overlap.is_none(), "a mutex had two holders"),
        (has_settled || needs_an_operator.contains(&true), "grants did not resume"),
        (!must_serve || refreshes_wait || service.failed_refreshes == 0, "a refresh failed"),
        (!must_resume_at_once(run, fault) || resumed_at_once, "the successor had a grace period"),
        // After a slow command, a primary that rests on its Sentinels needs their next hello.
        (!must_serve || service.longest_pause_us <= 2_300 * MS, "grants paused for over 2.3 s"),
        (!loses_a_replica || service.longest_wait_us <= 4_500 * MS, "long leases waited too long"),
    ];
    promises.into_iter().find_map(|(is_kept, broken)| (!is_kept).then_some(broken))
}

fn check(deployment: Deployment, faults: &[Fault]) {
    let mut failures = Vec::new();
    let count =
        std::env::var("SCHEDULES").map_or(SCHEDULES_PER_FAULT, |text| text.parse().unwrap());
    let only = std::env::var("FAULT").unwrap_or_default();
    for &fault in faults.iter().filter(|fault| format!("{fault:?}").contains(&only)) {
        let mut broken = std::collections::BTreeMap::new();
        for (seed, run, has_settled) in runs(deployment, fault, None, count) {
            if let Some(promise) = broken_promise(&run, fault, has_settled) {
                let facts = (run.history.overlap, run.history.service, run.world.setup);
                broken.entry(promise).or_insert((format!("{facts:?}"), Vec::new())).1.push(seed);
            }
        }
        for (promise, (facts, seeds)) in broken {
            failures
                .push(format!("{fault:?}: {promise}, with seeds {seeds:?}. The first: {facts}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_primary_with_replicas_keeps_its_promises() {
    check(Deployment::Replicas, Fault::VARIANTS);
}

#[test]
fn sentinels_keep_the_promises_beside_a_healthy_primary() {
    check(Deployment::Sentinels, &Fault::VARIANTS[..PrimaryIsCutOff as usize]);
}

#[test]
fn sentinels_keep_the_promises_when_the_primary_fails() {
    check(Deployment::Sentinels, &Fault::VARIANTS[PrimaryIsCutOff as usize..]);
}

#[test]
fn a_cluster_keeps_the_promises() {
    check(Deployment::Cluster, Fault::VARIANTS);
}

fn assert_overlap_without(guard: Guard, deployment: Deployment, faults: &[Fault]) {
    for &fault in faults {
        let overlaps = runs(deployment, fault, Some(guard), SCHEDULES_SEARCHED)
            .any(|(_, run, _)| run.history.overlap.is_some());
        assert!(overlaps, "{fault:?} with {deployment:?} needs no {guard:?}");
    }
}

#[test]
fn without_the_primarys_lease_a_replaced_primary_makes_a_second_holder() {
    let faults =
        [PrimaryIsCutOff, OnlyTheVotersAreCutOff, PrimaryFreezes, PrimaryCrashes, ForcedFailover];
    assert_overlap_without(Guard::PrimaryLease, Deployment::Sentinels, &faults);
    // A cluster's own timeout stops a primary in time for an election, but not for a takeover.
    assert_overlap_without(Guard::PrimaryLease, Deployment::Cluster, &[TakeoverInAPartition]);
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
    assert_overlap_without(
        Guard::Grace,
        Deployment::Sentinels,
        &[PrimaryIsCutOff, ForcedFailover, FailBack],
    );
    assert_overlap_without(Guard::Grace, Deployment::Cluster, &[PrimaryIsCutOff, SlotMovesInGrace]);
}

#[test]
fn without_the_lag_a_small_step_of_the_clock_ends_a_lease_early() {
    assert_overlap_without(Guard::ClockLag, Deployment::Replicas, &[ClockSteps]);
}
