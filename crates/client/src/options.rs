//! What one acquire asks for, as plain data.

use std::time::Duration;

use bstr::BString;
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::fields;

const MOST: u64 = redis_semaphore_core::MAX_PERMITS as u64;

/// A shorter lease leaves no time to refresh it.
const SHORTEST_TTL: Duration = Duration::from_millis(100);

/// All the options of one acquire. The methods of [`Request`](crate::Request) set them, and describe them.
///
/// serde reads them with durations in milliseconds, for [`Client::request`](crate::Client::request).
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each has the name of a documented method")]
pub struct AcquireOptions {
    /// One for each name.
    pub parts: Vec<Part>,
    pub owner: Option<BString>,
    pub new_owner: Option<BString>,
    pub label: Option<BString>,
    pub priority: i32,
    #[serde(deserialize_with = "fields::ms")]
    pub seniority: Duration,
    pub bind: bool,
    /// Makes all of the leases persistent.
    pub persist: bool,
    pub group: Option<BString>,
    pub group_limit: Option<u64>,
    pub group_weight: Option<u32>,
    pub max_waiters: Option<u64>,
}

/// What an acquire asks of one name.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each has the name of a documented method")]
pub struct Part {
    pub name: BString,
    pub kind: Kind,
    pub limit: Option<u64>,
    /// A lease's TTL, or a rate's window.
    #[serde(deserialize_with = "fields::optional_ms")]
    pub ttl: Option<Duration>,
    pub permits: Option<u64>,
    pub persist: bool,
    pub slot: bool,
    #[serde(deserialize_with = "fields::optional_ms")]
    pub refresh_every: Option<Duration>,
    #[serde(deserialize_with = "fields::optional_ms")]
    pub retry_refresh_within: Option<Duration>,
}

/// How a name is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Each call takes a lease.
    #[default]
    Semaphore,
    /// The same with a limit of 1, and the lease is given back if a set limit would let others in too.
    Mutex,
    /// Each call is counted in a window.
    Rate,
}

/// The part of a TTL that the client relies on. The last tenth is left for clock drift, and for the holder to stop.
pub(crate) fn usable_ttl(ttl: Duration) -> Duration {
    ttl - ttl / 10
}

impl AcquireOptions {
    /// The id that the caller chose, if any. Any other is the client's own, and no other caller can have it.
    pub(crate) fn chosen_owner(&self) -> Option<&BString> {
        self.new_owner.as_ref().or(self.owner.as_ref())
    }

    pub(crate) fn has_lease(&self) -> bool {
        self.parts.iter().any(|part| !part.is_rate())
    }

    /// Refuses what the server would accept, but the client could not honour.
    pub(crate) fn check(&self) -> Result<()> {
        let problem = self.problem().or_else(|| self.parts.iter().find_map(Part::problem));
        problem.map_or(Ok(()), |problem| Err(Error::Invalid(problem.into())))
    }

    fn problem(&self) -> Option<&'static str> {
        let (parts, has_rate) = (&self.parts, self.parts.iter().any(Part::is_rate));
        let is_repeated =
            |index: usize| parts[..index].iter().any(|it| it.name == parts[index].name);
        if !(1..=redis_semaphore_core::MAX_NAMES).contains(&parts.len()) {
            Some("one wait takes 1 to 16 names")
        } else if (1..parts.len()).any(is_repeated) {
            Some("a name is given twice in one wait: ask for more permits instead")
        } else if self.owner.is_some() && self.new_owner.is_some() {
            Some("give an owner or a new owner, and not both")
        } else if self.label.is_some() && self.chosen_owner().is_some() {
            Some("an owner id of your own takes no label: put the text in the id")
        } else if self.group.is_none()
            && (self.group_limit.is_some() || self.group_weight.is_some())
        {
            Some("a group's limit or weight needs a group")
        } else if self.group_limit.is_some_and(|limit| !(1..=MOST).contains(&limit)) {
            Some("a group's limit must be from 1 to 2^48")
        } else if has_rate && self.owner.is_some() {
            Some("a rate could count one owner's calls as one: let the client name the owner")
        } else if !self.has_lease() && (self.bind || self.persist || self.new_owner.is_some()) {
            Some(
                "a rate takes no lease, so there is none to bind, to persist or to give a new owner",
            )
        } else {
            None
        }
    }
}

impl Part {
    /// Whether it is a rate limiter's, and so takes no lease.
    pub fn is_rate(&self) -> bool {
        self.kind == Kind::Rate
    }

    pub(crate) fn permits(&self) -> u64 {
        self.permits.unwrap_or(1)
    }

    /// A call that costs a rate nothing passes it without asking the server.
    pub(crate) fn is_free(&self) -> bool {
        self.is_rate() && self.permits() == 0
    }

    fn problem(&self) -> Option<&'static str> {
        let too_late = |(ttl, period)| period >= usable_ttl(ttl);
        if self.permits() > MOST || self.permits() == 0 && !self.is_rate() {
            Some("the permits must be from 1 to 2^48, or for a rate from 0")
        } else if self.is_rate() && self.ttl < Some(Duration::from_millis(1)) {
            Some("a rate's window must be at least 1ms")
        } else if self.is_rate() {
            (self.persist || self.slot)
                .then_some("a rate takes no lease, so it has no slot and can't persist")
        } else if self.ttl.is_some_and(|ttl| ttl < SHORTEST_TTL) {
            Some("the TTL must be at least 100ms")
        } else if [self.refresh_every, self.retry_refresh_within].contains(&Some(Duration::ZERO)) {
            Some("the time between refreshes must be above 0")
        } else if self.ttl.zip(self.refresh_every).is_some_and(too_late) {
            Some("the time between refreshes must be below nine tenths of the TTL")
        } else {
            None
        }
    }
}
