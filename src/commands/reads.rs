//! The commands that show semaphores and queues.

use redis_semaphore_core::{Command, StatusQuery};

use super::arguments::{Arguments, COUNT, Failure};
use super::operator::GROUP_ARGUMENT;
use super::{DO_NOT_CACHE, Handler, SINCE_FIRST, SINCE_SECOND};
use crate::server::{Argument, Context, KeyAccess, Spec};

const DEFAULT_COUNT: i64 = 100;

pub struct Status;

impl Handler for Status {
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

    fn parse(_: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let name = args.name()?;
        let (mut owner, mut full, mut count, mut group) = (None, false, None, None);
        while let Some(option) = args.option(&["OWNER", "FULL", "COUNT", "GROUP"])? {
            match option {
                "OWNER" => owner = Some(args.owner()?),
                "FULL" => full = true,
                "GROUP" => group = Some(args.group()?),
                _ => count = Some(args.number(&COUNT)?),
            }
        }
        if count.is_some() && !full {
            return Err(Failure::Conflict("COUNT needs FULL"));
        }
        let most = full.then_some(count.unwrap_or(DEFAULT_COUNT) as usize);
        Ok(Command::Status(StatusQuery { name, owner, most, group }))
    }
}

pub struct Queues;

impl Handler for Queues {
    const SPEC: Spec = Spec {
        name: c"sem.queues",
        summary: c"Lists the semaphores that have waiters, longest wait first.",
        complexity: c"O(Q) for Q semaphores that have waiters",
        since: SINCE_SECOND,
        flags: "readonly",
        acl_categories: c"read slow",
        tips: Some(DO_NOT_CACHE),
        access: None,
        arguments: &[Argument::IntegerOption(c"COUNT", c"count")],
    };

    fn parse(context: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let mut most = DEFAULT_COUNT;
        while args.option(&["COUNT"])?.is_some() {
            most = args.number(&COUNT)?;
        }
        // There the server would look every key up in the transaction's own slot.
        if context.is_cluster() && !context.may_block() {
            return Err(Failure::Conflict(
                "in a cluster SEM.QUEUES can't be used inside MULTI or a script",
            ));
        }
        Ok(Command::Queues { most: most as usize })
    }
}
