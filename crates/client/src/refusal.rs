//! Why an acquire came back without a permit.

use std::fmt;
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::fields;

/// Why a server that works well granted nothing in time.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// Others held the permits or were ahead in line, or someone ended the wait on the server.
    #[error("{0}")]
    Busy(Busy),
    /// The server grants nothing for now, because it may not know of every lease.
    #[error(
        "the server is in a grace period for another {} ms{}",
        .left.as_millis(),
        .reason.as_ref().map(|reason| format!(", after {reason}")).unwrap_or_default()
    )]
    #[non_exhaustive]
    Grace {
        /// How long the grace period still lasts.
        left: Duration,
        /// What began it, in the server's words, such as "a promotion to primary".
        reason: Option<String>,
    },
}

/// Which name refused a call, and why.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Busy {
    /// The name that said so. Of several, it is the one that is likely to hold the call up longest.
    #[serde(serialize_with = "fields::text")]
    pub name: BString,
    /// What stood in the way.
    #[serde(rename(deserialize = "refused"))]
    pub reason: Reason,
    /// How soon the call could fit, if a window or a pause holds it up. Others may get in first.
    #[serde(deserialize_with = "fields::optional_ms")]
    pub retry_after: Option<Duration>,
    /// The permits in use, of the group if its limit was in the way.
    pub used: Option<u64>,
    /// The limit that goes with `used`.
    pub limit: Option<u64>,
    /// How many others wait, of the group if there were too many of them.
    pub waiters: u64,
}

/// What holds a call up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The name's limit leaves no room.
    Limit,
    /// The group's limit leaves no room.
    GroupLimit,
    /// The name or the group is paused.
    Paused,
    /// The server is in a grace period.
    Grace,
    /// [Too many](crate::Request::max_waiters) of its group wait already.
    MaxWaiters,
    /// Someone ended the wait on the server.
    Cancelled,
    /// Others come first. So does any reason that a later server may add.
    #[serde(other)]
    Queue,
}

impl Busy {
    /// What a server's bare nil means: it was asked for no reason, since there could be no other.
    pub(crate) fn cancelled(name: BString) -> Self {
        Self {
            name,
            reason: Reason::Cancelled,
            retry_after: None,
            used: None,
            limit: None,
            waiters: 0,
        }
    }

    /// The reason in words, such as "5 of its 5 permits are in use; retry in 1200 ms".
    pub fn explanation(&self) -> String {
        let (used, limit) = (self.used.unwrap_or(0), self.limit.unwrap_or(0));
        let cause = match self.reason {
            Reason::Limit => format!("{used} of its {limit} permits are in use"),
            Reason::GroupLimit => format!("the group uses {used} of its {limit} permits"),
            Reason::Queue => "others come first".into(),
            Reason::Paused => "it is paused".into(),
            Reason::Grace => "the server is in a grace period".into(),
            Reason::MaxWaiters => format!("its queue is full, at {}", self.waiters),
            Reason::Cancelled => "the wait was cancelled on the server".into(),
        };
        match self.retry_after {
            Some(after) => format!("{cause}; retry in {} ms", after.as_millis()),
            None => cause,
        }
    }
}

impl fmt::Display for Busy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?} is busy: {}", self.name, self.explanation())
    }
}

impl Refusal {
    /// Reads what follows `SEMGRACE`: `1200 ms left of the grace period after a promotion to primary`.
    pub(crate) fn from_grace_message(message: &str) -> Self {
        let ms = message.split(' ').find_map(|word| word.parse().ok());
        Self::Grace {
            left: Duration::from_millis(ms.unwrap_or_default()),
            reason: message.split_once(" after ").map(|(_, reason)| reason.into()),
        }
    }
}
