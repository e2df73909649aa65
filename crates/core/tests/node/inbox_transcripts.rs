//! Inboxes and seniority, one story at a time. `stage.rs` explains the notation.

use redis_semaphore_core::MAX_WAITS;

use crate::stage::{Stage, transcript};

#[test]
fn seniority_puts_a_call_where_it_would_have_stood() {
    transcript(
        "1> acquire s holder ttl=20000
         1< granted holder
         2> acquire s early block=0
         * wait 500
         3> acquire s late block=0
         4> acquire s returning block=0 seniority=200
         1> release s holder
         1< ok
         2< granted early
         2> release s early
         2< ok
         4< granted returning",
    );
}

#[test]
fn an_inbox_and_parked_calls_share_one_queue() {
    transcript(
        "1> listen box
         1< []
         2> acquire s a inbox=box block=0
         2< granted a
         2> acquire s b inbox=box block=0
         2< WAITING
         3> acquire s c block=0
         2> acquire s d inbox=box block=50
         2< WAITING
         2> acquire s e inbox=box block=0
         2< WAITING
         1> listen box block=0
         2> release s a
         2< ok
         1< [ended a, granted b]
         2> revoke s b
         2< 1
         2> refresh s b
         2< nil
         * wait 60
         2> release s b
         2< ok
         3< granted c
         2> reset s
         2< 1
         1> listen box count=2
         1< [revoked b, refused d]
         1> listen box
         1< [ended b, UNBLOCKED e]
         1> listen box block=20
         * wait 21
         1< []",
    );
}

#[test]
fn a_closed_inbox_gives_back_what_it_did_not_deliver_and_what_is_bound() {
    transcript(
        "1> listen box
         1< []
         2> limit s 2
         2< 1
         2> acquire s kept inbox=box
         2< granted kept
         2> acquire s bound inbox=box bind
         2< granted bound
         2> acquire s unread inbox=box block=0
         2< WAITING
         2> acquire s waiting inbox=box block=0
         2< WAITING
         2> limit s 3
         2< 1
         * close 1
         ? holders s
         = kept
         ? timer
         = none
         2> acquire s late inbox=box
         2< SEMNOINBOX late",
    );
}

#[test]
fn an_inbox_that_nobody_reads_holds_the_queue_up_for_ten_seconds() {
    transcript(
        "1> listen box
         1< []
         2> acquire s a ttl=5
         2< granted a
         2> acquire s unread inbox=box block=0 ttl=30000
         2< WAITING
         3> acquire s next block=0
         * wait 9900
         * wait 300
         3< granted next
         1> listen box
         1< []",
    );
}

#[test]
fn a_slow_listener_holds_the_queue_up_for_ten_seconds() {
    transcript(
        "1> listen box
         1< []
         2> acquire s a ttl=50
         2< granted a
         2> acquire s x inbox=box block=1
         2< WAITING
         2> acquire s y inbox=box block=2
         2< WAITING
         2> acquire s unread inbox=box block=0 ttl=30000
         2< WAITING
         3> acquire s next block=0
         * wait 6000
         1> listen box count=1
         1< [refused x]
         * wait 4300
         3< granted next
         1> listen box
         1< SEMNOINBOX
         1> listen box
         1< []",
    );
}

#[test]
fn a_parked_listener_keeps_its_inbox_open() {
    transcript(
        "1> listen box block=0
         2> limit s 0
         2< 1
         2> acquire s a inbox=box block=0
         2< WAITING
         * wait 60000
         2> listen box
         2< SEMHELD
         2> limit s 1
         2< 1
         1< [granted a]",
    );
}

#[test]
fn an_inbox_hears_that_the_cluster_is_down_or_the_server_demoted() {
    transcript(
        "* cluster forms
         1> listen box
         1< []
         2> limit s 0
         2< 1
         2> acquire s a inbox=box block=0
         2< WAITING
         * cluster down
         * wait 300
         * writes resume
         2> acquire s b inbox=box block=0
         2< WAITING
         * demotion
         1> listen box
         1< [CLUSTERDOWN a, UNBLOCKED b]
         ? timer
         = none",
    );
}

#[test]
fn a_stall_of_the_server_closes_no_inbox_and_a_demotion_ends_a_listen() {
    transcript(
        "1> listen box
         1< []
         2> acquire s a inbox=box ttl=30000 bind
         2< granted a
         * stall 10500
         * wait 200
         1> listen box block=0
         ? holders s
         = a
         * demotion
         1< UNBLOCKED",
    );
}

#[test]
fn a_full_server_refuses_only_what_would_add_a_wait() {
    let mut stage = Stage::new();
    stage.play("1> listen box");
    stage.play("2> acquire s holder");
    stage.server.checks_invariants = false;
    let mut call = |line: &str| stage.command(2, &line.split(' ').collect::<Vec<_>>()).unwrap();
    for owner in 0..MAX_WAITS {
        assert_eq!(call(&format!("acquire s {owner} inbox=box block=0")), "WAITING");
    }
    assert_eq!(call("acquire s late inbox=box block=0"), "SEMFULL late");
    assert_eq!(call("acquire s late block=0"), "SEMFULL late");
    assert_eq!(call("acquire s late"), "refused late");
    assert_eq!(call("acquire free late block=0"), "granted late");

    // The cancelled wait's event counts until it is read.
    call("release s 0");
    assert_eq!(call("acquire s late inbox=box block=0"), "SEMFULL late");
    stage.play("1> listen box");
    stage.play("2> acquire s late inbox=box block=0");
    assert_eq!(stage.said.last().unwrap(), "2< WAITING");
}
