//! The commands by which a caller acts on what an upstream has told it: a call's true cost, or a 429.

use redis_semaphore_core::{Command, Settlement};

use super::arguments::{Arguments, DELTA, Failure, PAUSE, TOKEN, WINDOW};
use super::operator::{COMPLEXITY, GROUP_ARGUMENT};
use super::{DO_NOT_CACHE, Handler, SINCE_THIRD};
use crate::server::{Argument, Context, KeyAccess, Spec};

pub struct Settle;

impl Handler for Settle {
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

    fn parse(_: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let (name, token, delta) = (args.name()?, args.number(&TOKEN)?, args.number(&DELTA)?);
        let (mut group, mut window_ms) = (None, None);
        while let Some(option) = args.option(&["GROUP", "WINDOW"])? {
            match option {
                "GROUP" => group = Some(args.group()?),
                _ => window_ms = Some(args.number(&WINDOW)?),
            }
        }
        Ok(Command::Settle(Settlement { name, token, delta, group, window_ms }))
    }
}

pub struct Pause;

impl Handler for Pause {
    const SPEC: Spec = Spec {
        name: c"sem.pause",
        summary: c"Grants nothing for a time, and returns the milliseconds that are left of it.",
        flags: "write deny-oom",
        arguments: &[Argument::Name, Argument::Text(c"milliseconds-or-off"), GROUP_ARGUMENT],
        ..Settle::SPEC
    };

    fn parse(_: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let (name, mut group) = (args.name()?, None);
        let length_ms = if args.takes("OFF") { None } else { Some(args.number(&PAUSE)?) };
        while args.option(&["GROUP"])?.is_some() {
            group = Some(args.group()?);
        }
        Ok(Command::Pause { name, group, length_ms })
    }
}
