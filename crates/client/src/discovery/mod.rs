//! Asks the servers, the Sentinels or the cluster's nodes who the primaries are.
//!
//! The redis crate's cluster and Sentinel clients don't fit: the first repeats calls by itself, neither can keep
//! an inbox on each node, and neither says when a primary has been replaced under a wait.

mod cluster;
pub mod members;
mod sentinel;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_ok};
use rand::seq::IteratorRandom;
use serde::de::DeserializeOwned;

use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::hello::Hello;
use crate::layout::{Address, Layout, Peer, distinct};
use crate::resp::{Command, Reply, command};
use crate::rules::{Question, Recipient};

/// Asking a few nodes at once keeps a dead one from costing time.
const NODES_ASKED: usize = 3;

pub fn look_up(
    driver: Arc<Driver>,
    known: Option<Arc<Layout>>,
) -> BoxFuture<'static, Result<Layout>> {
    async move {
        let seeds = &driver.settings.seeds;
        if let Some(service) = &driver.settings.service {
            let known = known.as_ref().and_then(|layout| layout.primaries().pop());
            return Ok(Layout::Sentinel {
                primary: sentinel::find_primary(&driver, service, known).await?,
            });
        }
        let asked =
            match known.as_ref().map(|layout| layout.members()).filter(|nodes| !nodes.is_empty()) {
                // Every member may have moved, while a seed's name leads to where one is now.
                Some(nodes) => {
                    let members = nodes.into_iter().choose_multiple(&mut rand::rng(), NODES_ASKED);
                    distinct(members.into_iter().chain(seeds.iter().choose(&mut rand::rng())))
                }
                None => seeds.iter().collect(),
            };
        let is_first = known.is_none();
        let ask = |address| Box::pin(layout_at(&driver, address, is_first));
        Ok(select_ok(asked.into_iter().map(ask)).await?.0)
    }
    .boxed()
}

/// Asks one server, whatever its role.
pub async fn ask<T: DeserializeOwned>(
    driver: &Arc<Driver>,
    peer: Peer,
    command: Command,
) -> Result<T> {
    let question = Question {
        command,
        to: Recipient::Peer(peer),
        is_repeatable: true,
        may_be_confirmed: false,
    };
    Reply(&driver.ask(question).await?).read()
}

async fn layout_at(driver: &Arc<Driver>, address: &Address, is_first: bool) -> Result<Layout> {
    let hello = match ask::<Hello>(driver, Peer::data(address), command!["HELLO"]).await {
        Err(Error::Server { code, message }) if is_unknown_command(&code, &message) => {
            return Err(Error::Invalid(format!(
                "{address} doesn't know HELLO, so it is a proxy or a very old server: connect straight to a \
                 server that has the semaphore module"
            )));
        }
        hello => hello?,
    };
    match hello.mode.as_str() {
        "sentinel" => Err(Error::Invalid(format!(
            "{address} is a Sentinel: add ?sentinel=SERVICE to the URL"
        ))),
        "cluster" if !driver.settings.is_direct => {
            cluster::layout_at(driver, address, is_first).await
        }
        _ if driver.settings.seeds.len() > 1 || !is_first => Err(Error::Invalid(format!(
            "node= is for Sentinel and Cluster, but {address} is a standalone server"
        ))),
        _ => Ok(Layout::Standalone { address: address.clone(), is_replica: hello.is_replica() }),
    }
}

fn is_unknown_command(code: &str, message: &str) -> bool {
    let reply = format!("{code} {message}").to_lowercase();
    reply.contains("unknown command") || reply.contains("unsupported")
}
