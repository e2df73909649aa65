//! Two things that happen to one waiter in the same turn of the server's event loop.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::thread;

use testbed::{Connection, Reply, Server};

use crate::support::*;

/// A holder, the waiter `w` with its client id, and the waiter `next`.
fn line(server: &Server, redis: &mut Connection, block_ms: i64) -> (Connection, i64, Connection) {
    // No grant here is to wait for the disk, or to end by itself.
    redis.ok("CONFIG SET semaphore.failover-grace 0");
    redis.ok("SEM.RESET s");
    redis.take("LIMIT 1 OWNER holder");
    let mut waiter = server.connect();
    let id = waiter.ok("CLIENT ID").int();
    let waiter = server
        .park_on(waiter, format!("SEM.ACQUIRE s LIMIT 1 OWNER w BLOCK {block_ms} TTL 600000"));
    (waiter, id, wait(server, "LIMIT 1 OWNER next"))
}

#[test]
fn a_grant_to_a_client_that_is_killed_before_its_reply_goes_to_the_next() {
    let (server, mut redis) = start();
    for _ in 0..3 {
        let (mut waiter, id, mut next) = line(&server, &mut redis, 0);
        redis.pipeline(["MULTI", "SEM.RELEASE s holder", &format!("CLIENT KILL ID {id}"), "EXEC"]);
        assert!(waiter.try_receive().is_err());
        assert_eq!(next.receive()["used"], 1);
    }
}

#[test]
fn a_grant_to_a_client_whose_connection_closed_in_the_same_turn_goes_to_the_next() {
    let (server, mut redis) = start();
    for closes_first in [true, false, true, false] {
        let (waiter, _, mut next) = line(&server, &mut redis, 0);
        let mut waiter = Some(waiter);
        server.freeze();
        waiter.take_if(|_| closes_first);
        redis.send("SEM.RELEASE s holder");
        drop(waiter);
        server.thaw();
        assert_eq!(redis.receive(), 1);
        assert_eq!(next.receive()["used"], 1);
    }
}

#[test]
fn a_grant_and_a_forced_error_send_one_reply_and_leave_nothing_held() {
    let (server, mut redis) = start();
    for _ in 0..3 {
        let (mut waiter, id, mut next) = line(&server, &mut redis, 0);
        redis.pipeline([
            "MULTI",
            "SEM.RELEASE s holder",
            &format!("CLIENT UNBLOCK {id} ERROR"),
            "EXEC",
        ]);
        assert_eq!(waiter.receive().code(), Some("UNBLOCKED"));
        assert_eq!(waiter.call("PING"), "PONG");
        assert_eq!(next.receive()["used"], 1);
    }
}

#[test]
fn a_grant_that_meets_client_unblock_or_the_timeout_is_delivered_once() {
    let (server, mut redis) = start();
    for (block_ms, then) in
        [(0, "CLIENT UNBLOCK {}"), (1000, "DEBUG SLEEP 1.1"), (0, "CLIENT UNBLOCK {}")]
    {
        let (mut waiter, id, _next) = line(&server, &mut redis, block_ms);
        redis.pipeline([
            "MULTI",
            "SEM.RELEASE s holder",
            &then.replace("{}", &id.to_string()),
            "EXEC",
        ]);
        assert_eq!(waiter.receive()["owner"], "w");
        assert_eq!(waiter.call("PING"), "PONG");
        assert_eq!(redis.holders(), ["w"]);
    }
}

#[test]
fn a_waiter_that_gets_an_error_just_after_its_grant_holds_nothing() {
    let (server, mut redis) = start();
    // The admin's wait ends in the same turn, so its next command runs between a grant and its delivery.
    for _ in 0..3 {
        let (mut waiter, id, mut next) = line(&server, &mut redis, 0);
        redis.ok("SEM.SETLIMIT other 0");
        let mut admin = server.park("SEM.ACQUIRE other OWNER admin BLOCK 0");
        admin.send(format!("CLIENT UNBLOCK {id} ERROR"));
        redis.pipeline(["SEM.RELEASE other admin", "SEM.RELEASE s holder"]);
        match waiter.receive() {
            Reply::Error(_) => assert_eq!(next.receive()["used"], 1),
            _ => assert_eq!(redis.holders(), ["w"]),
        }
        assert_eq!(waiter.call("PING"), "PONG");
    }
}

#[test]
fn wait_covers_a_grant_that_meets_the_timeout() {
    let (server, mut redis) = start();
    let replica = Server::start();
    replica.follow(&server);
    let (mut waiter, _, _next) = line(&server, &mut redis, 2000);
    assert_eq!(redis.call("WAIT 1 0"), 1);
    replica.freeze();
    redis.pipeline(["MULTI", "SEM.RELEASE s holder", "DEBUG SLEEP 2.1", "EXEC"]);
    assert_eq!(waiter.receive()["owner"], "w");
    assert_eq!(waiter.call("WAIT 1 100"), 0);
}

#[test]
fn a_release_cleans_up_a_wait_whether_or_not_it_was_just_granted() {
    let (server, mut redis) = start();
    for (order, was_granted) in [(["holder", "w"], true), (["w", "holder"], false)] {
        let (mut waiter, _, mut next) = line(&server, &mut redis, 0);
        redis.pipeline(order.map(|owner| format!("SEM.RELEASE s {owner}")));
        assert_eq!(waiter.receive().is_nil(), !was_granted);
        assert_eq!(next.receive()["used"], 1);
        assert_eq!(redis.holders(), ["next"]);
    }
}

#[test]
fn a_grant_that_was_delivered_survives_its_connection() {
    let (server, mut redis) = start();
    let (mut waiter, _, _next) = line(&server, &mut redis, 0);
    waiter.send("QUIT");
    redis.ok("SEM.RELEASE s holder");
    assert_eq!(waiter.receive()["owner"], "w");
    assert_eq!(waiter.receive(), "OK");
    assert!(server.connect().call("SEM.ACQUIRE s LIMIT 1 BLOCK 50").is_nil());
    assert_eq!(redis.holders(), ["w"]);
}

#[test]
fn under_contention_with_short_timeouts_the_limit_holds_and_nothing_leaks() {
    let (server, mut redis) = start();
    let inside = AtomicI64::new(0);
    let work = |worker: i64| {
        let (mut redis, mut tokens) = (server.connect(), Vec::new());
        for round in 0..300 {
            let (permits, block_ms) = (1 + (worker + round) % 3, round % 4);
            let grant = redis.ok(format!(
                "SEM.ACQUIRE s LIMIT 4 OWNER {worker} PERMITS {permits} BLOCK {block_ms} NX"
            ));
            if grant != Reply::Nil {
                assert!(inside.fetch_add(permits, SeqCst) + permits <= 4);
                tokens.push(grant["token"].int());
                redis.ok("PING");
                inside.fetch_sub(permits, SeqCst);
                assert_eq!(redis.call(format!("SEM.RELEASE s {worker}")), 1);
            }
        }
        tokens
    };
    let mut tokens: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..16).map(|worker| scope.spawn(move || work(worker))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    tokens.sort();
    tokens.dedup();
    assert_eq!(tokens.len() as i64, redis.info_int("semaphore_granted"));
    assert_eq!((redis.status("used").int(), redis.status("waiters").int()), (0, 0));
}
