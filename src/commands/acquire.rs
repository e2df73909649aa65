use std::fmt::Display;

use rand::Rng;
use redis_semaphore_core::{Admission, Error, Grant, Request, Ttl};

use super::arguments::{Arguments, BLOCK, LIMIT, PERMITS, PRIORITY, TTL, lease_length};
use super::lease::{LENGTH_ARGUMENT, shown_expiry};
use super::{Call, DO_NOT_CACHE, Failure};
use crate::server::{Argument, Command, Context, KeyAccess, Reply, Spec, Str};
use crate::settings;
use crate::waiters::Wait;

pub struct Acquire;

impl Command for Acquire {
    const SPEC: Spec = Spec {
        name: c"sem.acquire",
        summary: c"Takes permits from a semaphore as a lease, and can wait in line for them.",
        complexity: c"O(log N) for N holders and waiters",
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
        ],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let name = args.name()?;
        let options = Options::parse(args)?;
        if options.bind && context.is_script() {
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
}

impl<'a> Options<'a> {
    const KNOWN: &'static [&'static str] =
        &["LIMIT", "OWNER", "TTL", "PERSIST", "BLOCK", "PERMITS", "PRIORITY", "NX", "SLOT", "BIND"];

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
            Ok(Self { request, owner, block_ms, bind })
        }
    }
}

fn acquire(call: &mut Call, options: &Options) -> Result<(), Failure> {
    let context = call.context;
    let mut id = [0; uuid::fmt::Hyphenated::LENGTH];
    let owner = match options.owner {
        Some(owner) => owner.bytes(),
        None => {
            let random = uuid::Builder::from_random_bytes(call.state.random.random()).into_uuid();
            random.hyphenated().encode_lower(&mut id).as_bytes()
        }
    };
    let wait = options
        .block_ms
        .filter(|_| context.may_block())
        .map(|ms| (call.state.waiters.next_ticket(), ms));
    let ticket = wait.map(|(ticket, _)| ticket);

    let admission =
        call.write(options.owner, |semaphore| semaphore.acquire(owner, &options.request, ticket));
    let is_refusal = matches!(admission, Ok(Admission::Refused) | Err(Error::Grace(_)));
    call.state.metrics.refused += i64::from(is_refusal);
    match (admission?, wait) {
        (Admission::Granted(grant), _) => {
            if options.bind {
                call.state.bindings.bind(context, context.client_id(), &call.name, owner, &grant);
            }
            GrantReply { owner, grant }.send(context);
        }
        (Admission::Queued, Some((ticket, timeout_ms))) => {
            let wait = Wait { ticket, timeout_ms, bind: options.bind };
            call.state.waiters.park(context, &call.name, owner, wait, call.now);
        }
        _ => None::<GrantReply>.send(context),
    }
    Ok(())
}

pub struct GrantReply<'a> {
    pub owner: &'a [u8],
    pub grant: Grant,
}

impl Reply for GrantReply<'_> {
    fn send(&self, context: &Context) {
        let grant = &self.grant;
        let ttl = match grant.ttl {
            Ttl::Millis(length) => length,
            Ttl::Persist => -1,
        };
        context.reply_map(&[
            ("owner", Some(&self.owner)),
            ("token", Some(&grant.token)),
            ("expires_at", Some(&shown_expiry(grant.expires_at))),
            ("ttl", Some(&ttl)),
            ("waited", Some(&grant.waited_ms)),
            ("used", Some(&grant.used)),
            ("limit", Some(&grant.limit)),
            ("slot", grant.slot.as_ref().map(|slot| slot as _)),
        ]);
    }
}
