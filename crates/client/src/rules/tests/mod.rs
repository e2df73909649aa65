//! The rules against the core's real `Node`, over a simulated network. `SEEDS=1000` runs more schedules.

mod network;
mod workload;

use std::collections::BTreeMap;
use std::env;
use std::sync::Arc;
use std::time::Duration;

use redis_semaphore_core::Guard;

use self::network::{HostState, Network};
use self::workload::{Run, Weather};
use super::{Answer, ClaimId, Ticket};
use crate::error::{Error, Loss, Result};
use crate::options::{AcquireOptions, Kind, Part};
use crate::resp::{Reply, command};
use crate::status::Status;

fn seeds() -> std::ops::Range<u64> {
    0..env::var("SEEDS").map_or(15, |count| count.parse().unwrap())
}

/// Also checks that the schedules were worth running: each of these happened in them.
fn holds_in(weather: Weather, happenings: &[&str]) {
    let mut tally = BTreeMap::<_, u64>::new();
    for seed in seeds() {
        let mut run = Run::new(seed, weather, None);
        assert_eq!(run.run(), Ok(()), "seed {seed}");
        run.tally.iter().for_each(|(what, count)| *tally.entry(*what).or_default() += count);
    }
    assert!(happenings.iter().all(|what| tally.contains_key(what)), "{tally:?}");
}

#[test]
fn reordering_and_cancellations_leak_nothing_and_fail_nobody() {
    holds_in(Weather::Calm, &["used", "refused", "cancelled"]);
}

#[test]
fn lost_replies_cost_no_lease_and_leak_none() {
    holds_in(Weather::Resets, &["used", "refused", "cancelled"]);
}

#[test]
fn stalled_and_silent_links_keep_the_limits_and_the_deadlines() {
    holds_in(Weather::Silences, &["used", "failed", "lost"]);
}

#[test]
fn so_do_crashes_and_failovers() {
    holds_in(Weather::Failovers, &["used", "failed", "lost"]);
}

#[test]
fn the_check_finds_a_second_holder_if_the_server_skips_its_grace_period() {
    let finds_one = |seed| {
        Run::new(seed, Weather::Failovers, Some(Guard::Grace))
            .run()
            .is_err_and(|it| it.contains("held"))
    };
    assert!((0..200).any(finds_one));
}

const fn ms(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

fn lock() -> Part {
    Part { name: "lock".into(), limit: Some(1), ttl: Some(ms(6000)), ..Part::default() }
}

fn start(network: &mut Network, part: Part, timeout: Option<Duration>) -> ClaimId {
    let options = Arc::new(AcquireOptions { parts: vec![part], ..AcquireOptions::default() });
    let owner = rand::Rng::random::<u64>(&mut network.random).to_string();
    network.tell(0, |rules| rules.acquire(options, owner.as_bytes().into(), timeout))
}

/// The answer, and how long it took.
fn answer(network: &mut Network, ticket: Ticket) -> (Result<Answer>, Duration) {
    let began = network.now;
    loop {
        if let Some(answer) = network.answers.remove(&(0, ticket)) {
            return (answer, network.now - began);
        }
        assert!(network.now - began < ms(60_000), "no answer came");
        network.step(began + ms(60_000));
    }
}

fn holding() -> (Network, ClaimId) {
    let mut network = Network::new(1, 1, None);
    let claim = start(&mut network, lock(), None);
    answer(&mut network, claim).0.unwrap();
    network.tell(0, |rules| rules.take_grant(claim)).unwrap().unwrap();
    (network, claim)
}

#[test]
fn a_try_fails_at_once_on_a_refused_connection_and_after_a_second_of_silence() {
    for (state, bounds) in
        [(HostState::Down, ms(0)..ms(50)), (HostState::Frozen, ms(1000)..ms(1010))]
    {
        let (mut network, _) = holding();
        network.set_primary(state);
        network.run_for(ms(10));
        let claim = start(&mut network, lock(), Some(Duration::ZERO));
        let (outcome, took) = answer(&mut network, claim);
        assert!(
            matches!(outcome, Err(Error::Unreachable { .. })) && bounds.contains(&took),
            "{outcome:?} {took:?}"
        );
    }
}

#[test]
fn a_release_in_an_outage_returns_after_a_second_and_is_made_on_the_new_primary() {
    for state in [HostState::Down, HostState::Frozen] {
        let (mut network, claim) = holding();
        network.replicate();
        network.fail_over(state, ms(2000));
        let release = network.tell(0, |rules| rules.release(claim, Duration::ZERO));
        let (outcome, took) = answer(&mut network, release);
        assert!(outcome.is_ok() && (ms(1000)..ms(1600)).contains(&took), "{outcome:?} {took:?}");
        let holders = |it: &mut Network| {
            Reply(&it.call(command!["SEM.STATUS", "lock"])).read::<Status>().unwrap().holders
        };
        assert_eq!(holders(&mut network), 1);
        network.run_for(ms(3500));
        assert_eq!(holders(&mut network), 0);
    }
}

#[test]
fn a_holder_is_told_of_a_silent_server_at_nine_tenths_of_the_ttl() {
    let (mut network, claim) = holding();
    network.set_primary(HostState::Frozen);
    network.run_for(ms(5380));
    assert_eq!(network.clients[0].claims[&claim].loss, None);
    network.run_for(ms(20));
    assert_eq!(network.clients[0].claims[&claim].loss, Some(Loss::Deadline));
}

fn five_a_second() -> Part {
    Part {
        name: "rate".into(),
        kind: Kind::Rate,
        limit: Some(5),
        ttl: Some(ms(1000)),
        ..Part::default()
    }
}

#[test]
fn after_a_stall_no_second_has_more_starts_than_the_rate_allows() {
    let mut network = Network::new(1, 1, None);
    let mut waiting = Vec::from_iter((0..20).map(|_| start(&mut network, five_a_second(), None)));
    network.run_for(ms(3500));
    let mut starts = Vec::new();
    while !waiting.is_empty() {
        waiting.retain(|&claim| {
            let begins = network.answers.remove(&(0, claim)).is_some()
                && network.tell(0, |it| it.take_grant(claim)).is_some();
            starts.extend(begins.then_some(network.now));
            !begins
        });
        network.step(network.now + ms(1000));
    }
    assert!(starts.windows(6).all(|six| six[5] - six[0] > ms(990)), "{starts:?}");
    assert!(starts[19] - starts[0] < ms(3200), "the grants that were given back hold nobody up");
}

#[test]
fn an_application_that_is_always_slow_to_look_gets_its_turn() {
    let mut network = Network::new(1, 1, None);
    let claim = start(&mut network, five_a_second(), Some(ms(10)));
    let looks = (1..20).find(|_| {
        answer(&mut network, claim).0.unwrap();
        network.run_for(ms(300));
        network.tell(0, |rules| rules.take_grant(claim)).is_some()
    });
    assert_eq!(looks, Some(4));
    assert_eq!(
        Reply(&network.call(command!["SEM.STATUS", "rate"])).read::<Status>().unwrap().used,
        1
    );
}
