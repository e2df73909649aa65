//! Groups, several slots and waits for several semaphores, through failovers, crashes and slot moves.

use testbed::{Cluster, Connection, Server};

use crate::resharding::Move;
use crate::support::*;

fn take_both(client: &mut Connection, length: &str) {
    client.ok(format!("SEM.SETLIMIT {NAME} 3 GROUP acme"));
    client.ok(format!("SEM.MACQUIRE 2 {NAME} {NAME}:gpus OWNER a LIMIT 9 PERMITS 2 GROUP acme {length} FOR {NAME}:gpus SLOT"));
    assert_eq!(client.call(format!("SEM.RESIZE {NAME} a 3")), 3);
}

#[track_caller]
fn assert_both_held(client: &mut Connection) {
    assert_eq!(client.ok(format!("SEM.ACQUIRE {NAME}:gpus LIMIT 9 SLOT BLOCK 0"))["slot"], 2);
    assert_eq!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 9 BLOCK 0"))["used"], 4);
    assert!(client.call(format!("SEM.ACQUIRE {NAME} LIMIT 9 GROUP acme GROUPLIMIT 3")).is_nil());
    assert_eq!(client.ok(format!("SEM.STATUS {NAME} GROUP acme"))["group_used"], 3);
}

#[test]
fn a_replica_has_the_same_keys_and_carries_on() {
    let (primary, replica) = pair(&[BRIEF_GRACE]);
    let (mut old, mut new) = (primary.connect(), replica.connect());
    take_both(&mut old, "TTL 600000");
    replica.catch_up(&primary);
    assert_eq!(old.ok("DEBUG DIGEST"), new.ok("DEBUG DIGEST"));
    new.ok("REPLICAOF NO ONE");
    assert_both_held(&mut new);
}

#[test]
fn long_leases_come_back_after_a_crash_with_their_groups_slots_and_growth() {
    let mut server = Server::with(&[BRIEF_GRACE]);
    take_both(&mut server.connect(), "PERSIST");
    assert_both_held(&mut crash(&mut server));
}

#[test]
fn in_a_cluster_the_names_share_a_slot_and_move_with_it() {
    let cluster = Cluster::start(&[BRIEF_GRACE, LONG_NODE_TIMEOUT]);
    let (home, away) = (cluster.primary_of(NAME), (cluster.primary_of(NAME) + 1) % 3);
    let mut client = cluster.nodes[home].connect();
    for other in ["{other}", "jobs"] {
        assert_eq!(
            client.call(format!("SEM.MACQUIRE 2 {NAME} {other} LIMIT 1")).code(),
            Some("CROSSSLOT")
        );
    }
    let blocked = format!("SEM.MACQUIRE 2 {NAME}:gpus {NAME} LIMIT 1 BLOCK 0");
    assert_eq!(cluster.nodes[away].connect().call(&blocked).code(), Some("MOVED"));
    take_both(&mut client, "TTL 600000 BLOCK 0");
    let mut waiter = cluster.nodes[home].park(&blocked);
    assert_eq!(client.ok("SEM.QUEUES").list().len(), 2);

    let mut moving = Move::begin(&cluster, home, away);
    for suffix in ["", ":owners", ":fencing", ":gpus", ":gpus:owners", ":gpus:fencing"] {
        moving.carry(suffix);
    }
    moving.finish();
    assert_eq!(waiter.receive().code(), Some("MOVED"));
    assert_both_held(&mut cluster.nodes[away].connect());
}
