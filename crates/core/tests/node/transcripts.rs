//! The node, one story at a time. `stage.rs` explains the notation.

use crate::server::Shorthands;
use crate::stage::{Stage, transcript};

#[test]
fn a_release_hands_the_permit_on_and_leaves_no_timer() {
    transcript(
        "1> acquire s a
         1< granted a
         2> acquire s b block=0
         ? timer
         = set
         1> release s a
         1< ok
         2< granted b
         ? timer
         = none",
    );
}

#[test]
fn a_lapse_and_a_timeout_each_come_at_their_time() {
    transcript(
        "1> acquire s a ttl=500
         1< granted a
         2> acquire s b block=300
         3> acquire s c block=0
         * wait 299
         * wait 2
         2< refused b
         * wait 197
         * wait 3
         3< granted c",
    );
}

#[test]
fn a_waiter_that_leaves_the_head_lets_a_smaller_one_in() {
    transcript(
        "1> acquire s a limit=2
         1< granted a
         2> acquire s b limit=2 permits=2 block=0
         3> acquire s c limit=2 block=0
         * close 2
         3< granted c",
    );
}

#[test]
fn a_grant_whose_caller_goes_in_the_same_turn_passes_to_the_next() {
    transcript(
        "1> acquire s a
         1< granted a
         2> acquire s b block=0
         3> acquire s c block=0
         1> release s a &
         1< ok
         * close 2
         3< granted c",
    );
}

#[test]
fn a_late_reply_does_not_take_the_binding_from_a_newer_grant() {
    transcript(
        "1> acquire s a
         1< granted a
         2> acquire s w block=0 bind
         3> release s a &
         3< ok
         3> acquire s w block=0 bind
         3< granted w
         2< granted w
         * close 2
         ? holders s
         = w
         * close 3
         ? holders s
         =",
    );
}

#[test]
fn a_binding_ends_with_its_lease_however_that_ends() {
    transcript(
        "1> acquire lapses a ttl=10 bind
         1< granted a
         1> acquire reset a bind
         1< granted a
         1> acquire removed a bind
         1< granted a
         1> acquire kept a bind
         1< granted a
         2> reset reset
         2< 1
         * zrem removed a
         * wait 300
         ? bound
         = 1
         * flush
         * wait 200
         ? bound
         = 0",
    );
}

#[test]
fn another_programs_write_is_noticed_within_250_ms() {
    transcript(
        "1> acquire s a ttl=20000
         1< granted a
         2> acquire s b block=0 ttl=20000
         3> acquire s c block=0
         * wait 1000
         * zrem s a
         * wait 250
         2< granted b
         * flush
         3< granted c",
    );
}

#[test]
fn waiters_are_served_in_order_when_a_grace_period_ends() {
    transcript(
        "* grace 500
         1> acquire s a
         1< SEMGRACE a
         1> acquire s a limit=2 block=0
         2> acquire s b limit=2 block=0
         * wait 490
         * wait 20
         1< granted a
         2< granted b",
    );
}

#[test]
fn while_writes_are_refused_one_try_stands_for_every_semaphore() {
    let mut stage = Stage::new();
    for index in 0..200 {
        stage.play(&format!("1> acquire s{index} a ttl=50"));
        stage.play(&format!("{}> acquire s{index} b block=0", index + 2));
    }
    stage.play("* writes stop");
    stage.play("* wait 1000");
    let refused = stage.server.host.refused_probes.get();
    assert!((1..=25).contains(&refused), "{refused}");
    stage.play("* writes resume");
    stage.play("* wait 50");
    assert!(stage.server.blocked.is_empty());
}

#[test]
fn a_long_lease_is_granted_and_refreshed_only_once_that_is_confirmed() {
    transcript(
        "* disk stalls
         1> acquire short a
         1< granted a
         1> acquire s a ttl=-1
         * wait 2000
         * disk resumes
         1< granted a
         * disk stalls
         1> refresh s a
         * disk resumes
         1< ok
         2> acquire s b ttl=60000 block=0
         * disk stalls
         1> release s a
         1< ok
         * disk resumes
         2< granted b",
    );
}

#[test]
fn a_long_grant_that_is_never_confirmed_fails_and_is_taken_back() {
    transcript(
        "* disk stalls
         1> acquire s a ttl=-1
         2> acquire s b block=0
         * wait 3001
         1< TRYAGAIN a
         2< granted b",
    );
}

#[test]
fn an_inbox_hears_of_a_long_grant_before_it_hears_of_its_end() {
    transcript(
        "1> listen box
         1< []
         * disk stalls
         2> acquire s a ttl=-1 inbox=box
         2< WAITING
         2> revoke s a
         1> listen box block=0
         * disk resumes
         1< [granted a, revoked a]
         2< 1",
    );
}

#[test]
fn a_crash_restores_the_long_leases_that_were_still_held() {
    transcript(
        "1> acquire s heavy limit=9 permits=3 ttl=-1
         1< granted heavy
         1> acquire s released limit=9 ttl=-1
         1< granted released
         1> acquire s shortened limit=9 ttl=60000
         1< granted shortened
         1> acquire s lengthened limit=9
         1< granted lengthened
         1> release s released
         1< ok
         1> refresh s shortened ttl=10
         1< ok
         1> refresh s lengthened ttl=60000
         1< ok
         * flush &
         * crash
         ? holders s
         = heavy lengthened
         ? used s
         = 4",
    );
}

#[test]
fn a_step_of_the_clock_takes_nothing_from_a_long_lease() {
    transcript(
        "1> acquire s a ttl=40000
         1< granted a
         2> acquire s b block=0
         * step 3600000
         * wait 39990
         * wait 20
         2< granted b",
    );
}

#[test]
fn a_wait_counts_among_the_recent_ones_for_one_to_two_minutes() {
    let mut stage = Stage::new();
    for line in ["1> acquire s a ttl=50", "2> acquire s b block=0", "* wait 61000"] {
        stage.play(line);
    }
    assert_eq!(stage.server.info().counters.recent_waits_ms().len(), 1);
    stage.play("* wait 60000");
    let counters = stage.server.info().counters;
    assert_eq!((counters.recent_waits_ms().len(), counters.totals.handed_off), (0, 1));
}
