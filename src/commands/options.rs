//! The options of the two commands that acquire.

use std::sync::Arc;

use redis_semaphore_core::{MAX_SLOTS, Membership, Request, Ttl};
use smallvec::SmallVec;

use super::arguments::{Arguments, lease_length};
use super::error::Failure;
use super::number::{BLOCK, GROUP_LIMIT, LIMIT, PERMITS, PRIORITY, SENIORITY, TTL};
use crate::server::{Context, Str};
use crate::settings;
use crate::text::Shown;

/// The first few may be given once more after each `FOR`.
const KNOWN: &[&str] = &[
    "LIMIT",
    "TTL",
    "PERSIST",
    "PERMITS",
    "SLOT",
    "FOR",
    "OWNER",
    "BLOCK",
    "PRIORITY",
    "NX",
    "BIND",
    "INBOX",
    "SENIORITY",
    "GROUP",
    "GROUPLIMIT",
];
const REPEATABLE: usize = 6;
const KNOWN_FOR_ONE_NAME: &[&str] = &[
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
];

#[derive(Default)]
pub struct Options<'a> {
    /// One for each name.
    pub requests: SmallVec<[Request; 1]>,
    pub owner: Option<&'a Str>,
    pub block_ms: Option<i64>,
    pub inbox: Option<&'a Str>,
    pub seniority_ms: i64,
}

/// The options that can differ from name to name.
#[derive(Clone, Copy, Default)]
struct Share {
    limit: Option<i64>,
    ttl_ms: Option<i64>,
    persist: bool,
    permits: Option<i64>,
    slot: bool,
}

impl<'a> Options<'a> {
    /// `listed` are the names of a `SEM.MACQUIRE`.
    #[inline(always)]
    pub fn parse(
        context: &Context,
        mut args: Arguments<'a>,
        listed: &[&Str],
    ) -> Result<Self, Failure> {
        let known = if listed.is_empty() { KNOWN_FOR_ONE_NAME } else { KNOWN };
        let (mut options, mut common) =
            (Self::default(), Request::new(None, settings::default_ttl()));
        let (mut for_all, mut for_one) = (Share::default(), Vec::<(usize, Share)>::new());
        let (mut group, mut group_limit) = (None, None);
        while let Some(option) = args.option(known)? {
            let share = for_one.last_mut().map_or(&mut for_all, |(_, share)| share);
            match option {
                "LIMIT" => share.limit = Some(args.number(&LIMIT)?),
                "TTL" => share.ttl_ms = Some(args.number(&TTL)?),
                "PERSIST" => share.persist = true,
                "PERMITS" => share.permits = Some(args.number(&PERMITS)?),
                "SLOT" => share.slot = true,
                "OWNER" => options.owner = Some(args.owner()?),
                "BLOCK" => options.block_ms = Some(args.number(&BLOCK)?),
                "PRIORITY" => common.priority = args.number(&PRIORITY)? as i32,
                "NX" => common.only_if_new = true,
                "BIND" => common.binds = true,
                "INBOX" => options.inbox = Some(args.inbox()?),
                "SENIORITY" => options.seniority_ms = args.number(&SENIORITY)?,
                "GROUP" => group = Some(args.group()?),
                "GROUPLIMIT" => group_limit = Some(args.number(&GROUP_LIMIT)?),
                _ => {
                    let name = args.name()?.bytes();
                    let index = listed.iter().position(|listed| listed.bytes() == name);
                    let index =
                        index.filter(|&index| for_one.iter().all(|&(given, _)| given != index));
                    for_one.push((
                        index.ok_or_else(|| Failure::BadFor(Shown::new(name)))?,
                        Share::default(),
                    ));
                    args.allow_again(REPEATABLE);
                }
            }
        }
        if group.is_none() && group_limit.is_some() {
            return Err(Failure::Conflict("GROUPLIMIT needs GROUP"));
        }
        if common.binds && options.inbox.is_none() && context.is_script() {
            return Err(Failure::Conflict(
                "BIND can't be used in a script, which has no connection of its own",
            ));
        }

        for_all.apply(&mut common)?;
        (1..listed.len()).for_each(|_| options.requests.push(common.clone()));
        options.requests.push(common);
        for (index, share) in for_one {
            share.apply(&mut options.requests[index])?;
        }
        options.requests[0].group = group.map(|id| Arc::new(Membership { id, limit: group_limit }));
        options.requests.iter().try_for_each(|request| check(request, options.owner))?;
        Ok(options)
    }
}

impl Share {
    fn apply(self, request: &mut Request) -> Result<(), Failure> {
        request.ttl = lease_length(self.ttl_ms, self.persist)?.unwrap_or(request.ttl);
        request.limit = self.limit.or(request.limit);
        request.permits = self.permits.or(request.permits);
        request.slot |= self.slot;
        Ok(())
    }
}

fn check(request: &Request, owner: Option<&Str>) -> Result<(), Failure> {
    let persists = request.ttl == Ttl::Persist;
    if persists && owner.is_none() {
        Err(Failure::Conflict(
            "PERSIST needs OWNER, or a lost reply would leave a lease that nobody can release",
        ))
    } else if persists && request.binds {
        Err(Failure::Conflict("BIND needs a TTL behind it, so it can't be used with PERSIST"))
    } else if request.slot && request.permits() > MAX_SLOTS {
        Err(Failure::Conflict("SLOT can't be used with PERMITS above 64"))
    } else {
        Ok(())
    }
}
