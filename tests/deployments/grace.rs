//! What a grace period allows and refuses, shown on a promoted replica.

use std::time::Instant;

use testbed::{Connection, Server, wait_until};

use crate::support::*;

/// A former replica that knows of `holder`'s lease, and a connection to it.
fn promoted(config: &[&str]) -> (Server, Connection) {
    let (primary, replica) = pair(config);
    hold(&mut primary.connect(), "holder");
    replica.catch_up(&primary);
    let mut client = replica.connect();
    client.ok("REPLICAOF NO ONE");
    (replica, client)
}

#[test]
fn a_promotion_is_followed_by_a_grace_period_that_shows_everywhere() {
    let (server, mut client) = promoted(&[LONG_GRACE]);
    let left = assert_in_grace(&mut client, "promotion");
    assert!((LONG / 2..=LONG).contains(&left), "{left}");
    assert!((LONG / 2..=left).contains(&client.info_int("semaphore_grace_ms")));
    client.ok(format!("SEM.SETLIMIT {NAME} 5"));
    let status = status(&mut client);
    assert!((LONG / 2..=left).contains(&status["grace"].int()), "{status:?}");
    assert_eq!((status["used"].int(), status["available"].int()), (1, 0));
    assert!(server.log().contains("grace period after a promotion"));
}

#[test]
fn it_covers_unknown_names_other_databases_transactions_and_scripts() {
    let (_server, mut client) = promoted(&[LONG_GRACE]);
    client.ok("SELECT 3");
    assert_in_grace(&mut client, "promotion");
    let replies = client.pipeline(["MULTI", &wait_as("a"), "EXEC"]);
    assert_eq!(replies[2].list()[0].code(), Some("SEMGRACE"));
    let script = "return redis.pcall('SEM.ACQUIRE', KEYS[1], 'LIMIT', 1, 'BLOCK', 0)";
    assert_eq!(client.call_args(&["EVAL", script, "1", NAME]).code(), Some("SEMGRACE"));
    assert_eq!(client.ok("KEYS *").list().len(), 0);
}

#[test]
fn an_owner_that_seems_to_hold_is_not_granted_again() {
    let (server, mut client) = promoted(&[LONG_GRACE]);
    let token = status(&mut client)["token"].int();
    let again = client.call(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER holder"));
    assert_eq!(again.code(), Some("SEMGRACE"));
    let mut waiter = server.park(wait_as("holder"));
    assert_eq!(status(&mut client)["token"], token);
    client.ok("SEM.ENDGRACE");
    assert!(waiter.receive()["token"].int() > token);
}

#[test]
fn known_holders_refresh_check_and_release_but_nothing_is_handed_off() {
    let (server, mut client) = promoted(&[LONG_GRACE]);
    let token = status(&mut client)["token"].int();
    let _waiter = server.park(wait_as("waiter"));
    let now = client.now_ms();
    assert!(client.ok(format!("SEM.REFRESH {NAME} holder TOKEN {token}")).int() >= now + LONG);
    assert_eq!(client.ok(format!("SEM.CHECK {NAME} holder {token}")), 1);
    assert_eq!(client.ok(format!("SEM.RELEASE {NAME} holder")), 1);
    let status = status(&mut client);
    assert_eq!((status["holders"].int(), status["waiters"].int()), (0, 1));
}

#[test]
fn blocking_callers_queue_and_endgrace_serves_them_in_order() {
    let (server, mut client) = promoted(&[LONG_GRACE]);
    let ask = |priority| format!("SEM.ACQUIRE {NAME} LIMIT 9 BLOCK 0 PRIORITY {priority}");
    let mut waiters = [0, 0, 5].map(|priority| server.park(ask(priority)));
    assert!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 9 BLOCK 10")).is_nil());
    assert_eq!(client.ok("SEM.ENDGRACE"), 1);
    assert_eq!(waiters.each_mut().map(|waiter| waiter.receive()["used"].int()), [3, 4, 2]);
    assert_eq!(client.ok("SEM.ENDGRACE"), 0);
    assert_no_grace(&mut client);
}

#[test]
fn it_ends_by_itself_after_the_default_ttl() {
    let (primary, replica) = pair(&["semaphore.default-ttl 700"]);
    drop(primary);
    let (mut client, began) = (replica.connect(), Instant::now());
    client.ok("REPLICAOF NO ONE");
    hold(&mut client, "a");
    assert!(began.elapsed().as_millis() >= 700);
    wait_until("its end is logged", || replica.log().contains("grace period over"));
    client.ok(format!("CONFIG SET {LONG_GRACE}"));
    assert_no_grace(&mut client);
}

#[test]
fn a_setting_of_zero_turns_it_off() {
    let (_server, mut client) = promoted(&["semaphore.failover-grace 0"]);
    assert_no_grace(&mut client);
}

#[test]
fn every_promotion_starts_it_anew() {
    let (server, mut client) = promoted(&[LONG_GRACE]);
    client.ok("SEM.ENDGRACE");
    let other = Server::start();
    server.follow(&other);
    assert_eq!(status(&mut client)["grace"], 0);
    client.ok("REPLICAOF NO ONE");
    assert_in_grace(&mut client, "promotion");
}

#[test]
fn replicaof_no_one_on_a_primary_starts_none() {
    let server = Server::start();
    let mut client = server.connect();
    client.ok("REPLICAOF NO ONE");
    assert_no_grace(&mut client);
}
