//! Windows, refusals and pauses on a lone server, through crashes, evictions and steps of the clock.

use proptest::collection::vec;
use proptest::prelude::*;
use redis_semaphore_core::{Command, Key, Reply, Request, Settlement, Store, Token};

use crate::server::{GRACE_MS, Server, Shorthands, acquire, brief, member, name, seeded, window};
use crate::stage::{Stage, transcript};

const HOUR_MS: i64 = 3_600_000;

/// Gives the token of a call that is granted.
fn call(server: &mut Server, request: &Request) -> Option<Token> {
    match server.call(&Command::Acquire(acquire(&name("s"), "o", request))) {
        Ok(Reply::Granted(grants)) => Some(grants.parts[0].token),
        _ => None,
    }
}

/// How many of so many calls are granted.
fn admitted(server: &mut Server, request: &Request, calls: usize) -> usize {
    (0..calls).filter(|_| call(server, request).is_some()).count()
}

fn settle(server: &mut Server, token: Token, delta: i64) -> Reply {
    let settlement = Settlement { name: name("s"), token, delta, group: None, window_ms: None };
    server.call(&Command::Settle(settlement)).unwrap()
}

fn used(server: &mut Server) -> i64 {
    server.query(brief(&name("s"))).used
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn a_call_never_counts_too_short_and_at_most_a_sixtieth_too_long(
        window_ms in prop_oneof![1..300_i64, 300..100_000_i64],
        calls in vec((0..40_i64, 1..4_i64), 1..300),
    ) {
        let (mut server, mut granted) = (Server::new(), Vec::new());
        for (pause, permits) in calls {
            server.host.pass(pause * window_ms);
            let now = server.host.clock.get().unix_ms();
            let within = |ms| granted.iter().filter(|&&(at, _)| now - at <= ms).map(|it| it.1).sum::<i64>();
            let (surely, at_most) = (within(window_ms), within(window_ms + window_ms / 60 + 1));
            let request = Request { permits: Some(permits), ..window(60, window_ms) };
            let command = Command::Acquire(acquire(&name("s"), "o", &request));
            let is_granted = server.command_as(1, false, &command) != Some(Ok(Reply::Nil));
            let is_right = if is_granted { surely + permits <= 60 } else { at_most + permits > 60 };
            prop_assert!(is_right);
            granted.extend(is_granted.then_some((now, permits)));
        }
    }

    /// The server has no persistence, or loads a snapshot from some time before.
    #[test]
    fn no_fault_lets_a_window_exceed_its_limit(
        limit in prop_oneof![1..30_i64, 100..300_i64],
        window_ms in prop_oneof![Just(GRACE_MS / 2), Just(20 * GRACE_MS)],
        is_groups in any::<bool>(),
        confirms_all in any::<bool>(),
        steps in vec((0..6, 0..80_usize), 1..12),
    ) {
        let mut server = Server::new();
        server.start.settings.confirms_all = confirms_all;
        server.set_confirms_all(confirms_all);
        let request = match is_groups {
            true => Request { group: member(b"g", Some(limit)), ..window(1_000_000, window_ms) },
            false => window(limit, window_ms),
        };
        let mut granted_us = Vec::new();
        for (fault, calls) in steps {
            for _ in 0..calls {
                let sent_us = server.now_us();
                if call(&mut server, &request).is_some() {
                    granted_us.push(sent_us);
                    let recent = granted_us.iter().filter(|&&at_us| server.now_us() - at_us < window_ms * 1000);
                    prop_assert!(recent.count() as i64 <= limit);
                }
            }
            match fault {
                0 => server.restart(),
                1 => server.save(),
                2 => server.evict(&name("s"), Key::Hash),
                3 => server.host.step_wall_clock(window_ms * 1000),
                4 => {
                    server.shut_down();
                    server.restart();
                }
                _ => server.wait(GRACE_MS + 100),
            }
            // Each fault is a single one: the server has dealt with it before the next.
            server.wait(200);
        }
    }
}

#[test]
fn a_names_state_stays_small_at_any_rate_and_goes_by_itself() {
    let mut server = Server::new();
    for _ in 0..5_000 {
        call(&mut server, &Request { permits: Some(1_000), ..window(1 << 40, 60_000) }).unwrap();
        server.host.pass(20_000);
    }
    let keys = server.host.keys(&name("s")).keys.clone();
    assert!(keys.owners.is_empty() && keys.windows[&None].len() < 450);
    server.wait(100_000);
    assert!(Key::ALL.iter().all(|&key| !server.host.keys(&name("s")).exists(key)));
}

#[test]
fn the_windows_of_groups_that_have_gone_are_swept_out_of_a_hash_that_stays() {
    let mut server = Server::new();
    server.call(&crate::server::set_limit(&name("s"), 1_000_000)).unwrap();
    for group in 0..5_000_u32 {
        call(&mut server, &Request { group: member(&group.to_le_bytes(), None), ..window(1, 100) })
            .unwrap();
        server.host.pass(1_000);
        assert!(server.host.keys(&name("s")).field_count() < 600);
    }
    server.wait(3_000);
    assert_eq!(server.host.keys(&name("s")).field_count(), 2);
}

#[test]
fn a_long_windows_calls_wait_for_the_disk_only_when_they_outrun_its_allowance() {
    let (mut server, request) = (Server::new(), window(1_000, HOUR_MS));
    let command = Command::Acquire(acquire(&name("s"), "o", &request));
    call(&mut server, &request).unwrap();
    for _ in 0..500 {
        assert!(matches!(server.command(1, &command), Some(Ok(Reply::Granted(_)))));
        server.settle();
    }
    server.disk_is_stalled = true;
    let at_once = (0..200).take_while(|_| server.command(1, &command).is_some()).count();
    assert!((50..=100).contains(&at_once), "{at_once}");
}

#[test]
fn a_crash_costs_at_most_a_tenth_of_the_limit_and_a_clean_stop_nothing() {
    let (mut server, request) = (Server::new(), window(200, HOUR_MS));
    assert_eq!(admitted(&mut server, &request, 55), 55);
    server.save();
    server.shut_down();
    server.restart();
    assert_eq!(used(&mut server), 55);
    assert_eq!(admitted(&mut server, &request, 45), 45);
    server.restart();
    server.wait(GRACE_MS + 100);
    assert!((80..=100).contains(&admitted(&mut server, &request, 200)));
}

#[test]
fn a_reset_or_a_deletion_of_a_long_window_outlasts_a_crash() {
    let endings: [fn(&mut Server); 2] = [
        |server| drop(server.call(&Command::Reset(name("s")))),
        |server| server.meddle(&name("s"), |keys| keys.delete(Key::Hash)),
    ];
    for end in endings {
        let (mut server, request) = (Server::new(), window(5, HOUR_MS));
        assert_eq!(admitted(&mut server, &request, 9), 5);
        end(&mut server);
        server.wait(2_000);
        server.restart();
        server.wait(GRACE_MS + 100);
        assert_eq!(admitted(&mut server, &request, 9), 5);
    }
}

#[test]
fn settling_gives_back_only_within_the_window_and_counts_an_excess_from_now() {
    let mut server = Server::new();
    let request = Request { permits: Some(100), ..window(1_000, 600) };
    let first = call(&mut server, &request).unwrap();
    assert_eq!(settle(&mut server, first, -30), Reply::Integer(70));
    server.wait(500);
    assert_eq!(settle(&mut server, first, 1_000), Reply::Integer(1_070));
    assert_eq!(call(&mut server, &request), None);
    server.wait(200);
    assert_eq!(settle(&mut server, first, -70), Reply::Integer(1_000));
    server.wait(500);
    let second = call(&mut server, &request).unwrap();
    assert_eq!(settle(&mut server, second, -5_000), Reply::Integer(0));
}

#[test]
fn a_shortened_window_applies_at_once_and_the_longer_one_is_remembered() {
    transcript(
        "1> acquire s/60000 a
         1< granted a
         * wait 1010
         1> acquire s/1000 b
         1< granted b
         * wait 1010
         1> acquire s/60000@2 c
         1< refused c",
    );
}

#[test]
fn leases_and_windows_on_one_name_count_both_ways() {
    transcript(
        "1> acquire s@2 a ttl=500
         1< granted a
         1> acquire s@2/1000 b
         1< granted b
         1> acquire s@2 c
         1< refused c
         2> acquire s@2/1000 d block=0
         * wait 510
         2< granted d",
    );
}

#[test]
fn a_repeated_call_counts_again_unless_its_owner_still_holds_a_lease_of_it() {
    transcript(
        "1> acquire r@9/1000 a
         1< granted a
         1> acquire r@9/1000 a
         1< granted a
         1> acquire s,r@9/1000 b
         1< granted b
         * wait 100
         1> acquire s,r@9/1000 b
         1< granted b
         ? used r
         = 3",
    );
}

#[test]
fn only_the_same_call_within_its_window_is_taken_for_a_retry() {
    for (first, second) in
        [("s", "s,r@9*5/1000"), ("s,r@9/1000", "s,r@9*5/1000"), ("s,r@9/50", "s,r@9/50")]
    {
        let mut stage = Stage::new();
        [
            "1> acquire r@99/1000 other",
            &format!("1> acquire {first} a"),
            "1> acquire r@99*9/1000 other",
            "* wait 100",
        ]
        .into_iter()
        .chain(["1> acquire r@99*9/1000 other", &format!("1> acquire {second} a")])
        .for_each(|line| stage.play(line));
        assert_eq!(stage.said.last().unwrap(), "1< refused a", "{first}, then {second}");
    }
}

#[test]
fn a_crash_does_not_undo_what_was_given_back() {
    let mut server = Server::new();
    let token =
        call(&mut server, &Request { permits: Some(900), ..window(1_000, HOUR_MS) }).unwrap();
    settle(&mut server, token, -890);
    server.wait(100);
    server.restart();
    assert_eq!(used(&mut server), 10 + 100);
}

#[test]
fn neither_a_pause_that_was_ended_nor_groups_beside_a_lease_leave_litter() {
    let mut stage = Stage::new();
    [
        "1> pause p 999999",
        "1> pause p off",
        "1> acquire s@9 a ttl=-1",
        "1> acquire s@9/100 b group=g",
        "* wait 10000",
    ]
    .into_iter()
    .for_each(|line| stage.play(line));
    assert!(!stage.server.host.keys(&name("p")).exists(Key::Hash));
    assert!(stage.server.host.keys(&name("s")).keys.windows.keys().all(Option::is_none));
}

#[test]
fn a_grant_that_is_not_delivered_counts_nothing() {
    transcript(
        "1> listen box
         1< []
         1> pause s 10
         1< 10
         2> acquire s/1000 a inbox=box block=0
         2< WAITING
         * wait 20
         ? used s
         = 1
         * close 1
         ? used s
         = 0",
    );
}

#[test]
fn nor_does_one_with_a_lease_unless_a_retry_has_taken_it_over() {
    let retry = "3> acquire s,r@9/1000 a\n3< granted a\n";
    let finished = format!("{retry}3> release s a\n3< ok\n");
    for (meanwhile, counted) in [("", 0), (retry, 1), (&finished, 1)] {
        transcript(&format!(
            "1> listen box
             1< []
             1> pause s 10
             1< 10
             2> acquire s,r@9/1000 a inbox=box block=0
             2< WAITING
             * wait 20
             {meanwhile}* close 1
             ? used r
             = {counted}"
        ));
    }
}

#[test]
fn a_refusal_says_why_and_when_to_try_again() {
    transcript(
        "1> acquire s@3,r/100 a group=g grouplimit=1
         1< granted a
         1> acquire s@3,r/100 b explain
         1< limit at r for 100: b
         1> acquire s@3 b group=g grouplimit=1 explain
         1< group_limit at s: b
         2> acquire s@3*3 c block=0 explain
         1> acquire s@3 b explain
         1< queue at s: b
         1> acquire s@3 b block=0 maxwaiters=1 explain
         1< max_waiters at s: b
         1> release s c
         1< nil
         2< cancelled at s: c
         1> pause s 500
         1< 500
         1> acquire s@3 b block=200 explain
         * wait 210
         1< paused at s for 300: b",
    );
}

#[test]
fn a_pause_is_never_shortened_by_a_time_and_ends_by_itself_or_by_off() {
    transcript(
        "1> pause s 500 group=g
         1< 500
         1> pause s 0 group=g
         1< 500
         2> acquire s@9 a group=g block=0
         3> acquire s@9 b group=h
         3< granted b
         * wait 510
         2< granted a
         1> pause s 9000
         1< 9000
         2> acquire s@9 c block=0
         1> pause s off
         1< 0
         2< granted c",
    );
}
