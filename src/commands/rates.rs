//! The commands by which a caller acts on what an upstream has told it: a call's true cost, or a 429.

use redis_semaphore_core::protocol::Verb;

use super::operator::{COMPLEXITY, GROUP_ARGUMENT};
use super::{DO_NOT_CACHE, Handler, SINCE_THIRD};
use crate::server::{Argument, KeyAccess, Spec};

pub struct Settle;

impl Handler for Settle {
    const VERB: Verb = Verb::Settle;
    const SPEC: Spec = Spec {
        name: c"sem.settle",
        summary: c"Corrects what a WINDOW grant counted, and returns the permits in use.",
        complexity: COMPLEXITY,
        since: SINCE_THIRD,
        flags: "write",
        acl_categories: c"write slow",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Write),
        arguments: &[
            Argument::Name,
            Argument::Integer(c"token"),
            Argument::Integer(c"delta"),
            GROUP_ARGUMENT,
            Argument::IntegerOption(c"WINDOW", c"milliseconds"),
        ],
    };
}

pub struct Pause;

impl Handler for Pause {
    const VERB: Verb = Verb::Pause;
    const SPEC: Spec = Spec {
        name: c"sem.pause",
        summary: c"Grants nothing for a time, and returns the milliseconds that are left of it.",
        flags: "write deny-oom",
        arguments: &[Argument::Name, Argument::Text(c"milliseconds-or-off"), GROUP_ARGUMENT],
        ..Settle::SPEC
    };
}
