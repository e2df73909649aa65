//! New nodes, and slots that move to them.

use testbed::{Port, Server};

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
fn a_replica_joins_and_leaves_under_sentinel() {
    let (mut group, url) = sentinels(&production(&[]));
    let mut load = Load::start(&program(), &url, &TAGS[..1]);
    let mut node = production(&[]).start();
    Step::new("Add a replica", &url).node("PRIMARY", &group.nodes[0]).run_at(&mut node);
    assert_eq!(holders_at(&node), 1);
    assert_grants(&group.nodes[0]);
    node.shut_down("");
    for sentinel in &mut group.sentinels {
        Step::new("Remove a replica", &url).set("SERVICE", "semaphores").run_at(sentinel);
    }
    sem(&url, "ready");
    load.assert_flows();
    assert!(!load.turned_a_job_away());
    load.finish();
}

#[test]
fn a_cluster_gains_a_primary_a_replica_for_it_and_a_busy_slot() {
    let cluster = cluster(&production(&[]));
    let from = &cluster.nodes[0];
    let mut load = Load::start(&program(), &from.url(), &TAGS[..1]);
    let buses = [(); 2].map(|()| Port::reserve());
    let [mut primary, mut replica] = buses.each_ref().map(cluster_node);
    let step = |heading| Step::new(heading, &from.url()).node("PRIMARY", from);
    step("Add a primary to a cluster").run_at(&mut primary);
    step("Reshard").set("SLOTS", 60).run_at(&mut primary);
    load.assert_flows();
    step("Add a replica in a cluster").run_at(&mut replica);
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
