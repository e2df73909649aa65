//! Why a call fails, and why a lease is lost.

use std::error::Error as _;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use redis::{ErrorKind, RedisError};
use rustix::io::Errno;

/// The commands that the first release of the module lacks.
const LATER_COMMANDS: [&str; 5] =
    ["SEM.LISTEN", "SEM.REVOKE", "SEM.QUEUES", "SEM.MACQUIRE", "SEM.RESIZE"];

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
    /// Whether the same call may succeed later with nothing changed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. } | Self::System(_) => true,
            Self::Grace { .. } | Self::Lost(Loss::Deadline) => true,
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

    /// Whether later replies on the same connection can't be trusted to come, or to line up.
    pub(crate) fn breaks_the_connection(&self) -> bool {
        matches!(
            self,
            Self::Unreachable { .. } | Self::Tls(_) | Self::Protocol(_) | Self::System(_)
        )
    }

    pub(crate) fn unreachable(address: impl Display, reason: impl Display) -> Self {
        Self::Unreachable { address: address.to_string(), reason: reason.to_string() }
    }

    /// Reads an error as the server writes it, code first.
    pub(crate) fn from_text(text: &str) -> Self {
        let (code, message) = text.split_once(' ').unwrap_or((text, ""));
        Self::Server { code: code.into(), message: message.into() }
    }

    pub(crate) fn from_redis(error: RedisError, address: impl Display) -> Self {
        if let Some(code) = error.code() {
            return Self::from_reply(code, error.detail().unwrap_or_default(), address);
        }
        match (error.kind(), io_cause(&error)) {
            // This is how rustls reports.
            (_, Some(cause)) if cause.kind() == io::ErrorKind::InvalidData => {
                Self::Tls(error.to_string())
            }
            (_, Some(cause)) if Errno::from_io_error(cause) == Some(Errno::MFILE) => {
                Self::System(format!("cannot connect to {address}: {cause}; raise `ulimit -n`"))
            }
            (ErrorKind::Io, _) => Self::unreachable(address, error),
            (ErrorKind::InvalidClientConfig, _) => Self::Invalid(error.to_string()),
            _ => Self::Protocol(error.to_string()),
        }
    }

    fn from_reply(code: &str, message: &str, address: impl Display) -> Self {
        let is_unknown = |command| message.starts_with(&format!("unknown command '{command}"));
        let (code, message) = match code {
            "ERR" if LATER_COMMANDS.into_iter().any(is_unknown) => return Self::OldModule,
            "ERR" if is_unknown("SEM.") => return Self::NoModule,
            // The redis crate turns any refusal of a new connection's SELECT into an ERR.
            "ERR" if message.contains(" is busy running a ") => ("BUSY", message.into()),
            "NOAUTH" => (code, format!("{address} needs a password, and the URL has none for it")),
            "NOPERM" if message.to_lowercase().ends_with("the 'sem.listen' command") => {
                (code, format!("{message}, which an acquire needs: ACL SETUSER USER +sem.listen"))
            }
            _ => (code, message.into()),
        };
        Self::Server { code: code.into(), message }
    }
}

fn io_cause(error: &RedisError) -> Option<&io::Error> {
    error.source()?.downcast_ref::<Arc<dyn std::error::Error + Send + Sync>>()?.downcast_ref()
}

impl From<redis::ParsingError> for Error {
    fn from(error: redis::ParsingError) -> Self {
        Self::Protocol(error.to_string())
    }
}
