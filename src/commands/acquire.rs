//! The two commands that acquire, and the one that listens for their outcomes.

use redis_semaphore_core::Command;
use redis_semaphore_core::protocol::{Verb, count_names};

use super::{DO_NOT_CACHE, Failure, Handler, SINCE_FIRST, SINCE_SECOND};
use crate::server::{Argument, Context, KeyAccess, Spec, Str, Topic};

const LIMIT: Argument = Argument::IntegerOption(c"LIMIT", c"limit");
const LENGTH: Argument = Argument::OneOf(
    c"length",
    &[
        Argument::IntegerOption(c"TTL", c"milliseconds"),
        Argument::Flag(c"PERSIST"),
        Argument::IntegerOption(c"WINDOW", c"milliseconds"),
    ],
);
const PERMITS: Argument = Argument::IntegerOption(c"PERMITS", c"permits");
const SLOT: Argument = Argument::Flag(c"SLOT");

macro_rules! arguments {
    ($($first:expr),*; $($last:expr)?) => {
        &[
            $($first,)*
            LIMIT,
            Argument::TextOption(c"OWNER", c"owner"),
            LENGTH,
            Argument::IntegerOption(c"BLOCK", c"milliseconds"),
            PERMITS,
            Argument::IntegerOption(c"PRIORITY", c"priority"),
            Argument::Flag(c"NX"),
            SLOT,
            Argument::Flag(c"BIND"),
            Argument::TextOption(c"INBOX", c"inbox"),
            Argument::IntegerOption(c"SENIORITY", c"milliseconds"),
            Argument::Group(
                c"tenant",
                &[
                    Argument::TextOption(c"GROUP", c"id"),
                    Argument::IntegerOption(c"GROUPLIMIT", c"limit"),
                    Argument::IntegerOption(c"GROUPWEIGHT", c"weight"),
                ],
            ),
            Argument::IntegerOption(c"MAXWAITERS", c"count"),
            Argument::Flag(c"EXPLAIN"),
            $($last)?
        ]
    };
}

pub struct Acquire;

impl Handler for Acquire {
    const VERB: Verb = Verb::Acquire;
    const SPEC: Spec = Spec {
        name: c"sem.acquire",
        summary: c"Takes permits from a semaphore as a lease, and can wait in line for them.",
        complexity: c"O(log N) for N holders and waiters",
        since: SINCE_FIRST,
        flags: "write deny-oom blocking",
        acl_categories: c"write slow blocking",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Write),
        arguments: arguments![Argument::Name;],
    };

    fn check(context: &Context, command: &Command) -> Result<(), Failure> {
        if let Command::Acquire(acquire) = command
            && acquire.parts[0].request.binds
        {
            if acquire.inbox.is_none() && context.is_script() {
                return Err(Failure::BoundInScript);
            }
            context.subscribe(Topic::Clients);
        }
        Ok(())
    }
}

pub struct AcquireAll;

impl Handler for AcquireAll {
    const VERB: Verb = Verb::AcquireAll;
    const SPEC: Spec = Spec {
        name: c"sem.macquire",
        summary:
            c"Takes permits from several semaphores, all or none, and can wait in line for them.",
        complexity: c"O(K log N) for K names with N holders and waiters",
        since: SINCE_SECOND,
        arguments: arguments![
            Argument::Integer(c"numkeys"), Argument::Names;
            Argument::Repeated(c"shares", &[Argument::TextOption(c"FOR", c"name"), LIMIT, LENGTH, PERMITS, SLOT])
        ],
        ..Acquire::SPEC
    };

    fn count_names(args: &[Str]) -> usize {
        args.first().map_or(0, |count| count_names(count.bytes()))
    }

    fn check(context: &Context, command: &Command) -> Result<(), Failure> {
        Acquire::check(context, command)
    }
}

pub struct Listen;

impl Handler for Listen {
    const VERB: Verb = Verb::Listen;
    const SPEC: Spec = Spec {
        name: c"sem.listen",
        summary:
            c"Opens this connection's inbox, and returns the answers and events that are in it.",
        complexity: c"O(E log N) for E events returned, of N",
        since: SINCE_SECOND,
        flags: "deny-script blocking",
        acl_categories: c"write slow blocking",
        tips: Some(DO_NOT_CACHE),
        access: None,
        arguments: &[
            Argument::Text(c"inbox"),
            Argument::IntegerOption(c"BLOCK", c"milliseconds"),
            Argument::IntegerOption(c"COUNT", c"count"),
        ],
    };

    fn check(context: &Context, _: &Command) -> Result<(), Failure> {
        context.subscribe(Topic::Clients);
        Ok(())
    }
}
