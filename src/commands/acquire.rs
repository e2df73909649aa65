//! The two commands that acquire, and the one that listens for their outcomes.

use redis_semaphore_core::{
    self as core, Command, MAX_SLOTS, Membership, Name, Part, Request, Shown, Ttl,
};
use smallvec::SmallVec;

use super::arguments::{
    self, Arguments, BLOCK, COUNT, Failure, GROUP_LIMIT, GROUP_WEIGHT, MAX_WAITERS, NUMKEYS,
    PRIORITY, SENIORITY, TTL, WINDOW, lease_length,
};
use super::{DO_NOT_CACHE, Handler, SINCE_FIRST, SINCE_SECOND};
use crate::server::{Argument, Context, KeyAccess, Spec, Str, Topic};
use crate::settings;
use crate::text::integer_in;

const DEFAULT_EVENTS: i64 = 1_000;

const LIMIT: Argument = Argument::IntegerOption(c"LIMIT", c"limit");
const LENGTH: Argument = Argument::OneOf(
    c"length",
    &[
        Argument::IntegerOption(c"TTL", c"milliseconds"),
        Argument::Flag(c"PERSIST"),
        Argument::IntegerOption(c"WINDOW", c"milliseconds"),
    ],
);
const PERMITS: Argument = Argument::IntegerOption(c"PERMITS", c"permits");
const SLOT: Argument = Argument::Flag(c"SLOT");

macro_rules! arguments {
    ($($first:expr),*; $($last:expr)?) => {
        &[
            $($first,)*
            LIMIT,
            Argument::TextOption(c"OWNER", c"owner"),
            LENGTH,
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
                &[
                    Argument::TextOption(c"GROUP", c"id"),
                    Argument::IntegerOption(c"GROUPLIMIT", c"limit"),
                    Argument::IntegerOption(c"GROUPWEIGHT", c"weight"),
                ],
            ),
            Argument::IntegerOption(c"MAXWAITERS", c"count"),
            Argument::Flag(c"EXPLAIN"),
            $($last)?
        ]
    };
}

pub struct Acquire;

impl Handler for Acquire {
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

    fn parse(context: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let name = args.name()?;
        parse_options(context, args, &[name], false)
    }
}

pub struct AcquireAll;

impl Handler for AcquireAll {
    const SPEC: Spec = Spec {
        name: c"sem.macquire",
        summary:
            c"Takes permits from several semaphores, all or none, and can wait in line for them.",
        complexity: c"O(K log N) for K names with N holders and waiters",
        since: SINCE_SECOND,
        arguments: arguments![
            Argument::Integer(c"numkeys"), Argument::Names;
            Argument::Repeated(c"shares", &[Argument::TextOption(c"FOR", c"name"), LIMIT, LENGTH, PERMITS, SLOT])
        ],
        ..Acquire::SPEC
    };

    fn count_names(args: &[Str]) -> usize {
        let count = args.first().and_then(|it| integer_in(it.bytes(), NUMKEYS.min..=NUMKEYS.max));
        count.unwrap_or(0) as usize
    }

    fn parse(context: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let count = args.number(&NUMKEYS)?;
        let names = (0..count).map(|_| args.name()).collect::<Result<Vec<_>, _>>()?;
        parse_options(context, args, &names, true)
    }
}

/// The last is for `SEM.MACQUIRE` alone.
const OPTIONS: &[&str] = &[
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
    "GROUP",
    "GROUPLIMIT",
    "WINDOW",
    "GROUPWEIGHT",
    "MAXWAITERS",
    "EXPLAIN",
    "FOR",
];
/// Each `FOR` allows these again.
const PER_NAME: &[&str] = &["LIMIT", "TTL", "PERSIST", "WINDOW", "PERMITS", "SLOT", "FOR"];

/// What the options say of every name, or after `FOR` of one.
#[derive(Clone, Copy, Default)]
struct PerName {
    limit: Option<i64>,
    ttl_ms: Option<i64>,
    persist: bool,
    window_ms: Option<i64>,
    permits: Option<i64>,
    slot: bool,
}

impl PerName {
    fn apply(self, request: &mut Request) -> Result<(), Failure> {
        (request.ttl, request.is_window) =
            match (lease_length(self.ttl_ms, self.persist)?, self.window_ms) {
                (Some(_), Some(_)) => {
                    return Err(Failure::Conflict("WINDOW can't be used with TTL or PERSIST"));
                }
                (Some(ttl), None) => (ttl, false),
                (None, Some(window_ms)) => (Ttl::Millis(window_ms), true),
                (None, None) => (request.ttl, request.is_window),
            };
        request.limit = self.limit.or(request.limit);
        request.permits = self.permits.or(request.permits);
        request.slot |= self.slot;
        Ok(())
    }
}

fn parse_options(
    context: &Context,
    mut args: Arguments,
    names: &[Name],
    as_array: bool,
) -> Result<Command, Failure> {
    let mut common = Request::new(None, settings::default_ttl());
    let (mut for_all, mut for_one) = (PerName::default(), Vec::<(usize, PerName)>::new());
    let (mut owner, mut block_ms, mut inbox, mut seniority_ms) = (None, None, None, 0);
    let (mut group, mut group_limit, mut weight) = (None, None, None);
    let (mut most_waiters, mut explains) = (None, false);
    while let Some(option) =
        args.option(if as_array { OPTIONS } else { &OPTIONS[..OPTIONS.len() - 1] })?
    {
        let per_name = for_one.last_mut().map_or(&mut for_all, |(_, per_name)| per_name);
        match option {
            "LIMIT" => per_name.limit = Some(args.number(&arguments::LIMIT)?),
            "TTL" => per_name.ttl_ms = Some(args.number(&TTL)?),
            "PERSIST" => per_name.persist = true,
            "PERMITS" => per_name.permits = Some(args.number(&arguments::PERMITS)?),
            "SLOT" => per_name.slot = true,
            "OWNER" => owner = Some(args.owner()?),
            "BLOCK" => block_ms = Some(args.number(&BLOCK)?),
            "PRIORITY" => common.priority = args.number(&PRIORITY)? as i32,
            "NX" => common.only_if_new = true,
            "BIND" => common.binds = true,
            "INBOX" => inbox = Some(args.inbox()?.into()),
            "SENIORITY" => seniority_ms = args.number(&SENIORITY)?,
            "GROUP" => group = Some(args.group()?),
            "GROUPLIMIT" => group_limit = Some(args.number(&GROUP_LIMIT)?),
            "WINDOW" => per_name.window_ms = Some(args.number(&WINDOW)?),
            "GROUPWEIGHT" => weight = Some(args.number(&GROUP_WEIGHT)?),
            "MAXWAITERS" => most_waiters = Some(args.number(&MAX_WAITERS)?),
            "EXPLAIN" => explains = true,
            _ => {
                let name = args.name()?;
                let index = names.iter().position(|listed| *listed == name);
                let index = index.filter(|&index| for_one.iter().all(|&(given, _)| given != index));
                let index = index.ok_or_else(|| Failure::BadFor(Shown::new(name.bytes())))?;
                for_one.push((index, PerName::default()));
                args.allow_again(PER_NAME, OPTIONS);
            }
        }
    }
    if group.is_none() && group_limit.is_some() {
        return Err(Failure::Conflict("GROUPLIMIT needs GROUP"));
    } else if group.is_none() && weight.is_some() {
        return Err(Failure::Conflict("GROUPWEIGHT needs GROUP"));
    }
    if common.binds && inbox.is_none() && context.is_script() {
        return Err(Failure::Conflict(
            "BIND can't be used in a script, which has no connection of its own",
        ));
    }

    for_all.apply(&mut common)?;
    let mut parts = SmallVec::<[Part; 1]>::new();
    for name in names {
        parts.push(Part { name: name.clone(), request: common.clone() });
    }
    for (index, per_name) in for_one {
        per_name.apply(&mut parts[index].request)?;
    }
    if let Some(id) = group {
        Membership::join(&mut parts, id, group_limit, weight.unwrap_or(1));
    }
    if (common.binds || common.only_if_new) && parts.iter().all(|part| part.request.is_window) {
        return Err(Failure::Conflict("BIND and NX concern a lease, and WINDOW gives none"));
    }
    parts.iter().try_for_each(|part| check(&part.request, owner.is_some()))?;
    if common.binds {
        context.subscribe(Topic::Clients);
    }
    let owner = owner.unwrap_or_else(|| args.driver.new_owner());
    Ok(Command::Acquire(core::Acquire {
        owner,
        parts,
        block_ms,
        seniority_ms,
        inbox,
        most_waiters,
        explains,
        as_array,
    }))
}

fn check(request: &Request, has_owner: bool) -> Result<(), Failure> {
    let persists = request.ttl == Ttl::Persist;
    if persists && !has_owner {
        Err(Failure::Conflict(
            "PERSIST needs OWNER, or a lost reply would leave a lease that nobody can release",
        ))
    } else if persists && request.binds {
        Err(Failure::Conflict("BIND needs a TTL behind it, so it can't be used with PERSIST"))
    } else if request.slot && request.is_window {
        Err(Failure::Conflict("SLOT needs a lease, and WINDOW gives none"))
    } else if request.slot && request.permits() > MAX_SLOTS {
        Err(Failure::Conflict("SLOT can't be used with PERMITS above 64"))
    } else {
        Ok(())
    }
}

pub struct Listen;

impl Handler for Listen {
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

    fn parse(context: &Context, mut args: Arguments) -> Result<Command, Failure> {
        let (inbox, mut block_ms, mut most) = (args.inbox()?.into(), None, DEFAULT_EVENTS);
        while let Some(option) = args.option(&["BLOCK", "COUNT"])? {
            match option {
                "BLOCK" => block_ms = Some(args.number(&BLOCK)?),
                _ => most = args.number(&COUNT)?,
            }
        }
        context.subscribe(Topic::Clients);
        Ok(Command::Listen { inbox, most: most as usize, block_ms })
    }
}
