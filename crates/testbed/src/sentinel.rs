use std::iter;
use std::time::Duration;

use crate::{Launch, Server, wait_for, wait_until};

/// A primary with replicas, under Sentinels: two and three, unless it is [sized](Self::launch_sized).
pub struct Sentinels {
    /// The first starts as the primary.
    pub nodes: Vec<Server>,
    pub sentinels: Vec<Server>,
}

impl Sentinels {
    /// The name under which the Sentinels know the primary.
    pub const SERVICE: &str = "semaphores";
    /// How long a node must be silent for a Sentinel to take it for dead.
    ///
    /// A Sentinel reconnects to a primary once a second at most, also just after a failover. With 1 s here, it
    /// may take the new primary for dead before it has tried to reach it, and fail over again.
    pub const DOWN_AFTER: Duration = Duration::from_millis(1_500);

    /// Starts every node with the module and these lines of redis.conf.
    pub fn start(config: &[&str]) -> Self {
        Self::launch(&Launch::with_module(config))
    }

    /// Starts every node in this way. If they are shimmed, so are the Sentinels.
    pub fn launch(node: &Launch) -> Self {
        Self::launch_sized(node, 2, 3, 2)
    }

    /// Like [`Self::launch`], with this many replicas and Sentinels, and this quorum.
    pub fn launch_sized(node: &Launch, replicas: usize, sentinels: usize, quorum: usize) -> Self {
        let primary = node.clone().start();
        let follow = format!("replicaof 127.0.0.1 {}", primary.port());
        let replica = || node.after(&[&follow]).start();
        let nodes: Vec<_> =
            iter::once(primary).chain(iter::repeat_with(replica).take(replicas)).collect();
        nodes[1..].iter().for_each(|replica| replica.follow(&nodes[0]));

        let (service, down_after_ms) = (Self::SERVICE, Self::DOWN_AFTER.as_millis());
        let sentinel = || {
            let config = vec![
                format!("sentinel monitor {service} 127.0.0.1 {} {quorum}", nodes[0].port()),
                format!("sentinel down-after-milliseconds {service} {down_after_ms}"),
                format!("sentinel failover-timeout {service} 3000"),
            ];
            let args = vec!["--sentinel".into()];
            Launch { config, args, shimmed: node.shimmed, ..Launch::bare(&[]) }.start()
        };
        let sentinels = Vec::from_iter(iter::repeat_with(sentinel).take(sentinels));
        for sentinel in &sentinels {
            let mut sentinel = sentinel.connect();
            wait_until("the Sentinels know every node and each other", || {
                let known = sentinel.ok(format!("SENTINEL MASTER {service}"));
                known["num-slaves"].int() == replicas as i64
                    && known["num-other-sentinels"].int() == sentinels.len() as i64 - 1
            });
        }
        Self { nodes, sentinels }
    }

    /// The nodes, and then the Sentinels.
    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        self.nodes.iter().chain(&self.sentinels)
    }

    /// The index of the node that all Sentinels name as the primary, once they agree.
    pub fn primary(&self) -> usize {
        wait_for("the Sentinels agree", || {
            let mut named = self.sentinels.iter().map(|sentinel| {
                sentinel
                    .connect()
                    .ok(format!("SENTINEL GET-MASTER-ADDR-BY-NAME {}", Self::SERVICE))
                    .list()[1]
                    .int()
            });
            let port = named.next().filter(|&first| named.all(|port| port == first))?;
            self.nodes.iter().position(|node| i64::from(node.port()) == port)
        })
    }

    /// Waits until the Sentinels have replaced the node at `old`, and gives the new primary's index.
    pub fn successor_of(&self, old: usize) -> usize {
        wait_for("a failover", || Some(self.primary()).filter(|&primary| primary != old))
    }
}
