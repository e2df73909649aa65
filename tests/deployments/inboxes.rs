//! Inbox waits through the events that the server itself tells parked calls of.

use testbed::{Cluster, Connection, Reply, Server, wait_until};

use crate::resharding::Move;
use crate::support::*;

/// A listener whose inbox has a wait for [`NAME`].
fn waiting(server: &Server) -> Connection {
    let mut listener = server.connect();
    let inbox = listener.ok("SEM.LISTEN box");
    assert!(
        inbox.list().is_empty() && listener.call(wait_as("waiter") + " INBOX box") == "WAITING"
    );
    listener
}

fn next_event(listener: &mut Connection) -> Reply {
    // The server ends a parked listen when the cluster goes down, so this one doesn't park.
    testbed::wait_for("an event", || listener.ok("SEM.LISTEN box COUNT 1").list().first().cloned())
}

#[test]
fn a_wait_lasts_through_a_grace_period_and_a_pause_and_is_confirmed_by_the_replica() {
    let (old, primary) = pair(&[LONG_GRACE]);
    let mut client = primary.connect();
    client.ok("REPLICAOF NO ONE");
    old.follow(&primary);
    let mut listener = waiting(&primary);
    client.pipeline(["MULTI", "SEM.ENDGRACE", &format!("CLIENT PAUSE {LONG} WRITE"), "EXEC"]);
    assert!(listener.ok("SEM.LISTEN box BLOCK 300").list().is_empty());
    client.ok("CLIENT UNPAUSE");
    assert_eq!(next_event(&mut listener)["event"], "granted");

    assert_eq!(client.call("SEM.ACQUIRE long LIMIT 1 OWNER a PERSIST INBOX box"), "WAITING");
    let token = next_event(&mut listener)["grant"]["token"].clone();
    assert_eq!(old.connect().ok("SEM.STATUS long")["token"], token);
}

#[test]
fn a_wait_fails_when_its_primary_becomes_a_replica() {
    let (old, new) = pair(&[]);
    hold(&mut old.connect(), "holder");
    let mut listener = waiting(&old);
    new.connect().ok("REPLICAOF NO ONE");
    old.follow(&new);
    assert!(next_event(&mut listener)["error"].text().starts_with("UNBLOCKED"));
    assert_eq!(listener.info_int("semaphore_waiters"), 0);
}

#[test]
fn a_wait_is_redirected_when_its_slot_moves_and_fails_when_the_cluster_goes_down() {
    let mut cluster = Cluster::start(&[]);
    let from = cluster.primary_of(NAME);
    let (to, other) = ((from + 1) % 3, (from + 2) % 3);
    hold(&mut cluster.nodes[from].connect(), "holder");
    let mut listener = waiting(&cluster.nodes[from]);
    let mut moving = Move::begin(&cluster, from, to);
    [":owners", "", ":fencing"].into_iter().for_each(|suffix| moving.carry(suffix));
    assert!(listener.ok("SEM.LISTEN box BLOCK 300").list().is_empty());
    moving.finish();
    assert_eq!(next_event(&mut listener)["error"].text(), listener.call(wait_as("a")).error());

    let mut listener = waiting(&cluster.nodes[to]);
    cluster.nodes[other + 3].kill();
    cluster.nodes[other].kill();
    assert!(next_event(&mut listener)["error"].text().starts_with("CLUSTERDOWN"));
    wait_until("nothing is left", || listener.info_int("semaphore_waiters") == 0);
}
