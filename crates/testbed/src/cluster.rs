use std::time::Duration;

use crate::{Connection, Launch, Port, Server, wait_for, wait_until};

/// A Redis Cluster of three primaries, each with a replica.
pub struct Cluster {
    /// The first three start as primaries, and node `i + 3` as the replica of node `i`.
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
        let bus_ports: Vec<_> = (0..6).map(|_| Port::reserve()).collect();
        let start = |bus: &Port| {
            let bus = format!("cluster-port {}", bus.number());
            let timeout = format!("cluster-node-timeout {}", Self::NODE_TIMEOUT.as_millis());
            let own = ["cluster-enabled yes", "cluster-replica-validity-factor 0", &timeout, &bus];
            node.after(&own).start()
        };
        let nodes: Vec<_> = bus_ports.iter().map(start).collect();
        for (index, range) in ["0 5460", "5461 10922", "10923 16383"].into_iter().enumerate() {
            nodes[index].connect().ok(format!("CLUSTER ADDSLOTSRANGE {range}"));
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
        for primary in 0..3 {
            let (mut replica, id) = (cluster.nodes[primary + 3].connect(), cluster.id(primary));
            wait_until("the replica knows its primary", || {
                replica.call(format!("CLUSTER REPLICATE {id}")) == "OK"
            });
        }
        for primary in 0..3 {
            cluster.nodes[primary + 3].wait_in_sync(&cluster.nodes[primary]);
        }
        // Gossip tells that a node is a replica before it tells whose, and a primary ignores the
        // CLUSTER FAILOVER of a replica that it doesn't know as its own.
        let replicas = [0, 1, 2].map(|primary| format!("slave {}", cluster.id(primary)));
        for node in &cluster.nodes {
            let mut node = node.connect();
            wait_until("every node knows the whole cluster", || {
                let layout = node.ok("CLUSTER NODES").text();
                node.ok("CLUSTER INFO").text().contains("cluster_state:ok")
                    && replicas.iter().all(|replica| layout.contains(replica))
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
