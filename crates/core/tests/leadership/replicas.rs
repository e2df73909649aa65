//! A primary with replicas and no voters: stalls, and the confirmation of long leases.

use redis_semaphore_core::leadership::Leadership;

use crate::rig::{DOUBT, OPEN, Rig};

#[test]
fn without_replicas_nobody_could_have_taken_over() {
    for mut rig in [Rig::primary(&[]), Rig::in_cluster(&[])] {
        rig.is_cut_off();
        rig.stalls(60_000);
        rig.run(100);
        rig.stays(OPEN, 10_000);
        assert_eq!(rig.long_write(), Some(0));
    }
}

#[test]
fn housekeeping_that_is_over_half_a_second_late_is_a_stall() {
    for (tick_ms, slept_ms, state) in [(100, 600, OPEN), (100, 601, DOUBT), (1000, 1500, OPEN)] {
        let mut rig = Rig::primary(&["r1"]);
        rig.leadership.set_tick_us(tick_ms * 1000);
        rig.stalls(slept_ms);
        assert_eq!(rig.state(), state, "{slept_ms} ms");
    }
}

#[test]
fn the_doubt_of_a_stall_ends_when_the_replicas_acknowledge_something_new() {
    let mut rig = Rig::primary(&["r1", "r2"]);
    rig.stalls(20_000);
    rig.becomes(OPEN, 100..=200);
    rig.stays(OPEN, 10_000);
}

#[test]
fn an_acknowledgement_from_a_buffer_proves_nothing() {
    let mut rig = Rig::primary(&["r1", "r2"]);
    rig.replica_answers("r2", false);
    rig.stalls(20_000);
    rig.replica_acks("r2");
    rig.stays(DOUBT, 1000);
}

#[test]
fn a_second_stall_voids_the_answers_to_the_first() {
    let mut rig = Rig::primary(&["r1"]);
    rig.stalls(2000);
    rig.run(100);
    rig.replica_answers("r1", false);
    rig.stalls(2000);
    rig.replica_acks("r1");
    rig.stays(DOUBT, 1000);
}

#[test]
fn after_a_stall_a_replica_that_is_gone_is_waited_for_a_second() {
    let mut rig = Rig::primary(&["r1"]);
    rig.stalls(2000);
    rig.replica_leaves("r1");
    rig.becomes(OPEN, 1000..=1200);
    assert!(!rig.leadership.has_replicas());
}

#[test]
fn a_suspended_machine_shows_on_the_wall_clock_alone() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.wall_clock_lead_ms += 60_000;
    assert!(rig.with(Leadership::doubt).is_some());
}

#[test]
fn silent_replicas_cost_nothing_where_nothing_promotes_them() {
    let mut rig = Rig::primary(&["r1", "r2"]);
    rig.replica_leaves("r1");
    rig.is_cut_off();
    rig.stays(OPEN, 60_000);
}

#[test]
fn a_long_lease_waits_for_every_replica() {
    let mut rig = Rig::primary(&["r1", "r2"]);
    rig.confirms(100..=100);
    rig.replica_answers("r2", false);
    rig.confirms(1000..=1200);
}

#[test]
fn a_replica_out_of_sync_holds_up_nothing_until_it_has_caught_up() {
    let mut rig = Rig::primary(&["r1"]);
    rig.replica_answers("r1", false);
    rig.confirms(1000..=1200);
    rig.confirms(0..=0);

    rig.replica_answers("r1", true);
    rig.run(200);
    rig.replica_answers("r1", false);
    rig.confirms(1000..=1200);
}

#[test]
fn two_replicas_behind_one_address_are_two() {
    for mut rig in
        [Rig::under_sentinels(&["r1 near", "r1 far"]), Rig::in_cluster(&["r1 near", "r1 far"])]
    {
        rig.is_cut_off();
        rig.replica_answers("r1 near", true);
        assert_eq!(rig.long_write(), None);
        rig.becomes(DOUBT, 0..=1000);
        rig.replica_leaves("r1 far");
        rig.stays(DOUBT, 60_000);
    }
}

#[test]
fn a_replica_in_its_first_sync_could_be_promoted_but_holds_up_no_long_lease() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.replica_begins_its_first_sync("r2");
    rig.confirms(100..=100);
    rig.stays(OPEN, 10_000);
    rig.hellos.clear();
    rig.becomes(DOUBT, 0..=4000);
}

#[test]
fn a_replica_that_connects_proves_nothing_until_it_has_acknowledged() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    rig.replica_leaves("r1");
    rig.run(10_000);
    rig.sentinels_name("me", 0);
    rig.run(20_000);
    rig.hellos.clear();
    rig.run(10_000);
    rig.replica_begins_its_first_sync("r1");
    rig.stays(DOUBT, 5000);
}
