//! Reads arguments: the positional ones, then options in any order and letter case.

use std::slice;

use redis_semaphore_core::{
    GroupId, MAX_DURATION_MS, MAX_NAMES, MAX_PERMITS, MAX_TOKEN, Name, Owner, Shown, Ttl,
};

use crate::driver::Driver;
use crate::server::Str;
use crate::text::integer_in;

/// Why a command fails before it reaches the node. The text is the error reply.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("ERR unknown option '{}': this command takes {}", .0, .1.join(", "))]
    UnknownOption(Shown, &'static [&'static str]),
    #[error("ERR {0} is given more than once")]
    Repeated(&'static str),
    #[error("ERR {0}")]
    Conflict(&'static str),
    #[error("ERR {} takes an integer{} from {} to {}", .0.name, .0.unit, .0.min, .0.max)]
    BadNumber(&'static Number),
    #[error("ERR {0} takes 1 to {1} bytes")]
    BadLength(&'static str, usize),
    #[error(
        "NOPERM no permission for '{0}': a semaphore needs its name, and that with :owners and :fencing"
    )]
    NoPermission(Shown),
    #[error("CROSSSLOT in a cluster a semaphore's name needs a hash tag, such as '{{{0}}}'")]
    NoHashTag(Shown),
    #[error("CROSSSLOT the names must share a hash tag")]
    SeveralSlots,
    #[error("ERR '{0}' is listed twice, or is a key of another of the semaphores")]
    SharedKey(Shown),
    #[error("ERR FOR takes each of the listed names at most once, which '{0}' is not")]
    BadFor(Shown),
    #[error("TRYAGAIN this semaphore's slot is being moved")]
    SlotOnTheMove,
    #[error("READONLY this command needs the primary: a replica may be behind")]
    OnReplica,
    #[error("ERR a semaphore command can't run inside another")]
    Reentered,
}

/// A numeric argument, and what it takes.
#[derive(Debug)]
pub struct Number {
    pub name: &'static str,
    pub unit: &'static str,
    pub min: i64,
    pub max: i64,
}

const fn count(name: &'static str, min: i64, max: i64) -> Number {
    Number { name, unit: "", min, max }
}

const fn milliseconds(name: &'static str, min: i64) -> Number {
    Number { name, unit: " of milliseconds", min, max: MAX_DURATION_MS }
}

pub const LIMIT: Number = count("LIMIT", 1, MAX_PERMITS);
pub const GROUP_LIMIT: Number = count("GROUPLIMIT", 1, MAX_PERMITS);
pub const GROUP_WEIGHT: Number = count("GROUPWEIGHT", 1, 1_000);
pub const MAX_WAITERS: Number = count("MAXWAITERS", 0, MAX_PERMITS);
pub const NUMKEYS: Number = count("numkeys", 1, MAX_NAMES as i64);
pub const PERMITS: Number = count("PERMITS", 1, MAX_PERMITS);
pub const PRIORITY: Number = count("PRIORITY", i32::MIN as i64, i32::MAX as i64);
pub const TOKEN: Number = count("TOKEN", 0, MAX_TOKEN);
pub const TAG: Number = count("TAG", 0, MAX_TOKEN);
pub const COUNT: Number = count("COUNT", 1, 10_000);
pub const SET_LIMIT: Number = count("the limit", 0, MAX_PERMITS);
pub const DELTA: Number = count("delta", -MAX_PERMITS, MAX_PERMITS);
pub const TTL: Number = milliseconds("TTL", 1);
pub const WINDOW: Number = milliseconds("WINDOW", 1);
pub const PAUSE: Number =
    Number { name: "the pause", unit: " of milliseconds, or OFF,", min: 0, max: MAX_DURATION_MS };
pub const BLOCK: Number = milliseconds("BLOCK", 0);
pub const SENIORITY: Number = milliseconds("SENIORITY", 0);

const MAX_NAME_BYTES: usize = 1024;
const MAX_OWNER_BYTES: usize = 512;
const MAX_INBOX_BYTES: usize = 512;
const MAX_GROUP_BYTES: usize = 512;

pub struct Arguments<'a> {
    rest: slice::Iter<'a, Str>,
    db: i32,
    pub driver: &'a mut Driver,
    /// A bit for each option that has been given.
    given: u32,
}

impl<'a> Arguments<'a> {
    pub fn new(args: &'a [Str], db: i32, driver: &'a mut Driver) -> Self {
        Self { rest: args.iter(), db, driver, given: 0 }
    }

    pub fn name(&mut self) -> Result<Name, Failure> {
        let text = self.text("the name", MAX_NAME_BYTES)?;
        Ok(self.driver.name(self.db, text))
    }

    pub fn owner(&mut self) -> Result<Owner, Failure> {
        self.text("OWNER", MAX_OWNER_BYTES).map(Into::into)
    }

    pub fn inbox(&mut self) -> Result<&'a [u8], Failure> {
        self.text("the inbox", MAX_INBOX_BYTES)
    }

    pub fn group(&mut self) -> Result<GroupId, Failure> {
        self.text("GROUP", MAX_GROUP_BYTES).map(Into::into)
    }

    /// Lets these of the `known` options be given again.
    pub fn allow_again(&mut self, options: &[&str], known: &[&str]) {
        for (index, _) in known.iter().enumerate().filter(|(_, option)| options.contains(option)) {
            self.given &= !(1 << index);
        }
    }

    fn text(&mut self, what: &'static str, max_bytes: usize) -> Result<&'a [u8], Failure> {
        let text =
            self.rest.next().map(Str::bytes).filter(|text| (1..=max_bytes).contains(&text.len()));
        text.ok_or(Failure::BadLength(what, max_bytes))
    }

    pub fn number(&mut self, number: &'static Number) -> Result<i64, Failure> {
        let value =
            self.rest.next().and_then(|text| integer_in(text.bytes(), number.min..=number.max));
        value.ok_or(Failure::BadNumber(number))
    }

    /// Takes the next argument if it is this word.
    pub fn takes(&mut self, word: &str) -> bool {
        let next = self.rest.as_slice().first();
        next.is_some_and(|it| it.bytes().eq_ignore_ascii_case(word.as_bytes()))
            && self.rest.next().is_some()
    }

    /// The next option, spelled as in `known`.
    #[inline(always)]
    pub fn option(
        &mut self,
        known: &'static [&'static str],
    ) -> Result<Option<&'static str>, Failure> {
        let Some(word) = self.rest.next().map(Str::bytes) else { return Ok(None) };
        let index = known.iter().position(|option| option.as_bytes().eq_ignore_ascii_case(word));
        let index = index.ok_or_else(|| Failure::UnknownOption(Shown::new(word), known))?;
        if self.given & (1 << index) != 0 {
            return Err(Failure::Repeated(known[index]));
        }
        self.given |= 1 << index;
        Ok(Some(known[index]))
    }
}

/// The length that `TTL` or `PERSIST` asks for, if either was given.
pub fn lease_length(ttl_ms: Option<i64>, persist: bool) -> Result<Option<Ttl>, Failure> {
    match (ttl_ms, persist) {
        (Some(_), true) => Err(Failure::Conflict("TTL and PERSIST can't be used together")),
        (None, true) => Ok(Some(Ttl::Persist)),
        (ttl_ms, false) => Ok(ttl_ms.map(Ttl::Millis)),
    }
}
