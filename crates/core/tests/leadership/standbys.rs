//! `semaphore.confirm all`: whom a primary names, and when a replica may count on having been named.

use redis_semaphore_core::leadership::{
    AddressDigest, Layout, Leadership, Link, Message, Outgoing, PrimaryNotice, Replica,
};
use redis_semaphore_core::{Now, Reason};

use crate::rig::{GRACE_MS, OPEN, Rig, config, owner, pause, three_shards};

const PROMOTION: Option<Reason> = Some(Reason::Promotion);

fn naming(rig: &Rig, address: &str) -> PrimaryNotice {
    PrimaryNotice {
        stream: "old".into(),
        grace_ms: GRACE_MS,
        left_ms: 0,
        replicas: 1,
        epoch: 0,
        sent_at: rig.now().unix_ms(),
        term: 1,
        is_stopping: false,
        in_sync: vec![AddressDigest::of(address)],
    }
}

fn reads(rig: &mut Rig, notice: PrimaryNotice) {
    let link = Link::Up { notice: Some(notice), own_address: "me".into() };
    rig.with(|leadership, now| leadership.on_link(link, now));
}

fn is_named(rig: &mut Rig) {
    let notice = naming(rig, "me");
    reads(rig, notice);
}

fn joins_for(rig: &mut Rig, ms: i64) {
    rig.with(|leadership, now| leadership.on_link(Link::Joining, now));
    rig.run(ms);
    rig.with(|leadership, now| leadership.on_link(Link::Joining, now));
    rig.with(|leadership, now| leadership.on_link(Link::Down, now));
}

fn standby_under_sentinels() -> Rig {
    let mut rig = Rig::new(false, false);
    rig.sentinels_name("old", 0);
    rig.run(10_000);
    is_named(&mut rig);
    rig
}

/// Gives the state that it is in once the Sentinels have named it.
fn after_a_failover(rig: &mut Rig) -> Option<Reason> {
    rig.run(5000);
    rig.promote(true);
    assert_eq!(rig.state(), PROMOTION);
    rig.sentinels_name("me", 1);
    rig.run(2000);
    rig.state()
}

fn confirming(mut rig: Rig) -> Rig {
    rig.leadership.set_confirms_all(true);
    rig.leadership.allow_naming_replicas(true);
    rig.run(500);
    rig
}

fn named(rig: &mut Rig) -> Vec<AddressDigest> {
    rig.with(|leadership, now| leadership.notice("own".into(), now)).in_sync
}

#[test]
fn a_standby_grants_as_soon_as_a_majority_of_the_sentinels_names_it() {
    assert_eq!(after_a_failover(&mut standby_under_sentinels()), OPEN);
}

#[test]
fn a_connection_that_a_dying_primary_still_takes_costs_no_grace_period() {
    let mut rig = standby_under_sentinels();
    joins_for(&mut rig, 100);
    assert_eq!(after_a_failover(&mut rig), OPEN);
}

#[test]
fn a_standby_serves_the_rest_of_its_primarys_grace_period() {
    let mut rig = standby_under_sentinels();
    let notice = PrimaryNotice { left_ms: 20_000, ..naming(&rig, "me") };
    reads(&mut rig, notice);
    after_a_failover(&mut rig);
    assert_eq!(rig.pause(), pause(13_000, Reason::PlannedSwitch));
}

#[test]
fn a_replica_with_any_cause_to_think_that_it_was_dropped_serves_a_grace_period() {
    let causes: [fn(&mut Rig); 8] = [
        |rig| rig.stalls(700),
        |rig| rig.wall_clock_lead_ms += 100,
        |rig| joins_for(rig, 300),
        |rig| rig.run(120_000),
        |rig| reads(rig, naming(rig, "another")),
        |rig| {
            let late = naming(rig, "me");
            rig.run(1100);
            reads(rig, PrimaryNotice { sent_at: late.sent_at + 1, ..late });
        },
        |rig| {
            rig.these_name(&["s1"], "old", 0);
            rig.run(4000);
            rig.sentinels_name("old", 0);
        },
        |rig| {
            // The notice lay in its buffer while it was stalled.
            let early = naming(rig, "me");
            rig.stalls(700);
            reads(rig, PrimaryNotice { sent_at: early.sent_at + 1, ..early });
        },
    ];
    for (number, cause) in causes.into_iter().enumerate() {
        let mut rig = standby_under_sentinels();
        cause(&mut rig);
        assert_eq!(after_a_failover(&mut rig), PROMOTION, "{number}");

        let mut rig = standby_under_sentinels();
        cause(&mut rig);
        rig.run(4000);
        is_named(&mut rig);
        assert_eq!(after_a_failover(&mut rig), OPEN, "{number}, and then a fresh notice");
    }
}

#[test]
fn the_hellos_that_name_a_standby_may_be_late_but_not_so_late_that_it_could_have_been_dropped() {
    for (silence_ms, state) in [(3400, OPEN), (3600, PROMOTION)] {
        let mut rig = standby_under_sentinels();
        rig.these_name(&[], "old", 0);
        ["s1", "s2"].iter().for_each(|sentinel| rig.hears(sentinel, config("old", 0)));
        rig.run(1000);
        rig.promote(true);
        rig.run(silence_ms - 1000);
        ["s1", "s2"].iter().for_each(|sentinel| rig.hears(sentinel, config("me", 1)));
        assert_eq!(rig.state(), state, "after {silence_ms} ms");
    }
}

#[test]
fn without_voters_no_replica_is_named_and_none_counts_on_it() {
    assert_eq!(named(&mut confirming(Rig::primary(&["r1"]))), []);
    let mut rig = Rig::new(false, false);
    is_named(&mut rig);
    rig.promote(false);
    rig.stays(PROMOTION, 5000);
}

#[test]
fn leases_last_longer_by_as_much_as_the_successors_clock_may_be_ahead() {
    let mut rig = standby_under_sentinels();
    rig.run(1000);
    let notice = naming(&rig, "me");
    reads(&mut rig, PrimaryNotice { sent_at: notice.sent_at - 800, ..notice });
    assert_eq!(after_a_failover(&mut rig), OPEN);
    assert_eq!(rig.leadership.with_lag(rig.now()).lag_ms, 800);
}

#[test]
fn only_replicas_that_are_in_sync_and_answer_are_named() {
    let mut rig = confirming(Rig::under_sentinels(&["r1", "r2", "r3a", "r3b"]));
    rig.replica_begins_its_first_sync("r4");
    rig.replica_answers("r2", false);
    rig.replica_answers("r3b", false);
    rig.long_write();
    assert_eq!(named(&mut rig), [AddressDigest::of("r1")]);
}

#[test]
fn an_address_is_not_named_while_a_replica_that_was_dropped_from_behind_it_may_be_a_standby() {
    let now_at = |steady_us| Now { steady_us, unix_us: steady_us, lag_ms: 0 };
    let mut leadership = Leadership::new(GRACE_MS, true, true, now_at(0));
    leadership.on_layout(three_shards(0), now_at(0));
    leadership.set_confirms_all(true);
    leadership.allow_naming_replicas(true);
    let mut named_with = |count, second: i64| {
        let now = now_at(second * 1_000_000);
        let replica = Replica { address: "shared".into(), offset: second + 1, is_online: true };
        leadership.on_replicas(second, &vec![replica; count], now);
        // The operator's word drops whoever is silent, as the voters' would.
        leadership.end_grace(now);
        leadership.notice("own".into(), now).in_sync.len()
    };
    assert_eq!(named_with(2, 1), 1);
    named_with(1, 2);
    assert_eq!([named_with(1, 10), named_with(1, 120), named_with(1, 130)], [0, 0, 1]);
}

#[test]
fn it_goes_on_confirming_until_the_replicas_know_that_it_was_turned_off() {
    let mut rig = confirming(Rig::under_sentinels(&["r1"]));
    rig.replica_answers("r1", false);
    rig.leadership.set_confirms_all(false);
    rig.run(1000);
    assert_eq!(rig.leadership.ordinary_ms(), 0);
    rig.replica_answers("r1", true);
    rig.run(2500);
    assert_eq!(rig.leadership.ordinary_ms(), 30_000);
}

#[test]
fn a_replica_that_is_silent_together_with_a_sentinel_is_waited_for_until_it_misses_the_others() {
    for (sentinels, waits_ms) in
        [(&["s1", "s2", "s3"][..], 1500..=3500), (&["s1", "s2"], 3800..=5800)]
    {
        let mut rig = confirming(Rig::under_sentinels(&["r1"]));
        rig.these_name(sentinels, "me", 0);
        rig.replica_answers("r1", false);
        let began_ms = rig.now_ms;
        while rig.long_write().is_none() {}
        assert!(waits_ms.contains(&(rig.now_ms - began_ms)), "{}", rig.now_ms - began_ms);
    }
}

#[test]
fn a_clusters_standby_needs_the_word_of_enough_primaries_to_meet_every_majority() {
    for (answers, state) in
        [(&[true][..], PROMOTION), (&[true, true], OPEN), (&[false, true], PROMOTION)]
    {
        let mut rig = Rig::new(false, true);
        let mut layout = Layout { own_primary: Some("old".into()), ..three_shards(0) };
        layout.owners[0] = owner("old", 0..=5000);
        rig.sees(layout);
        is_named(&mut rig);
        rig.promote(false);
        rig.sees(three_shards(0));
        rig.opinions = [("p1", true), ("p2", true)].into();
        rig.run(300);
        let question =
            Message::WasStandby { primary: "old".into(), replica: AddressDigest::of("me") };
        assert!(rig.told.contains(&Outgoing::Send(Some("p2".into()), question)));
        for (&was_standby, sender) in answers.iter().zip(["p1", "p2"]) {
            rig.receives(sender, Message::StandbyAnswer { was_standby });
        }
        assert_eq!(rig.state(), state, "{answers:?}");
    }
}

#[test]
fn a_clusters_primary_remembers_whom_another_may_have_dropped() {
    let mut rig = Rig::in_cluster(&[]);
    let [kept, dropped] = ["kept", "dropped"].map(AddressDigest::of);
    rig.receives("p1", Message::Standbys { replicas: vec![kept] });
    let mut layout = three_shards(0);
    layout.owners[1] = owner("successor", 5001..=10_000);
    rig.sees(layout);
    rig.receives("p1", Message::Standbys { replicas: vec![dropped] });
    for (replica, was_standby) in [(kept, true), (dropped, false)] {
        rig.receives("successor", Message::WasStandby { primary: "p1".into(), replica });
        let answer =
            Outgoing::Send(Some("successor".into()), Message::StandbyAnswer { was_standby });
        assert_eq!(rig.leadership.take_outgoing(), [answer]);
    }
}
