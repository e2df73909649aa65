//! Keeps a lease alive, from its grant to its release or its loss.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use redis::{Cmd, Value, cmd};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, trace, warn};

use crate::network::{Line, REPLY_TIMEOUT};
use crate::permit::{Ending, Health};
use crate::reply::Fields;
use crate::retry::{self, Backoff, RETRY_WINDOW};
use crate::{Error, Loss, Permit, Request, Result};

/// How often a lease without a TTL is checked, to learn of an eviction.
const PERSISTENT_CHECK: Duration = Duration::from_secs(10);

pub struct Grant {
    pub token: u64,
    pub slot: Option<u64>,
    pub limit: Option<u64>,
    pub used: u64,
    pub ttl: Option<Duration>,
    /// The server started the lease's current term no earlier than this.
    since: Instant,
    binding: Option<Binding>,
}

/// The connection whose closing ends a `BIND` lease.
#[derive(Clone)]
pub struct Binding {
    pub line: Line,
    pub closed: watch::Receiver<bool>,
}

impl Grant {
    pub fn read(reply: Value, sent: Instant, binding: Option<Binding>) -> Result<Self> {
        let mut fields = Fields::of(reply)?;
        // The server's clock may have jumped ahead during the wait.
        let waited = fields.duration("waited")?.unwrap_or_default().min(sent.elapsed());
        Ok(Self {
            token: fields.take("token")?,
            slot: fields.take("slot")?,
            limit: fields.take("limit")?,
            used: fields.take("used")?,
            ttl: fields.duration("ttl")?,
            since: sent + waited,
            binding,
        })
    }

    fn period(&self) -> Duration {
        self.ttl.map_or(PERSISTENT_CHECK, |ttl| ttl / 3)
    }

    pub fn is_due(&self) -> bool {
        self.since.elapsed() >= self.period()
    }

    /// The last tenth of the TTL is left for clock drift, and for the holder to stop.
    fn deadline(&self) -> Option<std::time::Instant> {
        self.ttl.map(|ttl| (self.since + ttl - ttl / 10).into_std())
    }

    /// Tries once, and says whether the lease is still live.
    pub async fn refresh(&mut self, request: &Request) -> Result<bool> {
        let (command, sent) = (self.refresh_command(request, self.ttl), Instant::now());
        // A call that hangs must leave time for another, on a new connection.
        let patience = (self.period() * 2 / 3).min(REPLY_TIMEOUT);
        let semaphore = &request.semaphore;
        let reply = semaphore.client.network.call(&semaphore.name, &command, patience).await?;
        self.since = sent;
        Ok(reply != Value::Nil)
    }

    /// It names the length, because the deadline rests on it and anyone may have changed it.
    fn refresh_command(&self, request: &Request, ttl: Option<Duration>) -> Cmd {
        let mut command = request.semaphore.command("SEM.REFRESH");
        command.arg(request.owner.as_slice()).arg(("TOKEN", self.token));
        match ttl {
            Some(ttl) => command.arg(("TTL", ttl.as_millis().max(1))).take(),
            None => command.arg("PERSIST").take(),
        }
    }
}

pub struct Heartbeat<'a> {
    request: &'a Request,
    grant: Grant,
    health: watch::Sender<Health>,
    /// Closed without a word when the permit is dropped.
    ending: oneshot::Receiver<Ending>,
}

impl<'a> Heartbeat<'a> {
    pub fn start(request: &'a Request, grant: Grant) -> (Permit, Self) {
        let health = watch::Sender::new(Health { deadline: grant.deadline(), loss: None });
        let (end, ending) = oneshot::channel();
        (Permit::new(request, &grant, health.clone(), end), Self { request, grant, health, ending })
    }

    pub async fn run(self) {
        let Self { request, mut grant, health, mut ending } = self;
        let broken = binding_broken(grant.binding.clone(), grant.period());
        let watch_over = async {
            let loss = tokio::select! {
                loss = keep_alive(request, &mut grant, &health) => loss,
                () = broken => Loss::Disconnected,
            };
            warn!(%loss, "lease lost");
            health.send_modify(|health| health.loss = health.loss.take().or(Some(loss)));
            // The holder may still be at work, so what is left of the lease stays until it lets go.
            pending().await
        };
        // This drops a refresh in flight, so that its refusal can't pass for a loss.
        let ending = tokio::select! {
            biased;
            ending = &mut ending => ending.ok(),
            never = watch_over => never,
        };

        let linger = ending.as_ref().map_or(Duration::ZERO, |ending| ending.linger);
        let outcome = let_go(request, &grant, linger).await;
        match &outcome {
            Ok(()) => debug!("released"),
            Err(Error::Lost(loss)) => debug!(%loss, "nothing to release"),
            Err(error) => warn!(%error, "release failed"),
        }
        if let Some(ending) = ending {
            drop(ending.report.send(outcome));
        }
    }
}

async fn keep_alive(request: &Request, grant: &mut Grant, health: &watch::Sender<Health>) -> Loss {
    loop {
        let deadline = grant.deadline();
        let refreshed = tokio::select! {
            biased;
            () = reach(deadline) => Err(Loss::Deadline),
            refreshed = next_refresh(request, grant) => refreshed,
        };
        if let Err(loss) = refreshed {
            return loss;
        }
        if !health.send_if_modified(|health| health.extend(grant.deadline())) {
            return Loss::Deadline;
        }
        trace!("refreshed");
    }
}

async fn reach(deadline: Option<std::time::Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline.into()).await,
        None => pending().await,
    }
}

async fn next_refresh(request: &Request, grant: &mut Grant) -> Result<(), Loss> {
    sleep_until(grant.since + grant.period()).await;
    let mut backoff = Backoff::up_to(grant.period() / 4);
    loop {
        match grant.refresh(request).await {
            Ok(true) => return Ok(()),
            Ok(false) => return Err(Loss::Ended),
            Err(error) if error.is_transient() => warn!(%error, "refresh failed; retrying"),
            Err(error) => return Err(Loss::Failed(error.into())),
        }
        sleep(backoff.next_pause()).await;
    }
}

async fn binding_broken(binding: Option<Binding>, period: Duration) {
    let Some(Binding { line, mut closed }) = binding else { return pending().await };
    // Traffic keeps the server's `timeout` from closing the connection as idle.
    let keep_busy = async {
        loop {
            sleep(period.min(Duration::from_secs(1))).await;
            drop(line.call(&cmd("PING")).await);
        }
    };
    tokio::select! {
        _ = closed.wait_for(|&closed| closed) => {}
        () = keep_busy => {}
    }
}

/// Releases the lease, or leaves it to lapse after `linger`.
async fn let_go(request: &Request, grant: &Grant, linger: Duration) -> Result<()> {
    let command = if linger.is_zero() {
        // Without the token it also ends a grant that a delayed copy of our acquire has won.
        request.release_command(Some(grant.token).filter(|_| !request.owner_is_unique))
    } else {
        grant.refresh_command(request, Some(linger))
    };
    let may_have_worked = AtomicBool::new(false);
    let attempt = || async {
        request.send(&command).await.inspect_err(|error| {
            may_have_worked.fetch_or(error.outcome_is_unknown(), Relaxed);
        })
    };
    let reply = retry::for_up_to(RETRY_WINDOW, attempt).await?;
    // A retry finds nothing if the attempt before it worked and only its reply was lost.
    let was_gone = matches!(reply, Value::Nil | Value::Int(0)) && !may_have_worked.into_inner();
    if was_gone { Err(Error::Lost(Loss::Ended)) } else { Ok(()) }
}
