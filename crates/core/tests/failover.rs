//! When a server must grant nothing: grace periods, and a stalled primary's doubt.

use redis_semaphore_core::{Grace, Now, Pause, Reason, Vigil};

const GRACE_MS: i64 = 1000;
const TICK_MS: i64 = 100;

fn at(ms: i64) -> Now {
    Now { unix_us: 1_800_000_000_000_000 + ms * 1000, steady_us: ms * 1000 }
}

fn stepped(now: Now, by_ms: i64) -> Now {
    Now { unix_us: now.unix_us + by_ms * 1000, ..now }
}

fn pause(left_ms: i64, reason: Reason) -> Option<Pause> {
    Some(Pause { left_ms, reason })
}

fn promoted_at(ms: i64) -> Grace {
    let mut grace = Grace::default();
    grace.begin(Reason::Promotion, at(ms).steady_us);
    grace
}

#[test]
fn a_grace_period_lasts_its_full_length_to_the_microsecond() {
    let grace = promoted_at(50);
    let just_before = Now { steady_us: at(1050).steady_us - 1, ..at(1050) };
    assert_eq!(grace.for_semaphore(7, GRACE_MS, at(50)), pause(1000, Reason::Promotion));
    assert_eq!(grace.for_semaphore(7, GRACE_MS, just_before), pause(1, Reason::Promotion));
    assert_eq!(grace.for_semaphore(7, GRACE_MS, at(1050)), None);
    assert_eq!(grace.for_semaphore(7, 0, at(50)), None);
}

#[test]
fn a_grace_period_ignores_the_wall_clock() {
    for by_ms in [-3_600_000, 3_600_000] {
        let now = stepped(at(400), by_ms);
        assert_eq!(promoted_at(0).for_server(GRACE_MS, now), pause(600, Reason::Promotion));
    }
}

#[test]
fn a_grace_period_that_has_yet_to_begin_applies_in_full() {
    let mut grace = promoted_at(60_000);
    assert!(!grace.forget_ended(GRACE_MS, at(5000)));
    assert_eq!(grace.for_server(GRACE_MS, at(5000)), pause(1000, Reason::Promotion));
}

#[test]
fn a_longer_setting_prolongs_a_running_period_but_revives_no_ended_one() {
    let mut grace = promoted_at(0);
    assert!(!grace.forget_ended(GRACE_MS, at(999)));
    assert_eq!(grace.for_server(5000, at(999)), pause(4001, Reason::Promotion));
    assert!(grace.forget_ended(GRACE_MS, at(1000)));
    assert!(!grace.forget_ended(GRACE_MS, at(1001)));
    assert_eq!(grace.for_server(5000, at(1001)), None);
}

#[test]
fn an_eviction_pauses_one_semaphore_and_the_longer_pause_wins() {
    let mut grace = promoted_at(0);
    grace.begin_for(7, at(300));
    assert_eq!(grace.for_semaphore(7, GRACE_MS, at(500)), pause(800, Reason::Eviction));
    assert_eq!(grace.for_semaphore(8, GRACE_MS, at(500)), pause(500, Reason::Promotion));
    assert_eq!(grace.for_semaphore(8, GRACE_MS, at(1000)), None);
    assert_eq!(grace.longest(GRACE_MS, at(1000)), pause(300, Reason::Eviction));
}

#[test]
fn a_second_eviction_outlives_the_end_of_the_first() {
    let mut grace = Grace::default();
    grace.begin_for(7, at(0));
    grace.begin_for(7, at(600));
    grace.forget_ended(GRACE_MS, at(1000));
    assert_eq!(grace.for_semaphore(7, GRACE_MS, at(1000)), pause(600, Reason::Eviction));
    grace.forget_ended(GRACE_MS, at(1600));
    assert!(grace.is_idle());
}

#[test]
fn a_flood_of_evictions_is_forgotten_over_several_ticks() {
    let mut grace = Grace::default();
    (0..15_000).for_each(|digest| grace.begin_for(digest, at(0)));
    grace.forget_ended(GRACE_MS, at(1000));
    assert!(!grace.is_idle());
    assert_eq!(grace.longest(GRACE_MS, at(1000)), None);
    grace.forget_ended(GRACE_MS, at(1100));
    assert!(grace.is_idle());
}

/// A primary whose housekeeping last ran at time 0.
fn primary_with(replicas: usize) -> Vigil {
    let mut vigil = Vigil::default();
    vigil.set_replicas(replicas, at(0));
    vigil.tick(at(0), TICK_MS, GRACE_MS);
    vigil
}

/// One that woke at 2000, and asked its replicas at offset 500.
fn stalled_with(replicas: usize) -> Vigil {
    let mut vigil = primary_with(replicas);
    vigil.observe(at(2000));
    assert!(vigil.hear(500, &[]));
    vigil
}

fn run(vigil: &mut Vigil, from_ms: i64, to_ms: i64) {
    for ms in (from_ms..=to_ms).step_by(TICK_MS as usize) {
        vigil.tick(at(ms), TICK_MS, GRACE_MS);
    }
}

fn doubts_at(vigil: &mut Vigil, now: Now) -> bool {
    vigil.observe(now);
    vigil.pause(GRACE_MS, now).is_some()
}

#[test]
fn housekeeping_that_is_over_half_a_second_late_is_a_stall() {
    assert!(!doubts_at(&mut primary_with(1), at(600)));
    assert!(doubts_at(&mut primary_with(1), at(601)));

    let mut slow_ticks = primary_with(1);
    slow_ticks.tick(at(100), 1000, GRACE_MS);
    assert!(!doubts_at(&mut slow_ticks, at(1600)));
}

#[test]
fn a_stall_may_show_on_the_wall_clock_alone_but_a_step_back_is_none() {
    assert!(doubts_at(&mut primary_with(1), stepped(at(10), 5000)));
    assert!(!doubts_at(&mut primary_with(1), stepped(at(10), -5000)));
}

#[test]
fn without_replicas_nobody_could_have_taken_over() {
    let mut vigil = primary_with(0);
    assert!(!doubts_at(&mut vigil, at(60_000)));
    vigil.set_replicas(1, at(70_000));
    assert!(!doubts_at(&mut vigil, at(70_001)));
}

#[test]
fn the_doubt_ends_when_every_replica_acknowledges_something_sent_after_the_stall() {
    let mut vigil = stalled_with(2);
    for too_little in [&[500, 500][..], &[537, 500], &[537]] {
        assert!(!vigil.hear(537, too_little));
        assert!(doubts_at(&mut vigil, at(2000)), "{too_little:?}");
    }
    vigil.hear(574, &[537, 574]);
    assert!(!doubts_at(&mut vigil, at(2000)));
}

#[test]
fn a_replica_that_left_during_the_stall_still_has_to_answer() {
    let mut vigil = primary_with(2);
    vigil.set_replicas(1, at(2000));
    vigil.hear(500, &[500]);
    vigil.hear(537, &[537]);
    assert!(doubts_at(&mut vigil, at(2000)));
}

#[test]
fn a_second_stall_voids_the_answers_to_the_first() {
    let mut vigil = stalled_with(1);
    vigil.observe(at(4000));
    assert!(vigil.hear(537, &[537]));
    assert!(doubts_at(&mut vigil, at(4000)));
}

#[test]
fn a_replica_that_leaves_soon_after_a_stall_may_have_been_promoted() {
    for (leaves_at, doubts) in [(11_900, true), (12_000, false)] {
        let mut vigil = stalled_with(1);
        vigil.hear(537, &[537]);
        run(&mut vigil, 2000, leaves_at);
        vigil.set_replicas(0, at(leaves_at));
        assert_eq!(doubts_at(&mut vigil, at(leaves_at)), doubts);
    }
}

#[test]
fn without_an_answer_the_doubt_lasts_thirty_seconds_or_a_longer_grace_period() {
    let mut vigil = stalled_with(1);
    assert_eq!(vigil.pause(45_000, at(2000)), pause(45_000, Reason::Stall));
    run(&mut vigil, 2000, 31_900);
    assert_eq!(vigil.pause(GRACE_MS, at(31_900)), pause(100, Reason::Stall));
    run(&mut vigil, 32_000, 32_000);
    assert!(vigil.is_idle());
}

#[test]
fn a_grace_period_of_zero_turns_the_doubt_off() {
    assert_eq!(stalled_with(1).pause(0, at(2000)), None);
}

#[test]
fn a_dismissed_stall_is_forgotten() {
    let mut vigil = stalled_with(1);
    vigil.dismiss(at(2100));
    vigil.set_replicas(0, at(2200));
    assert!(!doubts_at(&mut vigil, at(2200)));
}
