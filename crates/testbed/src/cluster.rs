use std::time::Duration;

use crate::{Connection, Launch, Port, Server, wait_for, wait_until};

const SLOTS: usize = 16384;

/// A Redis Cluster: three primaries with a replica each, unless it is [sized](Self::launch_sized).
pub struct Cluster {
    /// The primaries come first. Each later node `i` starts as a replica of node `i % shards`.
    pub nodes: Vec<Server>,
    _bus_ports: Vec<Port>,
}

impl Cluster {
    /// How long a node must be silent for the others to take it for dead.
    pub const NODE_TIMEOUT: Duration = Duration::from_secs(2);

    /// Starts every node with the module and these lines of redis.conf.
    pub fn start(config: &[&str]) -> Self {
        Self::launch(&Launch::with_module(config))
    }

    /// Starts every node in this way.
    pub fn launch(node: &Launch) -> Self {
        Self::launch_sized(node, 3, 1)
    }

    /// Like [`Self::launch`], with this many primaries, and this many replicas of each.
    pub fn launch_sized(node: &Launch, shards: usize, replicas: usize) -> Self {
        let bus_ports: Vec<_> = (0..shards * (1 + replicas)).map(|_| Port::reserve()).collect();
        let start = |bus: &Port| {
            let bus = format!("cluster-port {}", bus.number());
            let timeout = format!("cluster-node-timeout {}", Self::NODE_TIMEOUT.as_millis());
            let own = ["cluster-enabled yes", "cluster-replica-validity-factor 0", &timeout, &bus];
            node.after(&own).start()
        };
        let nodes: Vec<_> = bus_ports.iter().map(start).collect();
        let first_slot = |shard| (shard * SLOTS + shards / 2) / shards;
        for (shard, node) in nodes.iter().enumerate().take(shards) {
            let (first, last) = (first_slot(shard), first_slot(shard + 1) - 1);
            node.connect().ok(format!("CLUSTER ADDSLOTSRANGE {first} {last}"));
        }
        for (index, node) in nodes.iter().enumerate() {
            node.connect().ok(format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        }
        for (index, node) in nodes.iter().enumerate() {
            for (other, bus) in nodes.iter().zip(&bus_ports).take(index) {
                node.connect().ok(format!(
                    "CLUSTER MEET 127.0.0.1 {} {}",
                    other.port(),
                    bus.number()
                ));
            }
        }
        let cluster = Self { nodes, _bus_ports: bus_ports };
        let followers = || cluster.nodes.iter().zip((0..shards).cycle()).skip(shards);
        for (replica, primary) in followers() {
            let (mut replica, id) = (replica.connect(), cluster.id(primary));
            wait_until("the replica knows its primary", || {
                replica.call(format!("CLUSTER REPLICATE {id}")) == "OK"
            });
        }
        for (replica, primary) in followers() {
            replica.wait_in_sync(&cluster.nodes[primary]);
        }
        // Gossip tells that a node is a replica before it tells whose, and a primary ignores the
        // CLUSTER FAILOVER of a replica that it doesn't know as its own.
        let roles =
            Vec::from_iter((0..shards).map(|primary| format!("slave {}", cluster.id(primary))));
        for node in &cluster.nodes {
            let mut node = node.connect();
            wait_until("every node knows the whole cluster", || {
                let layout = node.ok("CLUSTER NODES").text();
                node.ok("CLUSTER INFO").text().contains("cluster_state:ok")
                    && roles.iter().all(|role| layout.matches(role).count() == replicas)
                    && !layout.contains("disconnected")
            });
        }
        cluster
    }

    pub fn id(&self, node: usize) -> String {
        self.nodes[node].connect().ok("CLUSTER MYID").text()
    }

    /// The index of the running node that serves this key, once one does. No node may be frozen.
    pub fn primary_of(&self, key: &str) -> usize {
        let serves = |node: &Server| {
            let reply = Connection::open(node.port())
                .and_then(|mut node| node.try_call(format!("EXISTS {key}")));
            reply.is_ok_and(|reply| reply.code().is_none())
        };
        wait_for("a node serves the key", || self.nodes.iter().position(serves))
    }
}
