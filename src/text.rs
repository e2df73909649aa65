//! Numbers in callers' bytes.

use std::ops::RangeInclusive;

use atoi::FromRadix10SignedChecked;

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
