//! The two commands that acquire.

use std::fmt::Display;

use redis_semaphore_core::Error;
use redis_semaphore_core::scheduler::{Caller, Letter, News, Response};
use uuid::fmt::Hyphenated;

use super::arguments::Arguments;
use super::call::{Call, check_all};
use super::error::Failure;
use super::lease::LENGTH_ARGUMENT;
use super::listen::at_address;
use super::number::NUMKEYS;
use super::options::Options;
use super::{DO_NOT_CACHE, SINCE_FIRST, SINCE_SECOND};
use crate::reply::GrantReply;
use crate::server::{Argument, Command, Context, KeyAccess, Reply, Spec, Str, Topic};

const LIMIT: Argument = Argument::IntegerOption(c"LIMIT", c"limit");
const PERMITS: Argument = Argument::IntegerOption(c"PERMITS", c"permits");
const SLOT: Argument = Argument::Flag(c"SLOT");

macro_rules! arguments {
    ($($first:expr),*; $($last:expr)?) => {
        &[
            $($first,)*
            LIMIT,
            Argument::TextOption(c"OWNER", c"owner"),
            LENGTH_ARGUMENT,
            Argument::IntegerOption(c"BLOCK", c"milliseconds"),
            PERMITS,
            Argument::IntegerOption(c"PRIORITY", c"priority"),
            Argument::Flag(c"NX"),
            SLOT,
            Argument::Flag(c"BIND"),
            Argument::TextOption(c"INBOX", c"inbox"),
            Argument::IntegerOption(c"SENIORITY", c"milliseconds"),
            Argument::Group(
                c"tenant",
                &[Argument::TextOption(c"GROUP", c"id"), Argument::IntegerOption(c"GROUPLIMIT", c"limit")],
            ),
            $($last)?
        ]
    };
}

pub struct Acquire;

impl Command for Acquire {
    const SPEC: Spec = Spec {
        name: c"sem.acquire",
        summary: c"Takes permits from a semaphore as a lease, and can wait in line for them.",
        complexity: c"O(log N) for N holders and waiters",
        since: SINCE_FIRST,
        flags: "write deny-oom blocking",
        acl_categories: c"write slow blocking",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Write),
        arguments: arguments![Argument::Name;],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let name = args.name()?;
        let options = Options::parse(context, args, &[])?;
        Call::run(context, name, KeyAccess::Write, |call| {
            let mut id = [0; Hyphenated::LENGTH];
            let (owner, caller) = introduce(call, &options, &mut id)?;
            let response = call.write(options.owner, |scheduler, site| {
                scheduler.acquire(site, owner, &options.requests[0], &caller)
            })?;
            match response {
                Response::Now(Some(grant)) => {
                    GrantReply { owner, grant: &grant }.send(context);
                    if call.engine.reply_is_dropped(context) {
                        let letter =
                            Letter::new(&call.names.name, owner, News::Answer(Ok(Some(grant))));
                        call.engine.scheduler.take_back(&letter, call.now);
                    }
                }
                response => respond_without_grant(call, &options, response),
            }
            Ok(())
        })
    }
}

pub struct AcquireAll;

impl Command for AcquireAll {
    const SPEC: Spec = Spec {
        name: c"sem.macquire",
        summary:
            c"Takes permits from several semaphores, all or none, and can wait in line for them.",
        complexity: c"O(K log N) for K names with N holders and waiters",
        since: SINCE_SECOND,
        arguments: arguments![
            Argument::Integer(c"numkeys"), Argument::Names;
            Argument::Repeated(c"shares", &[Argument::TextOption(c"FOR", c"name"), LIMIT, LENGTH_ARGUMENT, PERMITS, SLOT])
        ],
        ..Acquire::SPEC
    };

    fn count_names(args: &[Str]) -> usize {
        Arguments::new(args).number(&NUMKEYS).map_or(0, |count| count as usize)
    }

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let listed =
            (0..args.number(&NUMKEYS)?).map(|_| args.name()).collect::<Result<Vec<_>, _>>()?;
        let options = Options::parse(context, args, &listed)?;
        Call::run(context, listed[0], KeyAccess::Write, |call| {
            let all = check_all(call, &listed)?;
            let mut id = [0; Hyphenated::LENGTH];
            let (owner, caller) = introduce(call, &options, &mut id)?;
            let response = call.engine.write_all(
                context,
                &all,
                options.owner,
                call.now,
                |scheduler, sites| scheduler.acquire_all(sites, owner, &options.requests, &caller),
            )?;
            match response {
                Response::Now(Some(grants)) => {
                    let letter = Letter::new(&call.names.name, owner, News::Grants(grants));
                    letter.send(context);
                    if call.engine.reply_is_dropped(context) {
                        call.engine.scheduler.take_back(&letter, call.now);
                    }
                }
                response => respond_without_grant(call, &options, response),
            }
            Ok(())
        })
    }
}

/// The owner, which is made up in `id` if need be, and how it wants its answer.
fn introduce<'a>(
    call: &mut Call,
    options: &Options<'a>,
    id: &'a mut [u8],
) -> Result<(&'a [u8], Caller), Failure> {
    let (context, engine) = (call.context, &mut *call.engine);
    if engine.refuses_long_leases()
        && options
            .requests
            .iter()
            .any(|request| request.ttl.exceeds(engine.authority.ordinary_ms()))
    {
        return Err(Error::CannotNote.into());
    }
    let owner = match options.owner {
        Some(owner) => owner.bytes(),
        None => engine.new_owner().hyphenated().encode_lower(id).as_bytes(),
    };
    let caller = match options.inbox {
        Some(inbox) => {
            Caller::new(at_address(context, inbox, |at| engine.scheduler.find_inbox(at))?, true)
        }
        None => call.caller(true),
    };
    if options.requests[0].binds {
        context.subscribe(Topic::Clients);
    }
    Ok((owner, Caller { block_ms: options.block_ms, seniority_ms: options.seniority_ms, ..caller }))
}

fn respond_without_grant<T>(call: &mut Call, options: &Options, response: Response<T>) {
    match response {
        Response::Later(_) if options.inbox.is_some() => call.context.reply_status(c"WAITING"),
        response => call.respond(response, |_| None::<i64>),
    }
}
