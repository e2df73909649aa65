//! Reads a command's words into a [`Command`].

use super::arguments::{
    Arguments, BLOCK, COUNT, DELTA, HELD, Mistake, NUMKEYS, PAUSE, PERMITS, SET_LIMIT, TAG, TOKEN,
    TTL, WINDOW, lease_length,
};
use super::{Session, Verb, acquire};
use crate::{Change, Command, GroupId, LeaseRef, Settlement, StatusQuery, Tagged, Update};

const DEFAULT_EVENTS: i64 = 1_000;
const DEFAULT_LISTED: i64 = 100;

/// `words` are those after the command's name. The server has checked that there are not too many.
#[inline(always)]
pub fn parse<S: Session>(
    verb: Verb,
    words: &[S::Word],
    session: &mut S,
) -> Result<Command, Mistake> {
    let mut args = Arguments::new(words, session);
    match verb {
        Verb::Acquire => {
            let name = args.name()?;
            acquire::parse(args, &[name], false)
        }
        Verb::AcquireAll => {
            let count = args.number(&NUMKEYS)?;
            let names = (0..count).map(|_| args.name()).collect::<Result<Vec<_>, _>>()?;
            acquire::parse(args, &names, true)
        }
        Verb::Listen => listen(args),
        Verb::Refresh => update(name_and_owner(&mut args)?, Change::Refresh(None), args),
        Verb::Release => update(name_and_owner(&mut args)?, Change::Release, args),
        Verb::Resize => {
            let (lease, permits) = (name_and_owner(&mut args)?, args.number(&PERMITS)?);
            update(lease, Change::Resize(permits), args)
        }
        Verb::Revoke => {
            let mut lease = name_and_owner(&mut args)?;
            while args.option(&["TOKEN"])?.is_some() {
                lease.token = Some(args.number(&TOKEN)?);
            }
            Ok(Command::Revoke(lease))
        }
        Verb::Check => {
            let (lease, token) = (name_and_owner(&mut args)?, args.number(&TOKEN)?);
            Ok(Command::Check(LeaseRef { token: Some(token), ..lease }))
        }
        Verb::Settle => settle(args),
        Verb::Pause => {
            let name = args.name()?;
            let length_ms = if args.takes("OFF") { None } else { Some(args.number(&PAUSE)?) };
            Ok(Command::Pause { name, group: optional_group(args)?, length_ms })
        }
        Verb::Status => status(args),
        Verb::Queues => {
            let (mut most, mut held_ms) = (DEFAULT_LISTED, None);
            while let Some(option) = args.option(&["COUNT", "HELD"])? {
                match option {
                    "COUNT" => most = args.number(&COUNT)?,
                    _ => held_ms = Some(args.number(&HELD)?),
                }
            }
            Ok(Command::Queues { most: most as usize, held_ms })
        }
        Verb::SetLimit => set_limit(args),
        Verb::IncrLimit => {
            Ok(Command::IncrLimit { name: args.name()?, delta: args.number(&DELTA)? })
        }
        Verb::UnsetLimit => {
            Ok(Command::UnsetLimit { name: args.name()?, group: optional_group(args)? })
        }
        Verb::Cleanup => args.name().map(Command::Cleanup),
        Verb::Reset => args.name().map(Command::Reset),
        Verb::EndGrace => Ok(Command::EndGrace),
    }
}

/// How many names follow the first word of `SEM.MACQUIRE`, or 0 if that is no valid count.
pub fn count_names(first_word: &[u8]) -> usize {
    NUMKEYS.read(first_word).unwrap_or(0) as usize
}

fn listen(mut args: Arguments<impl Session>) -> Result<Command, Mistake> {
    let (inbox, mut block_ms, mut most) = (args.inbox()?.into(), None, DEFAULT_EVENTS);
    while let Some(option) = args.option(&["BLOCK", "COUNT"])? {
        match option {
            "BLOCK" => block_ms = Some(args.number(&BLOCK)?),
            _ => most = args.number(&COUNT)?,
        }
    }
    Ok(Command::Listen { inbox, most: most as usize, block_ms })
}

/// The last two are for `SEM.REFRESH` alone.
const UPDATE_OPTIONS: &[&str] = &["TOKEN", "INBOX", "TAG", "TTL", "PERSIST"];

fn name_and_owner(args: &mut Arguments<impl Session>) -> Result<LeaseRef, Mistake> {
    Ok(LeaseRef { name: args.name()?, owner: args.owner()?, token: None })
}

/// Reads the options of a refresh, a resize or a release. A refresh's length is among them.
fn update(
    mut lease: LeaseRef,
    change: Change,
    mut args: Arguments<impl Session>,
) -> Result<Command, Mistake> {
    let is_refresh = matches!(change, Change::Refresh(_));
    let (mut inbox, mut tag, mut ttl_ms, mut persist) = (None, None, None, false);
    while let Some(option) =
        args.option(if is_refresh { UPDATE_OPTIONS } else { &UPDATE_OPTIONS[..3] })?
    {
        match option {
            "TOKEN" => lease.token = Some(args.number(&TOKEN)?),
            "INBOX" => inbox = Some(args.inbox()?),
            "TAG" => tag = Some(args.number(&TAG)?),
            "TTL" => ttl_ms = Some(args.number(&TTL)?),
            _ => persist = true,
        }
    }
    if tag.is_some() && inbox.is_none() {
        return Err(Mistake::Conflict("TAG needs INBOX"));
    }
    let change = if is_refresh { Change::Refresh(lease_length(ttl_ms, persist)?) } else { change };
    let inbox = inbox.map(|inbox| Tagged { inbox: inbox.into(), tag: tag.unwrap_or(0) });
    Ok(Command::Update(Update { lease, change, inbox }))
}

fn settle(mut args: Arguments<impl Session>) -> Result<Command, Mistake> {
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

fn status(mut args: Arguments<impl Session>) -> Result<Command, Mistake> {
    let name = args.name()?;
    let (mut owner, mut full, mut count, mut group) = (None, false, None, None);
    while let Some(option) = args.option(&["OWNER", "FULL", "COUNT", "GROUP"])? {
        match option {
            "OWNER" => owner = Some(args.owner()?),
            "FULL" => full = true,
            "GROUP" => group = Some(args.group()?),
            _ => count = Some(args.number(&COUNT)?),
        }
    }
    if count.is_some() && !full {
        return Err(Mistake::Conflict("COUNT needs FULL"));
    }
    let most = full.then_some(count.unwrap_or(DEFAULT_LISTED) as usize);
    Ok(Command::Status(StatusQuery { name, owner, most, group }))
}

fn set_limit(mut args: Arguments<impl Session>) -> Result<Command, Mistake> {
    let (name, limit) = (args.name()?, args.number(&SET_LIMIT)?);
    let (mut only_if_unset, mut group) = (false, None);
    while let Some(option) = args.option(&["NX", "GROUP"])? {
        match option {
            "NX" => only_if_unset = true,
            _ => group = Some(args.group()?),
        }
    }
    Ok(Command::SetLimit { name, group, limit, only_if_unset })
}

fn optional_group(mut args: Arguments<impl Session>) -> Result<Option<GroupId>, Mistake> {
    let mut group = None;
    while args.option(&["GROUP"])?.is_some() {
        group = Some(args.group()?);
    }
    Ok(group)
}
