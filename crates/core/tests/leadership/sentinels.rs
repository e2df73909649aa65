//! The lease of a primary that Sentinels watch.

use redis_semaphore_core::Reason;
use redis_semaphore_core::leadership::{
    Awaited, Hello, Leadership, MARGIN_MS, SentinelConnections,
};

use crate::rig::{DOUBT, GRACE_MS, OPEN, Rig, SENTINELS, config};

const PROMOTION: Option<Reason> = Some(Reason::Promotion);

fn restarted() -> Rig {
    Rig::under_sentinels(&["r1"]).restarted()
}

/// It rests on the Sentinels alone.
fn with_a_dead_replica() -> Rig {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.replica_leaves("r1");
    rig.stays(OPEN, 10_000);
    rig
}

#[test]
fn a_hello_names_its_sentinel_and_the_primary() {
    for (text, address) in [
        ("10.0.0.9,26379,0123456789,7,jobs,10.0.0.1,6379,3", "10.0.0.1:6379"),
        ("fd00::9,26379,0123456789,7,jobs,fd00::1,6379,3", "fd00::1:6379"),
        ("s1.internal,26379,0123456789,7,jobs,redis-0.internal,6379,3", "redis-0.internal:6379"),
    ] {
        let hello = Hello { sentinel: "01234567".into(), config: config(address, 3), election: 7 };
        assert_eq!(Hello::parse(text.as_bytes()), Some(hello));
    }
}

#[test]
fn other_messages_on_the_channel_are_no_hellos() {
    let too_long = format!("h,1,{},7,jobs,h,6379,3", "x".repeat(3000));
    let texts: [&[u8]; 6] = [
        b"",
        b"h,1,0123456789,7,jobs,h,6379",
        b"h,1,0123456789,7,jobs,h,6379,3,more",
        b"h,1,0123456789,7,jobs,h,6379,-3",
        b"h,1,\xff,7,jobs,h,6379,3",
        too_long.as_bytes(),
    ];
    assert_eq!(texts.map(Hello::parse), [const { None }; 6]);
}

#[test]
fn a_primary_that_is_cut_off_stops_within_the_margin() {
    let mut rig = Rig::under_sentinels(&["r1", "r2"]);
    rig.is_cut_off();
    rig.becomes(DOUBT, 1800..=MARGIN_MS - 1000);
    rig.stays(DOUBT, 600_000);
}

#[test]
fn one_replica_and_one_sentinel_on_its_side_do_not_keep_it_going() {
    let mut rig = Rig::under_sentinels(&["r1", "r2"]);
    rig.replica_answers("r2", false);
    rig.hellos.retain(|&sentinel, _| sentinel == "s1");
    rig.becomes(DOUBT, 1800..=4000);
    rig.replica_leaves("r2");
    rig.stays(DOUBT, 600_000);
}

#[test]
fn refreshes_wait_for_proof_only_while_the_doubt_is_young() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    rig.becomes(DOUBT, 1800..=4000);
    rig.run(2900);
    assert!(rig.leadership.doubt_is_young(rig.now()));
    rig.run(100);
    assert!(!rig.leadership.doubt_is_young(rig.now()));
}

#[test]
fn the_replicas_alone_keep_the_lease_alive() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.hellos.clear();
    rig.stays(OPEN, 120_000);
}

#[test]
fn most_of_the_sentinels_stand_in_for_a_dead_replica() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.hellos.remove("s3");
    rig.replica_leaves("r1");
    rig.confirms(1500..=3000);
    rig.confirms(0..=0);
    rig.stays(OPEN, 60_000);

    rig.hellos.remove("s2");
    rig.becomes(DOUBT, 0..=4000);
}

#[test]
fn a_replica_that_has_long_been_gone_still_counts_until_it_returns() {
    for (newcomer, state) in [("r3", DOUBT), ("r2", OPEN)] {
        let mut rig = Rig::under_sentinels(&["r1", "r2"]);
        rig.replica_leaves("r2");
        rig.stays(OPEN, 3_600_000);
        rig.replica_joins(newcomer);
        rig.hellos.clear();
        rig.run(4000);
        rig.stays(state, 60_000);
    }
}

#[test]
fn silent_sentinels_are_never_forgotten_while_they_are_a_majority() {
    let mut rig = Rig::under_sentinels(&["r1", "r2"]);
    rig.hellos.clear();
    rig.stays(OPEN, 3_600_000);
    rig.replica_leaves("r1");
    rig.becomes(DOUBT, 1800..=4000);
    assert_eq!(rig.leadership.awaited(rig.now()), Some(Awaited::Voters));
}

#[test]
fn a_sentinel_that_changes_its_id_again_and_again_is_one_voter() {
    let mut rig = with_a_dead_replica();
    for id in ["s4", "s5", "s6", "s7"] {
        rig.these_name(&["s1", "s2", id], "me", 0);
        rig.stays(OPEN, 3000);
    }
    rig.these_name(&["s1", "s2"], "me", 0);
    rig.stays(OPEN, 60_000);
    let report = rig.leadership.report(rig.now());
    assert_eq!((report.voters, report.voters_backing, report.replicas_out_of_sync), (3, 2, 1));
}

#[test]
fn sentinels_that_are_all_new_become_its_voters_after_a_grace_period() {
    let mut rig = with_a_dead_replica();
    rig.these_name(&["s4"], "me", 0);
    rig.becomes(DOUBT, 0..=4000);
    rig.stays(DOUBT, 100_000);
    rig.these_name(&["s4", "s5", "s6"], "me", 0);
    rig.becomes(OPEN, GRACE_MS..=GRACE_MS + 2100);
    rig.stays(OPEN, 60_000);
}

#[test]
fn slow_commands_beside_a_dead_replica_cost_nothing() {
    let mut rig = with_a_dead_replica();
    for _ in 0..30 {
        rig.stalls(700);
        rig.becomes(OPEN, 0..=100);
        rig.stays(OPEN, 1200);
    }
}

#[test]
fn a_hello_without_a_sentinels_connection_changes_nothing() {
    let mut rig = Rig::under_sentinels(&[]);
    for _ in 0..10 {
        rig.hears("stranger", config("elsewhere", 9));
        rig.stays(OPEN, 2000);
    }
    assert_eq!(rig.leadership.report(rig.now()).voters, 3);
}

#[test]
fn a_primary_that_is_chosen_again_has_missed_a_term() {
    for is_set_up_anew in [false, true] {
        let mut rig = Rig::under_sentinels(&[]);
        if is_set_up_anew {
            rig.sentinels_name("me", 7);
            rig.run(60_000);
            rig.sentinels_name("me", 0);
            rig.stays(OPEN, 10_000);
        }
        rig.sentinels_name("me", 2);
        rig.becomes(PROMOTION, 0..=2000);
        rig.becomes(OPEN, GRACE_MS..=GRACE_MS);
    }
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
        for is_confirmed in [false, false, true] {
            SENTINELS.into_iter().for_each(|sentinel| rig.hears(sentinel, config("me", 0)));
            assert_eq!(rig.with(Leadership::confirmed_us) > written_us, is_confirmed);
            rig.run(2000);
        }
    }
}

#[test]
fn no_long_lease_is_confirmed_once_it_is_cut_off() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    assert_eq!(rig.long_write(), None);
}

#[test]
fn hellos_that_overtake_an_answer_as_a_partition_begins_drop_nobody() {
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
        rig.becomes(OPEN, 1000..=3000);
        // A hello that the stall held up might hide a failover, so a long lease may wait for two more.
        assert!(rig.long_write().or_else(|| rig.long_write()).is_some());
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
fn sentinels_that_greet_just_after_a_replica_left_may_not_have_had_the_news() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.replica_leaves("r1");
    rig.run(1000);
    SENTINELS.iter().for_each(|sentinel| rig.hears(sentinel, config("me", 0)));
    rig.hellos.clear();
    assert_eq!(rig.long_write(), None);
}

#[test]
fn behind_nat_only_a_promotion_by_sentinel_makes_the_next_config_its_own() {
    for (is_by_sentinel, state) in [(true, OPEN), (false, DOUBT)] {
        let mut rig = Rig::new(false, false);
        rig.sentinels_name("old", 0);
        rig.run(10_000);
        rig.promote(is_by_sentinel);
        rig.sentinels_name("public", 1);
        rig.run(10_000);
        assert_eq!(rig.with(Leadership::doubt).map(|doubt| doubt.reason), state);
    }
}

#[test]
fn a_server_that_knows_its_address_never_takes_another_for_its_own() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.sentinels_name("other", 1);
    rig.becomes(DOUBT, 0..=2000);
    rig.stays(DOUBT, 600_000);
    assert_eq!(rig.leadership.awaited(rig.now()), Some(Awaited::Demotion));
}

#[test]
fn a_restarted_primary_waits_for_the_sentinels_that_watched_it() {
    let mut rig = restarted();
    rig.stays(DOUBT, 10_000);
    rig.sentinels_name("me", 0);
    // Their first hellos may have been held up for as long as they were silent.
    rig.becomes(OPEN, 4000..=4000);
}

#[test]
fn a_restarted_primary_that_was_replaced_meanwhile_waits_to_be_demoted() {
    let mut rig = restarted();
    rig.sentinels_name("r1", 1);
    rig.stays(DOUBT, 50_000);
}

#[test]
fn a_restarted_primary_waits_for_its_sentinels_though_its_replicas_follow() {
    let mut rig = restarted();
    rig.replica_joins("r1");
    rig.stays(DOUBT, 3_600_000);
}

#[test]
fn a_start_with_no_record_trusts_an_unknown_address_once_it_has_not_been_demoted() {
    for (address, after_ms) in [("me", 2000..=2000), ("public", 30_000..=32_100)] {
        let mut rig = Rig::new(true, false);
        rig.sentinels_name(address, 4);
        rig.run(100);
        rig.becomes(OPEN, *after_ms.start() - 100..=*after_ms.end() + 5000);
        rig.stays(OPEN, 60_000);
    }
}

#[test]
fn an_operator_ends_a_doubt_for_good() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.is_cut_off();
    rig.replica_leaves("r1");
    rig.becomes(DOUBT, 1800..=4000);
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

#[test]
fn the_lingering_connections_of_dropped_sentinels_count_only_once_they_greet_again() {
    let mut rig = with_a_dead_replica();
    rig.is_cut_off();
    rig.run(10_000);
    rig.with(Leadership::end_grace);
    rig.finds_connections_of(SENTINELS.map(Into::into).into());
    rig.stays(OPEN, 10_000);
    rig.sentinels_name("me", 0);
    rig.stays(OPEN, 10_000);
    assert_eq!(rig.leadership.report(rig.now()).voters_backing, 3);
}

#[test]
fn a_promotion_that_the_voters_hear_of_late_has_its_grace_period_from_then() {
    let mut rig = Rig::new(false, false);
    rig.sentinels_name("old", 0);
    rig.run(10_000);
    rig.promote(true);
    rig.these_name(&["s1"], "me", 1);
    rig.run(60_000);
    rig.sentinels_name("me", 1);
    rig.becomes(OPEN, GRACE_MS - 2_500..=GRACE_MS);
}

#[test]
fn behind_nat_a_replaced_primary_never_takes_its_successors_address_for_its_own() {
    let mut rig = Rig::under_sentinels(&[]);
    rig.own_address = "private";
    rig.sentinels_name("successor", 1);
    rig.becomes(DOUBT, 0..=2000);
    rig.stays(DOUBT, 600_000);
}

#[test]
fn a_failover_that_an_operator_undoes_is_followed_by_a_grace_period() {
    let mut rig = Rig::under_sentinels(&[]);
    rig.sentinels_name("other", 1);
    rig.run(4000);
    rig.sentinels_name("me", 0);
    rig.becomes(PROMOTION, 0..=10_000);
    rig.becomes(OPEN, GRACE_MS..=GRACE_MS);
}

#[test]
fn a_second_service_name_with_a_lower_epoch_changes_nothing() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.sentinels_name("me", 1);
    rig.run(2 * GRACE_MS + 1000);
    for _ in 0..30 {
        SENTINELS.into_iter().for_each(|sentinel| rig.hears(sentinel, config("me", 0)));
        rig.stays(OPEN, 2000);
    }
}

#[test]
fn a_nameless_subscriber_that_never_greets_is_no_voter() {
    let mut rig = Rig::primary(&["r1"]);
    let connections = SentinelConnections { unnamed: 1, ..SentinelConnections::default() };
    rig.with(|leadership, now| leadership.on_sentinel_connections(connections, now));
    assert!(!rig.leadership.has_voters());
}

#[test]
fn after_a_stall_refreshes_go_on_while_the_voters_proof_holds() {
    for (stall_ms, is_in_doubt) in [(700, false), (20_000, true)] {
        let mut rig = Rig::under_sentinels(&["r1"]);
        rig.replica_answers("r1", false);
        rig.stalls(stall_ms);
        assert_eq!(rig.state(), DOUBT);
        assert_eq!(rig.with(Leadership::doubts_refreshes), is_in_doubt);
    }
}

#[test]
fn a_restarted_primary_waits_for_a_replica_that_needs_a_snapshot_until_the_voters_are_calm() {
    let mut rig = Rig::under_sentinels(&["r1"]).restarted();
    rig.sentinels_name("me", 0);
    rig.replica_begins_its_first_sync("r1");
    rig.becomes(OPEN, 2000..=2100);
    rig.confirms(1000..=2100);
}
