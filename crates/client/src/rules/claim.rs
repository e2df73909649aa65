//! One acquire's state, its command, and its grants as they are timed on this machine's clock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bstr::BString;
use serde::Deserialize;
use smallvec::SmallVec;

use super::timing::{Backoff, LONGEST_WAIT, PERSISTENT_CHECK, RATE_GRANT_KEEPS};
use super::{ClaimId, ServerId, Ticket};
use crate::error::{Error, Loss, Result};
use crate::fields;
use crate::options::{AcquireOptions, Kind, Part, usable_ttl};
use crate::resp::{Command, Reply};

/// Refresh times are rounded down to a grid with this many ticks in a period, so that many leases share one
/// wake-up and one write.
const TICKS_PER_PERIOD: u32 = 16;

pub type Owner = Arc<[u8]>;
/// One for each name, in the order of the request.
pub type Grants = SmallVec<[Grant; 1]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It waits to learn who the primary is.
    Routing,
    /// It waits for that server's inbox to open.
    Joining,
    /// The acquire has been sent.
    Asked,
    /// The server has said `WAITING`.
    Queued,
    /// An attempt has failed, and the next is yet to come.
    Pausing,
    /// The grant was slow to arrive, and is being refreshed before the caller gets it.
    Checking,
    /// A grant that can't be used is being given back. No new attempt may overtake that.
    Returning,
    /// The grant lies ready, and is kept alive, but the caller has not seen it.
    Granted,
    Held,
    /// Tasks may still be releasing it, and its rates can still be settled.
    Over,
}

pub struct Claim {
    pub options: Arc<AcquireOptions>,
    pub owner: Owner,
    pub stage: Stage,
    /// The server whose inbox its last attempt went through, for as long as that inbox is open.
    pub server: Option<ServerId>,
    /// Who waits for the grant, or later for the release.
    pub caller: Option<Ticket>,
    pub wait: Wait,
    /// An attempt whose outcome is unknown may have left a lease or a waiter behind, or may yet arrive.
    pub has_stray_attempt: bool,
    /// It only fetches a new token for this other claim's lease.
    pub renews: Option<ClaimId>,

    pub grants: Grants,
    /// The notices that have overtaken the grant.
    pub notices: Vec<Notice>,
    pub loss: Option<Loss>,
    /// The release found that the server no longer had a lease.
    pub was_gone: bool,
    /// Resizes and renewals take turns, so that the server and the client agree on which was the last. The
    /// first is under way.
    pub changes: VecDeque<(Ticket, Change)>,

    /// The tasks that work for it, and how many of them its present step still waits for.
    pub tasks: u32,
    pub awaited: u32,
    /// The caller has taken the grant, and may still ask about it.
    pub has_handle: bool,
}

pub struct Wait {
    pub began: Instant,
    /// Zero makes it a try.
    pub timeout: Option<Duration>,
    /// When the present stage began.
    pub step_began: Instant,
    /// The last attempt: its place among all that were sent, and when it was.
    pub attempt: u64,
    pub sent: Instant,
    pub backoff: Backoff,
    pub was_queued: bool,
    /// It has timed out in a grace period, and tries once more only to hear what began that.
    pub asks_why: bool,
    /// Why the last attempt failed, or why its grant can't be used.
    pub failure: Option<Box<Error>>,
    pub slow_refreshes: u32,
    /// When the grant reached this process, and how many earlier ones lay unseen for too long.
    pub arrived: Instant,
    pub retakes: u32,
}

/// The server's notice that a lease is lost.
pub struct Notice {
    pub name: BString,
    /// None if the server no longer knows the lease's token.
    pub token: Option<u64>,
    pub loss: Loss,
}

/// What a holder can change of one of its grants, which is given by its position.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    To(usize, u64),
    By(usize, i64),
    /// A new token for its only lease.
    Renew,
}

/// A lease, or a call that a rate has counted.
#[derive(Clone, Debug)]
pub struct Grant {
    pub token: u64,
    /// A renewal that has had no answer may have changed the token.
    pub token_is_known: bool,
    pub expires_at: Option<SystemTime>,
    pub slots: Vec<u64>,
    pub limit: Option<u64>,
    pub used: u64,
    /// The lease's length, or the rate's window.
    pub ttl: Option<Duration>,
    /// A lease's weight, which is never more than the server has confirmed, or a call's cost.
    pub permits: u64,
    /// How much of what the rate counted at the grant has not been given back.
    pub refundable: u64,
    /// The server began counting the TTL, at the grant or the latest refresh, no earlier than this.
    pub since: Instant,
    pub is_refreshing: bool,
}

#[derive(Default, Deserialize)]
struct GrantReply {
    token: u64,
    #[serde(deserialize_with = "fields::unix_ms")]
    expires_at: Option<SystemTime>,
    #[serde(deserialize_with = "fields::optional_ms")]
    ttl: Option<Duration>,
    #[serde(deserialize_with = "fields::ms")]
    waited: Duration,
    used: u64,
    limit: Option<u64>,
    #[serde(default)]
    slots: Vec<u64>,
}

impl Wait {
    pub fn is_try(&self) -> bool {
        self.timeout == Some(Duration::ZERO)
    }

    pub fn is_retry(&self) -> bool {
        self.backoff.failures + self.retakes > 0
    }
}

impl Claim {
    pub fn new(
        options: Arc<AcquireOptions>,
        owner: Owner,
        timeout: Option<Duration>,
        now: Instant,
    ) -> Self {
        let wait = Wait {
            began: now,
            timeout: timeout.filter(|&timeout| timeout < LONGEST_WAIT),
            step_began: now,
            attempt: 0,
            sent: now,
            backoff: Backoff::default(),
            was_queued: false,
            asks_why: false,
            failure: None,
            slow_refreshes: 0,
            arrived: now,
            retakes: 0,
        };
        Self {
            options,
            owner,
            stage: Stage::Routing,
            server: None,
            caller: None,
            wait,
            has_stray_attempt: false,
            renews: None,
            grants: Grants::new(),
            notices: Vec::new(),
            loss: None,
            was_gone: false,
            changes: VecDeque::new(),
            tasks: 0,
            awaited: 0,
            has_handle: false,
        }
    }

    pub fn enter(&mut self, stage: Stage, now: Instant) {
        self.stage = stage;
        self.wait.step_began = now;
    }

    pub fn waits(&self) -> bool {
        !matches!(self.stage, Stage::Granted | Stage::Held | Stage::Over)
    }

    pub fn has_grant(&self) -> bool {
        matches!(self.stage, Stage::Checking | Stage::Granted | Stage::Held)
    }

    /// The names that the server is asked for, with their positions.
    pub fn asked(&self) -> impl Iterator<Item = (usize, &Part)> + Clone {
        self.options.parts.iter().enumerate().filter(|(_, part)| !part.is_free())
    }

    /// The position of the first of them. It decides the server, and is the one that events name.
    pub fn first_asked(&self) -> usize {
        self.asked().next().map_or(0, |(index, _)| index)
    }

    pub fn name(&self) -> &[u8] {
        &self.options.parts[self.first_asked()].name
    }

    /// The leases among its grants, with their positions.
    pub fn leases(&self) -> impl Iterator<Item = (usize, &Part, &Grant)> {
        let all = self.options.parts.iter().zip(&self.grants).enumerate();
        all.filter(|(_, (part, _))| !part.is_rate())
            .map(|(index, (part, grant))| (index, part, grant))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.leases().filter_map(|(_, _, lease)| lease.deadline()).min()
    }

    /// How long it has waited, with the seniority that it began with.
    pub fn seniority(&self, now: Instant) -> Duration {
        self.options.seniority.saturating_add(now - self.wait.began)
    }

    pub fn write_acquire(&self, command: &mut Command, inbox: &str, now: Instant) {
        let (options, wait, count) = (&*self.options, &self.wait, self.asked().count());
        match count {
            1 => command.add("SEM.ACQUIRE"),
            _ => command.add(("SEM.MACQUIRE", count)),
        };
        self.asked().for_each(|(_, part)| _ = command.add(&part.name));
        let block = match wait.timeout {
            None => Some(Duration::ZERO),
            Some(_) if wait.is_try() || wait.asks_why => None,
            // At least 1 ms, since 0 would mean for ever.
            Some(timeout) => {
                Some(timeout.saturating_sub(now - wait.began).max(Duration::from_millis(1)))
            }
        };
        // Only a retry adds the time that it has waited. If first attempts did, rounding to milliseconds could
        // reorder a burst of them.
        let seniority = if wait.is_retry() && block.is_some() {
            self.seniority(now)
        } else {
            options.seniority
        };
        let seniority_ms = seniority.min(LONGEST_WAIT).as_millis() as u64;
        // These two concern the caller's first name, and a waiter that comes back has had its place.
        let has_first_name = self.first_asked() == 0;
        let max_waiters = options.max_waiters.filter(|_| has_first_name && !wait.was_queued);
        command
            .add(("OWNER", &*self.owner))
            .add(("INBOX", inbox))
            .option("BLOCK", block)
            .option("SENIORITY", (seniority_ms > 0).then_some(seniority_ms))
            .option("PRIORITY", (options.priority != 0).then_some(options.priority))
            .option("GROUP", options.group.as_ref())
            .option("GROUPLIMIT", options.group_limit.filter(|_| has_first_name))
            .option("GROUPWEIGHT", options.group_weight)
            .option("MAXWAITERS", max_waiters)
            .flag("NX", options.new_owner.is_some())
            .flag("BIND", options.bind)
            .flag("EXPLAIN", wait.timeout.is_some() || max_waiters.is_some());
        for (_, part) in self.asked() {
            let persists = !part.is_rate() && (part.persist || options.persist);
            command
                .option("FOR", (count > 1).then_some(&part.name))
                .option("LIMIT", if part.kind == Kind::Mutex { Some(1) } else { part.limit })
                .option(
                    if part.is_rate() { "WINDOW" } else { "TTL" },
                    part.ttl.filter(|_| !persists),
                )
                .option("PERMITS", part.permits)
                .flag("PERSIST", persists)
                .flag("SLOT", part.slot);
        }
    }

    /// Takes in what the server granted. A claim that asks for nothing has no reply.
    pub fn read_grants(&mut self, reply: Reply, now: Instant) -> Result<()> {
        let replies: SmallVec<[GrantReply; 1]> = match self.asked().count() {
            0 => SmallVec::new(),
            1 => SmallVec::from_buf([reply.read()?]),
            count => Some(reply.read::<Vec<_>>()?)
                .filter(|replies| replies.len() == count)
                .ok_or_else(|| Error::Protocol(format!("not {count} grants")))?
                .into(),
        };
        // `waited` is on the server's clock, which may have jumped ahead during the wait, so it is capped at
        // the time that has passed here.
        let waited = replies.first().map(|reply| reply.waited).unwrap_or_default();
        let since = now.min(self.wait.sent + waited);
        self.wait.arrived =
            if self.stage == Stage::Queued { now.min(self.wait.step_began + waited) } else { now };
        let mut replies = replies.into_iter();
        let grant = |part: &Part| {
            let free = GrantReply { ttl: part.ttl, limit: part.limit, ..GrantReply::default() };
            let reply =
                if part.is_free() { free } else { replies.next().expect("they were counted") };
            let GrantReply { token, expires_at, ttl, used, limit, slots, .. } = reply;
            let permits = part.permits();
            let (token_is_known, is_refreshing, refundable) = (true, false, permits);
            Grant {
                token,
                token_is_known,
                expires_at,
                slots,
                limit,
                used,
                ttl,
                permits,
                refundable,
                since,
                is_refreshing,
            }
        };
        self.grants = self.options.parts.iter().map(grant).collect();
        Ok(())
    }

    /// A set limit that would let others into a mutex.
    pub fn mutex_limit_above_one(&self) -> Option<u64> {
        let mutexes = self.leases().filter(|(_, part, _)| part.kind == Kind::Mutex);
        mutexes.filter_map(|(_, _, lease)| lease.limit).find(|&limit| limit > 1)
    }

    /// Whether so much of a TTL has passed that the lease needs a refresh before a holder can rely on it.
    pub fn has_stale_lease(&self, now: Instant) -> bool {
        self.leases().any(|(_, _, lease)| now - lease.since >= lease.refresh_timeout())
    }

    /// Whether a rate counted the call so long ago that starting it now could break that rate. The time doubles
    /// with each retake, so that an application that is always slow to look still gets its turn.
    pub fn has_stale_rate(&self, now: Instant) -> bool {
        let windows =
            self.asked().filter(|(_, part)| part.is_rate()).filter_map(|(_, part)| part.ttl);
        let keeps = |window: Duration| {
            (window / 60).max(RATE_GRANT_KEEPS) * (1 << self.wait.retakes.min(20))
        };
        windows.min().is_some_and(|window| now - self.wait.arrived > keeps(window))
    }
}

impl Grant {
    pub fn deadline(&self) -> Option<Instant> {
        self.ttl.map(|ttl| self.since + usable_ttl(ttl))
    }

    pub fn known_token(&self) -> Option<u64> {
        self.token_is_known.then_some(self.token)
    }

    /// When to refresh, which is at the last tick before the period is over.
    pub fn refresh_due(&self, part: &Part, first_tick: Instant) -> Instant {
        last_tick(first_tick, self.since, self.period(part))
    }

    /// The longest pause between the retries of a failed refresh.
    pub fn longest_pause(&self, part: &Part) -> Duration {
        part.retry_refresh_within.unwrap_or(self.period(part) / 4)
    }

    /// How long a refresh may hang, if that is to leave time for another on a new link.
    pub fn refresh_timeout(&self) -> Duration {
        self.usual_period() * 2 / 3
    }

    fn period(&self, part: &Part) -> Duration {
        let is_in_time = |&period: &_| self.ttl.is_none_or(|ttl| period < usable_ttl(ttl));
        part.refresh_every.filter(is_in_time).unwrap_or(self.usual_period()).min(LONGEST_WAIT)
    }

    fn usual_period(&self) -> Duration {
        self.ttl.map_or(PERSISTENT_CHECK, |ttl| ttl / 3)
    }
}

fn last_tick(first_tick: Instant, since: Instant, period: Duration) -> Instant {
    let (end, tick) = (since + period, period / TICKS_PER_PERIOD);
    let early_ns =
        ((end - first_tick).as_nanos() as u64).checked_rem(tick.as_nanos() as u64).unwrap_or(0);
    end - Duration::from_nanos(early_ns)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn leases_share_a_few_ticks_and_none_is_refreshed_late() {
        let (start, period) = (Instant::now(), Duration::from_secs(10));
        let mut ticks = HashSet::new();
        for since in (0..10_000).map(|ms| start + Duration::from_millis(ms)) {
            let due = last_tick(start, since, period);
            assert!((period - period / TICKS_PER_PERIOD..=period).contains(&(due - since)));
            assert_eq!(last_tick(start, due + Duration::from_millis(2), period), due + period);
            ticks.insert(due);
        }
        assert_eq!(ticks.len(), TICKS_PER_PERIOD as usize);
    }
}
