//! The commands on a lease that has been granted.

use std::fmt::Display;

use redis_semaphore_core::{FOREVER, UnixMs};

use super::arguments::{Arguments, TOKEN, TTL, lease_length};
use super::{Call, DO_NOT_CACHE, Failure};
use crate::server::{Argument, Command, Context, KeyAccess, Reply, Spec, Str};
use crate::settings;

pub const LENGTH_ARGUMENT: Argument = Argument::OneOf(
    c"length",
    &[Argument::IntegerOption(c"TTL", c"milliseconds"), Argument::Flag(c"PERSIST")],
);
const TOKEN_ARGUMENT: Argument = Argument::IntegerOption(c"TOKEN", c"token");

/// An expiry as replies give it.
pub fn shown_expiry(expires_at: UnixMs) -> i64 {
    if expires_at >= FOREVER { -1 } else { expires_at }
}

pub struct Refresh;

impl Command for Refresh {
    const SPEC: Spec = Spec {
        name: c"sem.refresh",
        summary: c"Restarts a live lease. Returns its new expiry, or nil if it is lost.",
        complexity: c"O(log N) for N holders",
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
            call.must_be_sure_of_role()?;
            let default = settings::default_ttl();
            let expiry = if lost_its_weight(call, owner)? {
                None
            } else {
                call.write(Some(owner), |semaphore| {
                    Ok(semaphore.refresh(owner.bytes(), ttl, token, default))
                })?
            };
            match expiry {
                Some(expires_at) => {
                    call.state.bindings.refreshed(&call.name, owner.bytes(), expires_at)
                }
                None => call.state.metrics.refresh_lost += 1,
            }
            expiry.map(shown_expiry).send(context);
            Ok(())
        })
    }
}

/// Such a lease would count as one permit from now on, so it must lapse within the grace period.
fn lost_its_weight(call: &Call, owner: &Str) -> Result<bool, Failure> {
    if !call.state.failover.may_have_lost_weights(&call.name) {
        return Ok(false);
    }
    let lease = call.read(Some(owner), |view| Ok(view.lease(owner.bytes(), None)))?;
    Ok(lease.is_some_and(|lease| lease.record.token.is_none()))
}

pub struct Release;

impl Command for Release {
    const SPEC: Spec = Spec {
        name: c"sem.release",
        summary: c"Ends a lease, or cancels its owner's wait, and hands the permits on.",
        complexity: c"O(log N) for N holders and waiters, and as much for each waiter that gets in",
        flags: "write fast",
        acl_categories: c"write fast",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name, Argument::Text(c"owner"), TOKEN_ARGUMENT],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let (name, owner) = (args.name()?, args.owner()?);
        let mut token = None;
        while args.option(&["TOKEN"])?.is_some() {
            token = Some(args.number(&TOKEN)?);
        }
        Call::run(context, name, KeyAccess::Write, |call| {
            let ended =
                call.write(Some(owner), |semaphore| Ok(semaphore.release(owner.bytes(), token)))?;
            if ended {
                call.state.bindings.unbind(&call.name, owner.bytes());
            }
            ended.send(context);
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
            call.must_be_sure_of_role()?;
            call.read(Some(owner), |view| Ok(view.lease(owner.bytes(), Some(token))))?
                .is_some()
                .send(context);
            Ok(())
        })
    }
}
