//! What a name, or one of its groups, has counted lately, in a size that doesn't depend on the calls.
//!
//! Calls that come within a sixtieth of their window share a *bucket*, which counts as though all had come
//! with the last of them. So a call may count too long, but never too short. The same record has the end
//! of a `SEM.PAUSE`, since both run out by themselves.

mod buckets;

use buckets::{Bucket, Buckets};
use serde::{Deserialize, Serialize};

use crate::{FOREVER, MAX_DURATION_MS, MAX_PERMITS, UnixMs};

const BUCKETS_PER_WINDOW: i64 = 60;
/// A window just under 120 ms has this many of 1 ms. Otherwise only callers that disagree come to it.
const MOST_BUCKETS: usize = 120;
/// An allowance is this share of the limit, and lasts for half a window, or this long if that is shorter.
const ALLOWANCES_PER_LIMIT: i64 = 10;
const LONGEST_ALLOWANCE_MS: i64 = 30_000;

/// A primary's time in office since the last fault. A clean handover continues it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Term {
    pub id: i64,
    /// A primary that this one has replaced answers no call after this time.
    pub since: UnixMs,
}

/// The order of the fields, here and below, is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// The semaphore's count of resets when this was written. Any other voids it.
    pub(crate) resets: i64,
    pub(crate) paused_until: UnixMs,
    /// The latest call's window and limit.
    pub(crate) latest_ms: i64,
    pub(crate) limit: Option<i64>,
    /// Buckets are kept for the longest window that a caller has used, until one such window after its last
    /// call. Then the longest of those whose calls outlast that takes over.
    longest_ms: i64,
    longest_until: UnixMs,
    runner_up_ms: i64,
    /// It rises with each new allowance, and tells which of two copies is the later.
    pub(crate) version: i64,
    pub(crate) allowance: Option<Allowance>,
    buckets: Buckets,
}

/// What this copy of a window may lack: calls that were answered before the disk or a replica had them.
/// Whoever inherits the copy through a fault counts them as spent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Allowance {
    pub permits: i64,
    pub until: UnixMs,
    pub term: i64,
    /// What was given back since it was issued, which an older copy still counts.
    pub given_back: i64,
}

/// Questions. A `length_ms` of `None` is the longest window that is remembered.
impl Window {
    fn remembered_ms(&self, length_ms: Option<i64>) -> i64 {
        length_ms.map_or(self.longest_ms, |length_ms| length_ms.min(self.longest_ms))
    }

    pub(crate) fn used(&self, length_ms: Option<i64>, now: UnixMs) -> i64 {
        self.buckets.permits_after(now - self.remembered_ms(length_ms))
    }

    /// When so many of the permits in use will have left the window, if it has that many.
    pub(crate) fn frees_at(
        &self,
        permits: i64,
        length_ms: Option<i64>,
        now: UnixMs,
    ) -> Option<UnixMs> {
        let (length_ms, mut freed) = (self.remembered_ms(length_ms), 0);
        let last =
            self.buckets.iter().filter(|bucket| bucket.at + length_ms > now).find(|bucket| {
                freed += bucket.permits;
                freed >= permits
            })?;
        Some(last.at + length_ms)
    }

    /// How many permits could be given back for a call that was counted at this time.
    pub(crate) fn counted_with(&self, at: UnixMs, now: UnixMs) -> i64 {
        let is_counted = at >= self.buckets.from && at + self.longest_ms >= now;
        let bucket = self.buckets.iter().find(|bucket| bucket.at > at).filter(|_| is_counted);
        bucket.map_or(0, |bucket| bucket.permits)
    }

    pub(crate) fn longest_ms(&self) -> i64 {
        self.longest_ms
    }

    /// From then on it says nothing.
    pub(crate) fn ends_at(&self) -> UnixMs {
        let allowed_until = self.allowance.map_or(0, |it| it.until + self.longest_ms);
        (self.longest_until + self.runner_up_ms).max(allowed_until).max(self.paused_until)
    }
}

/// Changes.
impl Window {
    /// Brings a stored copy up to date. A replica has no `term`, and takes it as it is.
    pub(crate) fn catch_up(&mut self, term: Option<Term>, now: UnixMs) {
        if let Some(term) = term
            && let Some(lost) = self.allowance.take_if(|allowance| allowance.term != term.id)
        {
            self.add(lost.permits, lost.until.min(now.max(term.since)), self.longest_ms);
        }
        if now >= self.longest_until && self.runner_up_ms > 0 {
            self.longest_ms = std::mem::take(&mut self.runner_up_ms);
            self.longest_until += self.longest_ms;
        }
        self.buckets.forget(now - self.longest_ms);
    }

    /// Counts a call that came in the millisecond `at`.
    pub(crate) fn count(&mut self, permits: i64, at: UnixMs, length_ms: i64) {
        if self.buckets.last.is_none() {
            self.buckets.from = at - 1;
        }
        self.latest_ms = length_ms;
        self.add(permits, at, length_ms);
    }

    fn add(&mut self, permits: i64, at: UnixMs, length_ms: i64) {
        // After a step back of the clock, or a charge, the buckets must still be in order.
        let end = self.buckets.last.map_or(at + 1, |last| last.at.max(at + 1));
        if length_ms >= self.longest_ms || at >= self.longest_until {
            (self.longest_ms, self.runner_up_ms) = (length_ms, 0);
            self.longest_until = self.longest_until.max(end + length_ms);
        } else if end + length_ms > self.longest_until {
            self.runner_up_ms = self.runner_up_ms.max(length_ms);
        }
        let cell = |end: UnixMs| (end - 1) / (length_ms / BUCKETS_PER_WINDOW).max(1);
        match self.buckets.last.as_mut().filter(|last| cell(last.at) == cell(end)) {
            Some(last) => last.absorb(Bucket { at: end, permits }),
            None => self.buckets.push(Bucket { at: end, permits }),
        }
        if self.buckets.len() > MOST_BUCKETS {
            self.buckets.rewrite(|all| merge_two(all, end, length_ms));
        }
    }

    /// Takes back up to this many permits of a call that is [counted](Self::counted_with) for this time.
    pub(crate) fn give_back(&mut self, permits: i64, at: UnixMs) {
        self.buckets.rewrite(|all| {
            if let Some(bucket) = all.iter_mut().find(|bucket| bucket.at > at) {
                bucket.permits = (bucket.permits - permits).max(0);
            }
        });
    }

    /// Takes a call's permits from the allowance, or notes what was given back, which is negative. It issues a
    /// new one when half is used, or when a fault would cost more than a whole one.
    pub(crate) fn spend_allowance(&mut self, permits: i64, limit: i64, term: i64, now_us: i64) {
        let (whole, now) = (limit / ALLOWANCES_PER_LIMIT, now_us / 1000);
        let length_ms = (self.longest_ms / 2).min(LONGEST_ALLOWANCE_MS);
        let rest = self.allowance.map(|it| Allowance {
            permits: it.permits - permits.max(0),
            given_back: it.given_back - permits.min(0),
            ..it
        });
        self.allowance = rest.filter(|rest| {
            (whole / 2 + 1..=whole - rest.given_back).contains(&rest.permits)
                && rest.until - now > length_ms / 2
        });
        if self.allowance.is_none() {
            self.allowance =
                Some(Allowance { permits: whole, until: now + length_ms, term, given_back: 0 });
            self.raise_version(now_us);
        }
    }

    pub(crate) fn raise_version(&mut self, now_us: i64) {
        self.version = now_us.max(self.version + 1);
    }

    /// The wall clock has stepped forward, which must end nothing early.
    pub(crate) fn postpone(&mut self, by_ms: i64) {
        self.allowance.iter_mut().for_each(|allowance| allowance.until += by_ms);
        self.longest_until += by_ms;
        self.buckets.postpone(by_ms);
    }
}

/// Merges the neighbours that are closest for their age, and so changes any window's count the least. It
/// spares those in this caller's window.
fn merge_two(buckets: &mut Vec<Bucket>, now: UnixMs, length_ms: i64) {
    let harm = |&index: &usize| {
        let [earlier, later] = [buckets[index], buckets[index + 1]];
        let spans_from = index.checked_sub(1).map_or(earlier.at, |it| buckets[it].at);
        (later.at + length_ms > now, (later.at - spans_from) * 1024 / (now - earlier.at + 1).max(1))
    };
    if let Some(index) = (0..buckets.len() - 1).min_by_key(harm) {
        let later = buckets.remove(index + 1);
        buckets[index].absorb(later);
    }
}

/// The stored form, in the postcard encoding.
impl Window {
    pub fn encode(&self) -> Vec<u8> {
        let mut head = [0; 256];
        let head = postcard::to_slice(self, &mut head).expect("twenty numbers fit");
        [head, &self.buckets.earlier[..]].concat()
    }

    /// Gives `None` for numbers that [`Self::encode`] would not have written.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut window, earlier) = postcard::take_from_bytes::<Self>(bytes).ok()?;
        let is_time = |time: &i64| (0..=FOREVER).contains(time);
        let is_count = |count: &i64| (0..=MAX_PERMITS).contains(count);
        window.buckets.earlier = earlier.into();
        let is_sane =
            [window.paused_until, window.longest_until, window.version / 1000].iter().all(is_time)
                && [window.latest_ms, window.longest_ms, window.runner_up_ms]
                    .iter()
                    .all(|length_ms| (0..=MAX_DURATION_MS).contains(length_ms))
                && window.limit.iter().all(is_count)
                && window.allowance.is_none_or(|it| {
                    is_count(&it.permits) && is_count(&it.given_back) && is_time(&it.until)
                })
                && window.buckets.is_sane();
        is_sane.then_some(window)
    }
}
