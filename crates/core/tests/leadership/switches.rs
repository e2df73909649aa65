//! `FAILOVER` and `CLUSTER FAILOVER`: no grace period with the old primary's word, and all of it without.

use redis_semaphore_core::Reason;
use redis_semaphore_core::leadership::Leadership;
use redis_semaphore_core::leadership::{GraceNotice, Message, Outgoing, Position};

use crate::rig::{DOUBT, GRACE_MS, OPEN, Rig, config, pause, position};

const PROMOTION: Option<Reason> = Some(Reason::Promotion);

fn notice(rig: &mut Rig, stream: &str, left_ms: u32) {
    let notice = GraceNotice { stream: stream.into(), left_ms };
    rig.with(|leadership, now| leadership.on_grace_notice(notice, now));
}

/// It has the old primary's stream up to 500.
fn promote(rig: &mut Rig) {
    rig.with(|leadership, now| leadership.promoted(position("old", 500), now));
}

fn fail_over(rig: &mut Rig, stopped_at: Position) {
    rig.leadership.on_failover_request(stopped_at);
    promote(rig);
}

fn stood_down(rig: &mut Rig, at: Position, left_ms: u32) {
    rig.receives("old", Message::StoodDown { at, left_ms });
}

/// The new primary after `FAILOVER`, while the Sentinels still name the old one, now its replica.
fn switched_under_sentinels() -> Rig {
    let mut rig = Rig::new(false, false);
    rig.sentinels_name("old", 0);
    rig.run(10_000);
    notice(&mut rig, "old", 0);
    fail_over(&mut rig, position("old", 500));
    rig.replica_joins("old");
    rig
}

#[test]
fn a_bulletin_survives_its_text_and_other_pings_are_none() {
    let notice = GraceNotice { stream: "abc".into(), left_ms: 1234 };
    assert_eq!(GraceNotice::parse(notice.text().as_bytes()), Some(notice));
    for text in ["hello", "semaphore-grace abc", "semaphore-grace abc -1", "semaphore-grace a 1 2"]
    {
        assert_eq!(GraceNotice::parse(text.as_bytes()), None, "{text}");
    }
}

#[test]
fn replicas_are_told_when_they_join_and_when_the_end_of_the_grace_period_moves() {
    let mut rig = Rig::primary(&["r1"]);
    rig.with(|leadership, now| leadership.started(Some(Reason::Restart), now.steady_us, None, now));
    rig.run(5000);
    rig.replica_joins("r2");
    rig.run(5000);
    rig.with(Leadership::end_grace);
    rig.run(GRACE_MS);
    assert_eq!(rig.told, [34_900, 29_900, 0].map(|left_ms| Outgoing::TellReplicas { left_ms }));
}

#[test]
fn a_failover_that_lost_nothing_pauses_nothing() {
    let mut rig = Rig::new(false, false);
    notice(&mut rig, "old", 0);
    fail_over(&mut rig, position("old", 500));
    rig.stays(OPEN, 10_000);
}

#[test]
fn what_was_left_of_the_old_primarys_grace_period_still_runs() {
    let mut rig = Rig::new(false, false);
    notice(&mut rig, "old", 20_000);
    rig.run(8000);
    fail_over(&mut rig, position("old", 500));
    assert_eq!(rig.pause(), pause(12_000, Reason::PlannedSwitch));
    rig.becomes(OPEN, 12_000..=12_000);
}

#[test]
fn a_failover_without_proof_takes_the_whole_grace_period() {
    for (case, notice_stream, stopped_at) in [
        ("FORCE, with writes outstanding", Some("old"), position("old", 900)),
        ("an old primary that restarted", Some("old"), position("restarted", 500)),
        ("a notice of an earlier primary", Some("earlier"), position("old", 500)),
        ("a version that sends no notices", None, position("old", 500)),
    ] {
        let mut rig = Rig::new(false, false);
        notice_stream.inspect(|stream| notice(&mut rig, stream, 0));
        fail_over(&mut rig, stopped_at);
        assert_eq!(rig.pause(), pause(GRACE_MS, Reason::Promotion), "{case}");
    }
}

#[test]
fn a_promotion_that_the_old_primary_did_not_ask_for_has_no_proof() {
    let mut rig = Rig::new(false, false);
    notice(&mut rig, "old", 0);
    promote(&mut rig);
    rig.stays(PROMOTION, GRACE_MS);
}

#[test]
fn a_cluster_primary_that_stands_down_says_where_and_what_is_left_of_its_grace_period() {
    let mut rig = Rig::in_cluster(&["r1"]);
    rig.with(|leadership, now| leadership.started(Some(Reason::Restart), 0, None, now));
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
    rig.with(Leadership::on_replicaof_no_one);
    rig.sentinels_name("me", 1);
    rig.stays(OPEN, 5000);
    rig.confirms(100..=100);
    rig.replica_leaves("old");
    rig.stays(OPEN, 60_000);
}

#[test]
fn until_that_failover_a_long_lease_waits_for_news_of_it() {
    switched_under_sentinels().confirms(1700..=1800);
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
