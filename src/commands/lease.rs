//! The commands on a lease that has been granted.

use redis_semaphore_core::{Command, LeaseRef};

use super::arguments::{Arguments, Failure, PERMITS, TOKEN, TTL, lease_length};
use super::{DO_NOT_CACHE, Handler, SINCE_FIRST, SINCE_SECOND};
use crate::server::{Argument, Context, KeyAccess, Spec};

pub const LENGTH_ARGUMENT: Argument = Argument::OneOf(
    c"length",
    &[Argument::IntegerOption(c"TTL", c"milliseconds"), Argument::Flag(c"PERSIST")],
);
const TOKEN_ARGUMENT: Argument = Argument::IntegerOption(c"TOKEN", c"token");

fn name_and_owner(args: &mut Arguments) -> Result<LeaseRef, Failure> {
    Ok(LeaseRef { name: args.name()?, owner: args.owner()?, token: None })
}

/// The option `TOKEN t`, if it follows.
fn with_token(mut lease: LeaseRef, args: &mut Arguments) -> Result<LeaseRef, Failure> {
    while args.option(&["TOKEN"])?.is_some() {
        lease.token = Some(args.number(&TOKEN)?);
    }
    Ok(lease)
}

pub struct Refresh;

impl Handler for Refresh {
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

    fn parse(_: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let mut lease = name_and_owner(&mut args)?;
        let (mut ttl_ms, mut persist) = (None, false);
        while let Some(option) = args.option(&["TTL", "PERSIST", "TOKEN"])? {
            match option {
                "TTL" => ttl_ms = Some(args.number(&TTL)?),
                "PERSIST" => persist = true,
                _ => lease.token = Some(args.number(&TOKEN)?),
            }
        }
        Ok(Command::Refresh { lease, ttl: lease_length(ttl_ms, persist)? })
    }
}

pub struct Release;

impl Handler for Release {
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

    fn parse(_: &Context, mut args: Arguments) -> Result<Command, Failure> {
        with_token(name_and_owner(&mut args)?, &mut args).map(Command::Release)
    }
}

pub struct Revoke;

impl Handler for Revoke {
    const SPEC: Spec = Spec {
        name: c"sem.revoke",
        summary: c"Asks a holder to leave. Its lease counts until it is released or ends.",
        complexity: c"O(log N) for N holders",
        since: SINCE_SECOND,
        ..Release::SPEC
    };

    fn parse(_: &Context, mut args: Arguments) -> Result<Command, Failure> {
        with_token(name_and_owner(&mut args)?, &mut args).map(Command::Revoke)
    }
}

pub struct Resize;

impl Handler for Resize {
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

    fn parse(_: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let (lease, permits) = (name_and_owner(&mut args)?, args.number(&PERMITS)?);
        Ok(Command::Resize { lease: with_token(lease, &mut args)?, permits })
    }
}

pub struct Check;

impl Handler for Check {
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

    fn parse(context: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let (lease, token) = (name_and_owner(&mut args)?, args.number(&TOKEN)?);
        if context.is_replica() {
            return Err(Failure::OnReplica);
        }
        Ok(Command::Check(LeaseRef { token: Some(token), ..lease }))
    }
}
