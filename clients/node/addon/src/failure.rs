//! Errors as plain data, from which `errors.ts` makes its classes.

use napi_derive::napi;
use redis_semaphore_client::{Error, Loss, Refusal};

#[napi(object, object_from_js = false)]
pub struct Failure {
    /// Names the class.
    pub kind: &'static str,
    pub code: String,
    pub message: String,
    pub transient: bool,
    /// Why a lease is lost, or what began a grace period.
    pub reason: Option<String>,
    /// The milliseconds left of a grace period.
    pub left: Option<f64>,
}

impl Failure {
    fn new(kind: &'static str, code: &str, cause: &impl ToString, transient: bool) -> Self {
        let (code, message) = (code.into(), cause.to_string());
        Self { kind, code, message, transient, reason: None, left: None }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (kind, code) = match &error {
            Error::Invalid(_) => ("config", "INVALID"),
            Error::Tls(_) => ("config", "TLS"),
            Error::NoModule => ("config", "NO_MODULE"),
            Error::OldModule => ("config", "OLD_MODULE"),
            Error::NotExclusive(_) => ("config", "NOT_EXCLUSIVE"),
            Error::Unreachable { .. } => ("connection", "UNREACHABLE"),
            Error::System(_) => ("connection", "SYSTEM"),
            Error::Cancelled => ("cancelled", "CANCELLED"),
            Error::Lost(_) => ("lost", "LOST"),
            _ => ("server", error.code().unwrap_or("PROTOCOL")),
        };
        let reason = match &error {
            Error::Lost(Loss::Revoked) => Some("revoked"),
            Error::Lost(Loss::Deadline) => Some("deadline"),
            Error::Lost(Loss::Failed(_)) => Some("failed"),
            Error::Lost(Loss::Disconnected) => Some("disconnected"),
            Error::Lost(_) => Some("ended"),
            _ => None,
        };
        let failure = Self::new(kind, code, &error, error.is_transient());
        Self { reason: reason.map(Into::into), ..failure }
    }
}

impl From<Loss> for Failure {
    fn from(loss: Loss) -> Self {
        Error::Lost(loss).into()
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match &refusal {
            Refusal::Grace { left, reason, .. } => Self {
                reason: reason.clone(),
                left: Some(left.as_millis() as f64),
                ..Self::new("grace", "SEMGRACE", &refusal, true)
            },
            _ => Self::new("busy", "SEMBUSY", &refusal, true),
        }
    }
}
