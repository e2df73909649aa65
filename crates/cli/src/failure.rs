//! Our own ways to fail, and their exit statuses, which follow sysexits.h and the shell.

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use redis_semaphore_client::Error;

use crate::streams::say;

pub const USAGE: u8 = 64;
const UNREACHABLE: u8 = 69;
const OTHER: u8 = 70;
pub const TRY_LATER: u8 = 75;
const LOST: u8 = 76;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Client(#[from] Error),
    #[error("not acquired: {0}")]
    NotAcquired(String),
    #[error("not acquired: {name} is busy: {why}")]
    Busy { name: String, why: String, status: u8, is_quiet: bool },
    #[error("{0}")]
    Unfinished(String),
    #[error("cannot run {program}: {cause}")]
    CannotRun { program: String, cause: io::Error },
    #[error(transparent)]
    System(#[from] io::Error),
}

impl Failure {
    pub fn report(self) -> ExitCode {
        let status = match &self {
            // As in `redis-sem list | head -1`.
            Self::System(error) if error.kind() == ErrorKind::BrokenPipe => {
                return ExitCode::SUCCESS;
            }
            Self::Client(Error::Invalid(_)) => USAGE,
            Self::Client(Error::Lost(_)) => LOST,
            Self::Client(Error::System(_)) => OTHER,
            Self::Client(Error::Tls(_)) => UNREACHABLE,
            Self::Client(error) if error.is_transient() => UNREACHABLE,
            Self::Busy { status, is_quiet: true, .. } => return (*status).into(),
            Self::Busy { status, .. } => *status,
            Self::NotAcquired(_) | Self::Unfinished(_) => TRY_LATER,
            Self::CannotRun { cause, .. } if cause.kind() == ErrorKind::NotFound => NOT_FOUND,
            Self::CannotRun { .. } => CANNOT_RUN,
            Self::Client(_) | Self::System(_) => OTHER,
        };
        say(self);
        status.into()
    }
}
