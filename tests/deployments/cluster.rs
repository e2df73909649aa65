//! A cluster of three primaries with replicas: routing, failover and outage.

use testbed::{Cluster, wait_until};

use crate::maxmemory::evict;
use crate::support::*;

#[test]
fn a_semaphore_needs_a_hash_tag_and_lives_in_that_tags_slot() {
    let cluster = Cluster::start(&[LONG_GRACE, LONG_NODE_TIMEOUT]);
    for name in ["jobs", "{}jobs", "jobs{"] {
        let mut client = cluster.nodes[cluster.primary_of(name)].connect();
        for call in [format!("SEM.ACQUIRE {name} LIMIT 1"), format!("SEM.STATUS {name}")] {
            let refusal = client.call(call);
            assert_eq!(refusal.code(), Some("CROSSSLOT"), "{refusal:?}");
            assert!(name != "jobs" || refusal.error().contains(NAME), "{refusal:?}");
        }
        assert_eq!(client.ok("DBSIZE"), 0);
    }

    let home = cluster.primary_of(NAME);
    let mut client = cluster.nodes[home].connect();
    hold(&mut client, "holder");
    let slot = client.ok(format!("CLUSTER KEYSLOT {NAME}")).int();
    assert_eq!(client.ok(format!("CLUSTER COUNTKEYSINSLOT {slot}")), 3);
    let moved = format!("MOVED {slot} 127.0.0.1:{}", cluster.nodes[home].port());
    let mut replica = cluster.nodes[home + 3].connect();
    replica.ok("READONLY");
    assert_eq!(cluster.nodes[(home + 1) % 3].connect().call(wait_as("a")).error(), moved);
    assert_eq!(replica.call(wait_as("a")).error(), moved);
    wait_until("the replica shows the lease", || status(&mut replica)["holders"] == 1);

    evict(&mut client, &[":owners"]);
    assert_in_grace(&mut client, "eviction");
}

#[test]
fn a_failover_that_loses_writes_pauses_that_shard_alone() {
    let mut cluster = Cluster::start(&[LONG_GRACE]);
    let home = cluster.primary_of(NAME);
    let mut old = cluster.nodes[home].connect();
    cut_replication(&mut old);
    old.ok("SEM.ENDGRACE");
    let token = hold(&mut old, "holder")["token"].int();
    cluster.nodes[home].kill();

    assert_eq!(cluster.primary_of(NAME), home + 3);
    let mut new = cluster.nodes[home + 3].connect();
    assert_eq!(status(&mut new)["holders"], 0, "the write was not lost");
    assert_in_grace(&mut new, "promotion");
    let mut bystander = cluster.nodes[(home + 1) % 3].connect();
    wait_until("another shard has no pause", || bystander.info_int("semaphore_grace_ms") == 0);
    new.ok("SEM.ENDGRACE");
    assert!(hold(&mut new, "next")["token"].int() > token);

    cluster.nodes[home].restart();
    wait_for_role(&cluster.nodes[home], "slave");
    assert_eq!(cluster.nodes[home].connect().info_int("semaphore_grace_ms"), 0);
}

#[test]
fn a_manual_failover_keeps_the_leases_and_sends_the_waiters_away() {
    let cluster = Cluster::start(&[LONG_GRACE, LONG_NODE_TIMEOUT]);
    let home = cluster.primary_of(NAME);
    let token = hold(&mut cluster.nodes[home].connect(), "holder")["token"].int();
    let mut waiter = cluster.nodes[home].park(wait_as("waiter"));
    let mut new = cluster.nodes[home + 3].connect();
    new.ok("CLUSTER FAILOVER");
    let is_valkey = new.ok("INFO server").text().contains("valkey_version");
    assert_eq!(waiter.receive().code(), Some(if is_valkey { "MOVED" } else { "UNBLOCKED" }));
    wait_until("the switch is proven", || new.info_int("semaphore_grace_ms") == 0);
    assert_eq!(new.ok(format!("SEM.CHECK {NAME} holder {token}")), 1);
}

#[test]
fn waiters_get_clusterdown_when_a_shard_is_lost() {
    let mut cluster = Cluster::start(&[]);
    let home = cluster.primary_of(NAME);
    let mut client = cluster.nodes[home].connect();
    hold(&mut client, "holder");
    let mut waiter = cluster.nodes[home].park(wait_as("waiter"));
    let other = (home + 1) % 3;
    cluster.nodes[other + 3].kill();
    cluster.nodes[other].kill();
    assert_eq!(waiter.receive().code(), Some("CLUSTERDOWN"));
    assert_eq!(client.call(wait_as("next")).code(), Some("CLUSTERDOWN"));
    assert_eq!(client.info_int("semaphore_waiters"), 0);
}
