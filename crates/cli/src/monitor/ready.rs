//! `ready`: waits until the next step of a procedure is safe.

use std::net::ToSocketAddrs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use redis_semaphore_client::{Client, Error};

use super::examination::{Examiner, find_servers};
use super::findings::Delays;
use crate::arguments::Ready;
use crate::failure::Failure;
use crate::runtime;
use crate::show::text::harmless;
use crate::streams::say;

const PERIOD: Duration = Duration::from_millis(250);

pub fn ready(url: &str, options: &Ready) -> Result<String, Failure> {
    let (runtime, began, mut told) = (runtime::new()?, Instant::now(), String::new());
    loop {
        // A new client starts from the URL, as an application's would.
        let obstacle = match runtime.block_on(obstacle(&Client::open(url)?, options)) {
            Ok(None) => return Ok(String::new()),
            Ok(Some(obstacle)) => obstacle,
            Err(error) if error.is_transient() => error.to_string(),
            Err(error) => return Err(error.into()),
        };
        if began.elapsed() >= options.timeout {
            return Err(Failure::Unfinished(format!("not ready: {}", harmless(&obstacle))));
        } else if obstacle != told {
            say(format!("waiting: {}", harmless(&obstacle)));
            told = obstacle;
        }
        sleep(PERIOD);
    }
}

async fn obstacle(client: &Client, options: &Ready) -> Result<Option<String>, Error> {
    let (servers, known) = find_servers(client).await?;
    if let Some(unknown) = known.as_ref().filter(|_| !options.degraded) {
        return Err(Error::Invalid(format!("{}; {}", unknown.problem, unknown.fix)));
    }
    if let Some(node) = options
        .node
        .as_ref()
        .filter(|&node| servers.iter().all(|it| !are_the_same(&it.address(), node)))
    {
        return Ok(Some(format!("{node} has not joined")));
    }
    let examiner = Examiner { client, probe_prefix: &options.probe.prefix, doctor: None };
    let least = if options.degraded { Delays::Grants } else { Delays::NextStep };
    let mut findings = examiner.examine(&servers, known).await.findings.into_iter();
    Ok(findings.find(|finding| finding.delays >= least).map(|finding| match &finding.nodes[..] {
        [] => finding.problem,
        nodes => format!("{}: {}", nodes.join(", "), finding.problem),
    }))
}

/// One may be a name, and the other its IP address.
fn are_the_same(one: &str, other: &str) -> bool {
    let resolved = |address: &str| Vec::from_iter(address.to_socket_addrs().into_iter().flatten());
    one == other || resolved(one).iter().any(|address| resolved(other).contains(address))
}
