//! Grace periods: after a start, a promotion, an eviction and a step of the clock.

use redis_semaphore_core::journal::LastRun;
use redis_semaphore_core::leadership::Leadership;
use redis_semaphore_core::leadership::MARGIN_MS;
use redis_semaphore_core::{Name, Now, Reason, Ttl};

use crate::rig::{DOUBT, GRACE_MS, OPEN, Rig, pause};

fn promoted() -> Rig {
    let mut rig = Rig::new(false, false);
    rig.promote(false);
    rig
}

fn evict(rig: &mut Rig, name: &str) {
    rig.with(|leadership, now| leadership.key_evicted(&Name::new(0, name.as_bytes()), now));
}

#[test]
fn a_grace_period_lasts_its_full_length_to_the_microsecond() {
    let mut rig = promoted();
    assert_eq!(rig.pause(), pause(GRACE_MS, Reason::Promotion));
    rig.run(GRACE_MS - 100);
    let last_moment = Now { steady_us: GRACE_MS * 1000 - 1, ..rig.now() };
    assert_eq!(rig.leadership.longest_grace(last_moment), pause(1, Reason::Promotion));
    rig.run(100);
    assert_eq!(rig.pause(), None);
}

#[test]
fn a_running_period_keeps_its_end_whatever_is_set_meanwhile() {
    for grace_ms in [7_000, 100_000] {
        let mut rig = promoted();
        evict(&mut rig, "{c}");
        rig.run(4_000);
        rig.leadership.set_grace_ms(grace_ms);
        assert_eq!(rig.pause_of("{c}").unwrap().left_ms, GRACE_MS - 4_000);
        rig.becomes(OPEN, GRACE_MS - 4_000..=GRACE_MS - 4_000);
        assert_eq!(rig.with(Leadership::longest_pause), None);
    }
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
fn an_eviction_pauses_one_semaphore_and_the_longer_pause_wins() {
    let mut rig = promoted();
    rig.run(3000);
    evict(&mut rig, "hit");
    assert_eq!(rig.pause_of("hit"), pause(GRACE_MS, Reason::Eviction));
    assert_eq!(rig.pause_of("other"), pause(GRACE_MS - 3000, Reason::Promotion));
    rig.run(GRACE_MS - 3000);
    assert_eq!(rig.pause_of("other"), None);
    assert_eq!(rig.with(Leadership::longest_pause), pause(3000, Reason::Eviction));
}

#[test]
fn a_second_eviction_outlives_the_end_of_the_first() {
    let mut rig = Rig::primary(&[]);
    evict(&mut rig, "{b}");
    rig.run(6000);
    evict(&mut rig, "{b}");
    rig.becomes(OPEN, GRACE_MS..=GRACE_MS);
}

#[test]
fn a_flood_of_evictions_is_forgotten_over_several_ticks() {
    let mut rig = Rig::primary(&[]);
    (0..15_000).for_each(|number| evict(&mut rig, &number.to_string()));
    rig.run(GRACE_MS);
    assert_eq!(rig.with(Leadership::longest_pause), None);
    assert!(rig.plain_from("other").is_some(), "some are still remembered");
    rig.run(200);
    assert_eq!(rig.plain_from("other"), None);
}

#[test]
fn in_a_grace_period_only_a_semaphore_that_never_had_weights_counts_as_plain() {
    let mut rig = promoted();
    rig.leadership.saw_weights_or_slots(&Name::new(0, b"weighted"));
    assert_eq!(rig.plain_from("plain"), Some(rig.now().unix_us));
    assert_eq!(rig.plain_from("weighted"), None);
}

#[test]
fn an_ordinary_lease_leaves_a_margin_wherever_a_replica_may_be_promoted_unasked() {
    assert_eq!(Rig::primary(&["r1"]).leadership.ordinary_ms(), GRACE_MS);
    assert_eq!(Rig::under_sentinels(&["r1"]).leadership.ordinary_ms(), GRACE_MS - MARGIN_MS);
    assert_eq!(Rig::in_cluster(&[]).leadership.ordinary_ms(), GRACE_MS - MARGIN_MS);
}

#[test]
fn a_large_step_forward_starts_a_grace_period() {
    let mut rig = Rig::primary(&[]);
    rig.wall_clock_lead_ms += 3_600_000;
    assert_eq!(rig.pause(), pause(GRACE_MS, Reason::ClockStep));
    assert_eq!(rig.leadership.with_lag(rig.now()).lag_ms, 0);
    rig.becomes(OPEN, GRACE_MS..=GRACE_MS);
}

#[test]
fn a_small_step_forward_prolongs_leases_for_as_long_as_one_from_before_it_may_live() {
    let mut rig = Rig::primary(&[]);
    rig.wall_clock_lead_ms += 400;
    rig.stays(OPEN, GRACE_MS);
    assert!((400..=401).contains(&rig.leadership.with_lag(rig.now()).lag_ms));
    rig.run(1000);
    assert_eq!(rig.leadership.with_lag(rig.now()).lag_ms, 0);
}

#[test]
fn small_steps_add_up_to_a_large_one() {
    let mut rig = Rig::primary(&[]);
    rig.wall_clock_lead_ms += 600;
    rig.stays(OPEN, 5000);
    rig.wall_clock_lead_ms += 600;
    assert_eq!(rig.state(), Some(Reason::ClockStep));
}

#[test]
fn a_step_back_neither_starts_a_grace_period_nor_changes_one() {
    let mut rig = promoted();
    rig.run(5000);
    rig.wall_clock_lead_ms -= 3_600_000;
    assert_eq!(rig.pause(), pause(GRACE_MS - 5000, Reason::Promotion));
}

#[test]
fn an_operator_ends_every_grace_period_at_once() {
    let mut rig = promoted();
    evict(&mut rig, "{b}");
    assert!(rig.with(Leadership::end_grace));
    rig.stays(OPEN, 1000);
    assert!(!rig.with(Leadership::end_grace));
}

#[test]
fn a_grace_period_of_zero_turns_every_guard_off() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.leadership.set_grace_ms(0);
    rig.is_cut_off();
    rig.wall_clock_lead_ms += 3_600_000;
    evict(&mut rig, "{b}");
    rig.stalls(5000);
    rig.stays(OPEN, 10_000);
    assert_eq!(rig.long_write(), Some(0));
    assert!(!Ttl::Millis(3_600_000).exceeds(rig.leadership.ordinary_ms()));

    rig.leadership.set_grace_ms(GRACE_MS);
    assert_eq!(rig.state(), DOUBT);
}
