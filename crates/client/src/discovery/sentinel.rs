//! Finds the primary of a Sentinel service.
//!
//! A Sentinel's answer is checked against the server's own role, as the Sentinel client spec asks.
//! One Sentinel may be out of date. After a `FAILOVER` they all are: they go on naming the old
//! primary until it has been a replica for 20 s and `down-after-milliseconds`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use serde::Deserialize;
use tokio::time::{Instant, timeout, timeout_at};

use super::ask;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::hello::Hello;
use crate::layout::{Address, Peer};
use crate::resp::command;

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
    driver: &Arc<Driver>,
    service: &str,
    known: Option<&Address>,
) -> Result<Address> {
    let seeds = driver.settings.seeds.iter();
    let mut answers: FuturesUnordered<_> =
        seeds.map(|seed| named_by(driver, seed, service)).collect();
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

async fn named_by(
    driver: &Arc<Driver>,
    sentinel: &Address,
    service: &str,
) -> Result<(Confidence, Address)> {
    let command = command!["SENTINEL", "GET-MASTER-ADDR-BY-NAME", service];
    let named: Option<_> = ask(driver, Peer::sentinel(sentinel), command).await?;
    let (host, port) = named.ok_or_else(|| {
        Error::Invalid(format!("the Sentinel knows no service named {service:?}"))
    })?;
    let named = driver.settings.reach(host, port).await?;
    Ok(match is_primary(driver, &named).await {
        Some(true) => (Confidence::Confirmed, named),
        Some(false) => match primary_behind(driver, &named, sentinel, service).await {
            Some(primary) => (Confidence::Followed, primary),
            None => (Confidence::Named, named),
        },
        None => (Confidence::Named, named),
    })
}

/// `HELLO` gives the role too, and unlike `ROLE` no ACL can deny it.
async fn is_primary(driver: &Arc<Driver>, address: &Address) -> Option<bool> {
    Some(soon(ask::<Hello>(driver, Peer::data(address), command!["HELLO"])).await?.is_primary())
}

/// The primary that `replica` follows. `ROLE` is an admin command, so for a user without it that
/// is the only one of the service's other servers that calls itself a primary.
async fn primary_behind(
    driver: &Arc<Driver>,
    replica: &Address,
    sentinel: &Address,
    service: &str,
) -> Option<Address> {
    let candidates = match soon(ask(driver, Peer::data(replica), command!["ROLE"])).await {
        Some(((), host, port)) => vec![driver.settings.reach(host, port).await.ok()?],
        None => soon(replicas(driver, sentinel, service)).await?,
    };
    let confirm = async |address: Address| is_primary(driver, &address).await?.then_some(address);
    let mut primaries = join_all(candidates.into_iter().map(confirm)).await.into_iter().flatten();
    primaries.next().filter(|_| primaries.next().is_none())
}

#[derive(Deserialize)]
struct Replica {
    ip: String,
    port: u16,
}

/// The service's replicas, as this Sentinel knows them.
pub async fn replicas(
    driver: &Arc<Driver>,
    sentinel: &Address,
    service: &str,
) -> Result<Vec<Address>> {
    let listed: Vec<_> =
        ask(driver, Peer::sentinel(sentinel), command!["SENTINEL", "REPLICAS", service]).await?;
    let mut addresses = Vec::new();
    // A Sentinel takes a backup tool for a replica on port 0, and never forgets it.
    for Replica { ip, port } in listed.into_iter().filter(|replica: &Replica| replica.port != 0) {
        addresses.push(driver.settings.reach(ip, port).await?);
    }
    Ok(addresses)
}

async fn soon<T>(question: impl Future<Output = Result<T>>) -> Option<T> {
    timeout(ROLE_TIMEOUT, question).await.ok()?.ok()
}
