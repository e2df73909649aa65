//! The commands on the set limit.

use std::fmt::Display;

use redis_semaphore_core::{GroupId, Semaphore};

use super::SINCE_FIRST;
use super::arguments::Arguments;
use super::call::write_and_reply;
use super::number::{DELTA, SET_LIMIT};
use crate::server::{Argument, Command, Context, KeyAccess, Spec, Str};
use crate::store::Keys;
use crate::text::Shown;

pub const GROUP_ARGUMENT: Argument = Argument::TextOption(c"GROUP", c"id");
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
        arguments: &[
            Argument::Name,
            Argument::Integer(c"limit"),
            Argument::Flag(c"NX"),
            GROUP_ARGUMENT,
        ],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let (name, limit) = (args.name()?, args.number(&SET_LIMIT)?);
        let (mut only_if_unset, mut group) = (false, None);
        while let Some(option) = args.option(&["NX", "GROUP"])? {
            match option {
                "NX" => only_if_unset = true,
                _ => group = Some(args.group()?),
            }
        }
        let set = |semaphore: &mut Semaphore<Keys>| {
            Ok(match &group {
                Some(id) => {
                    !(semaphore.limit_group(id, Some(limit), only_if_unset) && only_if_unset)
                }
                None => semaphore.set_limit(limit, only_if_unset),
            })
        };
        write_and_reply(context, name, set, |is_set| {
            is_set.then(|| format!("set {} to {limit}", whose_limit(&group)))
        })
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
        write_and_reply(
            context,
            name,
            |semaphore| semaphore.add_to_limit(delta),
            |limit| Some(format!("set the limit to {limit}")),
        )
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
        arguments: &[Argument::Name, GROUP_ARGUMENT],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let (name, mut group) = (args.name()?, None);
        while args.option(&["GROUP"])?.is_some() {
            group = Some(args.group()?);
        }
        let unset = |semaphore: &mut Semaphore<Keys>| {
            Ok(match &group {
                Some(id) => semaphore.limit_group(id, None, false),
                None => semaphore.unset_limit(),
            })
        };
        write_and_reply(context, name, unset, |was_set| {
            was_set.then(|| format!("unset {}", whose_limit(&group)))
        })
    }
}

fn whose_limit(group: &Option<GroupId>) -> String {
    group
        .as_ref()
        .map_or("the limit".into(), |id| format!("the limit of group '{}'", Shown::new(id)))
}
