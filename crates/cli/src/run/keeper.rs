//! The process that holds the lease.

use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use redis_semaphore_client::{Client, Error, Permit, Refusal, Semaphore};
use tokio::time::timeout;

use super::watcher::Watcher;
use super::{job, progress, signals};
use crate::arguments::Run;
use crate::failure::Failure;
use crate::show::text::shown;
use crate::show::time::grace_period;
use crate::streams::say;

/// How long the exit waits for a cancelled wait or a lost lease to be cleared from the server.
const CLEAN_UP_WAIT: Duration = Duration::from_secs(1);

pub fn run(front: Pid, url: &str, options: &Run) -> Result<ExitCode, Failure> {
    let mut watcher = Watcher::start(front)?;
    let client = Client::open(url)?;
    let mut semaphore = client.semaphore(options.name.as_bytes()).limit(options.limit);
    if let Some(ttl) = options.ttl {
        semaphore = semaphore.ttl(ttl);
    }
    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(async {
        let outcome = acquire_and_run(&semaphore, options, &mut watcher).await;
        let status = outcome.map_or_else(Failure::report, ExitCode::from);
        drop(timeout(CLEAN_UP_WAIT, client.idle()).await);
        Ok(status)
    })
}

async fn acquire_and_run(
    semaphore: &Semaphore,
    options: &Run,
    watcher: &mut Watcher,
) -> Result<u8, Failure> {
    let permit = tokio::select! {
        biased;
        signal = watcher.interruption() => return Ok(signals::status_of(signal)),
        permit = acquire(semaphore, options) => permit?,
    };
    let granted = Instant::now();
    let status = job::run(&options.name, &permit, watcher).await?;
    let linger = options.hold_at_least.unwrap_or_default().saturating_sub(granted.elapsed());
    match permit.release_after(linger).await {
        Ok(()) => {}
        Err(lost @ Error::Lost(_)) => return Err(lost.into()),
        Err(error) => say(format!("the lease is left to end with its TTL: {error}")),
    }
    Ok(status)
}

async fn acquire(semaphore: &Semaphore, options: &Run) -> Result<Permit, Failure> {
    let mut request = semaphore.request().permits(options.permits).priority(options.priority);
    request = request.seniority(options.seniority.unwrap_or_default());
    if options.slot {
        request = request.slot();
    }
    let owner = request.owner_id().to_owned();
    let patience = if options.no_wait { Some(Duration::ZERO) } else { options.timeout };
    let outcome = tokio::select! {
        biased;
        outcome = async { match patience {
            Some(patience) => request.acquire_or_refusal(patience).await,
            None => request.acquire().await.map(Ok),
        }} => outcome,
        never = progress::show(semaphore, &owner) => match never {},
    };
    let reason = match outcome {
        Ok(Ok(permit)) => return Ok(permit),
        Ok(Err(Refusal::Grace { left, reason, .. })) => {
            format!("the server is in a {}", grace_period(left, reason.as_deref()))
        }
        Ok(Err(_)) => format!("{} is busy", shown(semaphore.name())),
        Err(error @ Error::Cancelled) => error.to_string(),
        Err(Error::Server { code, message }) if code == "UNBLOCKED" => message,
        Err(error) => return Err(error.into()),
    };
    Err(Failure::NotAcquired(reason))
}
