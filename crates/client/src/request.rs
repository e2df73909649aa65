use std::sync::LazyLock;
use std::time::Duration;

use redis::Cmd;
use tokio::sync::oneshot;
use tracing::{Instrument, info_span};

use crate::call::{self, Call};
use crate::network::REPLY_TIMEOUT;
use crate::{BStr, BString, Error, Permit, Result, Semaphore, wait};

/// A shorter lease leaves no time to refresh it.
const SHORTEST_TTL: Duration = Duration::from_millis(100);

static HOST: LazyLock<String> =
    LazyLock::new(|| gethostname::gethostname().to_string_lossy().into_owned());

/// One acquire, with all the options of `SEM.ACQUIRE`.
///
/// Dropping the [`Call`] that it returns cancels the wait. Whatever was granted in that moment
/// is released in the background.
///
/// ```no_run
/// # async fn example(gpus: redis_semaphore_client::Semaphore) -> redis_semaphore_client::Result<()> {
/// let permit = gpus.request().priority(10).slot().acquire().await?;
/// println!("using GPU {:?}", permit.slot());
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use = "a request does nothing until you acquire with it"]
pub struct Request {
    pub(crate) semaphore: Semaphore,
    pub(crate) owner: BString,
    /// Nobody else can have an owner id that we made up.
    pub(crate) owner_is_unique: bool,
    pub(crate) only_if_new: bool,
    pub(crate) bind: bool,
    persist: bool,
    slot: bool,
    permits: Option<u64>,
    priority: Option<i32>,
}

impl Request {
    pub(crate) fn new(semaphore: Semaphore) -> Self {
        let owner = format!("{}:{}:{:016x}", *HOST, std::process::id(), rand::random::<u64>());
        Self {
            semaphore,
            owner: owner.into(),
            owner_is_unique: true,
            only_if_new: false,
            bind: false,
            persist: false,
            slot: false,
            permits: None,
            priority: None,
        }
    }

    /// The lease's id, in place of `host:pid:random`. An acquire by an owner that already holds
    /// takes that lease over, and its earlier holder loses it.
    ///
    /// After cancelling an acquire, use another id for the next: the clean-up goes by the id.
    pub fn owner(self, owner: impl AsRef<[u8]>) -> Self {
        Self { owner: owner.as_ref().into(), owner_is_unique: false, ..self }
    }

    /// Like [`Self::owner`], but fails with `SEMHELD` if that owner already holds or waits (`NX`).
    ///
    /// A retry after a lost reply can't tell its own lease from another's. It fails too, and the
    /// lease ends with its TTL.
    pub fn new_owner(self, owner: impl AsRef<[u8]>) -> Self {
        Self { only_if_new: true, ..self.owner(owner) }
    }

    /// The lease's weight: all of them, or none.
    pub fn permits(self, permits: u64) -> Self {
        Self { permits: Some(permits), ..self }
    }

    /// Higher is served first. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// Also takes the lowest number that no other lease has: [`Permit::slot`].
    pub fn slot(self) -> Self {
        Self { slot: true, ..self }
    }

    /// Ties the lease to a connection of its own, so that a crash frees it at once. A broken
    /// connection then loses it too, and the next holder may start before this one is told.
    pub fn bind(self) -> Self {
        Self { bind: true, ..self }
    }

    /// Takes a lease that never lapses, whatever the semaphore's TTL. After a crash it stays until
    /// someone evicts it.
    pub fn persist(self) -> Self {
        Self { persist: true, ..self }
    }

    /// The id under which this request waits and holds.
    pub fn owner_id(&self) -> &BStr {
        self.owner.as_ref()
    }

    /// Waits for as long as it takes, through outages, failovers and grace periods.
    pub fn acquire(self) -> Call<Result<Permit>> {
        let acquire = self.start(None);
        Call::new(async { acquire.await?.ok_or(Error::Cancelled) })
    }

    /// Takes the permits if they are free and nobody is ahead.
    pub fn try_acquire(self) -> Call<Result<Option<Permit>>> {
        self.start(Some(Duration::ZERO))
    }

    /// Waits up to `timeout`. `None` means that the semaphore stayed busy, or that someone
    /// cancelled the wait on the server. A server that is out of reach by then is an error.
    pub fn acquire_timeout(self, timeout: Duration) -> Call<Result<Option<Permit>>> {
        self.start(Some(timeout))
    }

    fn start(self, timeout: Option<Duration>) -> Call<Result<Option<Permit>>> {
        Call::new(async move {
            if self.semaphore.ttl.is_some_and(|ttl| ttl < SHORTEST_TTL) {
                return Err(Error::Invalid(format!("the TTL must be at least {SHORTEST_TTL:?}")));
            }
            let span = info_span!("lease", name = ?self.semaphore.name, owner = ?self.owner);
            let active = self.semaphore.client.activity.subscribe();
            let (answer, outcome) = oneshot::channel();
            call::spawn(
                async move {
                    wait::acquire_and_hold(self, timeout, answer).await;
                    drop(active);
                }
                .instrument(span),
            );
            outcome.await.expect("the background task panicked")
        })
    }

    pub(crate) fn command(&self, block_ms: Option<u64>) -> Cmd {
        let Semaphore { limit, ttl, .. } = self.semaphore;
        let flag = |is_set: bool, word| is_set.then_some(word);
        let mut command = self.semaphore.command("SEM.ACQUIRE");
        command
            .arg(("OWNER", self.owner.as_slice()))
            .arg(limit.map(|limit| ("LIMIT", limit)))
            .arg(ttl.filter(|_| !self.persist).map(|ttl| ("TTL", ttl.as_millis())))
            .arg(block_ms.map(|ms| ("BLOCK", ms)))
            .arg(self.permits.map(|permits| ("PERMITS", permits)))
            .arg(self.priority.map(|priority| ("PRIORITY", priority)))
            .arg(flag(self.persist, "PERSIST"))
            .arg(flag(self.only_if_new, "NX"))
            .arg(flag(self.slot, "SLOT"))
            .arg(flag(self.bind, "BIND"));
        command
    }

    /// Sends a command about this request's semaphore, once.
    pub(crate) async fn send(&self, command: &Cmd) -> Result<redis::Value> {
        self.semaphore.client.network.call(&self.semaphore.name, command, REPLY_TIMEOUT).await
    }

    /// With a token, it ends only that grant; without, also a wait.
    pub(crate) fn release_command(&self, token: Option<u64>) -> Cmd {
        let mut command = self.semaphore.command("SEM.RELEASE");
        command.arg(self.owner.as_slice()).arg(token.map(|token| ("TOKEN", token))).take()
    }
}
