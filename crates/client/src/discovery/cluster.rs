//! Reads a cluster's map of slots.

use std::sync::Arc;

use serde::Deserialize;

use super::ask;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::hello::Hello;
use crate::layout::{Address, Layout, Peer, Shard};
use crate::resp::{Reply, command};
use crate::rules::{Question, Recipient};

/// One node of `CLUSTER SLOTS`: its endpoint, its port, its id, and its other addresses.
#[derive(Deserialize)]
struct Node(Option<String>, u16, (), OtherAddresses);

#[derive(Deserialize)]
struct OtherAddresses {
    ip: Option<String>,
}

pub async fn layout_at(driver: &Arc<Driver>, asked: &Address, is_first: bool) -> Result<Layout> {
    let (command, to) = (command!["CLUSTER", "SLOTS"], Recipient::Peer(Peer::data(asked)));
    let reply =
        driver.ask(Question { command, to, is_repeatable: true, may_be_confirmed: false }).await?;
    let mut shards = Vec::new();
    for entry in Reply(&reply).read::<Vec<Vec<Reply>>>()? {
        let [first, last, nodes @ ..] = &entry[..] else {
            return Err(Error::Protocol("CLUSTER SLOTS".into()));
        };
        let mut shard = Shard { slots: first.read()?..=last.read()?, nodes: Vec::new() };
        for node in nodes {
            let Node(endpoint, port, (), OtherAddresses { ip }) = node.read()?;
            shard.nodes.push(driver.settings.reach(host_for(endpoint, ip, asked)?, port).await?);
        }
        shards.push(shard);
    }
    // A node that has been removed from its cluster knows no slots, and must not be believed over the others.
    if shards.is_empty() {
        return Err(Error::server(
            "CLUSTERDOWN",
            format!("{asked} knows of no node that has slots"),
        ));
    }
    shards.sort_by_key(|shard| *shard.slots.start());
    let layout = Layout::Cluster { shards };
    if let [only] = layout.primaries()[..]
        && is_first
        && only != asked
    {
        check_reach(driver, only).await?;
    }
    Ok(layout)
}

/// Behind a port-forward, a cluster of one shard announces an address that leads nowhere from here.
async fn check_reach(driver: &Arc<Driver>, primary: &Address) -> Result<()> {
    match ask::<Hello>(driver, Peer::data(primary), command!["HELLO"]).await {
        Err(Error::Unreachable { address, reason }) => Err(Error::unreachable(
            address,
            format!(
                "{reason}. The cluster announces that address; to use only the URL's, add ?direct=true"
            ),
        )),
        _ => Ok(()),
    }
}

/// Where a cluster says that a node is. No endpoint means "the host that you asked". `?` stands for
/// a host name that the node lacks, and must not be taken for either, so its IP has to do.
pub fn host_for(endpoint: Option<String>, ip: Option<String>, asked: &Address) -> Result<String> {
    let host = if endpoint.as_deref() == Some("?") { ip } else { endpoint.or(Some(String::new())) };
    match (host, asked) {
        (Some(host), _) if !host.is_empty() => Ok(host),
        (Some(_), Address::Tcp(host, _)) => Ok(host.clone()),
        _ => Err(Error::Protocol("the cluster gives no address for one of its nodes".into())),
    }
}
