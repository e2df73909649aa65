//! Random schedules of commands and mishaps, and what must hold of the node through all of them.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::select;
use redis_semaphore_core::{Lease, Needs};

use crate::server::{GRACE_MS, Shorthands, name, seeded};
use crate::stage::Stage;

const NAMES: [&str; 2] = ["s", "t"];
const CALLERS: std::ops::Range<u64> = 1..6;
const LISTENER: u64 = 9;
const LIMIT: i64 = 3;

fn line() -> impl Strategy<Value = String> {
    let lease = || (CALLERS, select(&NAMES[..]), select(&["a", "b", "c", "d", "e"][..]));
    let choice = |options: &'static [&'static str]| select(options);
    let options = (
        choice(&["", " ttl=40", " ttl=40", " ttl=20000", " ttl=60000", " ttl=-1"]),
        choice(&["", " block=0", " block=0", " block=30"]),
        choice(&["", " permits=2", " permits=3", " slot", " slot permits=2"]),
        choice(&["", " inbox=box"]),
        choice(&["", "", " bind", " seniority=100", " priority=1"]),
        choice(&["", "", "", " group=g", " group=g grouplimit=2", " group=h grouplimit=1"]),
    );
    let command = prop_oneof![
        12 => (lease(), choice(&["s", "t", "s", "t", "s,t", "t,s"]), options).prop_map(|((who, _, owner), name, (ttl, block, size, inbox, more, group))| {
            format!("{who}> acquire {name} {owner} limit={LIMIT}{ttl}{block}{size}{inbox}{more}{group}")
        }),
        8 => (lease(), choice(&["release", "release", "release", "refresh", "revoke", "resize"]), choice(&["", " ttl=40", " ttl=60000 permits=2"]))
            .prop_map(|((who, name, owner), verb, ttl)| format!("{who}> {verb} {name} {owner}{ttl}")),
        1 => (lease(), choice(&["reset", "limit"]), 0..=LIMIT, choice(&["", " group=g"])).prop_map(|((who, name, _), verb, limit, group)| format!("{who}> {verb} {name} {limit}{group}")),
        4 => choice(&["", " block=0", " block=20", " count=1"]).prop_map(|how| format!("{LISTENER}> listen box{how}")),
    ];
    let mishap = prop_oneof![
        6 => choice(&["1", "35", "250", "3100"]).prop_map(|ms| format!("* wait {ms}")),
        4 => (choice(&["close", "unblock"]), prop_oneof![4 => CALLERS, 1 => Just(LISTENER)]).prop_map(|(verb, who)| format!("* {verb} {who}")),
        2 => lease().prop_map(|(_, name, owner)| format!("* zrem {name} {owner}")),
        3 => choice(&["flush", "step 20", "grace 100", "writes stop", "writes resume", "disk stalls", "disk resumes"]).prop_map(|what| format!("* {what}")),
    ];
    (prop_oneof![3 => command, 2 => mishap], choice(&["", "", " &"]))
        .prop_map(|(line, turn)| line + turn)
}

/// What the callers have seen of their inbox waits.
#[derive(Default)]
struct Tally {
    awaited: i64,
    read_to: usize,
}

impl Tally {
    fn follow(&mut self, stage: &Stage) {
        for line in &stage.said[std::mem::replace(&mut self.read_to, stage.said.len())..] {
            self.awaited += i64::from(line.ends_with("WAITING"));
            let events =
                line.split_once('[').into_iter().flat_map(|(_, events)| events.split(", "));
            let is_answer = |event: &&str| {
                !["]", "revoked", "ended"].iter().any(|other| event.starts_with(other))
            };
            self.awaited -= events.filter(is_answer).count() as i64;
            assert!(self.awaited >= 0, "an event answers no wait");
            if line.starts_with(&format!("* close {LISTENER}")) {
                self.awaited = 0;
            }
        }
    }
}

fn check_at_rest(stage: &mut Stage, tally: &Tally) {
    let (mut live, mut waiting) = (0, BTreeMap::<_, usize>::new());
    let mut restarted = stage.server.after_losing_everything_but_the_disk();
    for name in NAMES.map(name) {
        let status = stage.server.status(&name);
        let (leases, queue) = (status.leases.unwrap(), status.queue.unwrap());
        assert!(status.used <= LIMIT);
        // `several.rs` says when the others may stand still.
        let is_multi = |owner: &[u8]| {
            stage.said.iter().any(|line| {
                line.contains(',') && line.contains(&format!(" {} limit", owner.escape_ascii()))
            })
        };
        if let Some(head) =
            queue.first().filter(|it| it.request.group.is_none() && !is_multi(&it.owner))
        {
            let limit = status.limit.filter(|_| status.limit_is_set).unwrap_or(LIMIT);
            let taken = status.used + status.reserved;
            assert!(taken + head.request.permits() > limit, "a wake-up was lost");
        }
        for waiter in queue {
            *waiting.entry(waiter.connection.unwrap()).or_default() += 1;
        }
        live += leases.len();
        let restored = restarted.status(&name).leases.unwrap();
        assert!(
            restored.iter().all(|lease| leases.contains(lease)),
            "an ended lease is in the journal"
        );
        let is_long =
            |lease: &&(_, Lease)| lease.1.details.ttl.is_some_and(|ttl| ttl.exceeds(GRACE_MS));
        assert!(
            leases.iter().filter(is_long).all(|it| restored.contains(it)),
            "a long lease is not in it"
        );
    }
    let blocked: BTreeSet<_> = stage.server.blocked.values().copied().collect();
    let in_inbox = waiting.remove(&LISTENER).unwrap_or(0);
    assert!(waiting.keys().eq(&blocked), "a blocked client is in no queue");
    let info = stage.server.info();
    assert_eq!(info.waiters - blocked.len(), tally.awaited as usize, "an inbox wait got no answer");
    assert!(in_inbox >= tally.awaited as usize);
    assert!(info.bound_leases <= live && info.long_leases <= live, "something outlived its lease");
}

fn run(lines: &[String]) {
    let (mut stage, mut tally) = (Stage::new(), Tally::default());
    let listen = format!("{LISTENER}> listen box");
    for line in [&listen].into_iter().chain(lines) {
        let who = line.split_once('>').map(|(who, _)| who.parse().unwrap());
        if who.and_then(|who| stage.server.call_of(who)).is_none() {
            stage.play(line);
        }
        // An inbox that closes by itself is a story of its own.
        if line.starts_with("* wait 3100") && stage.server.call_of(LISTENER).is_none() {
            stage.play(&listen);
        }
        tally.follow(&stage);
    }
    for line in [
        "* writes resume",
        "* disk resumes",
        "* wait 1300",
        &format!("* unblock {LISTENER}"),
        &listen,
    ] {
        stage.play(line);
    }
    tally.follow(&stage);
    check_at_rest(&mut stage, &tally);
    for semaphore in NAMES {
        for (owner, lease) in stage.server.status(&name(semaphore)).leases.unwrap() {
            // A renewal stays even if it is not delivered.
            let call = format!(" {} limit", owner.escape_ascii());
            let may_be_renewal = lines.iter().filter(|line| line.contains(&call)).count() > 1;
            let is_known = stage.delivered.contains(&lease.details.token.unwrap());
            assert!(is_known || may_be_renewal, "a lease is held that nobody knows of");
        }
    }

    for who in CALLERS.chain([LISTENER]) {
        stage.play(&format!("* close {who}"));
    }
    assert_eq!(stage.server.info().bound_leases, 0);
    stage.play("* flush");
    stage.play("* wait 300");
    let (needs, info) = (stage.server.node.needs(), stage.server.info());
    assert_eq!([info.waiters, info.inboxes, info.inbox_events, info.long_leases], [0; 4]);
    assert_eq!(needs, Needs { now_us: needs.now_us, ..Needs::default() });
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn every_call_gets_one_answer_no_wake_up_is_lost_and_nothing_stays_behind(lines in proptest::collection::vec(line(), 1..50)) {
        run(&lines);
    }
}
