//! A cluster: its layout, its primaries as voters, and grace periods that go with a slot.

use redis_semaphore_core::leadership::Leadership;
use redis_semaphore_core::leadership::{Layout, MARGIN_MS, Message, Outgoing};
use redis_semaphore_core::{Error, Reason};

use crate::rig::{DOUBT, GRACE_MS, OPEN, Rig, owner, pause, three_shards};

const NODES: &str = "\
aa 10.0.0.1:7000@17000 myself,master - 0 0 1 connected 0-99 200 [200->-bb] [300-<-bb]
bb fd00::2:7001@17001,host-b,shard-id=1 master,fail? - 0 1 2 connected 100-199 300
cc :7002@17002 master,fail - 0 1 3 disconnected 400-499
dd ?:7003@17003 master,nofailover - 0 1 4 connected 500
ee 10.0.0.5:7004@17004 slave aa 0 1 1 connected
ff 10.0.0.6:7005@17005 master - 0 1 0 connected [7-<-aa]
";

fn sees_failing(rig: &mut Rig, failing: &[&str]) {
    let mut layout = three_shards(0);
    layout.owners.iter_mut().for_each(|owner| owner.is_failing = failing.contains(&&*owner.id));
    rig.sees(layout);
}

fn grace_of_p1(left_ms: u32) -> Message {
    Message::Grace { left_ms, slots: vec![5001..=10_000] }
}

#[test]
fn the_layout_has_the_owners_of_slots_and_ignores_moves_under_way() {
    let layout = Layout::parse(NODES);
    let owners = layout.owners.iter().map(|owner| (&*owner.id, owner.is_failing));
    assert!(owners.eq([("aa", false), ("bb", true), ("cc", true), ("dd", false)]));
    assert_eq!(layout.own_slots(), [0..=99, 200..=200]);
    assert_eq!(layout.own_replicas, 1);
    assert_eq!(Layout::parse("ERR not a cluster\n\n"), Layout::default());
}

#[test]
fn a_redirection_needs_another_owner_whose_address_is_known() {
    let layout = Layout::parse(NODES);
    let moved = Error::Moved { slot: 300, ip: "fd00::2".parse().unwrap(), port: 7001 };
    assert_eq!(layout.redirection(300), Some(moved));
    assert_eq!([200, 400, 500, 9999].map(|slot| layout.redirection(slot)), [const { None }; 4]);
}

#[test]
fn a_primary_that_is_cut_off_stops_within_the_margin() {
    let mut rig = Rig::in_cluster(&["r1"]);
    rig.is_cut_off();
    assert_eq!(rig.long_write(), None);
    rig.becomes(DOUBT, 0..=MARGIN_MS - 4000);
    rig.stays(DOUBT, 600_000);
}

#[test]
fn a_healthy_primary_asks_the_others_nothing() {
    let mut rig = Rig::in_cluster(&["r1"]);
    rig.questions = 0;
    rig.stays(OPEN, 60_000);
    assert_eq!(rig.questions, 0);
}

#[test]
fn most_of_the_primaries_stand_in_for_a_dead_replica() {
    let mut rig = Rig::in_cluster(&["r1"]);
    rig.opinions.remove("p2");
    rig.replica_leaves("r1");
    rig.confirms(1500..=2000);
    rig.confirms(0..=0);
    rig.stays(OPEN, 60_000);

    rig.opinions.clear();
    rig.becomes(DOUBT, 1000..=2500);
}

#[test]
fn primaries_that_know_of_a_successor_do_not_back_it() {
    let mut rig = Rig::in_cluster(&["r1"]);
    rig.replica_leaves("r1");
    rig.run(500);
    rig.opinions = [("p1", false), ("p2", false)].into();
    assert_eq!(rig.long_write(), None);
    rig.becomes(DOUBT, 0..=500);
}

#[test]
fn answers_from_the_buffers_of_a_frozen_primary_prove_nothing() {
    let mut rig = Rig::in_cluster(&["r1"]);
    let asked_us = rig.now().steady_us;
    rig.is_cut_off();
    rig.stalls(20_000);
    rig.receives("p1", Message::Answer { asked_us, agrees: true });
    // This one answers an earlier run, whose clock was ahead.
    rig.receives("p2", Message::Answer { asked_us: i64::MAX, agrees: true });
    rig.stays(DOUBT, 10_000);
}

#[test]
fn it_backs_only_an_owner_of_slots_that_is_not_failing() {
    let mut rig = Rig::in_cluster(&[]);
    sees_failing(&mut rig, &["p2"]);
    for (sender, agrees) in [("p1", true), ("p2", false), ("replaced", false)] {
        rig.receives(sender, Message::Question { asked_us: 7 });
        let answer = Outgoing::Send(Some(sender.into()), Message::Answer { asked_us: 7, agrees });
        assert_eq!(rig.leadership.take_outgoing(), [answer]);
    }
}

#[test]
fn it_takes_more_than_half_of_the_primaries_and_a_lone_shard_has_no_voters() {
    for (shards, state) in [(1, OPEN), (2, DOUBT)] {
        let mut rig = Rig::new(true, true);
        let mut layout = three_shards(1);
        layout.owners.truncate(shards);
        rig.sees(layout);
        let mut rig = rig.settled_with(&["r1"]);
        rig.replica_leaves("r1");
        rig.run(4000);
        rig.stays(state, 60_000);
    }
}

#[test]
fn a_replica_that_the_cluster_lists_counts_though_it_never_connected() {
    let mut rig = Rig::in_cluster(&["r1"]);
    rig.sees(three_shards(2));
    rig.stays(OPEN, 10_000);
    rig.opinions.clear();
    rig.becomes(DOUBT, 0..=2500);
    rig.sees(three_shards(1));
    rig.becomes(OPEN, 0..=200);
}

#[test]
fn a_grace_period_is_announced_again_and_again_and_so_is_an_early_end() {
    let mut rig = Rig::in_cluster(&[]);
    let announcement =
        |left_ms| Outgoing::Send(None, Message::Grace { left_ms, slots: vec![0..=5000] });
    rig.begins_grace(Reason::Restart);
    rig.run(700);
    assert_eq!(rig.told, [34_900, 34_600, 34_300].map(announcement));

    rig.with(Leadership::end_grace);
    rig.run(5000);
    assert_eq!(rig.told[3..], [announcement(0)]);
}

#[test]
fn the_rest_of_a_grace_period_comes_with_a_slot_and_pauses_no_other() {
    let mut rig = Rig::in_cluster(&[]);
    rig.receives("p1", grace_of_p1(20_000));
    rig.run(5000);
    assert_eq!(rig.with(Leadership::longest_pause), None);

    let layout = vec![owner("me", 0..=8000), owner("p1", 8001..=10_000)];
    assert!(rig.sees(Layout { owners: layout, ..Layout::default() }));
    assert_eq!(rig.pause_of("{c}"), pause(15_000, Reason::SlotMove));
    assert_eq!(rig.pause_of("{b}"), None);
    assert_eq!(rig.with(Leadership::longest_pause), pause(15_000, Reason::SlotMove));

    rig.run(100);
    let onward = Message::Grace { left_ms: 14_900, slots: vec![0..=8000] };
    assert_eq!(rig.told, [Outgoing::Send(None, onward)]);
    rig.run(14_900);
    assert_eq!(rig.pause_of("{c}"), None);
    assert!(!rig.leadership.awaits_slots());
}

#[test]
fn only_the_owner_of_a_slot_starts_or_ends_its_grace_period() {
    let mut rig = Rig::in_cluster(&[]);
    let everything = Message::Grace { left_ms: GRACE_MS as u32, slots: vec![0..=u16::MAX] };
    rig.receives("replaced", everything.clone());
    rig.receives("p2", everything);
    assert_eq!([rig.pause_of("{b}"), rig.pause_of("{c}")], [None, None]);

    rig.receives("p1", grace_of_p1(20_000));
    rig.receives("p2", grace_of_p1(0));
    assert_eq!(rig.pause_of("{c}"), pause(20_000, Reason::SlotMove));
    rig.receives("p1", grace_of_p1(0));
    assert_eq!(rig.pause_of("{c}"), None);
}
