//! Between callers' bytes and the module's own values.

use std::fmt;
use std::ops::RangeInclusive;

use atoi::FromRadix10SignedChecked;

/// A caller's bytes, cut short and escaped, so that they are safe in a reply or the log.
#[derive(Debug)]
pub struct Shown(Box<str>);

impl Shown {
    pub fn new(bytes: &[u8]) -> Self {
        let (start, rest) = bytes.split_at(bytes.len().min(100));
        Self(format!("{}{}", start.escape_ascii(), if rest.is_empty() { "" } else { "..." }).into())
    }
}

impl fmt::Display for Shown {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

pub fn integer(digits: &[u8]) -> Option<i64> {
    let (number, read) = i64::from_radix_10_signed_checked(digits);
    number.filter(|_| read == digits.len() && digits.last().is_some_and(u8::is_ascii_digit))
}

pub fn integer_in(digits: &[u8], range: RangeInclusive<i64>) -> Option<i64> {
    // The length goes first, so that a huge argument costs nothing.
    Some(digits)
        .filter(|digits| digits.len() <= 32)
        .and_then(integer)
        .filter(|number| range.contains(number))
}
