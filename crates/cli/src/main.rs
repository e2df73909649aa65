//! `redis-sem`: runs a command under a semaphore, and shows or changes a semaphore's state.

mod arguments;
mod clear;
mod failure;
mod init;
mod manual;
mod monitor;
mod operate;
mod progress;
#[cfg(target_os = "linux")]
mod run;
mod runtime;
mod show;
mod steps;
mod streams;
mod wait;
mod wanted;
mod watch;

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use redis_semaphore_client::{Client, Options};

use crate::arguments::{Action, Arguments};
use crate::failure::Failure;
use crate::monitor::{doctor, exporter, ready, top};
use crate::streams::print;

const STEP_PATIENCE: Duration = Duration::from_secs(10);

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(message) => {
            drop(message.print());
            return if message.use_stderr() { failure::USAGE.into() } else { ExitCode::SUCCESS };
        }
    };
    perform(arguments).unwrap_or_else(Failure::report)
}

fn perform(Arguments { url, action }: Arguments) -> Result<ExitCode, Failure> {
    let url = url.or_else(|| env::var("REDIS_URL").ok());
    let url = url.unwrap_or_else(|| "redis://127.0.0.1:6379".into());
    if !matches!(action, Action::Run(_)) {
        init::end_at_signals()?;
    }
    let client = || Client::open(&url);
    // A pipeline's step may be the lease's only chance, so it outlasts a short fault.
    let patiently = |name: &OsStr| {
        let client = Client::open_with(&url, Options::default().first_contact(STEP_PATIENCE));
        client.map(|client| client.semaphore(name.as_bytes()))
    };
    let semaphore = |name: &OsStr| client().map(|client| client.semaphore(name.as_bytes()));
    let output = match action {
        #[cfg(target_os = "linux")]
        Action::Run(options) => return run::run(&url, &options),
        #[cfg(not(target_os = "linux"))]
        Action::Run(_) => return Err(std::io::Error::other("`run` needs Linux").into()),
        Action::Acquire(options) => return steps::acquire(&wait::open(&url)?, &options),
        Action::Refresh { name, owner, ttl } => {
            return steps::refresh(&patiently(&name)?, &owner, ttl);
        }
        Action::Status(options) => operate::status(&semaphore(&options.name)?, &options)?,
        Action::List(options) => operate::list(&client()?, &options)?,
        Action::Limit { name, change, group, json } => {
            operate::limit(&semaphore(&name)?, group.as_deref().map(OsStr::as_bytes), change, json)?
        }
        Action::Pause { name, length, group, json } => {
            operate::pause(&semaphore(&name)?, group.as_deref().map(OsStr::as_bytes), length, json)?
        }
        Action::Release { name, owner, json } => {
            return operate::release(&patiently(&name)?, owner.as_bytes(), json);
        }
        Action::Revoke { name, owner, json } => {
            return operate::revoke(&semaphore(&name)?, owner.as_bytes(), json);
        }
        Action::Reset { name, json } => operate::reset(&semaphore(&name)?, json)?,
        Action::Evict { name, owner, timeout } => {
            return clear::evict(&semaphore(&name)?, owner.as_bytes(), timeout);
        }
        Action::Drain { name, timeout } => return clear::drain(semaphore(&name)?, timeout),
        Action::Endgrace { node } => return operate::end_grace(&client()?, node.as_deref()),
        Action::Top(options) => top::top(&client()?, &options)?,
        Action::Exporter(options) => exporter::serve(&url, &options)?,
        Action::Doctor(options) => return doctor::doctor(&client()?, &options),
        Action::Ready(options) => ready::ready(&url, &options)?,
        Action::Completions { shell } => manual::completions(shell),
        Action::Man { folder } => manual::write_pages(&folder).map(|()| String::new())?,
    };
    print(&output)?;
    Ok(ExitCode::SUCCESS)
}
