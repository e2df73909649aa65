//! Gathers the exporter's figures. Nothing here depends on the number of keys.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use futures_util::future::join_all;
use redis_semaphore_client::{BString, Client, Error, Queue, Semaphore, Server};

use super::with_timeout;
use crate::arguments::Exporter;
use crate::show::text::shown;
use crate::show::time::age;
use crate::show::{NodeReading, Scrape, SemaphoreReading};

/// Bounds what the search for the oldest holder costs the server.
const MOST_HOLDERS_READ: u64 = 1000;

pub struct Scraper {
    client: Client,
    names: Vec<BString>,
    most_queues: u32,
    /// The servers found last time. If the search for servers fails, these are still read, and so
    /// reported as down.
    servers: Vec<Server>,
}

impl Scraper {
    pub fn new(client: Client, options: &Exporter) -> Self {
        let names = options.names.iter().map(|name| name.as_bytes().into()).collect();
        Self { client, names, most_queues: options.count, servers: Vec::new() }
    }

    pub async fn scrape(&mut self) -> Scrape {
        let mut scrape = Scrape::default();
        match with_timeout("the URL's server", self.client.servers()).await {
            Ok(servers) => (self.servers, scrape.found_nodes) = (servers, true),
            Err(error) => scrape.errors.push(format!("cannot find the nodes: {error}")),
        }

        // A queue's longest wait may be of a waiter far back, whom the details leave out.
        let mut waits = BTreeMap::from_iter(self.names.iter().map(|name| (name.clone(), None)));
        let nodes = self.servers.iter().map(|server| read_node(server, self.most_queues));
        for (node, queues) in join_all(nodes).await {
            match queues {
                Ok(queues) => {
                    waits.extend(queues.into_iter().map(|queue| (queue.name, Some(queue.waited))));
                }
                Err(error) => scrape.errors.push(format!("{}: {error}", node.address)),
            }
            scrape.nodes.push(node);
        }

        let read = async |(name, waited): (&BString, &Option<Duration>)| {
            let reading = read_semaphore(self.client.semaphore(name), *waited);
            with_timeout("its primary", reading)
                .await
                .map_err(|error| format!("{}: {error}", shown(name)))
        };
        for reading in join_all(waits.iter().map(read)).await {
            match reading {
                Ok(reading) => scrape.semaphores.push(reading),
                Err(error) => scrape.errors.push(error),
            }
        }
        scrape
    }
}

async fn read_node(server: &Server, most: u32) -> (NodeReading, Result<Vec<Queue>, Error>) {
    let mut node = NodeReading { address: server.address(), info: None };
    let read = async {
        let info = node.info.insert(server.info(&["semaphore", "replication"]).await?);
        let has_waiters = info.get("semaphore_waiters").is_some_and(|waiters| waiters != "0");
        if has_waiters { server.queues(most).await } else { Ok(Vec::new()) }
    };
    let queues = with_timeout(&server.address(), read).await;
    (node, queues)
}

async fn read_semaphore(
    semaphore: Semaphore,
    waited: Option<Duration>,
) -> Result<SemaphoreReading, Error> {
    let holders = semaphore.status().await?.holders;
    let details = semaphore.details(holders.clamp(1, MOST_HOLDERS_READ) as u32).await?;
    let ages = details.leases.iter().filter_map(|lease| age(lease, details.server_time));
    let waits = details.queue.iter().map(|waiter| waiter.waited);
    Ok(SemaphoreReading {
        name: semaphore.name().into(),
        oldest_holder: ages.max().unwrap_or_default(),
        oldest_wait: waits.chain(waited).max().unwrap_or_default(),
        status: details.status,
    })
}
