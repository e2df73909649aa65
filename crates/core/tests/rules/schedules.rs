//! Random schedules of commands and mishaps, and what must hold of the scheduler through all of them.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::select;
use redis_semaphore_core::Waiter;
use redis_semaphore_core::scheduler::Gauges;

use crate::rig::seeded;
use crate::stage::{ORDINARY_MS, Stage, name};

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
        3 => choice(&["flush", "grace 100", "writes stop", "writes resume", "replicas lag", "replicas catch-up"]).prop_map(|what| format!("* {what}")),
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
    let (mut live, mut long, mut in_inbox) = (0, BTreeSet::new(), BTreeSet::new());
    for name in NAMES.map(name) {
        let (status, leases) =
            (stage.keyspace.view(&name).status().unwrap(), stage.keyspace.view(&name).leases(99));
        assert!(status.used <= LIMIT);
        let queue = stage.scheduler.queue(&name);
        // `several.rs` says when the others may stand still.
        let is_plain =
            |waiter: &Waiter| waiter.call.joint.is_none() && waiter.request.group.is_none();
        if let Some(head) =
            queue.and_then(|queue| queue.iter().next()).filter(|head| is_plain(head))
        {
            let limit = status.limit.filter(|_| status.limit_is_set).unwrap_or(LIMIT);
            assert!(status.used + head.request.permits() > limit, "a wake-up was lost");
        }
        let waiters = queue.into_iter().flat_map(|queue| queue.iter());
        in_inbox.extend(
            waiters
                .map(|waiter| waiter.call.ticket)
                .filter(|ticket| !stage.parked.contains_key(ticket)),
        );
        live += leases.len();
        for (owner, lease) in leases {
            let is_long = lease.record.ttl.is_some_and(|ttl| ttl.exceeds(ORDINARY_MS));
            long.extend(is_long.then(|| (name.clone(), owner.into())));
        }
    }
    let (gauges, noted) = (stage.scheduler.gauges(), stage.recovery().held);
    assert_eq!(gauges.waits, stage.parked.len() + in_inbox.len(), "a parked call is in no queue");
    assert_eq!(tally.awaited, in_inbox.len() as i64, "an inbox wait got no answer");
    assert!(gauges.bound_leases <= live && noted.len() <= live, "something outlived its lease");
    assert!(long.iter().all(|id| noted.contains_key(id)), "a long lease is not in the file");
}

fn run(lines: &[String]) {
    let (mut stage, mut tally) = (Stage::new(), Tally::default());
    let listen = format!("{LISTENER}> listen box");
    for line in [&listen].into_iter().chain(lines) {
        let who = line.split_once('>').map(|(who, _)| who.parse().unwrap());
        if who.and_then(|who| stage.ticket_of(who)).is_none() {
            stage.play(line);
        }
        // An inbox that closes by itself is a story of its own.
        if line.starts_with("* wait 3100") && stage.ticket_of(LISTENER).is_none() {
            stage.play(&listen);
        }
        tally.follow(&stage);
    }
    for line in [
        "* writes resume",
        "* replicas catch-up",
        "* wait 1300",
        &format!("* unblock {LISTENER}"),
        &listen,
    ] {
        stage.play(line);
    }
    tally.follow(&stage);
    check_at_rest(&mut stage, &tally);
    for semaphore in NAMES {
        for (owner, lease) in stage.keyspace.view(&name(semaphore)).leases(99) {
            // A renewal stays even if it is not delivered.
            let call = format!(" {} limit", owner.escape_ascii());
            let may_be_renewal = lines.iter().filter(|line| line.contains(&call)).count() > 1;
            let is_known = stage.delivered.contains(&lease.record.token.unwrap());
            assert!(is_known || may_be_renewal, "a lease is held that nobody knows of");
        }
    }

    for who in CALLERS.chain([LISTENER]) {
        stage.play(&format!("* close {who}"));
    }
    assert_eq!(stage.scheduler.gauges().bound_leases, 0);
    stage.play("* flush");
    stage.play("* wait 300");
    assert_eq!((stage.scheduler.next_us(), stage.scheduler.gauges()), (None, Gauges::default()));
    assert!(!stage.scheduler.follows_turns() && stage.recovery().held.is_empty());
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn every_call_gets_one_answer_no_wake_up_is_lost_and_nothing_stays_behind(lines in proptest::collection::vec(line(), 1..50)) {
        run(&lines);
    }
}
