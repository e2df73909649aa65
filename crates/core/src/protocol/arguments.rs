//! Reads arguments: the positional ones, then options in any order and letter case.

use std::slice;

use atoi::FromRadix10SignedChecked;

use super::Session;
use crate::{GroupId, MAX_DURATION_MS, MAX_NAMES, MAX_PERMITS, MAX_TOKEN, Name, Owner, Shown, Ttl};

/// What is wrong with the arguments of a command. The text is the error reply.
#[derive(Debug, thiserror::Error)]
pub enum Mistake {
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
    #[error("ERR FOR takes each of the listed names at most once, which '{0}' is not")]
    BadFor(Shown),
}

/// A numeric argument, and what it takes.
#[derive(Debug)]
pub struct Number {
    pub name: &'static str,
    pub unit: &'static str,
    pub min: i64,
    pub max: i64,
}

impl Number {
    pub fn read(&self, digits: &[u8]) -> Option<i64> {
        // The length goes first, so that a huge argument costs nothing.
        let number = Some(digits).filter(|digits| digits.len() <= 32).and_then(integer);
        number.filter(|number| (self.min..=self.max).contains(number))
    }
}

pub fn integer(digits: &[u8]) -> Option<i64> {
    let (number, read) = i64::from_radix_10_signed_checked(digits);
    number.filter(|_| read == digits.len() && digits.last().is_some_and(u8::is_ascii_digit))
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
pub const HELD: Number = milliseconds("HELD", 0);
pub const SENIORITY: Number = milliseconds("SENIORITY", 0);

const MAX_NAME_BYTES: usize = 1024;
const MAX_OWNER_BYTES: usize = 512;
const MAX_INBOX_BYTES: usize = 512;
const MAX_GROUP_BYTES: usize = 512;

pub struct Arguments<'a, S: Session> {
    rest: slice::Iter<'a, S::Word>,
    pub session: &'a mut S,
    /// A bit for each option that has been given.
    given: u32,
}

impl<'a, S: Session> Arguments<'a, S> {
    pub fn new(words: &'a [S::Word], session: &'a mut S) -> Self {
        Self { rest: words.iter(), session, given: 0 }
    }

    pub fn name(&mut self) -> Result<Name, Mistake> {
        let text = self.text("the name", MAX_NAME_BYTES)?;
        Ok(self.session.name(text))
    }

    pub fn owner(&mut self) -> Result<Owner, Mistake> {
        self.text("OWNER", MAX_OWNER_BYTES).map(Into::into)
    }

    pub fn inbox(&mut self) -> Result<&'a [u8], Mistake> {
        self.text("the inbox", MAX_INBOX_BYTES)
    }

    pub fn group(&mut self) -> Result<GroupId, Mistake> {
        self.text("GROUP", MAX_GROUP_BYTES).map(Into::into)
    }

    /// Lets these of the `known` options be given again.
    pub fn allow_again(&mut self, options: &[&str], known: &[&str]) {
        for (index, _) in known.iter().enumerate().filter(|(_, option)| options.contains(option)) {
            self.given &= !(1 << index);
        }
    }

    fn text(&mut self, what: &'static str, max_bytes: usize) -> Result<&'a [u8], Mistake> {
        let text = self
            .rest
            .next()
            .map(AsRef::as_ref)
            .filter(|text| (1..=max_bytes).contains(&text.len()));
        text.ok_or(Mistake::BadLength(what, max_bytes))
    }

    pub fn number(&mut self, number: &'static Number) -> Result<i64, Mistake> {
        self.rest
            .next()
            .and_then(|text| number.read(text.as_ref()))
            .ok_or(Mistake::BadNumber(number))
    }

    /// Takes the next argument if it is this word.
    pub fn takes(&mut self, word: &str) -> bool {
        let next = self.rest.as_slice().first();
        next.is_some_and(|it| it.as_ref().eq_ignore_ascii_case(word.as_bytes()))
            && self.rest.next().is_some()
    }

    /// The next option, spelled as in `known`.
    #[inline(always)]
    pub fn option(
        &mut self,
        known: &'static [&'static str],
    ) -> Result<Option<&'static str>, Mistake> {
        let Some(word) = self.rest.next().map(AsRef::as_ref) else { return Ok(None) };
        let index = known.iter().position(|option| option.as_bytes().eq_ignore_ascii_case(word));
        let index = index.ok_or_else(|| Mistake::UnknownOption(Shown::new(word), known))?;
        if self.given & (1 << index) != 0 {
            return Err(Mistake::Repeated(known[index]));
        }
        self.given |= 1 << index;
        Ok(Some(known[index]))
    }
}

/// The length that `TTL` or `PERSIST` asks for, if either was given.
pub fn lease_length(ttl_ms: Option<i64>, persist: bool) -> Result<Option<Ttl>, Mistake> {
    match (ttl_ms, persist) {
        (Some(_), true) => Err(Mistake::Conflict("TTL and PERSIST can't be used together")),
        (None, true) => Ok(Some(Ttl::Persist)),
        (ttl_ms, false) => Ok(ttl_ms.map(Ttl::Millis)),
    }
}
