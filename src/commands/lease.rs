//! The commands on a lease that has been granted.

use redis_semaphore_core::Command;
use redis_semaphore_core::protocol::Verb;

use super::{DO_NOT_CACHE, Failure, Handler, SINCE_FIRST, SINCE_SECOND};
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

pub struct Refresh;

impl Handler for Refresh {
    const VERB: Verb = Verb::Refresh;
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
}

pub struct Release;

impl Handler for Release {
    const VERB: Verb = Verb::Release;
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
}

pub struct Revoke;

impl Handler for Revoke {
    const VERB: Verb = Verb::Revoke;
    const SPEC: Spec = Spec {
        name: c"sem.revoke",
        summary: c"Asks a holder to leave. Its lease counts until it is released or ends.",
        complexity: c"O(log N) for N holders",
        since: SINCE_SECOND,
        arguments: &[Argument::Name, Argument::Text(c"owner"), TOKEN_ARGUMENT],
        ..Release::SPEC
    };
}

pub struct Resize;

impl Handler for Resize {
    const VERB: Verb = Verb::Resize;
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
}

pub struct Check;

impl Handler for Check {
    const VERB: Verb = Verb::Check;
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

    fn check(context: &Context, _: &Command) -> Result<(), Failure> {
        if context.is_replica() { Err(Failure::OnReplica) } else { Ok(()) }
    }
}
