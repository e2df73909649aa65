//! How large a trial's deployment is, and which faults make sense in it.

use std::fmt;
use std::time::Duration;

use humantime::format_duration;
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::fault::{Fault, Topology};
use crate::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Sentinel { replicas: usize, sentinels: usize, quorum: usize, hello: Duration },
    Cluster { shards: usize, replicas: usize },
}

impl Shape {
    /// Draws whatever the settings don't pin.
    pub fn draw(topology: Topology, settings: &Settings, random: &mut impl Rng) -> Self {
        let mut pick = |pinned: Option<u8>, choices: &[usize]| {
            pinned.map_or(*choices.choose(random).unwrap(), usize::from)
        };
        match topology {
            Topology::Sentinel => {
                let replicas = pick(settings.replicas, &[1, 2, 3]);
                let sentinels = pick(settings.sentinels, &[1, 3, 5]);
                let quorum = pick(settings.quorum, &Vec::from_iter(sentinels / 2 + 1..=sentinels));
                let hello = Duration::from_millis(pick(None, &[2000, 1000, 500]) as u64);
                let (quorum, hello) = (quorum.min(sentinels), settings.hello.unwrap_or(hello));
                Self::Sentinel { replicas, sentinels, quorum, hello }
            }
            // Two shards are drawn less often, since they leave faults out.
            Topology::Cluster => Self::Cluster {
                shards: pick(settings.shards, &[2, 3, 3, 3]),
                replicas: pick(settings.replicas, &[1, 2]),
            },
        }
    }

    /// Of each primary.
    pub fn replicas(self) -> usize {
        let (Self::Sentinel { replicas, .. } | Self::Cluster { replicas, .. }) = self;
        replicas
    }

    /// How many Sentinels the others can make a failover without.
    pub fn spare_sentinels(self) -> usize {
        match self {
            Self::Sentinel { sentinels, quorum, .. } => sentinels - quorum.max(sentinels / 2 + 1),
            Self::Cluster { .. } => 0,
        }
    }

    /// One of two primaries is no majority, so such a cluster never replaces the other.
    pub fn allows(self, fault: Fault) -> bool {
        !(matches!(self, Self::Cluster { shards: 2, .. }) && fault.awaits_failover())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Sentinel { replicas, sentinels, quorum, hello } => write!(
                out,
                "--on sentinel --replicas {replicas} --sentinels {sentinels} --quorum {quorum} --hello {}",
                format_duration(hello).to_string().replace(' ', "")
            ),
            Self::Cluster { shards, replicas } => {
                write!(out, "--on cluster --shards {shards} --replicas {replicas}")
            }
        }
    }
}
