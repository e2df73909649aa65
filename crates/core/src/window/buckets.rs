//! A window's buckets, oldest first.
//!
//! Most calls only add to the last bucket, and look at the first. So the others stay in their stored form,
//! and are read only as far as a question needs them.

use std::iter;

use serde::{Deserialize, Serialize};

use crate::{FOREVER, MAX_PERMITS, UnixMs};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Bucket {
    /// Just after its last call.
    pub at: UnixMs,
    pub permits: i64,
}

impl Bucket {
    pub fn absorb(&mut self, later: Self) {
        *self = Self { at: later.at, permits: (self.permits + later.permits).min(MAX_PERMITS) };
    }

    fn is_sane(&self) -> bool {
        (0..=FOREVER).contains(&self.at) && (0..=MAX_PERMITS).contains(&self.permits)
    }
}

/// The order of the fields is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Buckets {
    /// Calls from before this time are in no bucket.
    pub from: UnixMs,
    /// Of those before the last: how many there are, their permits, and the time of the latest.
    earlier_count: u8,
    earlier_permits: i64,
    earlier_until: UnixMs,
    pub last: Option<Bucket>,
    /// Each of those, with its time counted from the one before. It is stored after all else.
    #[serde(skip)]
    pub earlier: Vec<u8>,
}

/// Reads the bucket that follows this time, and gives the bytes after it.
fn read(bytes: &[u8], before: UnixMs) -> Option<(Bucket, &[u8])> {
    let (Bucket { at, permits }, rest) = postcard::take_from_bytes(bytes).ok()?;
    Some((Bucket { at: before.saturating_add(at), permits }, rest)).filter(|(it, _)| it.is_sane())
}

impl Buckets {
    pub fn is_sane(&self) -> bool {
        [self.from, self.earlier_until].iter().all(|time| (0..=FOREVER).contains(time))
            && (0..=MAX_PERMITS * i64::from(u8::MAX)).contains(&self.earlier_permits)
            && self.last.iter().all(Bucket::is_sane)
            && self.earlier.len() <= 20 * usize::from(self.earlier_count)
    }

    pub fn len(&self) -> usize {
        usize::from(self.earlier_count) + usize::from(self.last.is_some())
    }

    pub fn iter(&self) -> impl Iterator<Item = Bucket> {
        let first = read(&self.earlier, self.from);
        let earlier = iter::successors(first, |&(before, rest)| read(rest, before.at));
        earlier.map(|(bucket, _)| bucket).chain(self.last)
    }

    /// The permits of the buckets after this time.
    pub fn permits_after(&self, at: UnixMs) -> i64 {
        let gone = self.iter().take_while(|bucket| bucket.at <= at).map(|bucket| bucket.permits);
        (self.earlier_permits + self.last.map_or(0, |last| last.permits) - gone.sum::<i64>()).max(0)
    }

    pub fn push(&mut self, bucket: Bucket) {
        let Some(Bucket { at, permits }) = self.last.replace(bucket) else { return };
        let before = if self.earlier.is_empty() { self.from } else { self.earlier_until };
        let stored = Bucket { at: at - before, permits };
        self.earlier = postcard::to_extend(&stored, std::mem::take(&mut self.earlier))
            .expect("a vector takes it");
        self.earlier_count = self.earlier_count.saturating_add(1);
        self.earlier_permits += permits;
        self.earlier_until = at;
    }

    /// Drops the buckets up to this time.
    pub fn forget(&mut self, until: UnixMs) {
        if let Some(last) = self.last.filter(|last| last.at <= until) {
            *self = Self { from: last.at, ..Self::default() };
        }
        while let Some((first, rest)) =
            read(&self.earlier, self.from).filter(|(it, _)| it.at <= until)
        {
            self.earlier.drain(..self.earlier.len() - rest.len());
            self.earlier_count = self.earlier_count.saturating_sub(1);
            self.earlier_permits = (self.earlier_permits - first.permits).max(0);
            self.from = first.at;
        }
    }

    /// For any other change. It takes time in proportion to the buckets.
    pub fn rewrite(&mut self, change: impl FnOnce(&mut Vec<Bucket>)) {
        let mut all = self.iter().collect();
        change(&mut all);
        *self = Self { from: self.from, ..Self::default() };
        all.into_iter().for_each(|bucket| self.push(bucket));
    }

    pub fn postpone(&mut self, by_ms: i64) {
        self.from += by_ms;
        self.earlier_until += by_ms;
        self.last.iter_mut().for_each(|last| last.at += by_ms);
    }
}
