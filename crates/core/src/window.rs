//! What a name, or one of its groups, has counted lately, in a size that doesn't depend on the calls.
//!
//! Calls that come within a sixtieth of their window share a *bucket*, which counts as though all had come
//! with the last of them. So a call may count too long, but never too short. The same record has the end
//! of a `SEM.PAUSE`, since both run out by themselves.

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
    /// Calls from before this time are in no bucket.
    counts_from: UnixMs,
    /// It rises with each new allowance, and tells which of two copies is the later.
    pub(crate) version: i64,
    pub(crate) allowance: Option<Allowance>,
    /// Oldest first.
    buckets: Vec<Bucket>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Bucket {
    /// Just after its last call. In the stored form it counts from the bucket before.
    at: UnixMs,
    permits: i64,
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
    fn live(&self, length_ms: Option<i64>, now: UnixMs) -> &[Bucket] {
        let length_ms = length_ms.unwrap_or(self.longest_ms).min(self.longest_ms);
        &self.buckets[self.buckets.partition_point(|bucket| bucket.at + length_ms <= now)..]
    }

    pub(crate) fn used(&self, length_ms: Option<i64>, now: UnixMs) -> i64 {
        self.live(length_ms, now).iter().map(|bucket| bucket.permits).sum()
    }

    /// When so many of the permits in use will have left the window, if it has that many.
    pub(crate) fn frees_at(
        &self,
        permits: i64,
        length_ms: Option<i64>,
        now: UnixMs,
    ) -> Option<UnixMs> {
        let mut freed = 0;
        let last = self.live(length_ms, now).iter().find(|bucket| {
            freed += bucket.permits;
            freed >= permits
        })?;
        Some(last.at + length_ms.unwrap_or(self.longest_ms).min(self.longest_ms))
    }

    /// How many permits could be given back for a call that was counted at this time.
    pub(crate) fn counted_with(&self, at: UnixMs, now: UnixMs) -> i64 {
        self.bucket_of(at, now).map_or(0, |index| self.buckets[index].permits)
    }

    fn bucket_of(&self, at: UnixMs, now: UnixMs) -> Option<usize> {
        let is_counted = at >= self.counts_from && at + self.longest_ms >= now;
        let index = self.buckets.partition_point(|bucket| bucket.at <= at);
        (is_counted && index < self.buckets.len()).then_some(index)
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
        let gone = self.buckets.len() - self.live(None, now).len();
        if let Some(last) = self.buckets.drain(..gone).next_back() {
            self.counts_from = last.at;
        }
    }

    /// Counts a call that came in the millisecond `at`.
    pub(crate) fn count(&mut self, permits: i64, at: UnixMs, length_ms: i64) {
        if self.buckets.is_empty() {
            self.counts_from = at - 1;
        }
        self.latest_ms = length_ms;
        self.add(permits, at, length_ms);
    }

    fn add(&mut self, permits: i64, at: UnixMs, length_ms: i64) {
        // After a step back of the clock, or a charge, the buckets must still be in order.
        let end = self.buckets.last().map_or(at + 1, |last| last.at.max(at + 1));
        if length_ms >= self.longest_ms || at >= self.longest_until {
            (self.longest_ms, self.runner_up_ms) = (length_ms, 0);
            self.longest_until = self.longest_until.max(end + length_ms);
        } else if end + length_ms > self.longest_until {
            self.runner_up_ms = self.runner_up_ms.max(length_ms);
        }
        let cell = |end: UnixMs| (end - 1) / (length_ms / BUCKETS_PER_WINDOW).max(1);
        match self.buckets.last_mut().filter(|last| cell(last.at) == cell(end)) {
            Some(last) => last.absorb(Bucket { at: end, permits }),
            None => self.buckets.push(Bucket { at: end, permits }),
        }
        if self.buckets.len() > MOST_BUCKETS {
            self.merge_two(end, length_ms);
        }
    }

    /// Merges the neighbours that are closest for their age, and so changes any window's count the least. It
    /// spares those in this caller's window.
    fn merge_two(&mut self, now: UnixMs, length_ms: i64) {
        let harm = |&index: &usize| {
            let [earlier, later] = [self.buckets[index], self.buckets[index + 1]];
            let spans_from = index.checked_sub(1).map_or(earlier.at, |it| self.buckets[it].at);
            (later.at + length_ms > now, (later.at - spans_from) * 1024 / (now - earlier.at + 1))
        };
        if let Some(index) = (0..self.buckets.len() - 1).min_by_key(harm) {
            let later = self.buckets.remove(index + 1);
            self.buckets[index].absorb(later);
        }
    }

    /// Takes back up to this many permits of a call that was counted at this time.
    pub(crate) fn give_back(&mut self, permits: i64, at: UnixMs, now: UnixMs) {
        if let Some(index) = self.bucket_of(at, now) {
            self.buckets[index].permits = (self.buckets[index].permits - permits).max(0);
        }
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
        let allowed_until = self.allowance.as_mut().map(|allowance| &mut allowance.until);
        let times = self.buckets.iter_mut().map(|bucket| &mut bucket.at);
        for time in
            times.chain([&mut self.longest_until, &mut self.counts_from]).chain(allowed_until)
        {
            *time += by_ms;
        }
    }
}

impl Bucket {
    fn absorb(&mut self, later: Self) {
        *self = Self { at: later.at, permits: (self.permits + later.permits).min(MAX_PERMITS) };
    }
}

/// The stored form, in the postcard encoding.
impl Window {
    pub fn encode(&self) -> Vec<u8> {
        let (mut stored, mut before) = (self.clone(), self.counts_from);
        for bucket in &mut stored.buckets {
            bucket.at -= std::mem::replace(&mut before, bucket.at);
        }
        let bytes = Vec::with_capacity(80 + 6 * self.buckets.len());
        postcard::to_extend(&stored, bytes).expect("a vector takes any window")
    }

    /// Gives `None` for anything that [`Self::encode`] would not have written.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut window: Self = postcard::from_bytes(bytes).ok()?;
        let is_time = |time: &i64| (0..=FOREVER).contains(time);
        let is_count = |count: &i64| (0..=MAX_PERMITS).contains(count);
        let Self { paused_until, longest_until, counts_from, .. } = window;
        let is_sane =
            [paused_until, longest_until, counts_from, window.version / 1000].iter().all(is_time)
                && [window.latest_ms, window.longest_ms, window.runner_up_ms]
                    .iter()
                    .all(|length_ms| (0..=MAX_DURATION_MS).contains(length_ms))
                && window.limit.iter().all(is_count)
                && window.allowance.is_none_or(|it| {
                    is_count(&it.permits) && is_count(&it.given_back) && is_time(&it.until)
                })
                && window.buckets.len() <= MOST_BUCKETS
                && window.buckets.iter().all(|it| is_time(&it.at) && is_count(&it.permits));
        let mut before = is_sane.then_some(counts_from)?;
        for bucket in &mut window.buckets {
            before += bucket.at;
            bucket.at = before;
        }
        is_time(&before).then_some(window)
    }
}
