//! The commands for whoever runs the server.

use std::fmt::Display;

use super::arguments::Arguments;
use super::{DO_NOT_CACHE, Failure, write_and_reply};
use crate::server::{Argument, Command, Context, KeyAccess, Reply, Spec, Str};
use crate::state;

pub struct Cleanup;

impl Command for Cleanup {
    const SPEC: Spec = Spec {
        name: c"sem.cleanup",
        summary: c"Purges lapsed leases now, and returns how many. Never needed for correctness.",
        complexity:
            c"O(M log N) for N leases, of which M are lapsed or M are live, whichever is fewer",
        flags: "write",
        acl_categories: c"write slow",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        write_and_reply(context, Arguments::new(args).name()?, |semaphore| Ok(semaphore.clean_up()))
    }
}

pub struct Reset;

impl Command for Reset {
    const SPEC: Spec = Spec {
        name: c"sem.reset",
        summary: c"Ends every lease and every wait. The set limit stays, and tokens keep rising.",
        complexity: c"O(W + log N) for W waiters and N holders",
        flags: "write",
        acl_categories: c"write slow dangerous",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        write_and_reply(context, Arguments::new(args).name()?, |semaphore| Ok(semaphore.reset()))
    }
}

pub struct EndGrace;

impl Command for EndGrace {
    const SPEC: Spec = Spec {
        name: c"sem.endgrace",
        summary: c"Ends any grace period on this server now.",
        complexity: c"O(S) for S semaphores with waiters",
        flags: "admin deny-script",
        acl_categories: c"admin slow dangerous",
        tips: Some(DO_NOT_CACHE),
        access: None,
        arguments: &[],
    };

    fn run(context: &Context, _: &[Str]) -> Result<(), impl Display> {
        let ended = state::with(|state| {
            let ended = state.failover.end_grace(context);
            if ended {
                state.waiters.wake_all(context);
            }
            ended
        });
        ended.map(|ended| ended.send(context)).ok_or(Failure::Reentered)
    }
}

/// In debug builds only: lets the tests see what a panic does to the server.
#[cfg(debug_assertions)]
pub struct Panic;

#[cfg(debug_assertions)]
impl Command for Panic {
    const SPEC: Spec = Spec { name: c"sem.panic", summary: c"Panics.", ..EndGrace::SPEC };

    fn run(_: &Context, _: &[Str]) -> Result<(), impl Display> {
        state::with(|_| panic!("SEM.PANIC")).ok_or(Failure::Reentered)
    }
}
