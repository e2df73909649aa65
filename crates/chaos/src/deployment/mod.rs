//! The servers under test, and what the nemesis needs to know about them.

pub mod cluster;
pub mod node;
pub mod sentinel;

use std::time::Duration;

use clap::ValueEnum;
use testbed::{Cluster, Launch, Sentinels, Server, paths, wait_until};

use crate::history::sleep_ms;
use crate::route::Directory;
use crate::settings::{Confirm, Settings};
use crate::shape::Shape;

pub enum Deployment {
    Sentinel(Sentinels),
    Cluster(Cluster),
}

/// A primary and its replicas, as indexes of nodes.
pub struct Shard {
    pub primary: usize,
    pub replicas: Vec<usize>,
}

impl Deployment {
    pub fn start(shape: Shape, settings: &Settings) -> Self {
        let config = [
            &*format!("semaphore.default-ttl {}", settings.ttl_ms()),
            if settings.confirm == Confirm::All { "semaphore.confirm all" } else { "" },
            // A restarted node comes back without the snapshot of its last full sync.
            "rdb-del-sync-files yes",
            // A primary that is cut off gives its replicas up within the fault, not after a minute.
            "repl-timeout 6",
            "repl-ping-replica-period 1",
            // Each shard keeps its replicas, so that it is known when a cluster has settled.
            "cluster-migration-barrier 1000",
        ];
        let guard = settings.unguarded.and_then(|guard| guard.to_possible_value());
        let node = Launch {
            module: Some(if guard.is_some() { paths::debug_module() } else { paths::module() }),
            env: Vec::from_iter(
                guard.map(|guard| ("SEMAPHORE_UNGUARDED".into(), guard.get_name().into())),
            ),
            shimmed: true,
            seems_reachable: true,
            ..Launch::bare(&config)
        };
        let deployment = match shape {
            Shape::Sentinel { replicas, sentinels, quorum, hello } => {
                let group = Sentinels::launch_sized(&node, replicas, sentinels, quorum);
                group.sentinels.iter().for_each(|it| sentinel::set_periods(it, hello));
                sentinel::await_hellos(&group, hello);
                Self::Sentinel(group)
            }
            Shape::Cluster { shards, replicas } => {
                Self::Cluster(Cluster::launch_sized(&node, shards, replicas))
            }
        };
        deployment.set_slow_detection(false, settings);
        // Nobody has held anything yet, so the grace period of a first start would only take time.
        deployment.nodes().iter().for_each(|node| drop(node.connect().call("SEM.ENDGRACE")));
        deployment
    }

    pub fn nodes(&self) -> &[Server] {
        match self {
            Self::Sentinel(Sentinels { nodes, .. }) | Self::Cluster(Cluster { nodes, .. }) => nodes,
        }
    }

    pub fn node_mut(&mut self, index: usize) -> &mut Server {
        let (Self::Sentinel(Sentinels { nodes, .. }) | Self::Cluster(Cluster { nodes, .. })) = self;
        &mut nodes[index]
    }

    /// Every process, the Sentinels included.
    pub fn servers(&self) -> Vec<&Server> {
        match self {
            Self::Sentinel(group) => group.servers().collect(),
            Self::Cluster(cluster) => cluster.nodes.iter().collect(),
        }
    }

    pub fn directory(&self) -> Directory {
        let ports = |servers: &[Server]| servers.iter().map(Server::port).collect();
        match self {
            Self::Sentinel(group) => Directory::Sentinels(ports(&group.sentinels)),
            Self::Cluster(cluster) => Directory::ClusterNodes(ports(&cluster.nodes)),
        }
    }

    /// How long a primary must be silent to be taken for dead.
    pub fn detection_time(&self, settings: &Settings) -> Duration {
        match self {
            Self::Sentinel(_) => settings.down_after,
            Self::Cluster(_) => Cluster::NODE_TIMEOUT,
        }
    }

    /// With slow detection, a deployment takes 30 s to notice a failure, as a real one does. The
    /// run's usual short detection times would turn a slow command into a failover.
    pub fn set_slow_detection(&self, is_slow: bool, settings: &Settings) {
        let ms = if is_slow { 30_000 } else { self.detection_time(settings).as_millis() };
        let (servers, line) = match self {
            Self::Sentinel(group) => (
                &group.sentinels,
                format!("SENTINEL SET {} down-after-milliseconds {ms}", Sentinels::SERVICE),
            ),
            Self::Cluster(cluster) => {
                (&cluster.nodes, format!("CONFIG SET cluster-node-timeout {ms}"))
            }
        };
        servers.iter().for_each(|server| drop(node::call_until_ok(server, &line)));
    }

    /// A cluster's replica stands for election at most once in four node timeouts.
    pub fn time_between_elections_ms(&self) -> i64 {
        match self {
            Self::Sentinel(_) => 0,
            Self::Cluster(_) => Cluster::NODE_TIMEOUT.as_millis() as i64 * 4 + 1000,
        }
    }

    /// Who serves this key. No node may be frozen.
    pub fn shard_of(&self, key: &str) -> Shard {
        let primary = match self {
            Self::Sentinel(group) => group.primary(),
            Self::Cluster(cluster) => cluster.primary_of(key),
        };
        let nodes = self.nodes();
        let follows = |&index: &usize| {
            node::info(&nodes[index]).get("master_port") == Some(nodes[primary].port())
        };
        Shard { primary, replicas: (0..nodes.len()).filter(follows).collect() }
    }

    /// Whether all agree on the roles, every replica is in sync and no grace period runs.
    pub fn is_settled(&self, shape: Shape) -> bool {
        self.nodes().iter().all(|node| node::is_settled(node, shape.replicas()))
            && match self {
                Self::Sentinel(group) => sentinel::all_agree(group),
                Self::Cluster(cluster) => cluster::all_agree(cluster),
            }
    }
}

/// Waits for what takes seconds, at a pace that leaves the CPU to the other deployments.
#[track_caller]
pub fn poll(what: &str, mut condition: impl FnMut() -> bool) {
    wait_until(what, || {
        let holds = condition();
        sleep_ms(if holds { 0 } else { 150 });
        holds
    });
}
