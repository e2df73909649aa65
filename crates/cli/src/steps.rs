//! `acquire` and `refresh`: a lease that outlives our process, for a pipeline of separate steps.

use std::ffi::OsStr;
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::time::Duration;

use redis_semaphore_client::{Client, Error, Loss, Permit, Semaphore};

use crate::arguments::Acquire;
use crate::failure::Failure;
use crate::show::json;
use crate::show::text::shown;
use crate::wait;

pub fn acquire(client: &Client, options: &Acquire) -> Result<ExitCode, Failure> {
    let Acquire { wait, ttl, owner, json } = options;
    if ttl.is_none() && wait.wanted.0.iter().any(|want| want.window.is_none()) {
        return Err(Error::Invalid(
            "a name without --window takes a lease, and needs --ttl".into(),
        )
        .into());
    }
    wait::run_and_clean_up(client, async {
        let permit = wait::acquire(client, wait, *ttl, owner.as_deref()).await?;
        // Nobody could release the lease without its owner id, so failing to print that is an
        // error, even at a closed pipe.
        announce(&permit, *json)
            .map_err(|error| io::Error::other(format!("cannot print the owner: {error}")))?;
        permit.release_after(ttl.unwrap_or_default()).await?;
        Ok(0)
    })
}

fn announce(permit: &Permit, as_json: bool) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if as_json {
        out.write_all(json::permit(permit).as_bytes())?;
    } else if out.is_terminal() {
        writeln!(out, "{}", shown(permit.owner()))?;
    } else {
        // The owner id is printed without escapes, because a script passes the same bytes back.
        out.write_all(&[permit.owner().as_ref(), &b"\n"[..]].concat())?;
    }
    out.flush()
}

pub fn refresh(
    semaphore: &Semaphore,
    owner: &OsStr,
    ttl: Option<Duration>,
) -> Result<ExitCode, Failure> {
    match semaphore.refresh(owner.as_bytes(), ttl).blocking()? {
        true => Ok(ExitCode::SUCCESS),
        false => Err(Error::Lost(Loss::Ended).into()),
    }
}
