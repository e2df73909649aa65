//! Groups' shares of a window, where their calls also need another name.

use crate::stage::{Stage, transcript};

/// Two groups have a backlog of calls of 30 and 300 tokens, five at a time and each this long, under a rate of 9,000
/// in 6 s. Gives the tokens that each has had in the three windows after the first.
fn shares_of_five_calls_at_a_time(call_ms: i64) -> [i64; 2] {
    let (mut stage, sizes) = (Stage::new(), [30, 300]);
    for who in 10..1110 {
        let group = usize::from(who % 8 == 0);
        let names = format!("calls@20,tokens@9000*{}/6000", sizes[group]);
        stage.play(&format!(
            "{who}> acquire {names} {who} group={group} grouplimit=5 ttl={call_ms} block=0"
        ));
    }
    stage.play("* wait 5990");
    stage.said.clear();
    stage.play("* wait 18200");
    let mut tokens = [0; 2];
    for line in stage.said.iter().filter(|line| line.contains("< granted")) {
        let group =
            usize::from(line.rsplit(' ').next().unwrap().parse::<usize>().unwrap() % 8 == 0);
        tokens[group] += sizes[group];
    }
    tokens
}

#[test]
fn a_group_of_small_calls_gets_its_share_of_a_window_that_comes_free_in_a_burst() {
    for call_ms in [5, 30, 100] {
        let [small, large] = shares_of_five_calls_at_a_time(call_ms);
        assert!(
            small + large >= 26_000 && small >= (small + large) * 45 / 100,
            "{call_ms}: {small}, {large}"
        );
    }
}

#[test]
fn what_a_slow_group_cannot_take_of_a_window_is_lent() {
    let [small, large] = shares_of_five_calls_at_a_time(1000);
    assert!(small >= 2_400 && small + large >= 25_000, "{small}, {large}");
}

/// `t` has been full. `small` waits at `c` with a demand for half of `t`, and `b2` is beyond the other half.
const PACED: &str = "1> acquire t@100*100/10000 filler
     1< granted filler
     2> acquire c@9,t@100/10000 s1 group=small grouplimit=1 ttl=60000 block=0
     3> acquire c@9,t@100/10000 s2 group=small grouplimit=1 block=0
     * wait 10050
     2< granted s1
     4> acquire t@100*60/10000 b1 group=big
     4< granted b1
     4> acquire t@100*10/10000 b2 group=big block=0";

#[test]
fn a_group_below_its_share_and_a_higher_priority_are_not_paced() {
    transcript(&format!(
        "{PACED}
         5> acquire t@100*5/10000 q1 group=quiet
         5< granted q1
         5> acquire t@100*5/10000 q2 group=quiet
         5< granted q2
         5> acquire t@100*5/10000 urgent group=big priority=1
         5< granted urgent"
    ));
}

#[test]
fn pacing_ends_with_the_other_groups_backlog_or_when_that_is_stuck() {
    for rest in [
        "1> release c s2\n 1< nil\n 3< refused s2",
        "* wait 2400\n ? why t\n = b2:queue@t s2:group_limit@c\n * wait 100",
    ] {
        transcript(&format!("{PACED}\n {rest}\n 4< granted b2"));
    }
}
