//! Why an acquire came back without a permit.

use std::time::Duration;

use crate::error::Error;
use crate::status::Status;

/// Why a server that works well granted nothing in time.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// Others held the permits or were ahead in line, or someone ended the wait on the server.
    #[error("the semaphore is busy")]
    Busy,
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

impl Refusal {
    /// Reads `SEMGRACE 1200 ms left of the grace period after a promotion to primary`.
    pub(crate) fn from_error(error: &Error) -> Option<Self> {
        let Error::Server { code, message } = error else { return None };
        (code == "SEMGRACE").then(|| {
            let ms = message.split(' ').find_map(|word| word.parse().ok());
            Self::Grace {
                left: Duration::from_millis(ms.unwrap_or_default()),
                reason: message.split_once(" after ").map(|(_, reason)| reason.into()),
            }
        })
    }

    pub(crate) fn from_status(status: Status) -> Self {
        match status.grace {
            Duration::ZERO => Self::Busy,
            left => Self::Grace { left, reason: status.grace_reason },
        }
    }
}
