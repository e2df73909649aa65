//! Finds every server of a set-up that holds data: replicas too, and those that are down.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::select_ok;
use serde::Deserialize;

use super::cluster::host_for;
use super::{ask, sentinel};
use crate::driver::Driver;
use crate::error::Result;
use crate::layout::{Address, Layout, Peer};
use crate::resp::command;

pub type Info = HashMap<String, String>;

pub async fn find(driver: &Arc<Driver>, layout: &Layout) -> Result<Vec<Address>> {
    let seeds = driver.settings.seeds.iter();
    match (layout, &driver.settings.service) {
        (Layout::Standalone { address, .. }, _) => replication_group(driver, address).await,
        (_, Some(service)) => {
            let asked = seeds.map(|seed| Box::pin(sentinel::replicas(driver, seed, service)));
            let replicas = select_ok(asked).await?.0;
            Ok(layout.primaries().into_iter().cloned().chain(replicas).collect())
        }
        _ => {
            let asked = seeds.chain(layout.primaries());
            Ok(select_ok(asked.map(|asked| Box::pin(cluster_of(driver, asked)))).await?.0)
        }
    }
}

/// The fields of these sections of `INFO`.
pub async fn info(
    driver: &Arc<Driver>,
    address: &Address,
    sections: &[impl AsRef<str>],
) -> Result<Info> {
    let mut command = command!["INFO"];
    sections.iter().for_each(|section| _ = command.add(section.as_ref()));
    let text: String = ask(driver, Peer::data(address), command).await?;
    let fields = text.lines().filter_map(|line| line.split_once(':'));
    Ok(fields.map(|(field, value)| (field.into(), value.into())).collect())
}

/// A primary and the replicas that are connected to it, from any one of them.
async fn replication_group(driver: &Arc<Driver>, seed: &Address) -> Result<Vec<Address>> {
    let own = info(driver, seed, &["replication"]).await?;
    let port = own.get("master_port").and_then(|port| port.parse().ok());
    let Some((host, port)) = own.get("master_host").zip(port) else {
        return Ok([vec![seed.clone()], replicas_in(driver, &own).await?].concat());
    };
    let primary = driver.settings.reach(host.clone(), port).await?;
    // A primary that still has this replica names it, though perhaps not as the URL does.
    let replicas = if own.get("master_link_status").is_some_and(|link| link == "up")
        && let Ok(info) = info(driver, &primary, &["replication"]).await
    {
        replicas_in(driver, &info).await?
    } else {
        vec![seed.clone()]
    };
    Ok([vec![primary], replicas].concat())
}

/// Reads lines like `slave0:ip=10.0.0.2,port=6379,state=online`. A backup tool gives no port.
async fn replicas_in(driver: &Arc<Driver>, info: &Info) -> Result<Vec<Address>> {
    let mut replicas = Vec::new();
    for line in (0..).map_while(|index| info.get(&format!("slave{index}"))) {
        let field = |start| line.split(',').find_map(|field| field.strip_prefix(start));
        if let (Some(host), Some(Ok(port @ 1..))) = (field("ip="), field("port=").map(str::parse)) {
            replicas.push(driver.settings.reach(host.into(), port).await?);
        }
    }
    Ok(replicas)
}

#[derive(Deserialize)]
struct Shard {
    nodes: Vec<Node>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Node {
    endpoint: Option<String>,
    ip: Option<String>,
    port: Option<u16>,
    tls_port: Option<u16>,
}

/// Unlike `CLUSTER SLOTS`, this names failed replicas, and primaries without slots.
async fn cluster_of(driver: &Arc<Driver>, asked: &Address) -> Result<Vec<Address>> {
    let shards: Vec<Shard> = ask(driver, Peer::data(asked), command!["CLUSTER", "SHARDS"]).await?;
    let mut members = Vec::new();
    for Node { endpoint, ip, port, tls_port } in shards.into_iter().flat_map(|shard| shard.nodes) {
        if let Some(port) =
            if driver.settings.uses_tls() { tls_port.or(port) } else { port.or(tls_port) }
        {
            members.push(driver.settings.reach(host_for(endpoint, ip, asked)?, port).await?);
        }
    }
    Ok(members)
}
