//! The commands that show semaphores and queues.

use redis_semaphore_core::Command;
use redis_semaphore_core::protocol::Verb;

use super::operator::GROUP_ARGUMENT;
use super::{DO_NOT_CACHE, Failure, Handler, SINCE_FIRST, SINCE_SECOND};
use crate::server::{Argument, Context, KeyAccess, Spec};

pub struct Status;

impl Handler for Status {
    const VERB: Verb = Verb::Status;
    const SPEC: Spec = Spec {
        name: c"sem.status",
        summary: c"Shows a semaphore's limit and use, and who holds and who waits.",
        complexity: c"O(log N) for N holders; OWNER adds O(its position), FULL adds O(count)",
        since: SINCE_FIRST,
        flags: "readonly",
        acl_categories: c"read slow",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Read),
        arguments: &[
            Argument::Name,
            Argument::TextOption(c"OWNER", c"owner"),
            Argument::Group(
                c"lists",
                &[Argument::Flag(c"FULL"), Argument::IntegerOption(c"COUNT", c"count")],
            ),
            GROUP_ARGUMENT,
        ],
    };
}

pub struct Queues;

impl Handler for Queues {
    const VERB: Verb = Verb::Queues;
    const SPEC: Spec = Spec {
        name: c"sem.queues",
        summary: c"Lists the semaphores that have waiters, or old leases.",
        complexity: c"O(Q) for Q semaphores that have waiters, or with HELD for Q leases",
        since: SINCE_SECOND,
        flags: "readonly",
        acl_categories: c"read slow",
        tips: Some(DO_NOT_CACHE),
        access: None,
        arguments: &[
            Argument::IntegerOption(c"COUNT", c"count"),
            Argument::IntegerOption(c"HELD", c"milliseconds"),
        ],
    };

    fn check(context: &Context, _: &Command) -> Result<(), Failure> {
        // There the server would look every key up in the transaction's own slot.
        if context.is_cluster() && !context.may_block() {
            Err(Failure::QueuesInTransaction)
        } else {
            Ok(())
        }
    }
}
