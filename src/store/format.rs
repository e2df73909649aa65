//! Format 1 of the details hash. Each value is decimal numbers between spaces, `-` standing for none.
//!
//! | Field | Value |
//! |---|---|
//! | `semaphore` | format, set limit, latest limit, balance, extra permits, slots taken, token seen |
//! | `o:<owner>` | token, TTL (-1 for ever; none, or 0 without a token, if revoked), slot, extra permits, ms from `acquired_at` to the token |
//! | `s:<level>:<index>` | 64 bits of the tree of slots, as a signed number |
//!
//! A value leaves out trailing `-`s. A record writes its two counts as `-` when they are 0, so that
//! a plain lease takes some 22 bytes.

use atoi::FromRadix10SignedChecked;
use redis_semaphore_core::{
    Error, MAX_DURATION_MS, MAX_PERMITS, MAX_TOKEN, Record, SlotWord, Summary, Ttl,
};
use smallvec::SmallVec;

use crate::text::integer;

pub const SUMMARY_FIELD: &[u8] = b"semaphore";
pub const RECORD_PREFIX: &[u8] = b"o:";
const FORMAT: i64 = 1;
const PERSIST: i64 = -1;
const REVOKED_WITHOUT_TOKEN: i64 = 0;

pub type Text = SmallVec<[u8; 128]>;

pub fn slot_field(word: SlotWord) -> Text {
    let mut field = Text::from_slice(b"s:");
    field.extend_from_slice(itoa::Buffer::new().format(word.level).as_bytes());
    field.push(b':');
    field.extend_from_slice(itoa::Buffer::new().format(word.index).as_bytes());
    field
}

pub fn write_summary(summary: &Summary) -> Text {
    join(&[
        Some(FORMAT),
        summary.set_limit,
        summary.latest_limit,
        Some(summary.balance),
        nonzero(summary.extra_permits),
        nonzero(summary.slots_taken),
        summary.token_seen,
    ])
}

pub fn read_summary(text: &[u8]) -> Result<Summary, Error> {
    let summary = match split(text) {
        Some(
            [
                Some(FORMAT),
                set_limit,
                latest_limit,
                Some(balance),
                extra_permits,
                slots_taken,
                token_seen,
            ],
        ) => {
            let (extra_permits, slots_taken) =
                (extra_permits.unwrap_or(0), slots_taken.unwrap_or(0));
            Summary { set_limit, latest_limit, balance, extra_permits, slots_taken, token_seen }
        }
        _ => {
            let format = text.split(|&byte| byte == b' ').next().and_then(integer);
            return Err(format
                .filter(|&format| format > FORMAT)
                .map_or(Error::WrongType, Error::NewerFormat));
        }
    };
    let counts = [
        summary.set_limit,
        summary.latest_limit,
        Some(summary.extra_permits),
        Some(summary.slots_taken),
    ];
    let is_sane = counts.into_iter().all(|count| within(count, 0, MAX_PERMITS))
        && within(Some(summary.balance), -MAX_PERMITS, MAX_PERMITS);
    if is_sane { Ok(summary) } else { Err(Error::WrongType) }
}

pub fn write_record(record: &Record) -> Text {
    // A grant always has a TTL, so one without is revoked, and an older module still reads its weight.
    let ttl = match record {
        Record { is_revoked: true, token: None, .. } => Some(REVOKED_WITHOUT_TOKEN),
        _ => record.ttl.map(Ttl::ms_or_minus_one),
    };
    // A token is nearly always the time of its grant, in microseconds.
    let lead =
        record.token.zip(record.acquired_at).and_then(|(token, at)| nonzero(token / 1000 - at));
    join(&[record.token, ttl, record.slot, nonzero(record.permits - 1), lead])
}

pub fn read_record(text: &[u8]) -> Option<Record> {
    let [token, ttl, slot, extra_permits, lead] = split(text)?;
    let is_revoked =
        if token.is_some() { ttl.is_none() } else { ttl == Some(REVOKED_WITHOUT_TOKEN) };
    let ttl = ttl.filter(|_| !is_revoked);
    let is_sane = within(token, 0, MAX_TOKEN)
        && (ttl == Some(PERSIST) || within(ttl, 1, MAX_DURATION_MS))
        && within(lead, -MAX_TOKEN, MAX_TOKEN)
        && within(extra_permits, 0, MAX_PERMITS - 1)
        && within(slot, 0, MAX_PERMITS - 1);
    is_sane.then(|| Record {
        token,
        acquired_at: token.map(|token| token / 1000 - lead.unwrap_or(0)),
        ttl: ttl.map(Ttl::from_ms_or_minus_one),
        permits: extra_permits.unwrap_or(0) + 1,
        slot,
        is_revoked,
    })
}

fn nonzero(number: i64) -> Option<i64> {
    (number != 0).then_some(number)
}

fn within(number: Option<i64>, min: i64, max: i64) -> bool {
    number.is_none_or(|number| (min..=max).contains(&number))
}

fn join(numbers: &[Option<i64>]) -> Text {
    let kept = numbers.iter().rposition(Option::is_some).unwrap_or(0) + 1;
    let mut text = Text::new();
    for number in &numbers[..kept] {
        match number {
            Some(number) => text.extend_from_slice(itoa::Buffer::new().format(*number).as_bytes()),
            None => text.push(b'-'),
        }
        text.push(b' ');
    }
    text.pop();
    text
}

fn split<const N: usize>(mut text: &[u8]) -> Option<[Option<i64>; N]> {
    let mut numbers = [None; N];
    for number in &mut numbers {
        let (value, length) = i64::from_radix_10_signed_checked(text);
        let (word, rest) = text.split_at(length);
        *number = if word == b"-" {
            None
        } else {
            Some(value.filter(|_| word.last().is_some_and(u8::is_ascii_digit))?)
        };
        if rest.is_empty() {
            return Some(numbers);
        }
        text = rest.strip_prefix(b" ")?;
    }
    None
}
