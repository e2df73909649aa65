//! An error or a refusal as plain data, from which each language makes its classes.

use std::time::Duration;

use redis_semaphore_client::{Busy, Error, Loss, Reason, Refusal};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Failure {
    /// `config`, `connection`, `server`, `cancelled`, `lost`, `busy` or `grace`.
    kind: &'static str,
    /// The server's code, such as `NOPERM`, or the client's, such as `UNREACHABLE`.
    code: String,
    message: String,
    transient: bool,
    #[serde(flatten)]
    detail: Option<Detail>,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
enum Detail {
    Busy(Busy),
    Grace {
        left: Duration,
        #[serde(skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    Loss {
        reason: &'static str,
    },
}

impl Failure {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it has only text and numbers")
    }
}

impl From<Error> for Box<Failure> {
    fn from(error: Error) -> Self {
        let (kind, code, detail) = match &error {
            Error::Invalid(_) => ("config", "INVALID", None),
            Error::Tls(_) => ("config", "TLS", None),
            Error::NoModule => ("config", "NO_MODULE", None),
            Error::OldModule => ("config", "OLD_MODULE", None),
            Error::NotExclusive(_) => ("config", "NOT_EXCLUSIVE", None),
            Error::Unreachable { .. } => ("connection", "UNREACHABLE", None),
            Error::System(_) => ("connection", "SYSTEM", None),
            Error::Cancelled => ("cancelled", "CANCELLED", None),
            Error::Lost(loss) => ("lost", "LOST", Some(Detail::Loss { reason: word_for(loss) })),
            Error::StillHeld => ("busy", "STILL_HELD", None),
            Error::Grace { left } => {
                ("grace", "SEMGRACE", Some(Detail::Grace { left: *left, reason: None }))
            }
            _ => ("server", error.code().unwrap_or("PROTOCOL"), None),
        };
        Self::new(Failure {
            kind,
            code: code.into(),
            message: error.to_string(),
            transient: error.is_transient(),
            detail,
        })
    }
}

impl From<Refusal> for Box<Failure> {
    fn from(refusal: Refusal) -> Self {
        let message = refusal.to_string();
        let (kind, code, detail) = match refusal {
            Refusal::Busy(busy) if busy.reason == Reason::Cancelled => {
                return Error::Cancelled.into();
            }
            Refusal::Busy(busy) => ("busy", "SEMBUSY", Some(Detail::Busy(busy))),
            Refusal::Grace { left, reason, .. } => {
                ("grace", "SEMGRACE", Some(Detail::Grace { left, reason }))
            }
            _ => ("busy", "SEMBUSY", None),
        };
        Self::new(Failure { kind, code: code.into(), message, transient: true, detail })
    }
}

fn word_for(loss: &Loss) -> &'static str {
    match loss {
        Loss::Revoked => "revoked",
        Loss::Deadline => "deadline",
        Loss::Failed(_) => "failed",
        Loss::Disconnected => "disconnected",
        _ => "ended",
    }
}
