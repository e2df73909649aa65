//! Reads the options of `SEM.ACQUIRE` and `SEM.MACQUIRE`.

use smallvec::SmallVec;

use super::Session;
use super::arguments::{
    self, Arguments, BLOCK, GROUP_LIMIT, GROUP_WEIGHT, MAX_WAITERS, Mistake, PRIORITY, SENIORITY,
    TTL, WINDOW, lease_length,
};
use crate::{Acquire, Command, MAX_SLOTS, Membership, Name, Part, Request, Shown, Ttl};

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
    fn apply(self, request: &mut Request) -> Result<(), Mistake> {
        (request.ttl, request.is_window) =
            match (lease_length(self.ttl_ms, self.persist)?, self.window_ms) {
                (Some(_), Some(_)) => {
                    return Err(Mistake::Conflict("WINDOW can't be used with TTL or PERSIST"));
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

pub fn parse(
    mut args: Arguments<impl Session>,
    names: &[Name],
    as_array: bool,
) -> Result<Command, Mistake> {
    let mut common = Request::new(None, args.session.default_ttl());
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
                let index = index.ok_or_else(|| Mistake::BadFor(Shown::new(name.bytes())))?;
                for_one.push((index, PerName::default()));
                args.allow_again(PER_NAME, OPTIONS);
            }
        }
    }
    if group.is_none() && group_limit.is_some() {
        return Err(Mistake::Conflict("GROUPLIMIT needs GROUP"));
    } else if group.is_none() && weight.is_some() {
        return Err(Mistake::Conflict("GROUPWEIGHT needs GROUP"));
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
        return Err(Mistake::Conflict("BIND and NX concern a lease, and WINDOW gives none"));
    }
    parts.iter().try_for_each(|part| check(&part.request, owner.is_some()))?;
    let owner = owner.unwrap_or_else(|| args.session.new_owner());
    Ok(Command::Acquire(Acquire {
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

fn check(request: &Request, has_owner: bool) -> Result<(), Mistake> {
    let persists = request.ttl == Ttl::Persist;
    if persists && !has_owner {
        Err(Mistake::Conflict(
            "PERSIST needs OWNER, or a lost reply would leave a lease that nobody can release",
        ))
    } else if persists && request.binds {
        Err(Mistake::Conflict("BIND needs a TTL behind it, so it can't be used with PERSIST"))
    } else if request.slot && request.is_window {
        Err(Mistake::Conflict("SLOT needs a lease, and WINDOW gives none"))
    } else if request.slot && request.permits() > MAX_SLOTS {
        Err(Mistake::Conflict("SLOT can't be used with PERMITS above 64"))
    } else {
        Ok(())
    }
}
