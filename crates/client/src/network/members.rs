//! Finds every server of a set-up that holds data: replicas too, and those that are down.

use futures_util::future::select_ok;
use redis::{ConnectionAddr, InfoDict, Value, cmd, from_redis_value};

use super::layout::{Layout, host_for};
use super::node::Nodes;
use super::sentinel;
use super::settings::SentinelSettings;
use crate::error::Result;
use crate::reply::Fields;

pub async fn find(nodes: &Nodes, layout: &Layout) -> Result<Vec<ConnectionAddr>> {
    let seeds = nodes.settings.seeds.iter();
    match (layout, &nodes.settings.sentinel) {
        (Layout::Standalone { address, .. }, _) => replication_group(nodes, address).await,
        (_, Some(sentinel)) => {
            let asked = seeds.map(|seed| Box::pin(watched_by(nodes, seed, sentinel)));
            let replicas = select_ok(asked).await?.0;
            Ok(layout.primaries().into_iter().cloned().chain(replicas).collect())
        }
        _ => {
            let asked = seeds.chain(layout.primaries());
            Ok(select_ok(asked.map(|asked| Box::pin(cluster_of(nodes, asked)))).await?.0)
        }
    }
}

/// A primary and the replicas that are connected to it, from any one of them.
async fn replication_group(nodes: &Nodes, seed: &ConnectionAddr) -> Result<Vec<ConnectionAddr>> {
    let own = replication(nodes, seed).await?;
    let Some((host, port)) = own.get("master_host").zip(own.get("master_port")) else {
        return Ok([vec![seed.clone()], replicas_in(nodes, &own).await?].concat());
    };
    let primary = nodes.settings.reach(host, port).await?;
    // A primary that still has this replica names it, though perhaps not as the URL does.
    let is_linked = own.get::<String>("master_link_status").is_some_and(|link| link == "up");
    let replicas = match is_linked {
        true => match replication(nodes, &primary).await {
            Ok(info) => replicas_in(nodes, &info).await?,
            Err(_) => vec![seed.clone()],
        },
        false => vec![seed.clone()],
    };
    Ok([vec![primary], replicas].concat())
}

async fn replication(nodes: &Nodes, address: &ConnectionAddr) -> Result<InfoDict> {
    let reply = nodes.at(address).call_with_reconnect(cmd("INFO").arg("replication")).await?;
    Ok(from_redis_value(reply)?)
}

/// Reads lines like `slave0:ip=10.0.0.2,port=6379,state=online`. A backup tool gives no port.
async fn replicas_in(nodes: &Nodes, info: &InfoDict) -> Result<Vec<ConnectionAddr>> {
    let mut replicas = Vec::new();
    for line in (0..).map_while(|index| info.get::<String>(&format!("slave{index}"))) {
        let field = |start| line.split(',').find_map(|field| field.strip_prefix(start));
        if let (Some(host), Some(Ok(port @ 1..))) = (field("ip="), field("port=").map(str::parse)) {
            replicas.push(nodes.settings.reach(host.into(), port).await?);
        }
    }
    Ok(replicas)
}

async fn watched_by(
    nodes: &Nodes,
    seed: &ConnectionAddr,
    SentinelSettings { service, access }: &SentinelSettings,
) -> Result<Vec<ConnectionAddr>> {
    let sentinel = nodes.with_access(seed, access);
    let listed = sentinel.call_with_reconnect(cmd("SENTINEL").arg(("REPLICAS", service))).await?;
    let mut replicas = Vec::new();
    for (host, port) in sentinel::read_replicas(listed)? {
        replicas.push(nodes.settings.reach(host, port).await?);
    }
    Ok(replicas)
}

/// Unlike `CLUSTER SLOTS`, this names failed replicas, and primaries without slots.
async fn cluster_of(nodes: &Nodes, asked: &ConnectionAddr) -> Result<Vec<ConnectionAddr>> {
    let reply = nodes.at(asked).call_with_reconnect(cmd("CLUSTER").arg("SHARDS")).await?;
    let mut members = Vec::new();
    for shard in from_redis_value::<Vec<Value>>(reply)? {
        for mut node in Fields::of(shard)?.list("nodes", Ok)? {
            let host = host_for(node.take("endpoint")?, node.take("ip")?, asked)?;
            let (plain, secure): (Option<u16>, _) = (node.take("port")?, node.take("tls-port")?);
            let port = match nodes.settings.access.tls {
                Some(_) => Option::or(secure, plain),
                None => plain.or(secure),
            };
            if let Some(port) = port {
                members.push(nodes.settings.reach(host, port).await?);
            }
        }
    }
    Ok(members)
}
