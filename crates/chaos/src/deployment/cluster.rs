use itertools::Itertools;
use testbed::{Cluster, Server};

use super::node::{accepts, call_until_ok, info, is_primary};
use crate::history::sleep_ms;

/// Whether every node sees the same healthy cluster.
pub fn all_agree(cluster: &Cluster) -> bool {
    cluster.nodes.iter().map(healthy_layout).all_equal_value().is_ok_and(|layout| layout.is_some())
}

/// Redis 8 can leave a replica that was away during a failover behind the old primary, for good.
pub fn flatten_chains(cluster: &Cluster) {
    let upstream_of = |node: &Server| {
        let port = info(node).get::<u16>("master_port")?;
        cluster.nodes.iter().position(|other| other.port() == port)
    };
    let upstreams: Vec<_> = cluster.nodes.iter().map(upstream_of).collect();
    for (node, upstream) in cluster.nodes.iter().zip(&upstreams) {
        if let Some(primary) = upstream.and_then(|upstream| upstreams[upstream]) {
            accepts(node, &format!("CLUSTER REPLICATE {}", cluster.id(primary)));
        }
    }
}

/// Each node's id, its primary and its slots, as this node sees them.
fn healthy_layout(server: &Server) -> Option<Vec<String>> {
    let nodes = call_until_ok(server, "CLUSTER NODES").text();
    let is_healthy = !nodes.contains("fail")
        && call_until_ok(server, "CLUSTER INFO").text().contains("cluster_state:ok");
    let place = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        format!("{} {} {:?}", fields[0], fields[3], &fields[8..])
    };
    is_healthy.then(|| nodes.lines().map(place).sorted().collect())
}

/// The primaries other than this one.
pub fn other_primaries(cluster: &Cluster, primary: usize) -> Vec<usize> {
    let is_other = |&index: &usize| index != primary && is_primary(&cluster.nodes[index]);
    (0..cluster.nodes.len()).filter(is_other).collect()
}

/// The move of a slot between two primaries.
pub struct Move<'a> {
    pub cluster: &'a Cluster,
    pub slot: i64,
    pub from: usize,
    pub to: usize,
}

impl Move<'_> {
    /// Gives whether the server can, in Redis's way or in Valkey's.
    pub fn start_atomically(&self) -> bool {
        let Self { cluster, slot, from, to } = *self;
        let export =
            format!("CLUSTER MIGRATESLOTS SLOTSRANGE {slot} {slot} NODE {}", cluster.id(to));
        accepts(&cluster.nodes[to], &format!("CLUSTER MIGRATION IMPORT {slot} {slot}"))
            || accepts(&cluster.nodes[from], &export)
    }

    /// As `redis-cli --cluster reshard` does, but it dwells after each key, so that clients meet a
    /// semaphore whose keys are on two nodes.
    pub fn key_by_key(&self, dwell_ms: i64) {
        let Self { cluster, slot, from, to } = *self;
        let (source, target) = (&cluster.nodes[from], &cluster.nodes[to]);
        call_until_ok(target, &format!("CLUSTER SETSLOT {slot} IMPORTING {}", cluster.id(from)));
        call_until_ok(source, &format!("CLUSTER SETSLOT {slot} MIGRATING {}", cluster.id(to)));
        let mut mover = source.connect();
        while let [key] = mover.ok(format!("CLUSTER GETKEYSINSLOT {slot} 1")).list() {
            // Without REPLACE, a key that the module made on the target fails the run with BUSYKEY.
            mover.ok(format!("MIGRATE 127.0.0.1 {} {} 0 30000", target.port(), key.text()));
            sleep_ms(dwell_ms);
        }
        for server in [target, source] {
            call_until_ok(server, &format!("CLUSTER SETSLOT {slot} NODE {}", cluster.id(to)));
        }
    }
}
