//! The commands on the set limit.

use std::fmt::Display;

use super::SINCE_FIRST;
use super::arguments::Arguments;
use super::call::write_and_reply;
use super::number::{DELTA, SET_LIMIT};
use crate::server::{Argument, Command, Context, KeyAccess, Spec, Str};

const COMPLEXITY: &std::ffi::CStr = c"O(log N) for N holders and waiters, and as much for each waiter that gets in or is turned away";

pub struct SetLimit;

impl Command for SetLimit {
    const SPEC: Spec = Spec {
        name: c"sem.setlimit",
        summary: c"Sets a lasting limit, which overrides every caller's LIMIT.",
        complexity: COMPLEXITY,
        since: SINCE_FIRST,
        flags: "write deny-oom",
        acl_categories: c"write slow",
        tips: None,
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name, Argument::Integer(c"limit"), Argument::Flag(c"NX")],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let (name, limit) = (args.name()?, args.number(&SET_LIMIT)?);
        let mut only_if_unset = false;
        while args.option(&["NX"])?.is_some() {
            only_if_unset = true;
        }
        write_and_reply(context, name, |semaphore| Ok(semaphore.set_limit(limit, only_if_unset)))
    }
}

pub struct IncrLimit;

impl Command for IncrLimit {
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

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let (name, delta) = (args.name()?, args.number(&DELTA)?);
        write_and_reply(context, name, |semaphore| semaphore.add_to_limit(delta))
    }
}

pub struct UnsetLimit;

impl Command for UnsetLimit {
    const SPEC: Spec = Spec {
        name: c"sem.unsetlimit",
        summary: c"Removes the set limit, so that each caller's LIMIT applies again.",
        complexity: COMPLEXITY,
        since: SINCE_FIRST,
        flags: "write",
        acl_categories: c"write slow",
        tips: None,
        access: Some(KeyAccess::Write),
        arguments: &[Argument::Name],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        write_and_reply(context, Arguments::new(args).name()?, |semaphore| {
            Ok(semaphore.unset_limit())
        })
    }
}
