//! Why a call fails, and why a lease is lost.

use std::error::Error as _;
use std::io;
use std::time::Duration;

use redis::{ErrorKind, RedisError};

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
    /// Someone ended this wait with `SEM.RELEASE` or `CLIENT UNBLOCK`.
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
            Self::Unreachable { .. } | Self::Grace { .. } | Self::Lost(Loss::Deadline) => true,
            Self::Server { code, message } => match code.as_str() {
                "LOADING" | "BUSY" | "TRYAGAIN" | "OOM" | "MISCONF" | "NOREPLICAS" | "SEMGRACE" => {
                    true
                }
                "MOVED" | "ASK" | "CLUSTERDOWN" | "MASTERDOWN" | "READONLY" => true,
                // A demotion, and not a reset or an operator's CLIENT UNBLOCK.
                "UNBLOCKED" => message.contains("replica"),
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

    pub(crate) fn from_redis(error: RedisError, address: &impl ToString) -> Self {
        let message = error.detail().unwrap_or_default().to_owned();
        match (error.code(), error.kind()) {
            (Some("ERR"), _) if message.starts_with("unknown command 'SEM.") => Self::NoModule,
            // The redis crate turns any refusal of a new connection's SELECT into an ERR.
            (Some("ERR"), _) if message.contains(" is busy running a ") => {
                Self::Server { code: "BUSY".into(), message }
            }
            (Some(code @ "NOAUTH"), _) => Self::Server {
                code: code.into(),
                message: format!(
                    "{} needs a password, and the URL has none for it",
                    address.to_string()
                ),
            },
            (Some(code), _) => Self::Server { code: code.into(), message },
            (_, ErrorKind::Io) if is_tls_failure(&error) => Self::Tls(error.to_string()),
            (_, ErrorKind::Io) => {
                Self::Unreachable { address: address.to_string(), reason: error.to_string() }
            }
            (_, ErrorKind::InvalidClientConfig) => Self::Invalid(error.to_string()),
            _ => Self::Protocol(error.to_string()),
        }
    }
}

/// rustls reports through `io::Error`, as invalid data.
fn is_tls_failure(error: &RedisError) -> bool {
    let source = error.source().and_then(|source| {
        source.downcast_ref::<std::sync::Arc<dyn std::error::Error + Send + Sync>>()
    });
    let io = source.and_then(|source| source.downcast_ref::<io::Error>());
    io.is_some_and(|io| io.kind() == io::ErrorKind::InvalidData)
}

impl From<redis::ParsingError> for Error {
    fn from(error: redis::ParsingError) -> Self {
        Self::Protocol(error.to_string())
    }
}
