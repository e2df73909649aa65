//! What one acquire asks for, and the commands that say so.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bstr::BString;
use redis::{Cmd, ToRedisArgs, cmd};
use tokio::time::Instant;

use crate::error::{Error, Result};
use crate::network::{Acquire, LeaseKey};
use crate::target::Target;

/// A shorter lease leaves no time to refresh it.
const SHORTEST_TTL: Duration = Duration::from_millis(100);

static HOST: LazyLock<String> =
    LazyLock::new(|| gethostname::gethostname().to_string_lossy().into_owned());

/// The options of one acquire, as the [`Request`](crate::Request) builder has collected them.
#[derive(Clone, Debug)]
pub struct AcquireSpec {
    /// One part for each name. There is always at least one.
    pub parts: Vec<Part>,
    pub owner: BString,
    /// True if the client generated the owner id, so that no other caller can have the same one.
    pub owner_is_unique: bool,
    pub has_label: bool,
    pub only_if_new: bool,
    pub priority: Option<i32>,
    pub seniority: Duration,
    pub bind: bool,
    pub group: Option<BString>,
    pub group_limit: Option<u64>,
}

/// What an acquire asks of one name.
#[derive(Clone, Debug)]
pub struct Part {
    pub target: Target,
    pub limit: Option<u64>,
    pub ttl: Option<Duration>,
    /// The lease stands for a call that was made, and its TTL is the rate's window.
    pub is_rate: bool,
    /// True for a mutex, whose grant is given back if a set limit would let others in too.
    pub is_exclusive: bool,
    pub timing: RefreshTiming,
    pub permits: Option<u64>,
    pub persist: bool,
    pub slot: bool,
}

/// The caller's overrides of the default refresh timing.
#[derive(Clone, Copy, Debug, Default)]
pub struct RefreshTiming {
    pub period: Option<Duration>,
    pub longest_pause: Option<Duration>,
}

/// Returns the part of a TTL that the client relies on. The last tenth is left for clock drift, and
/// for the holder to stop.
pub fn usable_ttl(ttl: Duration) -> Duration {
    ttl - ttl / 10
}

impl AcquireSpec {
    pub fn new(part: Part) -> Self {
        let owner = format!("{}:{}:{:016x}", *HOST, std::process::id(), rand::random::<u64>());
        Self {
            parts: vec![part],
            owner: owner.into(),
            owner_is_unique: true,
            has_label: false,
            only_if_new: false,
            priority: None,
            seniority: Duration::ZERO,
            bind: false,
            group: None,
            group_limit: None,
        }
    }

    /// The first name, which decides the server that the acquire is sent to.
    pub fn target(&self) -> &Target {
        &self.parts[0].target
    }

    pub fn last_part(&mut self) -> &mut Part {
        self.parts.last_mut().expect("an acquire has a part")
    }

    /// Refuses what the server would accept, but the client could not honour.
    pub fn check(&self) -> Result<()> {
        let problem = self.parts.iter().find_map(|part| self.problem_with(part));
        problem.map_or(Ok(()), |problem| Err(Error::Invalid(problem)))
    }

    fn problem_with(&self, part: &Part) -> Option<String> {
        if !Arc::ptr_eq(&part.target.network, &self.target().network) {
            Some("the limits of one wait must come from one client".into())
        } else if self.has_label && !self.owner_is_unique {
            Some("an owner id of your own takes no label: put the text in the id".into())
        } else if !part.is_rate {
            part.problem_with_timing()
        } else if part.ttl < Some(Duration::from_millis(1)) {
            Some("a rate's window must be at least 1ms".into())
        } else if self.bind || part.persist {
            Some("a rate's lease ends with its window, so it can't be bound or persistent".into())
        } else if !self.owner_is_unique && !self.only_if_new {
            Some(
                "a rate would count one owner's calls as one: let the client name the owner".into(),
            )
        } else {
            None
        }
    }

    /// One attempt, of a wait that began at `started`.
    pub fn call(&self, block_ms: Option<u64>, started: Instant) -> Acquire {
        let key =
            |part: &Part| LeaseKey { name: part.target.name.clone(), owner: self.owner.clone() };
        Acquire {
            keys: self.parts.iter().map(key).collect(),
            command: self.acquire_command(block_ms),
            last_options: self.acquire_options(),
            started,
            initial_seniority: self.seniority,
            is_retry: false,
        }
    }

    fn acquire_command(&self, block_ms: Option<u64>) -> Cmd {
        let mut command = match &self.parts[..] {
            [only] => only.target.command("SEM.ACQUIRE"),
            parts => {
                let names = Vec::from_iter(parts.iter().map(|part| &part.target.name[..]));
                cmd("SEM.MACQUIRE").arg(names.len()).arg(names).take()
            }
        };
        command
            .arg(("OWNER", self.owner.as_slice()))
            .arg(block_ms.map(|ms| ("BLOCK", ms)))
            .arg(self.priority.map(|priority| ("PRIORITY", priority)))
            .arg(self.group.as_ref().map(|group| ("GROUP", group.as_slice())))
            .arg(self.group_limit.map(|limit| ("GROUPLIMIT", limit)))
            .arg(self.only_if_new.then_some("NX"))
            .arg(self.bind.then_some("BIND"));
        command
    }

    /// Builds the acquire with which a holder takes a new token for its only lease. It repeats the
    /// lease's current permits and TTL, so that nothing else changes.
    pub fn renewal(&self, permits: u64, ttl: Option<Duration>) -> Self {
        let part = Part { permits: Some(permits), ttl, ..self.parts[0].clone() };
        Self { parts: vec![part], only_if_new: false, ..self.clone() }
    }

    /// Each name's own options, which come after all those of the wait.
    fn acquire_options(&self) -> Vec<Vec<u8>> {
        let has_several = self.parts.len() > 1;
        let options = |part: &Part| {
            // Rounded up, so that no window is shorter than asked.
            let ms = part.ttl.filter(|_| !part.persist).map(|ttl| ttl.as_micros().div_ceil(1000));
            (
                has_several.then_some(("FOR", part.target.name.as_slice())),
                part.limit.map(|limit| ("LIMIT", limit)),
                ms.map(|ms| ("TTL", ms)),
                part.permits.map(|permits| ("PERMITS", permits)),
                part.persist.then_some("PERSIST"),
                part.slot.then_some("SLOT"),
            )
                .to_redis_args()
        };
        self.parts.iter().flat_map(options).collect()
    }
}

impl Part {
    pub fn new(target: Target) -> Self {
        Self {
            target,
            limit: None,
            ttl: None,
            is_rate: false,
            is_exclusive: false,
            timing: RefreshTiming::default(),
            permits: None,
            persist: false,
            slot: false,
        }
    }

    fn problem_with_timing(&self) -> Option<String> {
        let RefreshTiming { period, longest_pause } = self.timing;
        if self.ttl.is_some_and(|ttl| ttl < SHORTEST_TTL) {
            Some(format!("the TTL must be at least {SHORTEST_TTL:?}"))
        } else if [period, longest_pause].contains(&Some(Duration::ZERO)) {
            Some("the time between refreshes must be above 0".into())
        } else if self.ttl.zip(period).is_some_and(|(ttl, period)| period >= usable_ttl(ttl)) {
            Some("the time between refreshes must be below nine tenths of the TTL".into())
        } else {
            None
        }
    }
}
