//! The subcommands for an operator.

use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::time::Duration;

use redis_semaphore_client::{Client, Error, Semaphore, Server};
use serde_json::json;

use crate::arguments::{LimitChange, List, PauseLength, Status};
use crate::failure::Failure;
use crate::show::text::{harmless, shown};
use crate::show::time::rounded_up;
use crate::show::{json, prometheus, table};
use crate::streams::{print, say};
use crate::watch::watch;

pub fn status(semaphore: &Semaphore, options: &Status) -> Result<String, Failure> {
    let look = || look_at(semaphore, options);
    if options.watch { watch(options.json, look) } else { Ok(look()?) }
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
        (LimitChange::Set(0), None) => shut(semaphore).map(|_| Some(0)),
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
    let name = name_and_group(semaphore, group);
    Ok(match limit {
        _ if as_json => json::line(&json!({ "limit": limit })),
        Some(0) => format!("{name}: limit 0, so callers wait\n"),
        Some(limit) => format!("{name}: limit {limit}\n"),
        None => format!("{name}: no set limit\n"),
    })
}

fn name_and_group(semaphore: &Semaphore, group: Option<&[u8]>) -> String {
    shown(semaphore.name()) + &group.map(|id| format!(", group {}", shown(id))).unwrap_or_default()
}

pub fn pause(
    semaphore: &Semaphore,
    group: Option<&[u8]>,
    PauseLength(length): PauseLength,
    as_json: bool,
) -> Result<String, Failure> {
    let left = match (length, group.map(|id| semaphore.group(id))) {
        (Some(length), None) => semaphore.pause(length).blocking(),
        (Some(length), Some(group)) => group.pause(length).blocking(),
        (None, None) => semaphore.resume().blocking().map(|()| Duration::ZERO),
        (None, Some(group)) => group.resume().blocking().map(|()| Duration::ZERO),
    }?;
    let name = name_and_group(semaphore, group);
    Ok(match left {
        _ if as_json => json::line(&json!({ "paused": left.as_millis() })),
        Duration::ZERO => format!("{name}: not paused\n"),
        _ => format!("{name}: paused for {}\n", rounded_up(left)),
    })
}

/// Sets the limit to 0, and returns the status from before, if the user may read it.
pub fn shut(semaphore: &Semaphore) -> Result<Option<redis_semaphore_client::Status>, Error> {
    let before = match semaphore.status().blocking() {
        Err(error) if error.code() == Some("NOPERM") => None,
        status => Some(status?),
    };
    // An idle semaphore has no keys, so it can't be told from a mistyped name. It must still be
    // possible to pause it.
    semaphore.set_limit(0).blocking()?;
    let is_unknown = before.as_ref().is_some_and(|status| {
        status.limit.or(status.token).is_none() && status.holders + status.waiters.unwrap_or(0) == 0
    });
    if is_unknown {
        say(format!(
            "{} did not exist: it is idle or misspelt. It is paused now; `limit NAME none` undoes that",
            shown(semaphore.name())
        ));
    }
    Ok(before)
}

pub fn end_grace(client: &Client, node: Option<&str>) -> Result<ExitCode, Failure> {
    let mut primaries = client.primaries().blocking()?;
    if let Some(node) = node {
        let known = Vec::from_iter(primaries.iter().map(Server::address)).join(", ");
        // An IPv6 address may be typed with its brackets or without.
        let bare = |address: &str| address.replace(['[', ']'], "");
        primaries.retain(|primary| bare(&primary.address()) == bare(node));
        if primaries.is_empty() {
            return Err(
                Error::Invalid(format!("{node} is not one of the primaries: {known}")).into()
            );
        }
    }
    // A primary that is down, or a closed stdout, must not keep the other primaries in their grace
    // periods.
    let outcomes = Vec::from_iter(primaries.iter().map(|primary| primary.end_grace().blocking()));
    let mut status = ExitCode::SUCCESS;
    for (primary, outcome) in primaries.iter().zip(outcomes) {
        let node = harmless(&primary.address());
        match outcome {
            Ok(true) => print(&format!("{node}: ended the grace period\n"))?,
            Ok(false) => print(&format!("{node}: no grace period\n"))?,
            Err(error) => status = Failure::from(error).report(),
        }
    }
    Ok(status)
}

pub fn release(semaphore: &Semaphore, owner: &[u8], as_json: bool) -> Result<ExitCode, Failure> {
    // The reply to a release doesn't tell a cancelled wait from an unknown owner.
    let cancelled = semaphore.standing(owner).blocking()?.position.is_some();
    let released = semaphore.force_release(owner).blocking()?;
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
