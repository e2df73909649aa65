//! Waits for several semaphores: all or none, every limit, no deadlock, no starvation and no idle permit.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};

use crate::server::{Shorthands, name, seeded};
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
            for id in ["g", "h"] {
                let firsts = self.present.iter().filter(|(who, wish)| {
                    holders.contains(who) && wish.group == Some(id) && wish.parts[0].0 == index
                });
                assert!(
                    firsts.map(|(_, wish)| wish.parts[0].1).sum::<i64>() <= GROUP_LIMIT,
                    "{text}"
                );
            }
        }
    }

    /// Without groups: every waiter lacks permits at one of its names, or needs one at which permits are
    /// set aside or an earlier waiter lacks them. So nobody waits for a name that has room for all.
    fn check_that_no_permit_is_idle(&mut self) {
        let statuses = NAMES.map(|text| self.stage.server.status(&name(text)));
        let holders = self.holders();
        let waiters = || self.present.iter().filter(|(who, _)| !holders.contains(who));
        let order = |(who, wish): &(usize, Wish)| (-wish.priority, -wish.seniority_ms, *who);
        for waiter in waiters() {
            let is_held_up_at = |&(index, _): &(usize, i64)| {
                let free = LIMIT - statuses[index].used - statuses[index].reserved;
                let up_to_it = waiters().filter(|other| order(other) <= order(waiter));
                up_to_it
                    .flat_map(|(_, wish)| &wish.parts)
                    .any(|part| part.0 == index && part.1 > free)
            };
            assert!(waiter.1.parts.iter().any(is_held_up_at), "{waiter:?} could have entered");
        }
    }
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn no_permit_lies_idle_while_a_caller_needs_only_names_with_room(steps in steps(wish(NO_GROUPS, 2))) {
        let mut crowd = Crowd::new();
        for step in &steps {
            crowd.apply(step);
            crowd.check_that_no_permit_is_idle();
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

    #[test]
    fn at_equal_priority_nobody_starves(first in vec(wish(NO_GROUPS, 1), 8), later in vec(wish(NO_GROUPS, 1), 1..4)) {
        assert_all_get_in(&first, &later);
    }

    /// A group that keeps its share by its own later calls can be passed for as long as it does.
    #[test]
    fn no_group_starves_another(
        first in vec(wish(&[Some("g"), Some("h")], 1), 8),
        later in vec(wish(&[None, Some("x"), Some("y")], 1), 1..4),
    ) {
        assert_all_get_in(&first, &later);
    }
}

/// Whenever the longest holder leaves, two newcomers arrive.
fn assert_all_get_in(first: &[Wish], later: &[Wish]) {
    let mut crowd = Crowd::new();
    let last = first.iter().map(|wish| crowd.come(wish)).max().unwrap();
    let (mut newcomers, mut by_age) = (later.iter().cycle(), Vec::new());
    for _ in 0..100 {
        if crowd.present.iter().all(|(who, _)| *who > last) {
            return;
        }
        for wish in newcomers.by_ref().take(2) {
            crowd.come(&Wish { seniority_ms: 0, ..wish.clone() });
        }
        let entered: Vec<_> =
            crowd.holders().into_iter().filter(|who| !by_age.contains(who)).collect();
        by_age.extend(entered);
        crowd.go(by_age.remove(0));
    }
    panic!("somebody starves");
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
fn a_waiter_that_one_name_holds_up_delays_nobody_at_the_others_and_the_status_says_why() {
    transcript(
        "1> acquire shared@4,rate/60000 a group=noisy
         1< granted a
         2> acquire shared@4,rate/60000 b group=noisy block=0
         3> acquire shared@4,rate/60000 c group=noisy block=0
         4> acquire shared@4*3 quiet
         4< granted quiet
         ? why shared
         = b:limit@rate c:limit@rate
         ? reserved shared
         = 0",
    );
}

/// `w` needs both, and has been passed at `t` while it waited at `s`.
const STARVING: &str = "1> acquire s h
     1< granted h
     2> acquire s,t w group=g block=0
     1> acquire t passer
     1< granted passer
     1> release s h
     1< ok
     ? reserved s
     = 1
     3> acquire s x block=0";

#[test]
fn a_waiter_that_was_passed_has_permits_set_aside_until_it_gets_in() {
    transcript(&format!("{STARVING}\n 1> release t passer\n 1< ok\n 2< granted w"));
}

#[test]
fn what_was_set_aside_is_freed_when_the_wait_ends_or_a_pause_or_a_limit_holds_it_up() {
    for rest in [
        "1> release t w\n 1< nil\n 2< refused w",
        "1> limit s 0 group=g\n 1< 1",
        "1> pause t 5000\n 1< 5000",
        "1> pause t 5000 group=g\n 1< 5000",
        "1> limit t 0\n 1< 1",
    ] {
        transcript(&format!("{STARVING}\n {rest}\n 3< granted x"));
    }
}

#[test]
fn a_higher_priority_does_not_pass_a_waiter() {
    transcript(
        "1> acquire s h
         1< granted h
         2> acquire s,t w block=0
         1> acquire t urgent priority=1
         1< granted urgent
         1> release s h
         1< ok
         3> acquire s x
         3< granted x",
    );
}

#[test]
fn a_retry_by_an_owner_that_holds_one_name_does_not_wait_behind_a_caller_that_needs_it() {
    transcript(
        "1> acquire a x ttl=-1
         1< granted x
         2> acquire a,b y block=0
         1> acquire a,b x block=0
         1< granted x",
    );
}

/// Each group keeps a backlog of calls of its own size, and gives the permits that each has had.
fn shares_under_a_backlog(groups: [(i64, i64); 2]) -> [i64; 2] {
    let (mut stage, mut permits) = (Stage::new(), [0; 2]);
    stage.play("1> pause tokens 100");
    for who in 10..1610 {
        let (group, (weight, size)) = (who % 2, groups[who % 2]);
        stage.play(&format!("{who}> acquire calls@9999,tokens@400*{size}/1000 {who} group={group} weight={weight} block=0"));
    }
    stage.play("* wait 2500");
    for line in stage.said.iter().filter(|line| line.contains("< granted")) {
        let group = line.rsplit(' ').next().unwrap().parse::<usize>().unwrap() % 2;
        permits[group] += groups[group].1;
    }
    permits
}

#[test]
fn at_the_bottleneck_groups_share_the_permits_by_weight_whatever_the_size_of_their_calls() {
    assert_eq!(shares_under_a_backlog([(1, 1), (1, 10)]), [600, 600]);
    assert_eq!(shares_under_a_backlog([(3, 10), (1, 2)]), [900, 300]);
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
fn a_backlog_that_another_name_holds_up_costs_a_grant_no_work() {
    let work_beside = |waiters: usize| {
        let mut stage = Stage::new();
        stage.play("1> limit s 0");
        (10..10 + waiters).for_each(|who| {
            stage.play(&format!("{who}> acquire t,s {who} group={} block=0", who % 50))
        });
        let before = stage.server.host.work.get();
        stage.play("1> acquire t quiet group=quiet");
        assert_eq!(stage.said.last().unwrap(), "1< granted quiet");
        stage.server.host.work.get() - before
    };
    assert_eq!(work_beside(1), work_beside(1000));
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
