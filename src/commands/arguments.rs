//! Reads arguments: the positional ones, then options in any order and letter case.

use std::ops::RangeInclusive;
use std::slice;

use redis_semaphore_core::{MAX_DURATION_MS, MAX_PERMITS, MAX_TOKEN, Ttl};

use super::error::{Failure, Shown};
use crate::server::Str;
use crate::store::integer;

const MAX_NAME_BYTES: usize = 1024;
const MAX_OWNER_BYTES: usize = 512;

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
pub const PERMITS: Number = count("PERMITS", 1, MAX_PERMITS);
pub const PRIORITY: Number = count("PRIORITY", i32::MIN as i64, i32::MAX as i64);
pub const TOKEN: Number = count("TOKEN", 0, MAX_TOKEN);
pub const COUNT: Number = count("COUNT", 1, 10_000);
pub const SET_LIMIT: Number = count("the limit", 0, MAX_PERMITS);
pub const DELTA: Number = count("delta", -MAX_PERMITS, MAX_PERMITS);
pub const TTL: Number = milliseconds("TTL", 1);
pub const BLOCK: Number = milliseconds("BLOCK", 0);

pub fn integer_in(digits: &[u8], range: RangeInclusive<i64>) -> Option<i64> {
    // The length goes first, so that a huge argument costs nothing.
    Some(digits)
        .filter(|digits| digits.len() <= 32)
        .and_then(integer)
        .filter(|number| range.contains(number))
}

pub struct Arguments<'a> {
    rest: slice::Iter<'a, Str>,
    /// A bit for each option that has been given.
    given: u32,
}

impl<'a> Arguments<'a> {
    pub fn new(args: &'a [Str]) -> Self {
        Self { rest: args.iter(), given: 0 }
    }

    pub fn name(&mut self) -> Result<&'a Str, Failure> {
        self.text("the name", MAX_NAME_BYTES)
    }

    pub fn owner(&mut self) -> Result<&'a Str, Failure> {
        self.text("OWNER", MAX_OWNER_BYTES)
    }

    fn text(&mut self, what: &'static str, max_bytes: usize) -> Result<&'a Str, Failure> {
        let text = self.rest.next().filter(|text| (1..=max_bytes).contains(&text.bytes().len()));
        text.ok_or(Failure::BadLength(what, max_bytes))
    }

    pub fn number(&mut self, number: &'static Number) -> Result<i64, Failure> {
        let value =
            self.rest.next().and_then(|text| integer_in(text.bytes(), number.min..=number.max));
        value.ok_or(Failure::BadNumber(number))
    }

    /// The next option, spelled as in `known`.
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
