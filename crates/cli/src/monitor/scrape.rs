//! Gathers the exporter's figures. Nothing here depends on the number of keys.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all, try_join_all};
use redis_semaphore_client::{BString, Client, Error, Semaphore, Server};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::examination::{Examiner, find_servers};
use super::{busy_semaphores, findings, with_timeout};
use crate::arguments::Exporter;
use crate::show::text::shown;
use crate::show::time::age;
use crate::show::{FindingReading, NodeReading, Scrape, SemaphoreReading};

/// Bounds what the search for the oldest holder costs the server.
const MOST_HOLDERS_READ: u64 = 1000;
/// The server takes about a millisecond to list that many.
const PAUSE_AFTER_MOST_HOLDERS: Duration = Duration::from_millis(1);
/// A semaphore or a group stays in the metrics for this long after it was last seen in use.
const MEMORY: Duration = Duration::from_secs(3600);
const SERVER_MEMORY: Duration = Duration::from_secs(900);
const MOST_GROUPS: usize = 100;

pub struct Scraper<'a> {
    url: &'a str,
    options: &'a Exporter,
    client: Client,
    /// A server that can no longer be found is still read for a while, and so is reported as down.
    servers: BTreeMap<String, (Instant, Server)>,
    seen: Recent<Remembered>,
}

#[derive(Default)]
struct Remembered {
    /// The server forgets its callers' limit when the last of them leaves.
    limit: Option<u64>,
    groups: Recent<()>,
}

/// Names with the time when each was last seen, and what is remembered of it.
#[derive(Default)]
struct Recent<T>(BTreeMap<BString, (Instant, T)>);

impl<T: Default> Recent<T> {
    fn see(&mut self, name: BString) {
        let now = Instant::now();
        self.0.entry(name).or_insert_with(|| (now, T::default())).0 = now;
    }

    fn keep_latest(&mut self, most: usize) {
        let mut kept = Vec::from_iter(std::mem::take(&mut self.0));
        kept.retain(|(_, (at, _))| at.elapsed() < MEMORY);
        kept.sort_by_key(|(_, (at, _))| std::cmp::Reverse(*at));
        self.0 = kept.into_iter().take(most).collect();
    }
}

/// Spaces the reads of holders out. The server would answer all that are sent together in one turn, while its
/// other clients wait.
#[derive(Default)]
struct Pace {
    holders_since_pause: Mutex<u64>,
}

impl Pace {
    async fn wait_to_read(&self, holders: u64) {
        let mut since_pause = self.holders_since_pause.lock().await;
        if *since_pause + holders > MOST_HOLDERS_READ {
            sleep(PAUSE_AFTER_MOST_HOLDERS).await;
            *since_pause = 0;
        }
        *since_pause += holders;
    }
}

impl<'a> Scraper<'a> {
    pub fn new(url: &'a str, options: &'a Exporter) -> Result<Self, Error> {
        Ok(Self {
            url,
            options,
            client: Client::open(url)?,
            servers: BTreeMap::new(),
            seen: Recent::default(),
        })
    }

    pub async fn scrape(&mut self) -> Scrape {
        let mut scrape = Scrape::default();
        let known = match find_servers(&self.client).await {
            Ok((servers, known)) => {
                self.servers.retain(|_, (found_at, _)| found_at.elapsed() < SERVER_MEMORY);
                self.servers
                    .extend(servers.into_iter().map(|it| (it.address(), (Instant::now(), it))));
                scrape.found_nodes = known.is_none();
                known
            }
            Err(error) => Some(findings::nodes_unknown(&error)),
        };
        scrape.errors.extend(known.iter().map(|finding| finding.problem.clone()));

        let newcomer = Client::open(self.url).unwrap_or_else(|_| self.client.clone());
        let examiner =
            Examiner { client: &newcomer, probe_prefix: &self.options.probe.prefix, doctor: None };
        let servers = Vec::from_iter(self.servers.values().map(|(_, server)| server.clone()));
        let (examination, ()) =
            join(examiner.examine(&servers, known), self.read_semaphores(&servers, &mut scrape))
                .await;
        let node = |(address, facts): super::facts::Node| NodeReading {
            address,
            info: facts.ok().map(|it| it.info),
        };
        scrape.nodes = examination.nodes.into_iter().map(node).collect();
        for findings::Finding { severity, nodes, problem, .. } in examination.findings {
            scrape.findings.push(FindingReading {
                severity: severity.word(),
                nodes: nodes.join(", "),
                problem,
            });
        }
        scrape
    }

    async fn read_semaphores(&mut self, servers: &[Server], scrape: &mut Scrape) {
        let &Exporter { count, held, ref names, .. } = self.options;
        let lists =
            join_all(servers.iter().map(|server| busy_semaphores(server, count, held))).await;
        let mut busy = BTreeMap::new();
        for (server, list) in servers.iter().zip(lists) {
            match list {
                Ok(queues) => {
                    busy.extend(queues.into_iter().map(|queue| (queue.name.clone(), queue)))
                }
                Err(error) => scrape.errors.push(format!("{}: {error}", server.address())),
            }
        }
        let named = names.iter().map(|name| name.as_bytes().into());
        busy.keys().cloned().chain(named).for_each(|name| self.seen.see(name));
        self.seen.keep_latest(names.len() + busy.len() + 2 * count as usize);

        let (client, pace) = (&self.client, &Pace::default());
        let read = async |(name, (_, known)): (&BString, &mut (Instant, Remembered))| {
            let reading = with_timeout(
                "its primary",
                read_semaphore(client.semaphore(name), &mut known.groups, pace),
            )
            .await;
            let mut reading = reading.map_err(|error| format!("{}: {error}", shown(name)))?;
            let status = &mut reading.status;
            known.limit = status.limit.or(known.limit);
            (status.limit, status.available) = (known.limit, status.available.or(known.limit));
            // The longest wait and the oldest lease may be far down the lists, which the details cut short.
            if let Some(queue) = busy.get(name) {
                reading.oldest_wait = reading.oldest_wait.max(queue.waited);
                reading.oldest_holder = reading.oldest_holder.max(queue.held.unwrap_or_default());
            }
            Ok(reading)
        };
        for reading in join_all(self.seen.0.iter_mut().map(read)).await {
            match reading {
                Ok(reading) => scrape.semaphores.push(reading),
                Err(error) => scrape.errors.push(error),
            }
        }
        for reading in scrape.semaphores.iter().filter(|reading| reading.status.used > 0) {
            self.seen.see(reading.name.clone());
        }
    }
}

async fn read_semaphore(
    semaphore: Semaphore,
    seen: &mut Recent<()>,
    pace: &Pace,
) -> Result<SemaphoreReading, Error> {
    let status = semaphore.status().await?;
    let most = status.holders.max(status.waiters.unwrap_or(0).min(MOST_GROUPS as u64));
    let most = most.clamp(1, MOST_HOLDERS_READ);
    pace.wait_to_read(most).await;
    let details = semaphore.details_without_groups(most as u32).await?;
    // Those seen earlier are read too, since a group that only counts in a window has no lease or waiter.
    details.group_ids().into_iter().for_each(|id| seen.see(id));
    seen.keep_latest(MOST_GROUPS);
    let statuses = try_join_all(seen.0.keys().map(|id| semaphore.group(id).status())).await?;
    let groups = BTreeMap::from_iter(seen.0.keys().cloned().zip(statuses));
    groups.iter().filter(|(_, group)| group.used > 0).for_each(|(id, _)| seen.see(id.clone()));

    let ages = details.leases.iter().filter_map(|lease| age(lease, details.server_time));
    Ok(SemaphoreReading {
        name: semaphore.name().into(),
        oldest_holder: ages.max().unwrap_or_default(),
        oldest_wait: details.queue.iter().map(|waiter| waiter.waited).max().unwrap_or_default(),
        status: details.status,
        groups,
    })
}
