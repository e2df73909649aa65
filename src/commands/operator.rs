//! The commands for whoever runs the service: limits, resets and grace periods.

use redis_semaphore_core::protocol::Verb;

use super::{DO_NOT_CACHE, Handler, SINCE_FIRST};
use crate::server::{Argument, KeyAccess, Spec};

pub const GROUP_ARGUMENT: Argument = Argument::TextOption(c"GROUP", c"id");
pub const COMPLEXITY: &std::ffi::CStr = c"O(log N) for N holders and waiters, and as much for each waiter that gets in or is turned away";

pub struct SetLimit;

impl Handler for SetLimit {
    const VERB: Verb = Verb::SetLimit;
    const SPEC: Spec = Spec {
        name: c"sem.setlimit",
        summary: c"Sets a lasting limit, which overrides every caller's LIMIT.",
        complexity: COMPLEXITY,
        since: SINCE_FIRST,
        flags: "write deny-oom",
        acl_categories: c"write slow",
        tips: None,
        access: Some(KeyAccess::Write),
        arguments: &[
            Argument::Name,
            Argument::Integer(c"limit"),
            Argument::Flag(c"NX"),
            GROUP_ARGUMENT,
        ],
    };
}

pub struct IncrLimit;

impl Handler for IncrLimit {
    const VERB: Verb = Verb::IncrLimit;
    const SPEC: Spec = Spec {
        name: c"sem.incrlimit",
        summary: c"Adds to the set limit, and returns the result.",
        complexity: COMPLEXITY,
        since: SINCE_FIRST,
        flags: "write",
        acl_categories: c"write slow",
        tips: None,
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name, Argument::Integer(c"delta")],
    };
}

pub struct UnsetLimit;

impl Handler for UnsetLimit {
    const VERB: Verb = Verb::UnsetLimit;
    const SPEC: Spec = Spec {
        name: c"sem.unsetlimit",
        summary: c"Removes the set limit, so that each caller's LIMIT applies again.",
        complexity: COMPLEXITY,
        since: SINCE_FIRST,
        flags: "write",
        acl_categories: c"write slow",
        tips: None,
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name, GROUP_ARGUMENT],
    };
}

pub struct Cleanup;

impl Handler for Cleanup {
    const VERB: Verb = Verb::Cleanup;
    const SPEC: Spec = Spec {
        name: c"sem.cleanup",
        summary: c"Purges lapsed leases now, and returns how many. Never needed for correctness.",
        complexity:
            c"O(M log N) for N leases of which M are lapsed, while other clients are served",
        since: SINCE_FIRST,
        flags: "write",
        acl_categories: c"write slow",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name],
    };
}

pub struct Reset;

impl Handler for Reset {
    const VERB: Verb = Verb::Reset;
    const SPEC: Spec = Spec {
        name: c"sem.reset",
        summary: c"Ends every lease and every wait. The set limit stays, and tokens keep rising.",
        complexity: c"O(log N) for N holders",
        since: SINCE_FIRST,
        flags: "write",
        acl_categories: c"write slow dangerous",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name],
    };
}

pub struct EndGrace;

impl Handler for EndGrace {
    const VERB: Verb = Verb::EndGrace;
    const SPEC: Spec = Spec {
        name: c"sem.endgrace",
        summary: c"Ends any grace period on this server now.",
        complexity: c"O(1)",
        since: SINCE_FIRST,
        flags: "admin deny-script",
        acl_categories: c"admin slow dangerous",
        tips: Some(DO_NOT_CACHE),
        access: None,
        arguments: &[],
    };
}

/// In debug builds only: lets the tests see what a panic does to the server.
#[cfg(debug_assertions)]
pub struct Panic;

#[cfg(debug_assertions)]
impl Handler for Panic {
    const VERB: Verb = Verb::EndGrace;
    const SPEC: Spec = Spec { name: c"sem.panic", summary: c"Panics.", ..EndGrace::SPEC };

    fn check(
        _: &crate::server::Context,
        _: &redis_semaphore_core::Command,
    ) -> Result<(), super::Failure> {
        panic!("SEM.PANIC")
    }
}
