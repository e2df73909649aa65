//! `redis-sem`: runs a command under a semaphore, and shows or changes a semaphore's state.

mod arguments;
mod failure;
mod operate;
#[cfg(target_os = "linux")]
mod run;
mod show;
mod streams;
mod wanted;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use redis_semaphore_client::Client;

use crate::arguments::{Action, Arguments};
use crate::failure::Failure;
use crate::streams::print;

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
    let client = || Client::open(&url);
    let semaphore = |name: &OsStr| client().map(|client| client.semaphore(name.as_bytes()));
    let output = match action {
        #[cfg(target_os = "linux")]
        Action::Run(options) => return run::run(&url, &options),
        #[cfg(not(target_os = "linux"))]
        Action::Run(_) => return Err(std::io::Error::other("`run` needs Linux").into()),
        Action::Status(options) => return operate::status(&semaphore(&options.name)?, &options),
        Action::List(options) => operate::list(&client()?, &options)?,
        Action::Limit { name, change, group, json } => {
            operate::limit(&semaphore(&name)?, group.as_deref().map(OsStr::as_bytes), change, json)?
        }
        Action::Release { name, owner, json } => {
            return operate::release(&semaphore(&name)?, owner.as_bytes(), json);
        }
        Action::Revoke { name, owner, json } => {
            return operate::revoke(&semaphore(&name)?, owner.as_bytes(), json);
        }
        Action::Reset { name, json } => operate::reset(&semaphore(&name)?, json)?,
        Action::Completions { shell } => completions(shell),
    };
    print(&output)?;
    Ok(ExitCode::SUCCESS)
}

fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "redis-sem", &mut script);
    // For bash, clap_complete 4.6 spells our hyphen in two ways, and then completes no option.
    String::from_utf8_lossy(&script).replace("redis__subcmd__sem", "redis__sem")
}
