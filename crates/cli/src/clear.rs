//! `evict` and `drain`: they return only once the holders have left.

use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use redis_semaphore_client::{Error, Semaphore, Status};

use crate::failure::Failure;
use crate::operate::shut;
use crate::show::text::shown;
use crate::show::time::grace_period;
use crate::streams::{print, say};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Why the wait goes on, if it does.
type Obstacle = Option<String>;

pub fn evict(
    semaphore: &Semaphore,
    owner: &[u8],
    timeout: Option<Duration>,
) -> Result<ExitCode, Failure> {
    let (name, holder) = (shown(semaphore.name()), shown(owner));
    let obstacle = match semaphore.evict_timeout(owner, timeout.unwrap_or(Duration::MAX)).blocking()
    {
        Ok(true) => None,
        Ok(false) => {
            say(format!("{holder} doesn't hold {name}"));
            return Ok(ExitCode::FAILURE);
        }
        Err(Error::StillHeld) => Some(format!("{holder} is revoked, and still holds {name}")),
        Err(Error::Grace { .. }) => unknown_holders(&semaphore.status().blocking()?),
        Err(error) => return Err(error.into()),
    };
    if let Some(obstacle) = obstacle {
        return Err(Failure::Unfinished(format!("timed out: {obstacle}")));
    }
    print(&format!("{name}: {holder} has left\n"))?;
    Ok(ExitCode::SUCCESS)
}

/// The work has a thread of its own, so that a silent server can't make it overrun its timeout.
pub fn drain(semaphore: Semaphore, timeout: Option<Duration>) -> Result<ExitCode, Failure> {
    let (sender, outcome) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(empty(&semaphore, timeout)))?;
    let silence =
        Error::Unreachable { address: "the server".into(), reason: "no reply in time".into() };
    let patience =
        timeout.map_or(Duration::MAX, |timeout| timeout.saturating_add(2 * POLL_INTERVAL));
    outcome.recv_timeout(patience).unwrap_or(Err(silence.into()))
}

fn empty(semaphore: &Semaphore, timeout: Option<Duration>) -> Result<ExitCode, Failure> {
    let name = shown(semaphore.name());
    // The old limit is printed before the wait, because the wait may be interrupted, and the server
    // no longer has that limit.
    let before = shut(semaphore)?.filter(|status| status.limit_is_set);
    print(&match before.and_then(|status| status.limit) {
        Some(0) => format!("{name}: paused already\n"),
        Some(limit) => format!("{name}: paused; `limit NAME {limit}` resumes it\n"),
        None => format!("{name}: paused; `limit NAME none` resumes it\n"),
    })?;
    wait_out(timeout, || {
        let status = semaphore.status().blocking()?;
        if status.limit != Some(0) {
            return Err(Failure::Unfinished(format!("{name} is no longer paused")));
        }
        Ok(match status.holders {
            0 => unknown_holders(&status),
            1 => Some(format!("{name} still has 1 holder, and stays paused")),
            holders => Some(format!("{name} still has {holders} holders, and stays paused")),
        })
    })?;
    print(&format!("{name}: empty\n"))?;
    Ok(ExitCode::SUCCESS)
}

/// During a grace period, a holder may be at work that the server has forgotten.
fn unknown_holders(status: &Status) -> Obstacle {
    let period = grace_period(status.grace, status.grace_reason.as_deref());
    (!status.grace.is_zero()).then(|| format!("the server is in a {period}"))
}

/// Polls until nothing is in the way. An outage of the server doesn't end the wait.
fn wait_out(
    timeout: Option<Duration>,
    poll: impl Fn() -> Result<Obstacle, Failure>,
) -> Result<(), Failure> {
    let started = Instant::now();
    loop {
        let failure = match poll() {
            Ok(None) => return Ok(()),
            Ok(Some(obstacle)) => Failure::Unfinished(format!("timed out: {obstacle}")),
            Err(Failure::Client(error)) if error.is_transient() => error.into(),
            Err(failure) => return Err(failure),
        };
        if timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
            return Err(failure);
        }
        thread::sleep(POLL_INTERVAL);
    }
}
