use std::ops::Range;
use std::sync::Arc;

use super::*;
use crate::fault::Fault;
use crate::history::{Episode, MS, Ttl};
use crate::samples::{grant, semaphore};

fn check_grants(grants: impl Into<Vec<Grant>>) -> Vec<Violation> {
    check(&History { grants: grants.into(), ..History::default() })
}

/// A history in which "s" is busy, and free at the end.
fn finished() -> History {
    let final_states = [("s".into(), FinalState::default())].into();
    History { busy: vec![semaphore("s")], final_states, ..History::default() }
}

#[test]
fn a_full_semaphore_may_change_hands_in_an_instant() {
    assert_eq!(check_grants([grant(1, 1, 0..20), grant(2, 1, 10..20), grant(3, 2, 20..30)]), []);
}

#[test]
fn one_microsecond_above_the_limit_is_an_excess() {
    let found = check_grants([grant(1, 1, 0..5), grant(2, 1, 10..21), grant(3, 2, 20..30)]);
    let owners = vec!["o2".into(), "o3".into()];
    assert_eq!(found, [Violation::Excess { name: "s".into(), limit: 2, held: 3, at: 20, owners }]);
}

#[test]
fn a_reply_that_came_too_late_neither_holds_nor_hides_an_excess() {
    let late = Grant { until: 5, ..grant(3, 2, 50..50) };
    assert_eq!(check_grants([grant(1, 2, 0..60), late.clone()]), []);
    let found = check_grants([grant(1, 2, 0..60), grant(2, 1, 10..20), late]);
    assert!(matches!(found[..], [Violation::Excess { held: 3, at: 10, .. }]), "{found:?}");
}

#[test]
fn semaphores_share_neither_permits_nor_tokens() {
    let other = Grant { semaphore: semaphore("t"), ..grant(1, 2, 10..20) };
    assert_eq!(check_grants([grant(1, 2, 0..30), other]), []);
}

#[test]
fn a_slot_has_one_holder_at_a_time() {
    let in_slot = |slot, token, held| Grant { slots: vec![slot], ..grant(token, 1, held) };
    assert_eq!(
        check_grants([in_slot(0, 1, 0..20), in_slot(1, 2, 10..30), in_slot(0, 3, 20..30)]),
        []
    );
    let found = check_grants([in_slot(1, 1, 0..20), in_slot(1, 2, 10..30)]);
    assert!(matches!(found[..], [Violation::SharedSlot { slot: 1, at: 10, .. }]), "{found:?}");
}

#[test]
fn each_of_several_slots_counts() {
    let roomy = Arc::new(Semaphore { name: "s".into(), limit: 4 });
    let in_slots = |slots: [i64; 2], token| Grant {
        semaphore: Arc::clone(&roomy),
        slots: slots.into(),
        ..grant(token, 2, 0..20)
    };
    assert_eq!(check_grants([in_slots([0, 2], 1), in_slots([1, 3], 2)]), []);
    let found = check_grants([in_slots([0, 2], 1), in_slots([1, 2], 2)]);
    assert!(matches!(found[..], [Violation::SharedSlot { slot: 2, .. }]), "{found:?}");
}

#[test]
fn a_group_has_a_limit_of_its_own() {
    let member = |id, token| Grant { group: Some(Group { id, limit: 1 }), ..grant(token, 1, 0..9) };
    assert_eq!(check_grants([member(0, 1), member(1, 2)]), []);
    let found = check_grants([member(1, 1), member(1, 2)]);
    assert!(matches!(found[..], [Violation::GroupExcess { group: 1, held: 2, .. }]), "{found:?}");
}

#[test]
fn a_resized_lease_counts_with_its_weight_at_the_time() {
    let beside = |other| {
        let resized = vec![(10, 1), (20, 2), (40, 5)];
        check_grants([Grant { resized, ..grant(1, 2, 0..30) }, grant(2, 1, other)])
    };
    assert_eq!(beside(10..20), []);
    assert_eq!(beside(30..50), []);
    assert!(matches!(beside(9..20)[..], [Violation::Excess { held: 3, at: 9, .. }]));
    assert!(matches!(beside(10..21)[..], [Violation::Excess { held: 3, at: 20, .. }]));
}

#[test]
fn a_token_may_not_come_twice() {
    let found = check_grants([grant(7, 1, 0..10), grant(7, 1, 20..30)]);
    assert_eq!(found, [Violation::RepeatedToken { name: "s".into(), token: 7 }]);
}

#[test]
fn every_token_below_an_earlier_one_is_reported() {
    let found = check_grants([grant(9, 1, 0..10), grant(5, 1, 20..30), grant(6, 1, 40..50)]);
    let fell_to = |later| Violation::FallingToken { name: "s".into(), earlier: 9, later };
    assert_eq!(found, [fell_to(5), fell_to(6)]);
}

#[test]
fn a_slow_reply_may_bring_a_lower_token() {
    let slow = Grant { not_before: 5, ..grant(1, 1, 40..50) };
    assert_eq!(check_grants([grant(2, 1, 10..20), slow]), []);
}

#[test]
fn progress_is_a_grant_made_between_the_healing_and_the_next_fault() {
    let episode = Episode { healed: 200, ended: 300, ..Episode::begin(Fault::Crash, "s", 1, 100) };
    let with = |grant| {
        check(&History { episodes: vec![episode.clone()], grants: vec![grant], ..finished() })
    };
    assert_eq!(with(grant(1, 1, 250..260)), []);
    let stuck = [Violation::NoProgress { name: "s".into(), fault: Fault::Crash, at: 100 }];
    assert_eq!(with(Grant { not_before: 90, ..grant(1, 1, 250..260) }), stuck);
    assert_eq!(with(grant(1, 1, 350..360)), stuck);
    assert_eq!(with(Grant { semaphore: semaphore("t"), ..grant(1, 1, 250..260) }), stuck);
}

#[test]
fn a_semaphore_must_be_seen_to_be_free() {
    assert_eq!(check(&finished()), []);
    let leaked_permit = FinalState { used: 1, ..FinalState::default() };
    let stranded_waiter = FinalState { waiters: 1, ..FinalState::default() };
    for final_state in [Some(leaked_permit), Some(stranded_waiter), None] {
        let seen =
            final_state.iter().map(|final_state| ("s".into(), final_state.clone())).collect();
        let found = check(&History { final_states: seen, ..finished() });
        assert_eq!(found, [Violation::NotFree { name: "s".into(), final_state }]);
    }
}

#[test]
fn an_unexplained_error_is_reported_once() {
    let history = History { unexpected: vec!["WRONGTYPE".into(); 3], ..finished() };
    assert_eq!(check(&history), [Violation::Unexpected("WRONGTYPE".into())]);
}

/// A slow command from 1 s to 2 s, which is watched until 9 s.
fn free_fault() -> Episode {
    Episode {
        is_free: true,
        blackout: 1000 * MS..2000 * MS,
        healed: 9000 * MS,
        ended: 20_000 * MS,
        ..Episode::begin(Fault::SlowCommand, "s", 1, 1000 * MS)
    }
}

fn check_episode(episode: Episode, stalls: impl IntoIterator<Item = Range<i64>>) -> Vec<Violation> {
    let stalls = stalls.into_iter().map(|ms| ms.start * MS..ms.end * MS).collect();
    check(&History { episodes: vec![episode], stalls, ..History::default() })
}

fn with_pause(ms: Range<i64>) -> Episode {
    Episode { pauses: vec![0..MS, ms.start * MS..ms.end * MS], ..free_fault() }
}

#[test]
fn a_free_fault_may_pause_grants_for_two_seconds_beyond_its_own_length() {
    assert_eq!(check_episode(with_pause(1000..4000), []), []);
    assert_eq!(check_episode(with_pause(8000..19_000), []), []);
    let found = check_episode(with_pause(1000..4001), []);
    assert!(matches!(found[..], [Violation::Pause { paused_ms: 2001, .. }]), "{found:?}");
    assert_eq!(check_episode(Episode { is_free: false, ..with_pause(1000..9000) }, []), []);
}

#[test]
fn only_a_stall_of_the_machine_at_the_time_excuses_a_pause() {
    assert_eq!(check_episode(with_pause(1000..6000), [3000..3200, 4000..4200]), []);
    assert_eq!(check_episode(with_pause(1000..6000), [3000..3200, 10_000..15_000]).len(), 1);
}

#[test]
fn a_free_fault_ends_no_lease_that_is_longer_than_it() {
    let losses = |ttl_ms, until_ms: i64, refused_at| {
        let refreshed_canaries =
            Grant { ttl: Ttl::Ms(ttl_ms), refused_at, ..grant(1, 1, 0..until_ms * MS) };
        check_episode(Episode { refreshed_canaries: vec![refreshed_canaries], ..free_fault() }, [])
    };
    let lost =
        [Violation::LostLease { name: "s".into(), fault: Fault::SlowCommand, at: 1000 * MS }];
    assert_eq!(losses(3000, 9000, None), []);
    assert_eq!(losses(3000, 8999, None), lost);
    assert_eq!(losses(3000, 9000, Some(8000 * MS)), lost);
    assert_eq!(losses(3000, 9000, Some(10_000 * MS)), []);
    assert_eq!(losses(1000, 1500, None), []);
}
