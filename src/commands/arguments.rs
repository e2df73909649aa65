//! Reads arguments: the positional ones, then options in any order and letter case.

use std::slice;

use redis_semaphore_core::{GroupId, Ttl};

use super::error::Failure;
use super::number::Number;
use crate::server::Str;
use crate::text::{Shown, integer_in};

const MAX_NAME_BYTES: usize = 1024;
const MAX_OWNER_BYTES: usize = 512;
const MAX_INBOX_BYTES: usize = 512;
const MAX_GROUP_BYTES: usize = 512;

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

    pub fn inbox(&mut self) -> Result<&'a Str, Failure> {
        self.text("the inbox", MAX_INBOX_BYTES)
    }

    pub fn group(&mut self) -> Result<GroupId, Failure> {
        self.text("GROUP", MAX_GROUP_BYTES).map(|id| id.bytes().into())
    }

    /// Lets the first `count` known options be given again.
    pub fn allow_again(&mut self, count: usize) {
        self.given &= u32::MAX << count;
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
