//! The subcommands for an operator.

use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use redis_semaphore_client::{Client, Error, Semaphore};
use serde_json::json;

use crate::arguments::{LimitChange, List, Status};
use crate::failure::Failure;
use crate::show::text::shown;
use crate::show::{json, prometheus, table};
use crate::streams::{print, say};

const WATCH_PERIOD: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

pub fn status(semaphore: &Semaphore, options: &Status) -> Result<ExitCode, Failure> {
    let look = || look_at(semaphore, options);
    let redraws = options.watch && !options.json && io::stdout().is_terminal();
    let (first, later) = match (redraws, options.json) {
        (true, _) => (CLEAR_SCREEN, CLEAR_SCREEN),
        (_, true) => ("", ""),
        _ => ("", "\n"),
    };
    print(&format!("{first}{}", look()?))?;
    if !options.watch {
        return Ok(ExitCode::SUCCESS);
    }
    loop {
        thread::sleep(WATCH_PERIOD);
        match look() {
            Ok(view) => print(&format!("{later}{view}"))?,
            // An outage is just when someone wants to go on watching.
            Err(error) if error.is_transient() => say(error),
            Err(error) => return Err(error.into()),
        }
    }
}

fn look_at(semaphore: &Semaphore, options: &Status) -> Result<String, Error> {
    let name = semaphore.name();
    Ok(if let Some(id) = &options.group {
        let render = if options.json { json::group } else { table::group };
        render(name, id.as_bytes(), &semaphore.group(id.as_bytes()).status().blocking()?)
    } else {
        let render = if options.json { json::details } else { table::details };
        render(name, &semaphore.details(options.count).blocking()?)
    })
}

pub fn list(client: &Client, options: &List) -> Result<String, Failure> {
    let semaphores = client.list(options.pattern.as_bytes()).blocking()?;
    Ok(match options {
        List { json: true, .. } => json::list(&semaphores),
        List { prometheus: true, .. } => prometheus::list(&semaphores),
        _ => table::list(&semaphores),
    })
}

pub fn limit(
    semaphore: &Semaphore,
    group: Option<&[u8]>,
    change: LimitChange,
    as_json: bool,
) -> Result<String, Failure> {
    let limit = match (change, group.map(|id| semaphore.group(id))) {
        (LimitChange::Set(limit), None) => {
            semaphore.set_limit(limit).blocking().map(|()| Some(limit))
        }
        (LimitChange::Set(limit), Some(group)) => {
            group.set_limit(limit).blocking().map(|()| Some(limit))
        }
        (LimitChange::Add(delta), None) => semaphore.add_to_limit(delta).blocking().map(Some),
        (LimitChange::Add(_), Some(_)) => {
            Err(Error::Invalid("a group's limit takes a number or \"none\", not +N or -N".into()))
        }
        (LimitChange::Unset, None) => semaphore.unset_limit().blocking().map(|_| None),
        (LimitChange::Unset, Some(group)) => group.unset_limit().blocking().map(|_| None),
    }?;
    let name = shown(semaphore.name())
        + &group.map(|id| format!(", group {}", shown(id))).unwrap_or_default();
    Ok(match limit {
        _ if as_json => json::line(&json!({ "limit": limit })),
        Some(0) => format!("{name}: limit 0, so callers wait\n"),
        Some(limit) => format!("{name}: limit {limit}\n"),
        None => format!("{name}: no set limit\n"),
    })
}

pub fn release(semaphore: &Semaphore, owner: &[u8], as_json: bool) -> Result<ExitCode, Failure> {
    // The reply to a release doesn't tell a cancelled wait from an unknown owner.
    let cancelled = semaphore.standing(owner).blocking()?.position.is_some();
    let released = semaphore.evict(owner).blocking()?;
    let (name, owner) = (shown(semaphore.name()), shown(owner));
    if as_json {
        print(&json::line(&json!({ "released": released, "cancelled": cancelled })))?;
    } else if released {
        print(&format!("{name}: released {owner}\n"))?;
    } else if cancelled {
        print(&format!("{name}: cancelled the wait of {owner}\n"))?;
    } else {
        say(format!("{owner} neither holds nor waits for {name}"));
    }
    Ok(if released || cancelled { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub fn revoke(semaphore: &Semaphore, owner: &[u8], as_json: bool) -> Result<ExitCode, Failure> {
    let revoked = semaphore.revoke(owner).blocking()?;
    let (name, owner) = (shown(semaphore.name()), shown(owner));
    if as_json {
        print(&json::line(&json!({ "revoked": revoked })))?;
    } else if revoked {
        print(&format!("{name}: asked {owner} to leave\n"))?;
    } else {
        say(format!("{owner} doesn't hold {name}"));
    }
    Ok(if revoked { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub fn reset(semaphore: &Semaphore, as_json: bool) -> Result<String, Failure> {
    let ended = semaphore.reset().blocking()?;
    Ok(if as_json {
        json::line(&json!({ "ended": ended }))
    } else {
        let leases = if ended == 1 { "lease" } else { "leases" };
        format!("{}: ended {ended} {leases}\n", shown(semaphore.name()))
    })
}
