//! The wait for a lease, as `run` and `acquire` share it.

use std::ffi::OsStr;
use std::future::pending;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::time::Duration;

use redis_semaphore_client::{
    Client, Concern, Error, Options, Permit, Reason, Refusal, Request, Semaphore, Warning,
};
use tokio::time::timeout;

use crate::arguments::Wait;
use crate::failure::Failure;
use crate::show::text::shown;
use crate::show::time::grace_period;
use crate::streams::say;
use crate::wanted::Want;
use crate::{progress, runtime};

/// How long the exit waits for a cancelled wait or a lost lease to be cleared from the server.
const CLEAN_UP_WAIT: Duration = Duration::from_secs(1);

/// Opens a client that says on stderr when it has given up on a release.
pub fn open(url: &str) -> Result<Client, Error> {
    let tell = |warning: &Warning| {
        if warning.concern == Concern::GivenUp {
            say(&warning.text);
        }
    };
    Client::open_with(url, Options::default().on_warning(tell))
}

/// Runs work that may take leases, and then waits briefly for the client's background releases, so
/// that the exit leaves no lease behind by accident.
pub fn run_and_clean_up(
    client: &Client,
    work: impl Future<Output = Result<u8, Failure>>,
) -> Result<ExitCode, Failure> {
    runtime::new()?.block_on(async {
        let status = work.await.map_or_else(Failure::report, ExitCode::from);
        drop(timeout(CLEAN_UP_WAIT, client.idle()).await);
        Ok(status)
    })
}

pub async fn acquire(
    client: &Client,
    options: &Wait,
    ttl: Option<Duration>,
    owner: Option<&OsStr>,
) -> Result<Permit, Failure> {
    let semaphore = |want: &Want| {
        let semaphore = client.semaphore(want.name.as_bytes()).limit(want.limit);
        match (want.window, ttl) {
            (Some(window), _) => {
                client.rate_limiter(semaphore.name(), want.limit, window).semaphore().clone()
            }
            (None, Some(ttl)) => semaphore.ttl(ttl),
            (None, None) => semaphore,
        }
    };
    let semaphores = Vec::from_iter(options.wanted.0.iter().map(semaphore));
    let mut request = request(&semaphores, options);
    if let Some(owner) = owner {
        request = request.owner(owner.as_bytes());
    }
    let owner = request.owner_id().to_owned();
    let wait_timeout =
        if options.no_wait { Duration::ZERO } else { options.timeout.unwrap_or(Duration::MAX) };
    let outcome = tokio::select! {
        biased;
        outcome = request.acquire_or_refusal(wait_timeout) => outcome,
        never = async { match options.quiet {
            true => pending().await,
            false => progress::show(&semaphores, &owner).await,
        }} => match never {},
    };
    let reason = match outcome {
        Ok(Ok(permit)) => return Ok(permit),
        Ok(Err(Refusal::Grace { left, reason, .. })) => {
            format!("the server is in a {}", grace_period(left, reason.as_deref()))
        }
        Ok(Err(Refusal::Busy(busy))) if busy.reason == Reason::Cancelled => {
            Error::Cancelled.to_string()
        }
        Ok(Err(Refusal::Busy(busy))) => {
            let (status, is_quiet) = (options.conflict_exit_code, options.quiet);
            return Err(Failure::Busy {
                name: shown(&busy.name),
                why: busy.explanation(),
                status,
                is_quiet,
            });
        }
        Ok(Err(other)) => other.to_string(),
        Err(Error::Server { code, message }) if code == "UNBLOCKED" => message,
        Err(error) => return Err(error.into()),
    };
    Err(Failure::NotAcquired(reason))
}

fn request(semaphores: &[Semaphore], options: &Wait) -> Request {
    let mut request = semaphores[0].request().priority(options.priority);
    request = request.seniority(options.seniority.unwrap_or_default());
    if let Some(label) = options.label.as_ref().filter(|label| !label.is_empty()) {
        request = request.label(label.as_bytes());
    }
    if let Some(group) = &options.group {
        request = request.group(group.as_bytes());
    }
    if let Some(limit) = options.group_limit {
        request = request.group_limit(limit);
    }
    if let Some(weight) = options.group_weight {
        request = request.group_weight(weight);
    }
    if let Some(most) = options.max_waiters {
        request = request.max_waiters(most);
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
