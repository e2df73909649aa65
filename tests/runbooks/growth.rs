//! New nodes, and slots that move to them.

use testbed::{Port, Server, wait_until};

use crate::load::{Load, TAGS};
use crate::manual::Step;
use crate::support::*;

fn holders_at(node: &Server) -> i64 {
    let mut client = node.connect();
    // A cluster's replica would redirect.
    client.call("READONLY");
    client.ok(format!("ZCARD {{{}}}:held:owners", TAGS[0])).int()
}

fn cluster_node(bus: &Port) -> Server {
    production(&["cluster-enabled yes", NODE_TIMEOUT, &format!("cluster-port {}", bus.number())])
        .start()
}

#[test]
fn a_replica_joins_under_sentinel() {
    let (group, url) = sentinels(&production(&[]));
    let mut load = Load::start(&program(), &url, &TAGS[..1]);
    let node = production(&[]).start();
    Step::new("Add a replica").node("NODE", &node).node("PRIMARY", &group.nodes[0]).run();
    assert_eq!(holders_at(&node), 1);
    assert_grants(&group.nodes[0]);
    load.assert_flows();
    assert!(!load.turned_a_job_away());
    load.finish();
    let mut sentinel = group.sentinels[0].connect();
    wait_until("a Sentinel finds it", || {
        sentinel.ok("SENTINEL REPLICAS semaphores").list().len() == 3
    });
}

#[test]
fn a_cluster_gains_a_primary_a_replica_for_it_and_a_busy_slot() {
    let cluster = cluster(&production(&[]));
    let from = &cluster.nodes[0];
    let mut load = Load::start(&program(), &from.url(), &TAGS[..1]);
    let buses = [(); 2].map(|()| Port::reserve());
    let [primary, replica] = buses.each_ref().map(cluster_node);
    Step::new("Add a primary to a cluster").node("NODE", &primary).node("PRIMARY", from).run();
    Step::new("Add a replica in a cluster").node("NODE", &replica).node("PRIMARY", &primary).run();
    load.assert_flows();

    Step::new("Reshard").node("FROM", from).node("TO", &primary).set("SLOTS", 20).run();
    assert_grants(&primary);
    replica.catch_up(&primary);
    assert_eq!([holders_at(&primary), holders_at(&replica)], [1, 1]);
    load.assert_flows();
    assert!(!load.turned_a_job_away());
    load.finish();
}

#[test]
fn a_shard_goes_on_without_its_only_replica() {
    let mut cluster = cluster(&production(&[]));
    let mut load = Load::start(&program(), &cluster.nodes[0].url(), &TAGS[..1]);
    cluster.nodes[3].kill();
    load.assert_flows();
    load.finish();
}
