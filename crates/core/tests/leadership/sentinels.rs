//! The primary lease of a primary that Sentinels watch.

use redis_semaphore_core::Reason;
use redis_semaphore_core::leadership::Leadership;
use redis_semaphore_core::leadership::{Hello, KnownSentinels, MARGIN_MS};

use crate::rig::{DOUBT, GRACE_MS, OPEN, Rig, SENTINELS, config, position};

/// A restart, with what the file says of the Sentinels.
fn restarted() -> Rig {
    let known_sentinels = Rig::under_sentinels(&["r1"]).leadership.known_sentinels();
    assert_eq!(known_sentinels, Some(KnownSentinels { config: config("me", 0), count: 3 }));
    let mut rig = Rig::new(true, false);
    rig.with(|leadership, now| leadership.started(None, now.steady_us, known_sentinels, now));
    rig
}

#[test]
fn a_hello_names_its_sentinel_and_the_primary() {
    for (text, address) in [
        ("10.0.0.9,26379,id,7,jobs,10.0.0.1,6379,3", "10.0.0.1:6379"),
        ("fd00::9,26379,id,7,jobs,fd00::1,6379,3", "fd00::1:6379"),
        ("s1.internal,26379,id,7,jobs,redis-0.internal,6379,3", "redis-0.internal:6379"),
    ] {
        let hello = Hello { sentinel: "id".into(), config: config(address, 3), election: 7 };
        assert_eq!(Hello::parse(text.as_bytes()), Some(hello));
    }
}

#[test]
fn other_messages_on_the_channel_are_no_hellos() {
    let too_long = format!("h,1,{},7,jobs,h,6379,3", "x".repeat(3000));
    let texts: [&[u8]; 6] = [
        b"",
        b"h,1,id,7,jobs,h,6379",
        b"h,1,id,7,jobs,h,6379,3,more",
        b"h,1,id,7,jobs,h,6379,-3",
        b"h,1,\xff,7,jobs,h,6379,3",
        too_long.as_bytes(),
    ];
    assert_eq!(texts.map(Hello::parse), [const { None }; 6]);
}

#[test]
fn a_primary_that_is_cut_off_stops_within_the_margin() {
    let mut rig = Rig::under_sentinels(&["r1", "r2"]);
    rig.is_cut_off();
    rig.becomes(DOUBT, 3000..=MARGIN_MS - 1000);
    rig.stays(DOUBT, 600_000);
}

#[test]
fn one_replica_and_one_sentinel_on_its_side_do_not_keep_it_going() {
    let mut rig = Rig::under_sentinels(&["r1", "r2"]);
    rig.replica_answers("r2", false);
    rig.hellos.retain(|&sentinel, _| sentinel == "s1");
    rig.becomes(DOUBT, 3000..=4000);
    rig.replica_leaves("r2");
    rig.stays(DOUBT, 600_000);
}

#[test]
fn refreshes_wait_for_proof_only_while_the_doubt_is_young() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    rig.becomes(DOUBT, 3000..=4000);
    rig.run(2900);
    assert!(rig.leadership.doubt_is_young(rig.now()));
    rig.run(100);
    assert!(!rig.leadership.doubt_is_young(rig.now()));
}

#[test]
fn the_replicas_alone_keep_the_mandate_alive() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.hellos.clear();
    rig.stays(OPEN, 120_000);
}

#[test]
fn most_of_the_sentinels_stand_in_for_a_dead_replica() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.hellos.remove("s3");
    rig.replica_leaves("r1");
    rig.confirms(1700..=2500);
    rig.confirms(0..=0);
    rig.stays(OPEN, 60_000);

    rig.hellos.remove("s2");
    rig.becomes(DOUBT, 1500..=4000);
}

#[test]
fn a_replica_that_has_long_been_gone_can_replace_nobody() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.replica_leaves("r1");
    rig.stays(OPEN, 301_000);
    rig.is_cut_off();
    rig.stays(OPEN, 10_000);
}

#[test]
fn a_partition_that_heals_amid_a_failover_confirms_no_long_lease() {
    for (hello_is_late, election) in [(true, 0), (false, 1)] {
        let mut rig = Rig::under_sentinels(&["r1"]);
        rig.is_cut_off();
        let written_us = rig.now().steady_us;
        rig.with(|leadership, now| leadership.must_confirm(i64::MAX / 2, now));
        rig.run(if hello_is_late { 2600 } else { 2000 });
        rig.election = election;
        SENTINELS.into_iter().for_each(|sentinel| rig.hears(sentinel, config("me", 0)));
        rig.run(1900);
        assert!(rig.with(|leadership, now| leadership.confirmed_us(now)) <= written_us);

        // The failover came to nothing.
        SENTINELS.into_iter().for_each(|sentinel| rig.hears(sentinel, config("me", 0)));
        rig.run(100);
        assert!(rig.with(|leadership, now| leadership.confirmed_us(now)) > written_us);
    }
}

#[test]
fn no_long_lease_is_confirmed_once_it_is_cut_off() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    assert_eq!(rig.long_write(), None);
}

#[test]
fn hellos_that_overtake_an_answer_as_a_partition_begins_excuse_nobody() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    rig.with(|leadership, now| leadership.must_confirm(i64::MAX / 2, now));
    rig.run(200);
    SENTINELS.iter().for_each(|sentinel| rig.hears(sentinel, config("me", 0)));
    rig.run(2000);
    assert_eq!(rig.long_write(), None);
}

#[test]
fn sentinels_that_return_may_have_a_failover_under_way() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    rig.run(6000);
    // The partition heals as r1 is promoted, which takes them a second to see.
    for _ in 0..2 {
        SENTINELS.iter().for_each(|sentinel| rig.hears(sentinel, config("me", 0)));
        rig.stays(DOUBT, 600);
    }
    rig.hears("s1", config("r1", 1));
    rig.stays(DOUBT, 30_000);
}

#[test]
fn it_resumes_when_a_partition_heals_and_nobody_was_promoted() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    rig.run(20_000);
    rig.replica_answers("r1", true);
    rig.becomes(OPEN, 100..=200);
}

#[test]
fn hellos_from_the_buffers_of_a_frozen_primary_prove_nothing() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    rig.stalls(20_000);
    for _ in 0..3 {
        SENTINELS.iter().for_each(|sentinel| rig.hears(sentinel, config("me", 0)));
        rig.stays(DOUBT, 100);
    }
    rig.stays(DOUBT, 30_000);
}

#[test]
fn a_slow_command_and_a_dead_replica_together_hold_refreshes_but_lose_none() {
    for stall_ms in (700..2700).step_by(100) {
        let mut rig = Rig::under_sentinels(&["r1"]);
        rig.stalls(stall_ms);
        rig.replica_leaves("r1");
        rig.becomes(OPEN, 1700..=2500);
        // A hello that the stall held up might hide a failover, so a long lease may wait for the next.
        rig.confirms(0..=2100);
        rig.stays(OPEN, 10_000);
    }
}

#[test]
fn a_forced_failover_stops_the_old_primary_and_its_long_leases() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.replica_leaves("r1");
    // The leader takes a second to see the promotion.
    rig.run(1000);
    SENTINELS.iter().for_each(|sentinel| rig.hears(sentinel, config("me", 0)));
    rig.sentinels_name("r1", 1);
    rig.hears("s1", config("r1", 1));
    assert_eq!(rig.long_write(), None);
    rig.stays(DOUBT, 50_000);
}

#[test]
fn a_sentinel_that_connects_anew_may_have_switched_in_silence() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.replica_leaves("r1");
    rig.run(1000);
    SENTINELS.iter().for_each(|sentinel| rig.hears(sentinel, config("me", 0)));
    rig.hellos.clear();
    rig.leadership.on_sentinel_connected();
    assert_eq!(rig.long_write(), None);
}

#[test]
fn a_promoted_replica_takes_the_new_choice_for_itself() {
    let mut rig = Rig::new(false, false);
    rig.sentinels_name("old", 0);
    rig.run(10_000);
    rig.with(|leadership, now| leadership.promoted(position("old", 0), now));
    rig.run(2000);
    rig.sentinels_name("me", 1);
    rig.stays(Some(Reason::Promotion), GRACE_MS - 2000);
    rig.stays(OPEN, 60_000);
}

#[test]
fn a_new_address_means_this_server_if_its_replicas_still_follow() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.sentinels_name("alias", 1);
    rig.stays(OPEN, 5000);
    rig.replica_leaves("r1");
    rig.stays(OPEN, 60_000);
    assert_eq!(rig.leadership.known_sentinels().unwrap().config, config("alias", 1));
}

#[test]
fn a_restarted_primary_waits_for_the_sentinels_that_watched_it() {
    let mut rig = restarted();
    rig.stays(DOUBT, 10_000);
    rig.sentinels_name("me", 0);
    // Each one's first hello may cross a failover that it has just agreed to.
    rig.becomes(OPEN, 4000..=4000);
}

#[test]
fn a_restarted_primary_that_was_replaced_meanwhile_waits_to_be_demoted() {
    let mut rig = restarted();
    rig.sentinels_name("r1", 1);
    rig.stays(DOUBT, 50_000);
}

#[test]
fn a_restarted_primary_whose_sentinels_are_gone_for_good_resumes_after_a_minute() {
    restarted().becomes(OPEN, 60_000..=60_200);
}

#[test]
fn a_start_with_no_record_that_hears_of_a_failover_needs_a_replica_to_stay() {
    let mut rig = Rig::new(true, false);
    rig.sentinels_name("somebody", 4);
    rig.becomes(DOUBT, 2000..=2000);
    rig.stays(DOUBT, 20_000);
    rig.replica_joins("r1");
    rig.becomes(OPEN, 0..=200);
}

#[test]
fn an_operator_ends_a_doubt_for_good() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    rig.replica_leaves("r1");
    rig.becomes(DOUBT, 3000..=4000);
    assert!(rig.with(Leadership::end_grace));
    rig.stays(OPEN, 60_000);
}

#[test]
fn an_operator_ends_a_doubt_even_while_a_silent_replica_is_connected() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    rig.run(10_000);
    assert!(rig.with(Leadership::end_grace));
    rig.stays(OPEN, 60_000);
}
