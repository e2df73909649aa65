//! Grace periods: after a start, a promotion, an eviction and a step of the clock.

use redis_semaphore_core::authority::{LastRun, MARGIN_MS};
use redis_semaphore_core::{Authority, Name, Now, Reason, Ttl};

use crate::rig::{DOUBT, GRACE_MS, Node, OPEN, pause, position};

fn promoted() -> Node {
    let mut node = Node::new(false, false);
    node.with(|authority, now| authority.promoted(position("old", 0), now));
    node
}

fn evict(node: &mut Node, name: &str) {
    node.with(|authority, now| authority.key_evicted(&Name::new(0, name.as_bytes()), now));
}

#[test]
fn a_grace_period_lasts_its_full_length_to_the_microsecond() {
    let mut node = promoted();
    assert_eq!(node.pause(), pause(GRACE_MS, Reason::Promotion));
    node.run(GRACE_MS - 100);
    let last_moment = Now { steady_us: GRACE_MS * 1000 - 1, ..node.now() };
    assert_eq!(node.authority.longest_grace(last_moment), pause(1, Reason::Promotion));
    node.run(100);
    assert_eq!(node.pause(), None);
}

#[test]
fn a_longer_setting_prolongs_a_running_period_but_revives_no_ended_one() {
    let mut node = promoted();
    node.run(34_000);
    node.authority.set_grace_ms(40_000);
    node.becomes(OPEN, 6000..=6000);
    node.authority.set_grace_ms(100_000);
    node.stays(OPEN, 1000);
}

#[test]
fn only_a_clean_stop_or_a_first_start_that_no_other_machine_can_reach_needs_none() {
    for (last_run, if_local, if_reachable) in [
        (LastRun::Clean, None, None),
        (LastRun::Unknown, None, Some(Reason::UnknownStart)),
        (LastRun::Crashed, Some(Reason::Restart), Some(Reason::Restart)),
        (LastRun::SavedElsewhere, Some(Reason::DataNotLoaded), Some(Reason::DataNotLoaded)),
    ] {
        assert_eq!(last_run.reason_for_grace(false), if_local);
        assert_eq!(last_run.reason_for_grace(true), if_reachable);
    }
}

#[test]
fn the_period_of_a_restart_applies_in_full_until_loading_ends() {
    let mut node = Node::new(true, false);
    node.with(|authority, now| authority.started(Some(Reason::Restart), i64::MAX / 2, None, now));
    node.run(60_000);
    assert_eq!(node.pause(), pause(GRACE_MS, Reason::Restart));

    node.with(|authority, now| authority.started(Some(Reason::Restart), now.steady_us, None, now));
    node.becomes(OPEN, GRACE_MS..=GRACE_MS);
}

#[test]
fn an_eviction_pauses_one_semaphore_and_the_longer_pause_wins() {
    let mut node = promoted();
    node.run(3000);
    evict(&mut node, "hit");
    assert_eq!(node.terms("hit").pause, pause(GRACE_MS, Reason::Eviction));
    assert_eq!(node.terms("other").pause, pause(GRACE_MS - 3000, Reason::Promotion));
    node.run(GRACE_MS - 3000);
    assert_eq!(node.terms("other").pause, None);
    assert_eq!(node.with(Authority::longest_pause), pause(3000, Reason::Eviction));
}

#[test]
fn a_second_eviction_outlives_the_end_of_the_first() {
    let mut node = Node::primary(&[]);
    evict(&mut node, "{b}");
    node.run(6000);
    evict(&mut node, "{b}");
    node.becomes(OPEN, GRACE_MS..=GRACE_MS);
}

#[test]
fn a_flood_of_evictions_is_forgotten_over_several_ticks() {
    let mut node = Node::primary(&[]);
    (0..15_000).for_each(|number| evict(&mut node, &number.to_string()));
    node.run(GRACE_MS);
    assert_eq!(node.with(Authority::longest_pause), None);
    assert!(node.terms("other").plain_from.is_some(), "some are still remembered");
    node.run(200);
    assert_eq!(node.terms("other").plain_from, None);
}

#[test]
fn in_a_grace_period_only_a_semaphore_that_never_had_weights_counts_as_plain() {
    let mut node = promoted();
    node.authority.saw_weights_or_slots(&Name::new(0, b"weighted"));
    assert_eq!(node.terms("plain").plain_from, Some(node.now().unix_us));
    assert_eq!(node.terms("weighted").plain_from, None);
}

#[test]
fn an_ordinary_lease_leaves_a_margin_wherever_a_replica_may_be_promoted_unasked() {
    assert_eq!(Node::primary(&["r1"]).authority.ordinary_ms(), GRACE_MS);
    assert_eq!(Node::under_sentinels(&["r1"]).authority.ordinary_ms(), GRACE_MS - MARGIN_MS);
    assert_eq!(Node::in_cluster(&[]).authority.ordinary_ms(), GRACE_MS - MARGIN_MS);
}

#[test]
fn a_large_step_forward_starts_a_grace_period() {
    let mut node = Node::primary(&[]);
    node.wall_clock_lead_ms += 3_600_000;
    assert_eq!(node.pause(), pause(GRACE_MS, Reason::ClockStep));
    assert_eq!(node.authority.with_lag(node.now()).lag_ms, 0);
    node.becomes(OPEN, GRACE_MS..=GRACE_MS);
}

#[test]
fn a_small_step_forward_prolongs_leases_for_as_long_as_one_from_before_it_may_live() {
    let mut node = Node::primary(&[]);
    node.wall_clock_lead_ms += 400;
    node.stays(OPEN, GRACE_MS);
    assert!((400..=401).contains(&node.authority.with_lag(node.now()).lag_ms));
    node.run(1000);
    assert_eq!(node.authority.with_lag(node.now()).lag_ms, 0);
}

#[test]
fn small_steps_add_up_to_a_large_one() {
    let mut node = Node::primary(&[]);
    node.wall_clock_lead_ms += 600;
    node.stays(OPEN, 5000);
    node.wall_clock_lead_ms += 600;
    assert_eq!(node.state(), Some(Reason::ClockStep));
}

#[test]
fn a_step_back_neither_starts_a_grace_period_nor_changes_one() {
    let mut node = promoted();
    node.run(5000);
    node.wall_clock_lead_ms -= 3_600_000;
    assert_eq!(node.pause(), pause(GRACE_MS - 5000, Reason::Promotion));
}

#[test]
fn an_operator_ends_every_grace_period_at_once() {
    let mut node = promoted();
    evict(&mut node, "{b}");
    assert!(node.with(Authority::end_grace));
    node.stays(OPEN, 1000);
    assert!(!node.with(Authority::end_grace));
}

#[test]
fn a_grace_period_of_zero_turns_every_guard_off() {
    let mut node = Node::under_sentinels(&["r1"]);
    node.authority.set_grace_ms(0);
    node.is_cut_off();
    node.wall_clock_lead_ms += 3_600_000;
    evict(&mut node, "{b}");
    node.stalls(5000);
    node.stays(OPEN, 10_000);
    assert_eq!(node.long_write(), Some(0));
    assert!(!Ttl::Millis(3_600_000).exceeds(node.authority.ordinary_ms()));

    node.authority.set_grace_ms(GRACE_MS);
    assert_eq!(node.state(), DOUBT);
}
