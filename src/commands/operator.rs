//! The commands for whoever runs the server.

use std::fmt::Display;

use super::arguments::Arguments;
use super::call::{with_engine, write_and_reply};
use super::{DO_NOT_CACHE, SINCE_FIRST};
use crate::server::{Argument, Command, Context, KeyAccess, Reply, Spec, Str};

pub struct Cleanup;

impl Command for Cleanup {
    const SPEC: Spec = Spec {
        name: c"sem.cleanup",
        summary: c"Purges lapsed leases now, and returns how many. Never needed for correctness.",
        complexity:
            c"O(M log N) for N leases, of which M are lapsed or M are live, whichever is fewer",
        since: SINCE_FIRST,
        flags: "write",
        acl_categories: c"write slow",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        write_and_reply(
            context,
            Arguments::new(args).name()?,
            |semaphore| Ok(semaphore.clean_up()),
            |_| None,
        )
    }
}

pub struct Reset;

impl Command for Reset {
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

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        write_and_reply(
            context,
            Arguments::new(args).name()?,
            |semaphore| Ok(semaphore.reset()),
            |ended| Some(format!("reset it, which ended {ended} leases")),
        )
    }
}

pub struct EndGrace;

impl Command for EndGrace {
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

    fn run(context: &Context, _: &[Str]) -> Result<(), impl Display> {
        with_engine(context, |engine, now| {
            engine.end_grace(context, now).send(context);
            Ok(())
        })
    }
}

/// In debug builds only: lets the tests see what a panic does to the server.
#[cfg(debug_assertions)]
pub struct Panic;

#[cfg(debug_assertions)]
impl Command for Panic {
    const SPEC: Spec = Spec { name: c"sem.panic", summary: c"Panics.", ..EndGrace::SPEC };

    fn run(context: &Context, _: &[Str]) -> Result<(), impl Display> {
        with_engine(context, |_, _| panic!("SEM.PANIC"))
    }
}
