//! The process that holds the lease.

use std::process::ExitCode;
use std::time::Instant;

use nix::unistd::Pid;
use redis_semaphore_client::{Client, Error};

use super::job::Job;
use super::watcher::Watcher;
use super::{signals, terms};
use crate::arguments::Run;
use crate::failure::Failure;
use crate::streams::say;
use crate::wait;

pub fn run(front: Pid, url: &str, options: &Run) -> Result<ExitCode, Failure> {
    let mut watcher = Watcher::start(front)?;
    let client = Client::open(url)?;
    wait::to_the_end(&client, acquire_and_run(&client, options, &mut watcher))
}

async fn acquire_and_run(
    client: &Client,
    options: &Run,
    watcher: &mut Watcher,
) -> Result<u8, Failure> {
    let lease = terms::lease_length(options);
    // A mistake is best reported before the wait.
    lease.map(|lease| terms::notice(options, lease)).transpose()?;
    let permit = tokio::select! {
        biased;
        signal = watcher.interruption() => return Ok(signals::status_of(signal)),
        permit = wait::acquire(client, &options.wait, lease, None) => permit?,
    };
    let granted = Instant::now();
    let notice = terms::notice(options, permit.ttl().expect("our leases have a TTL"))?;
    let outcome = Job { words: &options.command, permit: &permit, notice }.run(watcher).await;
    if let Err(Failure::Client(lost)) = outcome {
        return Err(lost.into());
    }
    let linger = options.hold_at_least.unwrap_or_default().saturating_sub(granted.elapsed());
    match permit.release_after(linger).await {
        Ok(()) => {}
        Err(lost @ Error::Lost(_)) => return Err(lost.into()),
        Err(error) => say(format!("the lease is left to end with its TTL: {error}")),
    }
    outcome
}
