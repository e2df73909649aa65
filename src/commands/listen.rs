use std::fmt::Display;

use redis_semaphore_core::scheduler::{Address, Response};

use super::arguments::Arguments;
use super::call::with_engine;
use super::error::Failure;
use super::number::{BLOCK, COUNT};
use super::{DO_NOT_CACHE, SINCE_SECOND};
use crate::server::{Argument, Command, Context, Spec, Str, Topic};

const DEFAULT_COUNT: i64 = 1_000;

pub struct Listen;

impl Command for Listen {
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

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let (inbox, mut block_ms, mut most) = (args.inbox()?, None, DEFAULT_COUNT);
        while let Some(option) = args.option(&["BLOCK", "COUNT"])? {
            match option {
                "BLOCK" => block_ms = Some(args.number(&BLOCK)?).filter(|_| context.may_block()),
                _ => most = args.number(&COUNT)?,
            }
        }
        with_engine(context, |engine, now| -> Result<(), Failure> {
            context.subscribe(Topic::Clients);
            let (connection, wanted) = (context.client_id(), (most as usize, block_ms));
            match at_address(context, inbox, |address| {
                engine.scheduler.listen(connection, address, wanted, now)
            })? {
                Response::Now(events) => engine.send_events(context, events, now),
                Response::Later(ticket) => engine.park(context, None, ticket),
            }
            Ok(())
        })
    }
}

/// The inbox of this name, for the caller's user and database.
pub fn at_address<T>(context: &Context, inbox: &Str, action: impl FnOnce(Address) -> T) -> T {
    let user = context.user_name();
    action(Address {
        name: inbox.bytes(),
        user: user.as_ref().map_or(b"", Str::bytes),
        db: context.db(),
    })
}
