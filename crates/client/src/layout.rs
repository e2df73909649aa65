//! Where the servers are, and which of them is the primary for which names.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Address {
    Tcp(String, u16),
    Unix(PathBuf),
    /// A server inside this process, by its name.
    Memory(String),
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(out, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(out, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(out),
            Self::Memory(name) => write!(out, "memory://{name}"),
        }
    }
}

/// A server to connect to. Sentinels have a login and TLS settings of their own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub address: Address,
    pub is_sentinel: bool,
}

impl Peer {
    pub fn data(address: &Address) -> Self {
        Self { address: address.clone(), is_sentinel: false }
    }

    pub fn sentinel(address: &Address) -> Self {
        Self { address: address.clone(), is_sentinel: true }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Layout {
    /// The URL's own address, wherever that leads.
    Standalone {
        address: Address,
        is_replica: bool,
    },
    Sentinel {
        primary: Address,
    },
    /// In the order of their slots.
    Cluster {
        shards: Vec<Shard>,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub struct Shard {
    pub slots: RangeInclusive<u16>,
    /// The primary, then its replicas.
    pub nodes: Vec<Address>,
}

impl Layout {
    /// Whether there is nobody to ask for a newer one.
    pub fn is_fixed(&self) -> bool {
        matches!(self, Self::Standalone { .. })
    }

    pub fn primary_of(&self, name: &[u8]) -> Option<&Address> {
        match self {
            Self::Standalone { address, .. } | Self::Sentinel { primary: address } => Some(address),
            Self::Cluster { shards } => {
                let slot = redis_semaphore_core::slot_of(name);
                let shard =
                    shards.get(shards.partition_point(|shard| *shard.slots.end() < slot))?;
                shard.nodes.first().filter(|_| shard.slots.contains(&slot))
            }
        }
    }

    pub fn primaries(&self) -> Vec<&Address> {
        match self {
            Self::Standalone { address, .. } | Self::Sentinel { primary: address } => vec![address],
            Self::Cluster { shards } => {
                distinct(shards.iter().filter_map(|shard| shard.nodes.first()))
            }
        }
    }

    /// Who else can be asked for the layout, besides the nodes in the URL.
    pub fn members(&self) -> Vec<&Address> {
        match self {
            Self::Cluster { shards } => distinct(shards.iter().flat_map(|shard| &shard.nodes)),
            _ => Vec::new(),
        }
    }
}

pub fn distinct<'a>(addresses: impl IntoIterator<Item = &'a Address>) -> Vec<&'a Address> {
    std::collections::BTreeSet::from_iter(addresses).into_iter().collect()
}
