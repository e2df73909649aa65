//! The process that holds the lease.

use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use redis_semaphore_client::{Client, Error, Permit, Refusal, Request, Semaphore};
use tokio::time::timeout;

use super::watcher::Watcher;
use super::{job, progress, signals};
use crate::arguments::Run;
use crate::failure::Failure;
use crate::show::text::shown;
use crate::show::time::grace_period;
use crate::streams::say;
use crate::wanted::Want;

/// How long the exit waits for a cancelled wait or a lost lease to be cleared from the server.
const CLEAN_UP_WAIT: Duration = Duration::from_secs(1);

pub fn run(front: Pid, url: &str, options: &Run) -> Result<ExitCode, Failure> {
    let mut watcher = Watcher::start(front)?;
    let client = Client::open(url)?;
    let semaphore = |want: &Want| {
        let semaphore = client.semaphore(want.name.as_bytes()).limit(want.limit);
        match options.ttl {
            Some(ttl) => semaphore.ttl(ttl),
            None => semaphore,
        }
    };
    let semaphores = Vec::from_iter(options.wanted.0.iter().map(semaphore));
    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(async {
        let outcome = acquire_and_run(&semaphores, options, &mut watcher).await;
        let status = outcome.map_or_else(Failure::report, ExitCode::from);
        drop(timeout(CLEAN_UP_WAIT, client.idle()).await);
        Ok(status)
    })
}

async fn acquire_and_run(
    semaphores: &[Semaphore],
    options: &Run,
    watcher: &mut Watcher,
) -> Result<u8, Failure> {
    let permit = tokio::select! {
        biased;
        signal = watcher.interruption() => return Ok(signals::status_of(signal)),
        permit = acquire(semaphores, options) => permit?,
    };
    let granted = Instant::now();
    let status = job::run(&permit, watcher).await?;
    let linger = options.hold_at_least.unwrap_or_default().saturating_sub(granted.elapsed());
    match permit.release_after(linger).await {
        Ok(()) => {}
        Err(lost @ Error::Lost(_)) => return Err(lost.into()),
        Err(error) => say(format!("the lease is left to end with its TTL: {error}")),
    }
    Ok(status)
}

fn request(semaphores: &[Semaphore], options: &Run) -> Request {
    let mut request = semaphores[0].request().priority(options.priority);
    request = request.seniority(options.seniority.unwrap_or_default());
    if let Some(group) = &options.group {
        request = request.group(group.as_bytes());
    }
    if let Some(limit) = options.group_limit {
        request = request.group_limit(limit);
    }
    for (place, want) in options.wanted.0.iter().enumerate() {
        if place > 0 {
            request = request.and(&semaphores[place]);
        }
        request = request.permits(want.permits);
        if want.slot {
            request = request.slot();
        }
    }
    request
}

async fn acquire(semaphores: &[Semaphore], options: &Run) -> Result<Permit, Failure> {
    let request = request(semaphores, options);
    let owner = request.owner_id().to_owned();
    let patience = if options.no_wait { Some(Duration::ZERO) } else { options.timeout };
    let outcome = tokio::select! {
        biased;
        outcome = async { match patience {
            Some(patience) => request.acquire_or_refusal(patience).await,
            None => request.acquire().await.map(Ok),
        }} => outcome,
        never = progress::show(semaphores, &owner) => match never {},
    };
    let reason = match outcome {
        Ok(Ok(permit)) => return Ok(permit),
        Ok(Err(Refusal::Grace { left, reason, .. })) => {
            format!("the server is in a {}", grace_period(left, reason.as_deref()))
        }
        Ok(Err(_)) => {
            let names = Vec::from_iter(semaphores.iter().map(|semaphore| shown(semaphore.name())));
            format!("{} is busy", names.join(" or "))
        }
        Err(error @ Error::Cancelled) => error.to_string(),
        Err(Error::Server { code, message }) if code == "UNBLOCKED" => message,
        Err(error) => return Err(error.into()),
    };
    Err(Failure::NotAcquired(reason))
}
