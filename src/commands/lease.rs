//! The commands on a lease that has been granted.

use redis_semaphore_core::{Change, Command, LeaseRef, Tagged, Update};

use super::arguments::{Arguments, Failure, PERMITS, TAG, TOKEN, TTL, lease_length};
use super::{DO_NOT_CACHE, Handler, SINCE_FIRST, SINCE_SECOND};
use crate::server::{Argument, Context, KeyAccess, Spec};

const LENGTH_ARGUMENT: Argument = Argument::OneOf(
    c"length",
    &[Argument::IntegerOption(c"TTL", c"milliseconds"), Argument::Flag(c"PERSIST")],
);
const TOKEN_ARGUMENT: Argument = Argument::IntegerOption(c"TOKEN", c"token");
const INBOX_ARGUMENT: Argument = Argument::Group(
    c"answer",
    &[Argument::TextOption(c"INBOX", c"inbox"), Argument::IntegerOption(c"TAG", c"tag")],
);

/// The last two are for `SEM.REFRESH` alone.
const OPTIONS: &[&str] = &["TOKEN", "INBOX", "TAG", "TTL", "PERSIST"];

fn name_and_owner(args: &mut Arguments) -> Result<LeaseRef, Failure> {
    Ok(LeaseRef { name: args.name()?, owner: args.owner()?, token: None })
}

/// Reads the options of a refresh, a resize or a release. A refresh's length is among them.
fn update(mut lease: LeaseRef, change: Change, mut args: Arguments) -> Result<Command, Failure> {
    let is_refresh = matches!(change, Change::Refresh(_));
    let (mut inbox, mut tag, mut ttl_ms, mut persist) = (None, None, None, false);
    while let Some(option) = args.option(if is_refresh { OPTIONS } else { &OPTIONS[..3] })? {
        match option {
            "TOKEN" => lease.token = Some(args.number(&TOKEN)?),
            "INBOX" => inbox = Some(args.inbox()?),
            "TAG" => tag = Some(args.number(&TAG)?),
            "TTL" => ttl_ms = Some(args.number(&TTL)?),
            _ => persist = true,
        }
    }
    if tag.is_some() && inbox.is_none() {
        return Err(Failure::Conflict("TAG needs INBOX"));
    }
    let change = if is_refresh { Change::Refresh(lease_length(ttl_ms, persist)?) } else { change };
    let inbox = inbox.map(|inbox| Tagged { inbox: inbox.into(), tag: tag.unwrap_or(0) });
    Ok(Command::Update(Update { lease, change, inbox }))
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
        arguments: &[
            Argument::Name,
            Argument::Text(c"owner"),
            LENGTH_ARGUMENT,
            TOKEN_ARGUMENT,
            INBOX_ARGUMENT,
        ],
    };

    fn parse(_: &Context, mut args: Arguments) -> Result<Command, Failure> {
        update(name_and_owner(&mut args)?, Change::Refresh(None), args)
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
        arguments: &[Argument::Name, Argument::Text(c"owner"), TOKEN_ARGUMENT, INBOX_ARGUMENT],
    };

    fn parse(_: &Context, mut args: Arguments) -> Result<Command, Failure> {
        update(name_and_owner(&mut args)?, Change::Release, args)
    }
}

pub struct Revoke;

impl Handler for Revoke {
    const SPEC: Spec = Spec {
        name: c"sem.revoke",
        summary: c"Asks a holder to leave. Its lease counts until it is released or ends.",
        complexity: c"O(log N) for N holders",
        since: SINCE_SECOND,
        arguments: &[Argument::Name, Argument::Text(c"owner"), TOKEN_ARGUMENT],
        ..Release::SPEC
    };

    fn parse(_: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let mut lease = name_and_owner(&mut args)?;
        while args.option(&["TOKEN"])?.is_some() {
            lease.token = Some(args.number(&TOKEN)?);
        }
        Ok(Command::Revoke(lease))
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
            INBOX_ARGUMENT,
        ],
        ..Release::SPEC
    };

    fn parse(_: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let (lease, permits) = (name_and_owner(&mut args)?, args.number(&PERMITS)?);
        update(lease, Change::Resize(permits), args)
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
