//! Windows, refusals and pauses on the wire. The core's tests cover their rules in more detail.

use testbed::wait_until;

use crate::acl::log_in;
use crate::support::*;

#[test]
fn a_window_counts_without_a_lease_and_lets_a_waiter_in_as_it_slides() {
    let (_server, mut redis) = start();
    let first = redis.take("limit 3 window 300 permits 3");
    assert_eq!(redis.call("EXISTS s:owners"), 0);
    assert!(redis.ok("HGET s semaphore").text().starts_with("3 "));
    let second = redis.take("LIMIT 3 WINDOW 300 BLOCK 0");
    assert!(granted_at(&second) >= first["expires_at"].int() && second["used"] == 1);
}

#[test]
fn a_refusal_has_the_same_map_in_either_protocol_and_in_an_inbox() {
    for protocol in [2, 3] {
        let (_server, mut redis) = start();
        redis.pipeline([&format!("HELLO {protocol}"), "SEM.LISTEN box"]);
        redis.take("LIMIT 1 WINDOW 20000");
        let at_once = redis.ok("SEM.ACQUIRE s LIMIT 1 WINDOW 20000 EXPLAIN");
        redis.ok("SEM.ACQUIRE s LIMIT 1 WINDOW 20000 EXPLAIN BLOCK 1 INBOX box");
        let event = redis.ok("SEM.LISTEN box BLOCK 0").list()[0].clone();
        for refusal in [&at_once, &event["refusal"]] {
            assert_eq!(
                field_names(refusal),
                ["refused", "name", "retry_after", "used", "limit", "waiters"]
            );
            assert!(
                refusal["refused"] == "limit" && refusal["name"] == "s" && refusal["waiters"] == 0
            );
            assert!((1..=20_001).contains(&refusal["retry_after"].int()));
        }
    }
}

#[test]
fn a_long_windows_call_is_answered_inside_a_transaction() {
    let (_server, mut redis) = start();
    let replies = redis.pipeline(["MULTI", "SEM.ACQUIRE s LIMIT 1 WINDOW 86400000", "EXEC"]);
    assert_eq!(replies[2].list()[0]["used"], 1);
}

#[test]
fn a_pause_shows_in_the_status_and_leaves_the_holders_alone() {
    let (server, mut redis) = start();
    redis.take("LIMIT 9 OWNER a");
    assert_eq!(redis.ok("sem.pause s 600000"), 600_000);
    assert!(redis.status("paused").int() > 500_000 && redis.status("available") == 0);
    assert!(redis.ok("SEM.REFRESH s a").int() > 0);
    let mut waiter = wait(&server, "LIMIT 9");
    assert_eq!(redis.ok("sem.pause s off"), 0);
    assert_eq!(waiter.receive()["used"], 2);
}

#[test]
fn the_status_does_not_name_a_semaphore_that_its_reader_may_not_see() {
    let (server, mut redis) = start();
    redis.ok("SEM.ACQUIRE t LIMIT 1");
    let _waiter = server.park("SEM.MACQUIRE 2 s t LIMIT 1 BLOCK 0");
    let status = log_in(&server, "+sem.status ~s*").ok("SEM.STATUS s FULL");
    let waiter = &status["queue"].list()[0];
    assert!(waiter["blocked_by"].is_nil() && waiter["reason"] == "limit");
}

#[test]
fn under_a_set_limit_the_hash_returns_to_the_older_format_once_its_windows_have_run_out() {
    let (_server, mut redis) = start();
    redis.ok("SEM.SETLIMIT s 5000");
    redis.pipeline((0..2000).map(|group| format!("SEM.ACQUIRE s WINDOW 50 GROUP {group}")));
    wait_until("only the summary is left", || {
        redis.ok("SEM.CLEANUP s");
        redis.call("HLEN s") == 1
    });
    assert_eq!(redis.ok("HGET s semaphore").text().split(' ').next(), Some("1"));
}

#[test]
fn a_refund_lets_a_paced_call_in() {
    let (server, mut redis) = start();
    let call = |group: &str, cost: i64| {
        let rate = format!("FOR t LIMIT 100 WINDOW 3600000 PERMITS {cost}");
        format!("SEM.MACQUIRE 2 s t LIMIT 9 GROUP {group} GROUPLIMIT 2 BLOCK 0 {rate}")
    };
    let filler = redis.ok("SEM.ACQUIRE t LIMIT 100 WINDOW 3600000 PERMITS 100")["token"].int();
    let mut callers = [(); 4].map(|()| server.connect());
    callers[..3].iter_mut().for_each(|small| small.send(call("small GROUPWEIGHT 3", 1)));
    redis.wait_for_status("waiters", 3);
    redis.ok(format!("SEM.SETTLE t {filler} -50"));
    redis.ok(call("big", 30));
    // It would fit, but its group has had its quarter.
    callers[3].send(call("big", 10));
    redis.wait_for_status("waiters", 2);
    redis.ok(format!("SEM.SETTLE t {filler} -30"));
    assert_eq!(callers[3].receive().list()[1]["used"], 62);
}
