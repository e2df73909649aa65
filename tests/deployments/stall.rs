//! A primary that was frozen for long enough to have been replaced.

use testbed::{Server, wait_until};

use crate::support::*;

/// Freezes `primary` for a second, by another server's clock, and runs `meanwhile`.
fn stall(primary: &Server, witness: &Server, meanwhile: impl FnOnce()) {
    primary.freeze();
    let mut clock = witness.connect();
    let until = clock.now_ms() + 1000;
    wait_for_clock(&mut clock, until);
    meanwhile();
    primary.thaw();
}

#[test]
fn a_replaced_primary_honours_no_request_in_its_buffers_and_hands_nothing_off() {
    let (primary, replica) = pair(&[]);
    let [mut holder, mut checker, mut newcomer] = [(); 3].map(|()| primary.connect());
    let token = hold(&mut holder, "holder")["token"].int();
    let _waiter = primary.park(wait_as("waiter"));
    stall(&primary, &replica, || {
        replica.connect().ok("REPLICAOF NO ONE");
        holder.send(format!("SEM.REFRESH {NAME} holder"));
        checker.send(format!("SEM.CHECK {NAME} holder {token}"));
        newcomer.send("SEM.ACQUIRE other LIMIT 1");
    });
    assert_eq!(holder.receive().code(), Some("TRYAGAIN"));
    assert_eq!(checker.receive().code(), Some("TRYAGAIN"));
    assert_eq!(newcomer.receive().code(), Some("SEMGRACE"));

    assert_eq!(holder.ok(format!("SEM.RELEASE {NAME} holder")), 1);
    let later = holder.now_ms() + 400;
    wait_for_clock(&mut holder, later);
    assert_eq!(status(&mut holder)["waiters"], 1);
    assert_in_grace(&mut holder, "stall");
    assert!(primary.log().contains("grace period after a stall"));
}

#[test]
fn a_primary_that_was_not_replaced_goes_on_once_its_replicas_answer() {
    let (primary, replica) = pair(&[LONG_GRACE]);
    let mut client = primary.connect();
    stall(&primary, &replica, || client.send(wait_as("waiter")));
    assert_eq!(client.receive()["owner"], "waiter");
    assert!(primary.log().contains("the replicas answered"));
    assert!(!client.ok(format!("SEM.REFRESH {NAME} waiter")).is_nil());
}

#[test]
fn one_silent_replica_keeps_the_doubt_alive_until_endgrace() {
    let (primary, replica) = pair(&[LONG_GRACE]);
    let silent = Server::start();
    silent.follow(&primary);
    stall(&primary, &replica, || silent.freeze());
    wait_until("the replicas are asked", || primary.log().contains("after a stall"));
    let mut client = primary.connect();
    client.ok("INCR writes");
    assert_eq!(client.ok("WAIT 1 0"), 1);
    assert!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 BLOCK 300")).is_nil());
    assert_eq!(client.ok("SEM.ENDGRACE"), 1);
    assert_no_grace(&mut client);
}

#[test]
fn a_server_without_replicas_has_nothing_to_doubt() {
    let (server, witness) = (Server::start(), Server::start());
    let mut client = server.connect();
    client.ok("PING");
    stall(&server, &witness, || client.send(format!("SEM.ACQUIRE {NAME} LIMIT 1")));
    assert_eq!(client.receive()["used"], 1);
}
