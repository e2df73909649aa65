//! Which server is the primary for which names, and how to find that out.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use redis::cluster_routing::Slot;
use redis::{ConnectionAddr, Value, cmd, from_redis_value};

use super::node::Node;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::reply::Fields;

/// The number of each slot. The redis crate's `Slot` has no accessor for it.
static SLOT_NUMBERS: LazyLock<HashMap<Slot, u16>> =
    LazyLock::new(|| (0..).map_while(|number| Some((Slot::new(number)?, number))).collect());

pub enum Layout {
    Standalone { address: ConnectionAddr, is_replica: bool },
    Sentinel { primary: ConnectionAddr },
    Cluster { shards: Vec<Shard> },
}

pub struct Shard {
    slots: RangeInclusive<u16>,
    /// The primary, then its replicas.
    nodes: Vec<ConnectionAddr>,
}

impl Layout {
    /// Asks a server that holds data.
    pub async fn ask(node: &Node, settings: &Settings) -> Result<Self> {
        // No ACL can deny HELLO.
        let mut hello = Fields::of(node.call(&cmd("HELLO")).await?)?;
        match hello.take::<String>("mode")?.as_str() {
            "sentinel" => Err(Error::Invalid(format!(
                "{} is a Sentinel: add ?sentinel=SERVICE to the URL",
                node.address()
            ))),
            "cluster" => {
                let reply = node.call(cmd("CLUSTER").arg("SLOTS")).await?;
                let mut shards = Vec::new();
                for shard in reply.as_sequence().unwrap_or_default() {
                    shards.push(Shard::read(shard, node.address(), settings).await?);
                }
                Ok(Self::Cluster { shards })
            }
            _ if settings.seeds.len() > 1 => Err(Error::Invalid(format!(
                "node= is for Sentinel and Cluster, but {} is a standalone server",
                node.address()
            ))),
            _ => Ok(Self::Standalone {
                address: node.address().clone(),
                is_replica: hello.take::<String>("role")? == "replica",
            }),
        }
    }

    pub fn primary_of(&self, name: &[u8]) -> Option<&ConnectionAddr> {
        match self {
            Self::Standalone { address, .. } | Self::Sentinel { primary: address } => Some(address),
            Self::Cluster { shards } => {
                let number = SLOT_NUMBERS[&Slot::for_key(name)];
                shards.iter().find(|shard| shard.slots.contains(&number))?.nodes.first()
            }
        }
    }

    /// A primary is named once for each of its ranges of slots.
    pub fn primaries(&self) -> Vec<&ConnectionAddr> {
        match self {
            Self::Standalone { address, .. } | Self::Sentinel { primary: address } => vec![address],
            Self::Cluster { shards } => {
                shards.iter().filter_map(|shard| shard.nodes.first()).collect()
            }
        }
    }

    /// Who else can be asked for the layout, besides the nodes in the URL.
    pub fn members(&self) -> Vec<&ConnectionAddr> {
        match self {
            Self::Cluster { shards } => shards.iter().flat_map(|shard| &shard.nodes).collect(),
            _ => Vec::new(),
        }
    }
}

impl Shard {
    async fn read(entry: &Value, asked: &ConnectionAddr, settings: &Settings) -> Result<Self> {
        let malformed = || Error::Protocol("CLUSTER SLOTS".into());
        let Some([first, last, nodes @ ..]) = entry.as_sequence() else { return Err(malformed()) };
        let mut addresses = Vec::new();
        for node in nodes {
            let Some([endpoint, port, rest @ ..]) = node.as_sequence() else {
                return Err(malformed());
            };
            let more = rest.get(1).cloned().and_then(|more| Fields::of(more).ok());
            let ip = more.and_then(|mut more| more.take("ip").ok());
            let host = host_for(from_redis_value(endpoint.clone())?, ip, asked)?;
            addresses.push(settings.reach(host, from_redis_value(port.clone())?).await?);
        }
        Ok(Self {
            slots: from_redis_value(first.clone())?..=from_redis_value(last.clone())?,
            nodes: addresses,
        })
    }
}

/// Where a cluster says that a node is. No endpoint means "the host that you asked". `?` stands for
/// a host name that the node lacks, and must not be taken for either, so its IP has to do.
pub fn host_for(
    endpoint: Option<String>,
    ip: Option<String>,
    asked: &ConnectionAddr,
) -> Result<String> {
    let host = if endpoint.as_deref() == Some("?") { ip } else { endpoint.or(Some(String::new())) };
    match (host, asked) {
        (Some(host), _) if !host.is_empty() => Ok(host),
        (Some(_), ConnectionAddr::Tcp(host, _)) => Ok(host.clone()),
        _ => Err(Error::Protocol("the cluster gives no address for one of its nodes".into())),
    }
}
