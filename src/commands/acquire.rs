use std::fmt::Display;

use redis_semaphore_core::scheduler::{Caller, Letter, News, Response};
use redis_semaphore_core::{Error, Request};

use super::arguments::{Arguments, lease_length};
use super::call::Call;
use super::error::Failure;
use super::lease::LENGTH_ARGUMENT;
use super::listen::at_address;
use super::number::{BLOCK, LIMIT, PERMITS, PRIORITY, SENIORITY, TTL};
use super::{DO_NOT_CACHE, SINCE_FIRST};
use crate::reply::GrantReply;
use crate::server::{Argument, Command, Context, KeyAccess, Spec, Str, Topic};
use crate::settings;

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
        arguments: &[
            Argument::Name,
            Argument::IntegerOption(c"LIMIT", c"limit"),
            Argument::TextOption(c"OWNER", c"owner"),
            LENGTH_ARGUMENT,
            Argument::IntegerOption(c"BLOCK", c"milliseconds"),
            Argument::IntegerOption(c"PERMITS", c"permits"),
            Argument::IntegerOption(c"PRIORITY", c"priority"),
            Argument::Flag(c"NX"),
            Argument::Flag(c"SLOT"),
            Argument::Flag(c"BIND"),
            Argument::TextOption(c"INBOX", c"inbox"),
            Argument::IntegerOption(c"SENIORITY", c"milliseconds"),
        ],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let name = args.name()?;
        let options = Options::parse(args)?;
        if options.bind && options.inbox.is_none() && context.is_script() {
            return Err(Failure::Conflict(
                "BIND can't be used in a script, which has no connection of its own",
            ));
        }
        Call::run(context, name, KeyAccess::Write, |call| acquire(call, &options))
    }
}

struct Options<'a> {
    request: Request,
    owner: Option<&'a Str>,
    block_ms: Option<i64>,
    bind: bool,
    inbox: Option<&'a Str>,
    seniority_ms: i64,
}

impl<'a> Options<'a> {
    const KNOWN: &'static [&'static str] = &[
        "LIMIT",
        "OWNER",
        "TTL",
        "PERSIST",
        "BLOCK",
        "PERMITS",
        "PRIORITY",
        "NX",
        "SLOT",
        "BIND",
        "INBOX",
        "SENIORITY",
    ];

    fn parse(mut args: Arguments<'a>) -> Result<Self, Failure> {
        let ttl = settings::default_ttl();
        let mut request = Request {
            limit: None,
            ttl,
            permits: None,
            priority: 0,
            only_if_new: false,
            slot: false,
        };
        let (mut owner, mut ttl_ms, mut persist, mut block_ms, mut bind) =
            (None, None, false, None, false);
        let (mut inbox, mut seniority_ms) = (None, 0);
        while let Some(option) = args.option(Self::KNOWN)? {
            match option {
                "LIMIT" => request.limit = Some(args.number(&LIMIT)?),
                "OWNER" => owner = Some(args.owner()?),
                "TTL" => ttl_ms = Some(args.number(&TTL)?),
                "PERSIST" => persist = true,
                "BLOCK" => block_ms = Some(args.number(&BLOCK)?),
                "PERMITS" => request.permits = Some(args.number(&PERMITS)?),
                "PRIORITY" => request.priority = args.number(&PRIORITY)? as i32,
                "NX" => request.only_if_new = true,
                "SLOT" => request.slot = true,
                "INBOX" => inbox = Some(args.inbox()?),
                "SENIORITY" => seniority_ms = args.number(&SENIORITY)?,
                _ => bind = true,
            }
        }
        request.ttl = lease_length(ttl_ms, persist)?.unwrap_or(ttl);
        if persist && owner.is_none() {
            Err(Failure::Conflict(
                "PERSIST needs OWNER, or a lost reply would leave a lease that nobody can release",
            ))
        } else if persist && bind {
            Err(Failure::Conflict("BIND needs a TTL behind it, so it can't be used with PERSIST"))
        } else if request.slot && request.permits() > 1 {
            Err(Failure::Conflict("SLOT can't be used with PERMITS above 1"))
        } else {
            Ok(Self { request, owner, block_ms, bind, inbox, seniority_ms })
        }
    }
}

fn acquire(call: &mut Call, options: &Options) -> Result<(), Failure> {
    let (context, engine) = (call.context, &mut *call.engine);
    if engine.refuses_long_leases() && options.request.ttl.exceeds(engine.authority.ordinary_ms()) {
        return Err(Error::CannotNote.into());
    }
    let mut id = [0; uuid::fmt::Hyphenated::LENGTH];
    let owner = match options.owner {
        Some(owner) => owner.bytes(),
        None => engine.new_owner().hyphenated().encode_lower(&mut id).as_bytes(),
    };
    let caller = match options.inbox {
        Some(inbox) => {
            Caller::new(at_address(context, inbox, |at| engine.scheduler.find_inbox(at))?, true)
        }
        None => call.caller(true),
    };
    let caller = Caller {
        block_ms: options.block_ms,
        seniority_ms: options.seniority_ms,
        binds: options.bind,
        ..caller
    };
    if options.bind {
        context.subscribe(Topic::Clients);
    }

    let response = call.write(options.owner, |scheduler, site| {
        scheduler.acquire(site, owner, &options.request, &caller)
    })?;
    match response {
        Response::Later(_) if options.inbox.is_some() => context.reply_status(c"WAITING"),
        _ => call.respond(response, |grant| grant.map(|grant| GrantReply { owner, grant })),
    }
    if let Response::Now(grant @ Some(_)) = response
        && call.engine.reply_is_dropped(context)
    {
        let letter = Letter::new(&call.names.name, owner, News::Answer(Ok(grant)));
        call.engine.scheduler.take_back(&letter, call.now);
    }
    Ok(())
}
