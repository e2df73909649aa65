//! `top`: the longest waits and the oldest leases on every primary.

use std::cmp::Reverse;

use futures_util::future::join_all;
use redis_semaphore_client::{Client, Error};

use super::busy_semaphores;
use crate::arguments::Top;
use crate::failure::Failure;
use crate::runtime;
use crate::show::{Overview, json, table};
use crate::watch::watch;

pub fn top(client: &Client, options: &Top) -> Result<String, Failure> {
    let (runtime, render) = (runtime::new()?, if options.json { json::top } else { table::top });
    let look = || runtime.block_on(survey(client, options)).map(|found| render(&found));
    if options.once { Ok(look()?) } else { watch(options.json, look) }
}

async fn survey(client: &Client, &Top { count: most, held, .. }: &Top) -> Result<Overview, Error> {
    let primaries = client.primaries().await?;
    let ask = |server| busy_semaphores(server, most, held);
    let mut found = Overview { queues: Vec::new(), missing: Vec::new() };
    for (server, answer) in primaries.iter().zip(join_all(primaries.iter().map(ask)).await) {
        match answer {
            Ok(queues) => {
                found.queues.extend(queues.into_iter().map(|queue| (server.address(), queue)))
            }
            Err(error) => found.missing.push((server.address(), error)),
        }
    }
    if found.missing.len() == primaries.len()
        && let Some((_, error)) = found.missing.pop()
    {
        return Err(error);
    }
    found.queues.sort_by_key(|(_, queue)| Reverse((queue.waited, queue.held)));
    found.queues.truncate(most as usize);
    Ok(found)
}
