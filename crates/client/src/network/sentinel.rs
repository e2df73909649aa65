//! Finds the primary of a Sentinel service.
//!
//! A Sentinel's answer is checked against the server's own role, as the Sentinel client spec asks.
//! One Sentinel may be out of date. After a `FAILOVER` they all are: they go on naming the old
//! primary until it has been a replica for 20 s and `down-after-milliseconds`.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use redis::{Cmd, ConnectionAddr, Value, cmd, from_redis_value};
use tokio::time::{Instant, timeout, timeout_at};

use super::node::{Node, Nodes};
use super::settings::SentinelSettings;
use crate::error::{Error, Result};
use crate::reply::Fields;

/// A frozen server must not hold up the lookup that would find its successor.
const ROLE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a second-best answer waits for the other Sentinels.
const WAIT_FOR_BETTER: Duration = Duration::from_secs(1);

/// How well an address is vouched for, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Confidence {
    /// A Sentinel names it, but it doesn't answer as a primary.
    Named,
    /// It is a primary, and the server that a Sentinel names is its replica.
    Followed,
    /// It is a primary, and a Sentinel names it.
    Confirmed,
}

/// If no server answers as the primary, `known` stands: the Sentinels may be naming an old primary
/// that has since been shut down.
pub async fn find_primary(
    nodes: &Nodes,
    sentinel: &SentinelSettings,
    known: Option<&ConnectionAddr>,
) -> Result<ConnectionAddr> {
    let seeds = nodes.settings.seeds.iter();
    let mut answers: FuturesUnordered<_> = seeds.map(|seed| ask(nodes, seed, sentinel)).collect();
    let mut best = answers.next().await.expect("a URL names a host");
    while best.is_err()
        && let Some(answer) = answers.next().await
    {
        best = answer;
    }
    let (mut best, until) = (best?, Instant::now() + WAIT_FOR_BETTER);
    while best.0 < Confidence::Confirmed
        && let Ok(Some(answer)) = timeout_at(until, answers.next()).await
    {
        best = answer.ok().filter(|answer| answer.0 > best.0).unwrap_or(best);
    }
    Ok(match (best, known) {
        ((Confidence::Named, _), Some(known)) => known.clone(),
        ((_, address), _) => address,
    })
}

async fn ask(
    nodes: &Nodes,
    seed: &ConnectionAddr,
    SentinelSettings { service, access }: &SentinelSettings,
) -> Result<(Confidence, ConnectionAddr)> {
    let sentinel = nodes.with_access(seed, access);
    let command = cmd("SENTINEL").arg(("GET-MASTER-ADDR-BY-NAME", service)).take();
    let named: Option<_> = from_redis_value(sentinel.call(&command).await?)?;
    let (host, port) = named.ok_or_else(|| {
        Error::Invalid(format!("the Sentinel knows no service named {service:?}"))
    })?;
    let named = nodes.settings.reach(host, port).await?;
    Ok(match is_primary(&nodes.at(&named)).await {
        Some(true) => (Confidence::Confirmed, named),
        Some(false) => match primary_behind(nodes, &named, &sentinel, service).await {
            Some(primary) => (Confidence::Followed, primary),
            None => (Confidence::Named, named),
        },
        None => (Confidence::Named, named),
    })
}

/// `HELLO` gives the role too, and unlike `ROLE` no ACL can deny it.
async fn is_primary(node: &Node) -> Option<bool> {
    let mut hello = Fields::of(call_with_timeout(node, &cmd("HELLO")).await?).ok()?;
    Some(hello.take::<String>("role").ok()? == "master")
}

/// The primary that `replica` follows. `ROLE` is an admin command, so for a user without it that
/// is the only one of the service's other servers that calls itself a primary.
async fn primary_behind(
    nodes: &Nodes,
    replica: &ConnectionAddr,
    sentinel: &Node,
    service: &str,
) -> Option<ConnectionAddr> {
    let candidates = match followed_by(&nodes.at(replica)).await {
        Some(followed) => vec![followed],
        None => listed_replicas(sentinel, service).await?,
    };
    let confirm = |(host, port)| async move {
        let address = nodes.settings.reach(host, port).await.ok()?;
        is_primary(&nodes.at(&address)).await?.then_some(address)
    };
    let mut primaries = join_all(candidates.into_iter().map(confirm)).await.into_iter().flatten();
    primaries.next().filter(|_| primaries.next().is_none())
}

async fn followed_by(replica: &Node) -> Option<(String, u16)> {
    let role = call_with_timeout(replica, &cmd("ROLE")).await?;
    let [_, host, port, ..] = role.as_sequence()? else { return None };
    from_redis_value(host.clone()).ok().zip(from_redis_value(port.clone()).ok())
}

async fn listed_replicas(sentinel: &Node, service: &str) -> Option<Vec<(String, u16)>> {
    let listed = call_with_timeout(sentinel, cmd("SENTINEL").arg(("REPLICAS", service))).await?;
    read_replicas(listed).ok()
}

/// Reads the reply to `SENTINEL REPLICAS`.
pub fn read_replicas(listed: Value) -> Result<Vec<(String, u16)>> {
    let address = |replica| {
        let mut fields = Fields::of(replica)?;
        Ok((fields.take("ip")?, fields.take("port")?))
    };
    from_redis_value::<Vec<Value>>(listed)?.into_iter().map(address).collect()
}

async fn call_with_timeout(node: &Node, command: &Cmd) -> Option<Value> {
    timeout(ROLE_TIMEOUT, node.call(command)).await.ok()?.ok()
}
