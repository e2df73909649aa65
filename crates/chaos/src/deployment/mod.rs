//! The servers under test, and what the nemesis needs to know about them.

pub mod cluster;
pub mod node;
mod sentinel;

use std::time::Duration;

use testbed::{Cluster, Sentinels, Server};

use crate::Settings;
use crate::route::Directory;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Topology {
    /// A primary with two replicas, under three Sentinels
    Sentinel,
    /// Three primaries with a replica each
    Cluster,
}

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
    pub fn start(topology: Topology, settings: &Settings) -> Self {
        let config = [
            &format!("semaphore.failover-grace {}", settings.grace_ms()),
            &format!("min-replicas-to-write {}", settings.min_replicas_to_write),
            // Longer than any freeze, so that it is the module that stops a woken primary.
            "min-replicas-max-lag 60",
            // A restarted node comes back empty, not with the snapshot of its last full sync.
            "rdb-del-sync-files yes",
        ];
        match topology {
            Topology::Sentinel => Self::Sentinel(sentinel::start(&config)),
            Topology::Cluster => Self::Cluster(Cluster::start(&config)),
        }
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
            Self::Sentinel(group) => group.nodes.iter().chain(&group.sentinels).collect(),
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
    pub fn detection_time(&self) -> Duration {
        match self {
            Self::Sentinel(_) => Sentinels::DOWN_AFTER,
            Self::Cluster(_) => Cluster::NODE_TIMEOUT,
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
    pub fn is_settled(&self) -> bool {
        let (all_agree, replicas) = match self {
            Self::Sentinel(group) => (sentinel::all_agree(group), 2),
            Self::Cluster(cluster) => (cluster::all_agree(cluster), 1),
        };
        all_agree && self.nodes().iter().all(|server| node::is_settled(server, replicas))
    }
}
