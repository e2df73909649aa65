//! Why a call fails, and why a lease is lost.

use std::fmt::Display;
use std::time::Duration;

use crate::layout::Peer;
use crate::refusal::{Busy, Refusal};

/// The commands that an earlier release of the module lacks.
const LATER_COMMANDS: [&str; 7] = [
    "SEM.LISTEN",
    "SEM.REVOKE",
    "SEM.QUEUES",
    "SEM.MACQUIRE",
    "SEM.RESIZE",
    "SEM.SETTLE",
    "SEM.PAUSE",
];

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. No message holds a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The URL or an option is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The connection failed, or no reply came in time.
    #[error("cannot reach {address}: {reason}")]
    Unreachable {
        /// The host and port, or the socket's path.
        address: String,
        /// What the system reported.
        reason: String,
    },
    /// The certificates or the TLS settings of the two sides don't match.
    #[error("TLS failed: {0}")]
    Tls(String),
    /// The server doesn't know the `SEM.*` commands.
    #[error(
        "the server has not loaded the semaphore module: add `loadmodule \
         /path/to/libredis_semaphore.so` to its redis.conf and restart it, or use MODULE LOAD"
    )]
    NoModule,
    /// The server's module lacks a command that this client needs.
    #[error("the server's semaphore module is older than this client: upgrade the module first")]
    OldModule,
    /// This process is out of file descriptors or threads.
    #[error("{0}")]
    System(String),
    /// The server grants nothing for now, because it may not know of every lease.
    /// [`Request::acquire_or_refusal`](crate::Request::acquire_or_refusal) also says why.
    #[error("the server is in a grace period for another {} ms", .left.as_millis())]
    Grace {
        /// How long the grace period still lasts.
        left: Duration,
    },
    /// A wait with no timeout was refused, because [too many](crate::Request::max_waiters) wait already.
    #[error("{0}")]
    Busy(Box<Busy>),
    /// An [eviction](crate::Semaphore::evict_timeout) ran out of time. The holder has been asked to leave.
    #[error("the lease is revoked, and its holder has yet to leave")]
    StillHeld,
    /// Any other error reply.
    #[error("{code} {message}")]
    Server {
        /// Its first word, such as `NOPERM` or `SEMLIMIT`.
        code: String,
        /// The rest.
        message: String,
    },
    /// Someone ended this wait with `SEM.RELEASE`.
    #[error("the wait was cancelled on the server")]
    Cancelled,
    /// A set limit would let others into a [`Mutex`](crate::Mutex).
    #[error("this name has a set limit of {0}, so it can't serve as a mutex")]
    NotExclusive(u64),
    /// The lease was lost before its release, or before its grant arrived.
    #[error("the lease was lost: {0}")]
    Lost(Loss),
    /// The reply is not one that the module gives.
    #[error("unexpected reply: {0}")]
    Protocol(String),
}

/// Why a lease is lost.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Loss {
    /// The server says that the lease is over.
    #[error("it lapsed, or someone else ended it")]
    Ended,
    /// Someone asked the holder to leave. The lease counts until its release, or its
    /// [deadline](crate::Permit::deadline).
    #[error("it was revoked")]
    Revoked,
    /// No refresh succeeded before the local deadline.
    #[error("no refresh succeeded in time")]
    Deadline,
    /// A refresh failed in a way that retrying won't mend.
    #[error("it can't be refreshed: {0}")]
    Failed(Box<Error>),
    /// The connection of a [bound](crate::Request::bind) lease closed.
    #[error("the connection that it was bound to closed")]
    Disconnected,
}

impl Error {
    pub(crate) fn is_replacement(&self) -> bool {
        matches!(self, Self::Server { code, message } if code == "UNBLOCKED" && message.contains("same owner"))
    }

    /// Whether the same call may succeed later with nothing changed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. } | Self::System(_) => true,
            Self::Grace { .. } | Self::Busy(_) | Self::StillHeld | Self::Lost(Loss::Deadline) => {
                true
            }
            Self::Server { code, message } => match code.as_str() {
                "LOADING" | "BUSY" | "TRYAGAIN" | "OOM" | "MISCONF" | "NOREPLICAS" => true,
                "SEMGRACE" | "SEMFULL" | "SEMNOINBOX" => true,
                "MOVED" | "ASK" | "CLUSTERDOWN" | "MASTERDOWN" | "READONLY" => true,
                "UNBLOCKED" => self.is_demotion(),
                "ERR" => message.starts_with("max number of clients"),
                _ => false,
            },
            _ => false,
        }
    }

    /// The first word of the server's error reply, if this is one.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Server { code, .. } => Some(code),
            Self::Grace { .. } => Some("SEMGRACE"),
            _ => None,
        }
    }

    /// Whether the server may have run the command all the same.
    pub(crate) fn outcome_is_unknown(&self) -> bool {
        matches!(self, Self::Unreachable { .. })
    }

    /// A change that the replicas didn't confirm has been made all the same.
    pub(crate) fn may_have_worked(&self) -> bool {
        self.outcome_is_unknown() || self.code() == Some("TRYAGAIN")
    }

    /// Whether a wait ended as its server became a replica, and not by a reset or a newer acquire.
    pub(crate) fn is_demotion(&self) -> bool {
        matches!(self, Self::Server { code, message } if code == "UNBLOCKED" && message.contains("replica"))
    }

    /// The refusal that a `SEMGRACE` stands for.
    pub(crate) fn grace(&self) -> Option<Refusal> {
        match self {
            Self::Server { code, message } if code == "SEMGRACE" => {
                Some(Refusal::from_grace_message(message))
            }
            _ => None,
        }
    }

    pub(crate) fn unreachable(address: impl Display, reason: impl Display) -> Self {
        Self::Unreachable { address: address.to_string(), reason: reason.to_string() }
    }

    pub(crate) fn server(code: &str, message: impl Into<String>) -> Self {
        Self::Server { code: code.into(), message: message.into() }
    }

    /// Reads an error as the server writes it, code first, and adds the cure where the server can't know it.
    pub(crate) fn from_reply(text: &[u8], Peer { address, is_sentinel }: &Peer) -> Self {
        let text = String::from_utf8_lossy(text);
        let (code, message) = text.split_once(' ').unwrap_or((&text, ""));
        let is_unknown = |command| message.starts_with(&format!("unknown command '{command}"));
        let is_denied =
            |command| message.to_lowercase().ends_with(&format!("the '{command}' command"));
        let message = match code {
            "ERR" if LATER_COMMANDS.into_iter().any(is_unknown) => return Self::OldModule,
            "ERR" if is_unknown("SEM.") => return Self::NoModule,
            "NOAUTH" if *is_sentinel => {
                format!(
                    "the Sentinel {address} needs a password of its own: add sentinel_password= to the URL"
                )
            }
            "NOAUTH" => format!("{address} needs a password, and the URL has none for it"),
            "NOPERM" if is_denied("sem.listen") => {
                format!("{message}, which an acquire needs: ACL SETUSER USER +sem.listen")
            }
            "NOPERM" if is_denied("sem.settle") => {
                format!("{message}, which corrects a rate's count: ACL SETUSER USER +sem.settle")
            }
            "SEMNOINBOX" => {
                format!(
                    "{message}; if {address} spreads connections over several servers, name one of them"
                )
            }
            _ => message.into(),
        };
        Self::server(code, message)
    }
}
