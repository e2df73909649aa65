//! Waiters and hand-offs on a primary with a replica.

use testbed::{Proxy, Server};

use crate::support::*;

#[test]
fn a_timeout_and_client_unblock_give_a_waiter_nil() {
    let (primary, _replica) = pair(&[]);
    let (mut client, mut waiter) = (primary.connect(), primary.connect());
    hold(&mut client, "holder");
    assert!(waiter.ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 BLOCK 10")).is_nil());
    let id = waiter.ok("CLIENT ID").int();
    let mut waiter = primary.park_on(waiter, wait_as("waiter"));
    assert_eq!(client.ok(format!("CLIENT UNBLOCK {id}")), 1);
    assert!(waiter.receive().is_nil());
    assert_eq!(status(&mut client)["waiters"], 0);
}

#[test]
fn waiters_get_unblocked_when_their_primary_becomes_a_replica() {
    let (old, new) = pair(&[]);
    let mut client = old.connect();
    hold(&mut client, "holder");
    let waiters = ["a", "b"].map(|owner| old.park(wait_as(owner)));
    new.connect().ok("REPLICAOF NO ONE");
    old.follow(&new);
    for mut waiter in waiters {
        assert_eq!(waiter.receive().code(), Some("UNBLOCKED"));
    }
    assert_eq!(client.info_int("semaphore_waiters"), 0);
    assert_eq!(client.call(wait_as("c")).code(), Some("READONLY"));
}

#[test]
fn wait_covers_a_handed_off_grant() {
    let (primary, replica) = (Server::start(), Server::start());
    let link = Proxy::to(primary.port());
    replica.connect().ok(format!("REPLICAOF 127.0.0.1 {}", link.port()));
    replica.wait_in_sync(&primary);
    // No stall on a busy machine may hold up the hand-off while the replica can't answer.
    let mut client = primary.connect();
    client.ok("CONFIG SET semaphore.failover-grace 0");

    let by_release = format!("SEM.RELEASE {NAME} holder");
    let by_timer = format!("SEM.REFRESH {NAME} holder TTL 20");
    for make_room in [by_release, by_timer] {
        hold(&mut client, "holder");
        let mut waiter = primary.park(wait_as("waiter"));
        // The replica acknowledges all that came before the grant.
        client.ok("INCR writes");
        assert_eq!(client.ok("WAIT 1 0"), 1);
        link.hang();
        client.ok(make_room);
        let token = waiter.receive()["token"].int();
        assert_eq!(waiter.ok("WAIT 1 50"), 0);
        link.resume();
        assert_eq!(waiter.ok("WAIT 1 0"), 1);
        assert_eq!(status(&mut replica.connect())["token"], token);
        client.ok(format!("SEM.RELEASE {NAME} waiter"));
    }
}

#[test]
fn min_replicas_to_write_stops_grants_refreshes_and_timer_hand_offs() {
    let server = Server::start();
    let mut lapse = Lapse::after(&server, "CONFIG SET min-replicas-to-write 1");
    let mut client = server.connect();
    lapse.assert_held_back(&mut client);
    assert_eq!(client.call("SEM.ACQUIRE other LIMIT 1").code(), Some("NOREPLICAS"));
    assert_eq!(client.call(format!("SEM.REFRESH {NAME} holder")).code(), Some("NOREPLICAS"));

    let replica = Server::start();
    replica.follow(&server);
    assert_eq!(lapse.waiter.receive()["owner"], "waiter");
}

#[test]
fn a_replica_that_joins_later_gets_the_leases_with_their_weights() {
    for load in ["repl-diskless-load disabled", "repl-diskless-load swapdb"] {
        let (primary, replica) = (Server::start(), Server::with(&[load]));
        primary.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 4 PERMITS 3 TTL {LONG}"));
        replica.follow(&primary);
        let mut client = replica.connect();
        client.ok("REPLICAOF NO ONE");
        client.ok("SEM.ENDGRACE");
        assert!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 4 PERMITS 2")).is_nil());
        assert_eq!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 4"))["used"], 4);
    }
}
