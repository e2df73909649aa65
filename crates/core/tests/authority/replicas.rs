//! A primary with replicas and no witnesses: stalls, and the confirmation of long leases.

use redis_semaphore_core::Authority;

use crate::rig::{DOUBT, Node, OPEN};

#[test]
fn without_replicas_nobody_could_have_taken_over() {
    for mut node in [Node::primary(&[]), Node::under_sentinels(&[]), Node::in_cluster(&[])] {
        node.is_cut_off();
        node.stalls(60_000);
        node.stays(OPEN, 10_000);
        assert_eq!(node.long_write(), Some(0));
    }
}

#[test]
fn housekeeping_that_is_over_half_a_second_late_is_a_stall() {
    for (tick_ms, slept_ms, state) in [(100, 600, OPEN), (100, 601, DOUBT), (1000, 1500, OPEN)] {
        let mut node = Node::primary(&["r1"]);
        node.authority.set_tick_us(tick_ms * 1000);
        node.stalls(slept_ms);
        assert_eq!(node.state(), state, "{slept_ms} ms");
    }
}

#[test]
fn the_doubt_of_a_stall_ends_when_the_replicas_acknowledge_something_new() {
    let mut node = Node::primary(&["r1", "r2"]);
    node.stalls(20_000);
    node.becomes(OPEN, 100..=200);
    node.stays(OPEN, 10_000);
}

#[test]
fn an_acknowledgement_from_a_buffer_proves_nothing() {
    let mut node = Node::primary(&["r1", "r2"]);
    node.replica_answers("r2", false);
    node.stalls(20_000);
    node.replica_acks("r2");
    node.stays(DOUBT, 1000);
}

#[test]
fn a_second_stall_voids_the_answers_to_the_first() {
    let mut node = Node::primary(&["r1"]);
    node.stalls(2000);
    node.run(100);
    node.replica_answers("r1", false);
    node.stalls(2000);
    node.replica_acks("r1");
    node.stays(DOUBT, 1000);
}

#[test]
fn after_a_stall_a_replica_that_is_gone_is_waited_for_a_second() {
    let mut node = Node::primary(&["r1"]);
    node.stalls(2000);
    node.replica_leaves("r1");
    node.becomes(OPEN, 1000..=1200);
    assert!(!node.authority.has_replicas());
}

#[test]
fn a_suspended_machine_shows_on_the_wall_clock_alone() {
    let mut node = Node::primary(&["r1"]);
    node.wall_clock_lead_ms += 60_000;
    assert!(node.with(Authority::doubt).is_some());
}

#[test]
fn silent_replicas_cost_nothing_where_nothing_promotes_them() {
    let mut node = Node::primary(&["r1", "r2"]);
    node.replica_leaves("r1");
    node.is_cut_off();
    node.stays(OPEN, 60_000);
}

#[test]
fn a_long_lease_waits_for_every_replica() {
    let mut node = Node::primary(&["r1", "r2"]);
    node.confirms(100..=100);
    node.replica_answers("r2", false);
    node.confirms(1000..=1200);
}

#[test]
fn an_excused_replica_holds_up_nothing_until_it_has_caught_up() {
    let mut node = Node::primary(&["r1"]);
    node.replica_answers("r1", false);
    node.confirms(1000..=1200);
    node.confirms(0..=0);

    node.replica_answers("r1", true);
    node.run(200);
    node.replica_answers("r1", false);
    node.confirms(1000..=1200);
}
