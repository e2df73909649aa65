//! The commands on a lease that has been granted.

use std::fmt::Display;

use redis_semaphore_core::{Error, Token};

use super::arguments::{Arguments, lease_length};
use super::call::{Call, write_and_reply};
use super::error::Failure;
use super::number::{PERMITS, TOKEN, TTL};
use super::{DO_NOT_CACHE, SINCE_FIRST, SINCE_SECOND};
use crate::reply::shown_expiry;
use crate::server::{Argument, Command, Context, KeyAccess, Reply, Spec, Str};
use crate::text::Shown;

pub const LENGTH_ARGUMENT: Argument = Argument::OneOf(
    c"length",
    &[Argument::IntegerOption(c"TTL", c"milliseconds"), Argument::Flag(c"PERSIST")],
);
const TOKEN_ARGUMENT: Argument = Argument::IntegerOption(c"TOKEN", c"token");

pub struct Refresh;

impl Command for Refresh {
    const SPEC: Spec = Spec {
        name: c"sem.refresh",
        summary: c"Restarts a live lease. Returns its new expiry, or nil if it is lost.",
        complexity: c"O(log N) for N holders",
        since: SINCE_FIRST,
        flags: "write fast",
        acl_categories: c"write fast",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name, Argument::Text(c"owner"), LENGTH_ARGUMENT, TOKEN_ARGUMENT],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let (name, owner) = (args.name()?, args.owner()?);
        let (mut ttl_ms, mut persist, mut token) = (None, false, None);
        while let Some(option) = args.option(&["TTL", "PERSIST", "TOKEN"])? {
            match option {
                "TTL" => ttl_ms = Some(args.number(&TTL)?),
                "PERSIST" => persist = true,
                _ => token = Some(args.number(&TOKEN)?),
            }
        }
        let ttl = lease_length(ttl_ms, persist)?;
        Call::run(context, name, KeyAccess::Write, |call| {
            let is_in_doubt = call.engine.is_in_doubt(call.now);
            let caller =
                call.caller(!is_in_doubt || call.engine.authority.doubt_is_young(call.now));
            let response = call.write(Some(owner), |scheduler, site| {
                scheduler.refresh(site, owner.bytes(), (ttl, token), &caller, is_in_doubt)
            })?;
            call.respond(response, |expiry| expiry.map(shown_expiry));
            Ok(())
        })
    }
}

/// `name owner [TOKEN t]`
fn parse_lease(args: &[Str]) -> Result<(&Str, &Str, Option<Token>), Failure> {
    let mut args = Arguments::new(args);
    Ok((args.name()?, args.owner()?, parse_token(args)?))
}

fn parse_token(mut args: Arguments) -> Result<Option<Token>, Failure> {
    let mut token = None;
    while args.option(&["TOKEN"])?.is_some() {
        token = Some(args.number(&TOKEN)?);
    }
    Ok(token)
}

pub struct Release;

impl Command for Release {
    const SPEC: Spec = Spec {
        name: c"sem.release",
        summary: c"Ends a lease, or cancels its owner's wait, and hands the permits on.",
        complexity: c"O(log N) for N holders and waiters, and as much for each waiter that gets in",
        since: SINCE_FIRST,
        flags: "write fast",
        acl_categories: c"write fast",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name, Argument::Text(c"owner"), TOKEN_ARGUMENT],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let (name, owner, token) = parse_lease(args)?;
        Call::run(context, name, KeyAccess::Write, |call| {
            let caller = call.caller(call.engine.authority.has_replicas());
            let response = call.write(Some(owner), |scheduler, site| {
                scheduler.release(site, owner.bytes(), token, &caller)
            })?;
            call.respond(response, |ended| ended);
            Ok(())
        })
    }
}

pub struct Revoke;

impl Command for Revoke {
    const SPEC: Spec = Spec {
        name: c"sem.revoke",
        summary: c"Asks a holder to leave. Its lease counts until it is released or ends.",
        complexity: c"O(log N) for N holders",
        since: SINCE_SECOND,
        ..Release::SPEC
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let (name, owner, token) = parse_lease(args)?;
        write_and_reply(
            context,
            name,
            |semaphore| Ok(semaphore.revoke(owner.bytes(), token)),
            |was_live| {
                was_live.then(|| format!("revoked the lease of '{}'", Shown::new(owner.bytes())))
            },
        )
    }
}

pub struct Resize;

impl Command for Resize {
    const SPEC: Spec = Spec {
        name: c"sem.resize",
        summary: c"Changes a live lease's permits. Returns those now held, or nil if it is lost.",
        since: SINCE_SECOND,
        arguments: &[
            Argument::Name,
            Argument::Text(c"owner"),
            Argument::Integer(c"permits"),
            TOKEN_ARGUMENT,
        ],
        ..Release::SPEC
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let (name, owner, wanted) =
            (args.name()?, args.owner()?, (args.number(&PERMITS)?, parse_token(args)?));
        Call::run(context, name, KeyAccess::Write, |call| {
            let caller = call.caller(true);
            let response = call.write(Some(owner), |scheduler, site| {
                scheduler.resize(site, owner.bytes(), wanted, &caller)
            })?;
            call.respond(response, |held| held);
            Ok(())
        })
    }
}

pub struct Check;

impl Command for Check {
    const SPEC: Spec = Spec {
        name: c"sem.check",
        summary: c"Tells whether the lease with this owner and token is live.",
        complexity: c"O(1)",
        since: SINCE_FIRST,
        flags: "readonly fast",
        acl_categories: c"read fast",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Read),
        arguments: &[Argument::Name, Argument::Text(c"owner"), Argument::Integer(c"token")],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let (name, owner, token) = (args.name()?, args.owner()?, args.number(&TOKEN)?);
        if context.is_replica() {
            return Err(Failure::OnReplica);
        }
        Call::run(context, name, KeyAccess::Read, |call| {
            if call.engine.is_in_doubt(call.now) {
                return Err(Error::RoleInDoubt.into());
            }
            call.read(Some(owner), |view| Ok(view.lease(owner.bytes(), Some(token))))?
                .is_some()
                .send(context);
            Ok(())
        })
    }
}
