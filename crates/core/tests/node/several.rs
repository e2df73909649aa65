//! Waits for several semaphores: all or none, every limit, no deadlock, no starvation and no idle permit.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use redis_semaphore_core::CallId;

use crate::server::{name, seeded};
use crate::stage::{Stage, transcript};

const NAMES: [&str; 4] = ["s", "t", "u", "v"];
const LIMIT: i64 = 3;
const GROUP_LIMIT: i64 = 2;

#[derive(Clone, Debug)]
struct Wish {
    /// Indices of names, and permits.
    parts: Vec<(usize, i64)>,
    group: Option<&'static str>,
    priority: i64,
    seniority_ms: i64,
}

#[derive(Clone, Debug)]
enum Step {
    Come(Wish),
    /// One of those who hold or wait.
    Go(Index),
}

fn wish(groups: &'static [Option<&'static str>], priorities: i64) -> impl Strategy<Value = Wish> {
    let names = subsequence(vec![0, 1, 2, 3], 1..=3).prop_shuffle();
    (names, vec(1..=GROUP_LIMIT, 3), select(groups), 0..priorities, select(&[0, 0, 0, 5, 50][..]))
        .prop_map(|(names, permits, group, priority, seniority_ms)| Wish {
            parts: names.into_iter().zip(permits).collect(),
            group,
            priority,
            seniority_ms,
        })
}

fn steps(wish: impl Strategy<Value = Wish>) -> impl Strategy<Value = Vec<Step>> {
    vec(prop_oneof![3 => wish.prop_map(Step::Come), 2 => any::<Index>().prop_map(Step::Go)], 1..40)
}

const NO_GROUPS: &[Option<&str>] = &[None];
const GROUPS: &[Option<&str>] = &[None, Some("g"), Some("g"), Some("h")];

/// Each caller has a number, which is its owner and its connection.
struct Crowd {
    stage: Stage,
    present: Vec<(usize, Wish)>,
    came: usize,
}

impl Crowd {
    fn new() -> Self {
        Self { stage: Stage::new(), present: Vec::new(), came: 0 }
    }

    fn come(&mut self, wish: &Wish) -> usize {
        self.came += 1;
        let (who, Wish { priority, seniority_ms, .. }) = (self.came, wish);
        let parts: Vec<_> = wish
            .parts
            .iter()
            .map(|(index, permits)| format!("{}*{permits}", NAMES[*index]))
            .collect();
        let group =
            wish.group.map_or(String::new(), |id| format!(" group={id} grouplimit={GROUP_LIMIT}"));
        self.present.push((who, wish.clone()));
        self.stage.play(&format!(
            "{who}> acquire {} {who} limit={LIMIT} ttl=20000 block=0 priority={priority} seniority={seniority_ms}{group}",
            parts.join(",")
        ));
        self.check();
        who
    }

    fn go(&mut self, who: usize) {
        let (_, wish) =
            self.present.remove(self.present.iter().position(|(other, _)| *other == who).unwrap());
        wish.parts
            .iter()
            .for_each(|(index, _)| self.stage.play(&format!("0> release {} {who}", NAMES[*index])));
        self.check();
    }

    fn apply(&mut self, step: &Step) {
        match step {
            Step::Come(wish) => _ = self.come(wish),
            Step::Go(index) if !self.present.is_empty() => self.go(index.get(&self.present).0),
            Step::Go(_) => {}
        }
    }

    fn holders(&self) -> BTreeSet<usize> {
        self.present
            .iter()
            .map(|(who, _)| *who)
            .filter(|&who| self.stage.server.call_of(who as u64).is_none())
            .collect()
    }

    fn used(&mut self, index: usize) -> i64 {
        self.stage.server.status(&name(NAMES[index])).used
    }

    fn check(&mut self) {
        let holders = self.holders();
        assert!(self.present.is_empty() || !holders.is_empty(), "all wait, and nobody holds");
        for (who, wish) in &self.present {
            for (index, permits) in &wish.parts {
                let lease =
                    self.stage.server.lease(&name(NAMES[*index]), who.to_string().as_bytes());
                assert_eq!(
                    lease.map(|lease| lease.details.permits),
                    holders.contains(who).then_some(*permits),
                    "all or none"
                );
            }
        }
        for (index, text) in NAMES.into_iter().enumerate() {
            assert!(self.used(index) <= LIMIT);
            assert!(
                [b"g", b"h"]
                    .iter()
                    .all(|id| self.stage.server.group(&name(text), *id).used <= GROUP_LIMIT)
            );
        }
    }

    /// The rule, without groups: in one order, each waiter reserves what it needs where that fits, and
    /// closes the way where it doesn't. Gives those who then have everything.
    fn who_should_enter(&mut self) -> Vec<usize> {
        let mut free: Vec<_> = (0..NAMES.len()).map(|index| LIMIT - self.used(index)).collect();
        let holders = self.holders();
        let mut waiters: Vec<_> =
            self.present.iter().filter(|(who, _)| !holders.contains(who)).collect();
        waiters.sort_by_key(|(who, wish)| (-wish.priority, -wish.seniority_ms, *who));
        waiters.retain(|(_, wish)| {
            wish.parts.iter().for_each(|&(index, permits)| free[index] -= permits);
            wish.parts.iter().all(|&(index, _)| free[index] >= 0)
        });
        waiters.iter().map(|(who, _)| *who).collect()
    }
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn a_newcomer_enters_exactly_when_the_rule_says_and_no_permit_lies_idle(steps in steps(wish(NO_GROUPS, 2))) {
        let mut crowd = Crowd::new();
        for step in &steps {
            let mut expected = crowd.holders();
            if let Step::Come(wish) = step {
                crowd.present.push((crowd.came + 1, wish.clone()));
                crowd.stage.server.blocked.insert(CallId(0), crowd.came as u64 + 1);
                expected.extend(crowd.who_should_enter());
                crowd.stage.server.blocked.remove(&CallId(0));
                crowd.present.pop();
            }
            crowd.apply(step);
            prop_assert!(matches!(step, Step::Go(_)) || crowd.holders() == expected);
            prop_assert_eq!(crowd.who_should_enter(), []);
        }
    }

    #[test]
    fn no_mix_of_names_groups_priorities_and_seniorities_deadlocks(steps in steps(wish(GROUPS, 3))) {
        let mut crowd = Crowd::new();
        steps.iter().for_each(|step| crowd.apply(step));
        while let Some(&who) = crowd.holders().first() {
            crowd.go(who);
        }
        prop_assert!(crowd.present.is_empty() && crowd.stage.server.node.needs().alarm_at_us.is_none());
    }

    /// Whenever the longest holder leaves, two newcomers arrive.
    #[test]
    fn at_equal_priority_nobody_starves(first in vec(wish(GROUPS, 1), 8), later in vec(wish(GROUPS, 1), 1..4)) {
        let mut crowd = Crowd::new();
        let last = first.iter().map(|wish| crowd.come(wish)).max().unwrap();
        let (mut newcomers, mut by_age) = (later.iter().cycle(), Vec::new());
        for round in 0.. {
            if crowd.present.iter().all(|(who, _)| *who > last) {
                break;
            }
            prop_assert!(round < 100, "somebody starves");
            for wish in newcomers.by_ref().take(2) {
                crowd.come(&Wish { seniority_ms: 0, ..wish.clone() });
            }
            let entered: Vec<_> = crowd.holders().into_iter().filter(|who| !by_age.contains(who)).collect();
            by_age.extend(entered);
            crowd.go(by_age.remove(0));
        }
    }
}

#[test]
fn a_backlog_behind_its_group_limit_holds_up_nobody_at_any_name() {
    transcript(
        "1> acquire s,t a limit=3 group=noisy grouplimit=1
         1< granted a
         2> acquire s,t b limit=3 group=noisy grouplimit=1 block=0
         3> acquire s,t c limit=3 group=noisy grouplimit=1 block=0
         4> acquire s,t q limit=3 group=quiet
         4< granted q
         5> acquire t alone limit=3
         5< granted alone
         1> release s a
         1< ok
         1> release t a
         1< ok
         2< granted b",
    );
}

#[test]
fn a_release_on_any_name_cancels_the_wait_and_frees_what_was_reserved() {
    transcript(
        "1> acquire t a
         1< granted a
         2> acquire s,t b block=0
         3> acquire s c block=0
         1> release t b
         1< nil
         2< refused b
         3< granted c",
    );
}

#[test]
fn a_retry_keeps_what_its_owner_holds_and_waits_for_the_rest() {
    transcript(
        "1> acquire s,t a
         1< granted a
         2> acquire t b block=0
         1> acquire t,s a
         1< granted a
         1> release t a
         1< ok
         2< granted b
         1> acquire s,t a block=0
         2> release t b
         2< ok
         1< granted a
         ? used s
         = 1",
    );
}

#[test]
fn a_group_that_keeps_going_before_an_older_waiter_starves_nobody_at_its_other_names() {
    let mut stage = Stage::new();
    let opening = [
        "1> limit s 2",
        "1> acquire s long ttl=20000",
        "1> acquire s,t g0 group=g",
        "2> acquire s h block=0",
        "3> acquire t x block=0",
    ];
    opening.into_iter().for_each(|line| stage.play(line));
    for round in 0..3 {
        stage.play(&format!("{}> acquire s,t g{} group=g block=0", 10 + round, round + 1));
        ["s", "t"].iter().for_each(|name| stage.play(&format!("1> release {name} g{round}")));
    }
    assert!(stage.said.contains(&"3< granted x".into()), "{:#?}", stage.said);
}

#[test]
fn a_wait_with_a_group_keeps_its_place_at_every_name_through_a_retry_or_by_seniority() {
    for (first_try, seniority) in [("w", 0), ("other", 500)] {
        let mut stage = Stage::new();
        stage.play("1> acquire t h");
        stage.play(&format!("2> acquire s,t {first_try} group=g block=0"));
        stage.play("3> acquire t x block=0");
        stage.play("1> release s other");
        stage.play(&format!("4> acquire s,t w group=g block=0 seniority={seniority}"));
        stage.play("1> release t h");
        assert_eq!(stage.said.last().unwrap(), "4< granted w");
    }
}

#[test]
fn a_group_that_is_paused_gives_back_what_was_reserved_for_it() {
    transcript(
        "1> acquire t h
         1< granted h
         2> acquire s,t w group=g block=0
         3> acquire s x block=0
         1> limit s 0 group=g
         1< 1
         3< granted x",
    );
}

#[test]
fn no_wait_is_granted_during_a_grace_period_though_its_permits_were_reserved_before() {
    transcript(
        "1> acquire t h
         1< granted h
         2> acquire s,t w block=0
         * grace 100
         1> release t h
         1< ok
         * wait 90
         * wait 20
         2< granted w",
    );
}

#[test]
fn a_call_of_higher_priority_disturbs_none_of_the_reservations_that_leave_it_room() {
    let mut stage = Stage::new();
    stage.play("1> limit s 0");
    (10..1010).for_each(|who| stage.play(&format!("{who}> acquire s,t {who} limit=2000 block=0")));
    stage.play("1> acquire t urgent limit=2000 priority=1 &");
    stage.play("1> acquire t plain limit=2000");
    assert_eq!(stage.said.last().unwrap(), "1< granted plain");
}

#[test]
fn every_bound_lease_of_a_wait_ends_with_its_connection() {
    transcript(
        "1> acquire t h
         1< granted h
         2> acquire s,t w block=0 bind
         3> acquire s,t x block=0
         1> release t h
         1< ok
         2< granted w
         * close 2
         3< granted x",
    );
}

#[test]
fn a_multi_acquire_of_one_name_is_served_as_an_acquire_is() {
    transcript(
        "1> acquire s h limit=2 permits=2
         1< granted h
         2> acquire s x limit=2 permits=2 block=0
         3> acquire s, w limit=2 group=g block=0
         1> resize s h permits=1
         1< 1
         3< granted w",
    );
}
