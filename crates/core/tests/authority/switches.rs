//! `FAILOVER` and `CLUSTER FAILOVER`: no grace period with the old primary's word, and all of it without.

use redis_semaphore_core::authority::{Action, Bulletin, Message, Position};
use redis_semaphore_core::{Authority, Reason};

use crate::rig::{DOUBT, GRACE_MS, Node, OPEN, choice, pause, position};

const PROMOTION: Option<Reason> = Some(Reason::Promotion);

fn bulletin(node: &mut Node, stream: &str, left_ms: u32) {
    let bulletin = Bulletin { stream: stream.into(), left_ms };
    node.with(|authority, now| authority.hear_bulletin(bulletin, now));
}

/// It has the old primary's stream up to 500.
fn promote(node: &mut Node) {
    node.with(|authority, now| authority.promoted(position("old", 500), now));
}

fn fail_over(node: &mut Node, stopped_at: Position) {
    node.authority.hear_failover_request(stopped_at);
    promote(node);
}

fn stood_down(node: &mut Node, at: Position, left_ms: u32) {
    node.receives("old", Message::StoodDown { at, left_ms });
}

/// The new primary after `FAILOVER`, while the Sentinels still name the old one, now its replica.
fn switched_under_sentinels() -> Node {
    let mut node = Node::new(false, false);
    node.sentinels_name("old", 0);
    node.run(10_000);
    bulletin(&mut node, "old", 0);
    fail_over(&mut node, position("old", 500));
    node.replica_joins("old");
    node
}

#[test]
fn a_bulletin_survives_its_text_and_other_pings_are_none() {
    let bulletin = Bulletin { stream: "abc".into(), left_ms: 1234 };
    assert_eq!(Bulletin::parse(bulletin.text().as_bytes()), Some(bulletin));
    for text in ["hello", "semaphore-grace abc", "semaphore-grace abc -1", "semaphore-grace a 1 2"]
    {
        assert_eq!(Bulletin::parse(text.as_bytes()), None, "{text}");
    }
}

#[test]
fn replicas_are_told_when_they_join_and_when_the_end_of_the_grace_period_moves() {
    let mut node = Node::primary(&["r1"]);
    node.with(|authority, now| authority.started(Some(Reason::Restart), now.steady_us, None, now));
    node.run(5000);
    node.replica_joins("r2");
    node.run(5000);
    node.with(Authority::end_grace);
    node.run(GRACE_MS);
    assert_eq!(node.told, [34_900, 29_900, 0].map(|left_ms| Action::TellReplicas { left_ms }));
}

#[test]
fn a_failover_that_lost_nothing_pauses_nothing() {
    let mut node = Node::new(false, false);
    bulletin(&mut node, "old", 0);
    fail_over(&mut node, position("old", 500));
    node.stays(OPEN, 10_000);
}

#[test]
fn what_was_left_of_the_old_primarys_grace_period_still_runs() {
    let mut node = Node::new(false, false);
    bulletin(&mut node, "old", 20_000);
    node.run(8000);
    fail_over(&mut node, position("old", 500));
    assert_eq!(node.pause(), pause(12_000, Reason::Handover));
    node.becomes(OPEN, 12_000..=12_000);
}

#[test]
fn a_failover_without_proof_takes_the_whole_grace_period() {
    for (case, bulletins_stream, stopped_at) in [
        ("FORCE, with writes outstanding", Some("old"), position("old", 900)),
        ("an old primary that restarted", Some("old"), position("restarted", 500)),
        ("a bulletin of an earlier primary", Some("earlier"), position("old", 500)),
        ("a version that sends no bulletins", None, position("old", 500)),
    ] {
        let mut node = Node::new(false, false);
        bulletins_stream.inspect(|stream| bulletin(&mut node, stream, 0));
        fail_over(&mut node, stopped_at);
        assert_eq!(node.pause(), pause(GRACE_MS, Reason::Promotion), "{case}");
    }
}

#[test]
fn a_promotion_that_the_old_primary_did_not_ask_for_has_no_proof() {
    let mut node = Node::new(false, false);
    bulletin(&mut node, "old", 0);
    promote(&mut node);
    node.stays(PROMOTION, GRACE_MS);
}

#[test]
fn a_cluster_primary_that_stands_down_says_where_and_what_is_left_of_its_grace_period() {
    let mut node = Node::in_cluster(&["r1"]);
    node.with(|authority, now| authority.started(Some(Reason::Restart), 0, None, now));
    for _ in 0..2 {
        node.with(|authority, now| authority.demoted(position("old", 500), now));
    }
    let word = Message::StoodDown { at: position("old", 500), left_ms: 25_000 };
    assert_eq!(node.authority.take_actions(), [Action::Send(None, word)]);
}

#[test]
fn in_a_cluster_the_word_comes_after_the_promotion() {
    for (left_ms, rest) in [(0, None), (9000, pause(9000, Reason::Handover))] {
        let mut node = Node::new(false, true);
        promote(&mut node);
        node.stays(PROMOTION, 300);
        stood_down(&mut node, position("old", 500), left_ms);
        assert_eq!(node.pause(), rest);
    }
}

#[test]
fn in_a_cluster_a_word_about_another_point_or_stream_proves_nothing() {
    let mut node = Node::new(false, true);
    promote(&mut node);
    for at in [position("old", 900), position("restarted", 500), position("another shard", 500)] {
        stood_down(&mut node, at, 0);
    }
    node.stays(PROMOTION, GRACE_MS);
}

#[test]
fn the_word_ends_no_grace_period_that_has_another_cause() {
    let mut node = Node::new(false, true);
    promote(&mut node);
    node.wall_clock_lead_ms += 60_000;
    stood_down(&mut node, position("old", 500), 0);
    assert_eq!(node.pause(), pause(GRACE_MS, Reason::ClockStep));
}

#[test]
fn sentinels_own_failover_to_the_same_server_pauses_nothing() {
    let mut node = switched_under_sentinels();
    node.stays(OPEN, 50_000);
    node.with(Authority::hear_appointment);
    node.sentinels_name("me", 1);
    node.stays(OPEN, 5000);
    node.confirms(100..=100);
    node.replica_leaves("old");
    node.stays(OPEN, 60_000);
}

#[test]
fn until_that_failover_a_long_lease_waits_for_news_of_it() {
    switched_under_sentinels().confirms(1700..=1800);
}

#[test]
fn sentinels_own_failover_to_another_server_stops_this_one() {
    let mut node = switched_under_sentinels();
    node.run(50_000);
    // The other is a replica of the old primary, which goes on acknowledging to this server.
    node.sentinels_name("other", 1);
    node.hears("s1", choice("other", 1));
    assert_eq!(node.long_write(), None);
    node.stays(DOUBT, 2000);
}
