use std::thread;
use std::time::Duration;

use itertools::Itertools;
use testbed::{Cluster, Server};

use super::node::insist;

/// Whether every node sees the same healthy cluster.
pub fn all_agree(cluster: &Cluster) -> bool {
    cluster.nodes.iter().map(healthy_layout).all_equal_value().is_ok_and(|layout| layout.is_some())
}

/// Each node's id, its primary and its slots, as this node sees them.
fn healthy_layout(server: &Server) -> Option<Vec<String>> {
    let nodes = insist(server, "CLUSTER NODES").text();
    let is_healthy = !nodes.contains("fail")
        && insist(server, "CLUSTER INFO").text().contains("cluster_state:ok");
    let place = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        format!("{} {} {:?}", fields[0], fields[3], &fields[8..])
    };
    is_healthy.then(|| nodes.lines().map(place).sorted().collect())
}

/// The primaries other than this one.
pub fn other_primaries(cluster: &Cluster, primary: usize) -> Vec<usize> {
    let is_primary = |&index: &usize| insist(&cluster.nodes[index], "ROLE").list()[0] == "master";
    (0..cluster.nodes.len()).filter(|&index| index != primary).filter(is_primary).collect()
}

/// Moves the key's slot as `redis-cli --cluster reshard` does, but dwells after each key, so that
/// clients meet a semaphore whose keys are on two nodes.
pub fn move_slot(cluster: &Cluster, key: &str, from: usize, to: usize, dwell: Duration) {
    let (source, target) = (&cluster.nodes[from], &cluster.nodes[to]);
    let slot = insist(source, &format!("CLUSTER KEYSLOT {key}")).int();
    insist(target, &format!("CLUSTER SETSLOT {slot} IMPORTING {}", cluster.id(from)));
    insist(source, &format!("CLUSTER SETSLOT {slot} MIGRATING {}", cluster.id(to)));
    for key in insist(source, &format!("CLUSTER GETKEYSINSLOT {slot} 10000")).list() {
        // Without REPLACE, a key that the module made on the target fails the run with BUSYKEY.
        source.connect().ok(format!("MIGRATE 127.0.0.1 {} {} 0 30000", target.port(), key.text()));
        thread::sleep(dwell);
    }
    for server in [target, source] {
        insist(server, &format!("CLUSTER SETSLOT {slot} NODE {}", cluster.id(to)));
    }
}
