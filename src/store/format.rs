//! A semaphore's hash. Each value is decimal numbers between spaces, `-` standing for none.
//!
//! | Field | Format 1 | Format 2 adds | Format 3 adds |
//! |---|---|---|---|
//! | `semaphore` | format, set limit, latest limit, balance, extra permits, slots taken, token seen | grouped permits, limited groups, wide leases | windows, their end, resets, sweep debt, sweep cursor, 1 if a lease may have a digest |
//! | `o:<owner>` | token, TTL (-1 for ever; none, or 0 without a token, if revoked), slot, extra permits, ms from `acquired_at` to the token | a bar, further slots, a bar, the group | before the first bar, a digest of what its call counted in windows |
//! | `s:<level>:<index>` | 64 bits of the tree of slots, as a signed number | | |
//! | `g:<group>` | | used, set limit, latest limit | |
//! | `w`, `w:<group>` | | | a [`Window`](redis_semaphore_core::Window), in its own binary form |
//!
//! A value leaves out trailing `-`s, and writes a count of 0 as `-`, so that a plain lease takes some 22
//! bytes. A semaphore is in the lowest format that can say all that it has.

use std::sync::Arc;

use atoi::FromRadix10SignedChecked;
use redis_semaphore_core::protocol::integer;
use redis_semaphore_core::{
    Details, Error, GroupState, MAX_DURATION_MS, MAX_PERMITS, MAX_SLOTS, MAX_TOKEN, SlotWord,
    Summary, Ttl, WindowTotals,
};
use smallvec::SmallVec;

pub const SUMMARY_FIELD: &[u8] = b"semaphore";
pub const DETAILS_PREFIX: &[u8] = b"o:";
pub const GROUP_PREFIX: &[u8] = b"g:";
pub const WINDOW_FIELD: &[u8] = b"w";
pub const WINDOW_PREFIX: &[u8] = b"w:";
const NEWEST_FORMAT: i64 = 3;
const BAR: u8 = b'|';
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
    let is_plain = !summary.has_groups() && summary.wide_leases == 0;
    let windows = summary.windows;
    join(&[
        Some(if windows.count > 0 || summary.has_counted_leases {
            NEWEST_FORMAT
        } else if is_plain {
            1
        } else {
            2
        }),
        summary.set_limit,
        summary.latest_limit,
        Some(summary.balance),
        nonzero(summary.extra_permits),
        nonzero(summary.slots_taken),
        summary.token_seen,
        nonzero(summary.grouped_permits),
        nonzero(summary.limited_groups),
        nonzero(summary.wide_leases),
        nonzero(windows.count),
        nonzero(windows.until),
        nonzero(windows.resets),
        nonzero(windows.sweep_debt),
        nonzero(windows.cursor.cast_signed()),
        nonzero(summary.has_counted_leases.into()),
    ])
}

pub fn read_summary(text: &[u8]) -> Result<Summary, Error> {
    let Some(
        [
            Some(1..=NEWEST_FORMAT),
            set_limit,
            latest_limit,
            Some(balance),
            extra,
            slots,
            token_seen,
            grouped,
            limited,
            wide,
            windows,
            until,
            resets,
            sweep_debt,
            cursor,
            has_counted_leases,
        ],
    ) = split(text)
    else {
        let format = text.split(|&byte| byte == b' ').next().and_then(integer);
        return Err(format
            .filter(|&format| format > NEWEST_FORMAT)
            .map_or(Error::WrongType, Error::NewerFormat));
    };
    let is_sane =
        [set_limit, latest_limit, extra, slots, grouped, limited, wide, windows, until, resets]
            .iter()
            .all(|&count| within(count, 0, MAX_PERMITS))
            && [Some(balance), sweep_debt].iter().all(|&it| within(it, -MAX_PERMITS, MAX_PERMITS));
    let summary = Summary {
        set_limit,
        latest_limit,
        balance,
        extra_permits: extra.unwrap_or(0),
        slots_taken: slots.unwrap_or(0),
        token_seen,
        grouped_permits: grouped.unwrap_or(0),
        limited_groups: limited.unwrap_or(0),
        wide_leases: wide.unwrap_or(0),
        has_counted_leases: has_counted_leases.is_some(),
        windows: WindowTotals {
            count: windows.unwrap_or(0),
            until: until.unwrap_or(0),
            resets: resets.unwrap_or(0),
            sweep_debt: sweep_debt.unwrap_or(0),
            cursor: cursor.unwrap_or(0).cast_unsigned(),
        },
    };
    if is_sane { Ok(summary) } else { Err(Error::WrongType) }
}

pub fn write_group(state: GroupState) -> Text {
    join(&[nonzero(state.used), state.set_limit, state.latest_limit])
}

pub fn read_group(text: &[u8]) -> Option<GroupState> {
    let [used, set_limit, latest_limit] =
        split(text).filter(|counts| counts.iter().all(|&count| within(count, 0, MAX_PERMITS)))?;
    Some(GroupState { used: used.unwrap_or(0), set_limit, latest_limit })
}

pub fn write_details(details: &Details) -> Text {
    // A grant always has a TTL, so one without is revoked, and an older module still reads its weight.
    let ttl = match details {
        Details { is_revoked: true, token: None, .. } => Some(REVOKED_WITHOUT_TOKEN),
        _ => details.ttl.map(Ttl::ms_or_minus_one),
    };
    // A token is nearly always the time of its grant, in microseconds.
    let lead =
        details.token.zip(details.acquired_at).and_then(|(token, at)| nonzero(token / 1000 - at));
    let slots = details.slots();
    let mut text = join(&[
        details.token,
        ttl,
        slots.first().copied(),
        nonzero(details.permits - 1),
        lead,
        details.counted.map(i64::from),
    ]);
    if slots.len() > 1 || details.group.is_some() {
        text.push(BAR);
        text.extend(join(&slots.iter().skip(1).copied().map(Some).collect::<Vec<_>>()));
        text.push(BAR);
        text.extend_from_slice(details.group.as_deref().unwrap_or_default());
    }
    text
}

pub fn read_details(text: &[u8]) -> Option<Details> {
    let mut parts = text.splitn(3, |&byte| byte == BAR);
    let [token, ttl, slot, extra_permits, lead, counted] = split(parts.next()?)?;
    let slots = match slot {
        Some(first) => Some(read_slots(first, parts.next().unwrap_or_default())?),
        None => None,
    };
    let group = parts.nth(usize::from(slots.is_none())).filter(|id| !id.is_empty());
    let is_revoked =
        if token.is_some() { ttl.is_none() } else { ttl == Some(REVOKED_WITHOUT_TOKEN) };
    let ttl = ttl.filter(|_| !is_revoked);
    let is_sane = within(token, 0, MAX_TOKEN)
        && (ttl == Some(PERSIST) || within(ttl, 1, MAX_DURATION_MS))
        && within(lead, -MAX_TOKEN, MAX_TOKEN)
        && within(extra_permits, 0, MAX_PERMITS - 1);
    is_sane.then(|| Details {
        token,
        acquired_at: token.map(|token| token / 1000 - lead.unwrap_or(0)),
        ttl: ttl.map(Ttl::from_ms_or_minus_one),
        permits: extra_permits.unwrap_or(0) + 1,
        slots,
        group: group.map(Into::into),
        is_revoked,
        counted: counted.and_then(|digest| digest.try_into().ok()),
    })
}

fn read_slots(first: i64, further: &[u8]) -> Option<Arc<[i64]>> {
    let mut slots = vec![first];
    if !further.is_empty() {
        slots.extend(split::<{ MAX_SLOTS as usize - 1 }>(further)?.into_iter().flatten());
    }
    let is_sane = slots.is_sorted_by(|low, high| low < high)
        && slots.iter().all(|slot| (0..MAX_PERMITS).contains(slot));
    is_sane.then(|| slots.into())
}

fn nonzero(number: i64) -> Option<i64> {
    (number != 0).then_some(number)
}

fn within(number: Option<i64>, min: i64, max: i64) -> bool {
    number.is_none_or(|number| (min..=max).contains(&number))
}

fn join(numbers: &[Option<i64>]) -> Text {
    let kept =
        numbers.iter().rposition(Option::is_some).map_or(numbers.len().min(1), |last| last + 1);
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
