//! Handovers: no grace period with the old primary's word, and all of it without.

use redis_semaphore_core::Reason;
use redis_semaphore_core::leadership::{
    AddressDigest, Leadership, Message, Outgoing, Position, PrimaryNotice,
};

use crate::rig::{DOUBT, GRACE_MS, OPEN, Rig, config, pause, position};

const PROMOTION: Option<Reason> = Some(Reason::Promotion);

fn usual_notice() -> PrimaryNotice {
    PrimaryNotice {
        stream: "old".into(),
        grace_ms: GRACE_MS,
        left_ms: 0,
        replicas: 1,
        epoch: 0,
        sent_at: 0,
        term: 1,
        is_stopping: false,
        in_sync: Vec::new(),
    }
}

fn reads(rig: &mut Rig, notice: PrimaryNotice) {
    rig.with(|leadership, now| leadership.on_notice(notice, now));
}

fn reads_a_stop(rig: &mut Rig) {
    let sent_at = rig.now().unix_ms();
    reads(rig, PrimaryNotice { sent_at, is_stopping: true, ..usual_notice() });
}

fn promote(rig: &mut Rig) {
    rig.promote(false);
}

fn fail_over(rig: &mut Rig) {
    promote(rig);
    rig.leadership.on_predecessor_joined();
    rig.replica_joins("old");
}

fn replica_under_sentinels() -> Rig {
    let mut rig = Rig::new(false, false);
    rig.sentinels_name("old", 0);
    rig.run(10_000);
    rig
}

fn stood_down(rig: &mut Rig, at: Position, left_ms: u32) {
    rig.receives("old", Message::StoodDown { at, left_ms });
}

/// The new primary after `FAILOVER`, while the Sentinels still name the old one. That is its replica now,
/// and has one of its own.
fn switched_under_sentinels() -> Rig {
    let mut rig = replica_under_sentinels();
    reads(&mut rig, PrimaryNotice { replicas: 2, ..usual_notice() });
    fail_over(&mut rig);
    rig
}

#[test]
fn a_notice_survives_its_text_and_other_names_are_none() {
    for (is_stopping, in_sync) in [(true, vec![]), (false, vec!["a", "b"])] {
        let in_sync = in_sync.into_iter().map(AddressDigest::of).collect();
        let notice = PrimaryNotice { is_stopping, in_sync, left_ms: 1234, ..usual_notice() };
        assert_eq!(PrimaryNotice::parse(&notice.text()), Some(notice));
    }
    for text in [
        "worker",
        "semaphore:abc",
        "semaphore:a:1:x:1:0:0:1:true:",
        "semaphore:a:1:1:1:0:0:1:true:x",
    ] {
        assert_eq!(PrimaryNotice::parse(text), None, "{text}");
    }
}

#[test]
fn replicas_are_told_when_they_join_and_for_as_long_as_a_grace_period_lasts() {
    let mut rig = Rig::primary(&["r1"]);
    rig.replica_joins("r2");
    rig.run(5000);
    rig.begins_grace(Reason::Restart);
    rig.run(700);
    rig.with(Leadership::end_grace);
    rig.run(GRACE_MS);
    assert_eq!(rig.notices, [0, 34_900, 34_600, 34_300, 0]);
}

#[test]
fn after_failover_only_the_rest_of_the_old_primarys_grace_period_runs() {
    for (left_ms, rest) in [(0, None), (12_000, pause(12_000, Reason::PlannedSwitch))] {
        let mut rig = Rig::new(false, false);
        reads(&mut rig, PrimaryNotice { left_ms, ..usual_notice() });
        fail_over(&mut rig);
        assert_eq!(rig.pause(), rest);
    }
}

#[test]
fn failover_without_a_notice_on_that_stream_takes_the_whole_grace_period() {
    for notice in [None, Some(PrimaryNotice { stream: "earlier".into(), ..usual_notice() })] {
        let mut rig = Rig::new(false, false);
        notice.into_iter().for_each(|notice| reads(&mut rig, notice));
        fail_over(&mut rig);
        assert_eq!(rig.pause(), pause(GRACE_MS, Reason::Promotion));
    }
}

#[test]
fn a_promotion_without_proof_waits_out_the_longer_of_the_two_servers_grace_periods() {
    let mut rig = Rig::new(false, false);
    reads(&mut rig, PrimaryNotice { grace_ms: 65_000, ..usual_notice() });
    promote(&mut rig);
    rig.becomes(OPEN, 65_000..=65_000);
}

#[test]
fn the_proof_of_a_clean_stop_lasts_one_grace_period() {
    for (after_ms, state) in [(GRACE_MS - 100, OPEN), (GRACE_MS, PROMOTION)] {
        let mut rig = Rig::new(false, false);
        reads_a_stop(&mut rig);
        rig.run(after_ms);
        promote(&mut rig);
        assert_eq!(rig.state(), state);
    }
}

#[test]
fn a_stop_that_is_read_late_or_from_before_another_primary_proves_nothing() {
    let faults: [fn(&mut Rig); 3] = [
        |rig| rig.wall_clock_lead_ms += GRACE_MS,
        |rig| rig.with(|leadership, now| leadership.demoted(position("old", 500), now)),
        |rig| rig.hears("s1", config("sibling", 1)),
    ];
    for fault in faults {
        let mut rig = replica_under_sentinels();
        reads_a_stop(&mut rig);
        fault(&mut rig);
        rig.promote(true);
        rig.sentinels_name("me", 2);
        rig.stays(PROMOTION, GRACE_MS);
    }
}

#[test]
fn under_sentinel_the_proof_of_a_stop_counts_from_the_news_of_the_promotion() {
    let mut rig = replica_under_sentinels();
    reads_a_stop(&mut rig);
    rig.promote(true);
    rig.stays(PROMOTION, 1000);
    rig.sentinels_name("me", 1);
    rig.hears("s1", config("me", 1));
    rig.stays(OPEN, 60_000);
}

#[test]
fn a_primary_that_returns_waits_for_its_successors_or_for_the_proof_to_expire() {
    for (returning, after_ms) in
        [(&["r1", "r2"][..], 0..=200), (&["r1", "r3"], GRACE_MS..=GRACE_MS)]
    {
        let mut rig = Rig::primary(&["r1", "r2"]);
        assert!(rig.with(Leadership::hand_over));
        let mut rig = rig.restarted();
        assert_eq!(rig.state(), DOUBT);
        returning.iter().for_each(|replica| rig.replica_joins(replica));
        rig.becomes(OPEN, after_ms);
    }
}

#[test]
fn a_primary_that_may_have_been_replaced_hands_nothing_over() {
    let mut rig = Rig::under_sentinels(&["r1", "r2"]);
    rig.is_cut_off();
    rig.replica_answers("r1", true);
    rig.run(4000);
    assert!(!rig.with(Leadership::hand_over));
}

#[test]
fn a_cluster_primary_that_stands_down_says_where_and_what_is_left_of_its_grace_period() {
    let mut rig = Rig::in_cluster(&["r1"]);
    rig.begins_grace(Reason::Restart);
    rig.run(10_000);
    for _ in 0..2 {
        rig.with(|leadership, now| leadership.demoted(position("old", 500), now));
    }
    let word = Message::StoodDown { at: position("old", 500), left_ms: 25_000 };
    assert_eq!(rig.leadership.take_outgoing(), [Outgoing::Send(None, word)]);
}

#[test]
fn in_a_cluster_the_word_comes_after_the_promotion() {
    for (left_ms, rest) in [(0, None), (9000, pause(9000, Reason::PlannedSwitch))] {
        let mut rig = Rig::new(false, true);
        promote(&mut rig);
        rig.stays(PROMOTION, 300);
        stood_down(&mut rig, position("old", 500), left_ms);
        assert_eq!(rig.pause(), rest);
    }
}

#[test]
fn in_a_cluster_a_word_about_another_point_or_stream_proves_nothing() {
    let mut rig = Rig::new(false, true);
    promote(&mut rig);
    for at in [position("old", 900), position("restarted", 500), position("another shard", 500)] {
        stood_down(&mut rig, at, 0);
    }
    rig.stays(PROMOTION, GRACE_MS);
}

#[test]
fn the_word_ends_no_grace_period_that_has_another_cause() {
    let mut rig = Rig::new(false, true);
    promote(&mut rig);
    rig.wall_clock_lead_ms += 60_000;
    stood_down(&mut rig, position("old", 500), 0);
    assert_eq!(rig.pause(), pause(GRACE_MS, Reason::ClockStep));
}

#[test]
fn sentinels_own_failover_to_the_same_server_pauses_nothing() {
    let mut rig = switched_under_sentinels();
    rig.stays(OPEN, 50_000);
    rig.sentinels_name("me", 1);
    rig.stays(OPEN, 5000);
    rig.confirms(100..=100);
    rig.replica_leaves("old");
    rig.stays(OPEN, 60_000);
}

#[test]
fn until_that_failover_a_long_lease_waits_for_news_of_it() {
    let mut rig = switched_under_sentinels();
    rig.run(10_000);
    rig.confirms(1500..=1600);
}

#[test]
fn sentinels_own_failover_to_another_server_stops_this_one() {
    let mut rig = switched_under_sentinels();
    rig.run(50_000);
    // The other is a replica of the old primary, which goes on acknowledging to this server.
    rig.sentinels_name("other", 1);
    rig.hears("s1", config("other", 1));
    assert_eq!(rig.long_write(), None);
    rig.stays(DOUBT, 2000);
}

#[test]
fn a_stop_that_takes_longer_than_the_lease_still_hands_over() {
    let mut rig = Rig::under_sentinels(&["r1"]);
    rig.with(Leadership::on_serving);
    rig.stalls(10_000);
    assert!(rig.with(Leadership::hand_over));
}

#[test]
fn failover_from_a_primary_that_was_replaced_hands_nothing_over() {
    let mut rig = replica_under_sentinels();
    reads(&mut rig, PrimaryNotice { replicas: 2, ..usual_notice() });
    rig.sentinels_name("successor", 1);
    rig.run(2000);
    fail_over(&mut rig);
    for _ in 0..100 {
        assert_ne!(rig.state(), OPEN);
        rig.run(1000);
    }
}
