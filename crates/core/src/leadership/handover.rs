//! Tells a planned switch that lost nothing from a failover.
//!
//! The proof is the old primary's own word: that it has stopped, at which point of the replication
//! stream, and what was left of its grace period. The new primary must have the stream up to that point.
//! In a cluster all of it comes over the bus. Elsewhere the stop comes as `PSYNC ... FAILOVER`, and the
//! grace period as a [`GraceNotice`] in the stream.

use super::cluster::Position;
use crate::Now;

const NOTICE_PREFIX: &str = "semaphore-grace ";

/// What a primary tells its replicas, as the argument of a `PING`, whenever its grace period changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GraceNotice {
    /// The replication id, which a client that has not logged in doesn't know.
    pub stream: Box<str>,
    pub left_ms: u32,
}

impl GraceNotice {
    pub fn parse(message: &[u8]) -> Option<Self> {
        let rest =
            message.strip_prefix(NOTICE_PREFIX.as_bytes()).filter(|rest| rest.len() < 100)?;
        let (stream, left_ms) = str::from_utf8(rest).ok()?.split_once(' ')?;
        Some(Self { stream: stream.into(), left_ms: left_ms.parse().ok()? })
    }

    pub fn text(&self) -> String {
        format!("{NOTICE_PREFIX}{} {}", self.stream, self.left_ms)
    }
}

#[derive(Debug, Default)]
pub(super) struct Handover {
    /// The stream of the last notice, and when its grace period ends.
    notice: Option<(Box<str>, i64)>,
    /// The old primary's word: where it stopped, and when its grace period ends.
    word: Option<(Position, i64)>,
    /// How much of the old primary's stream this server had when it was promoted.
    inherited: Option<Position>,
}

impl Handover {
    pub fn on_grace_notice(&mut self, notice: GraceNotice, now: Now) {
        self.notice = Some((notice.stream, end_us(notice.left_ms, now)));
    }

    pub fn on_failover_request(&mut self, at: Position) {
        let notice = self.notice.as_ref().filter(|(stream, _)| *stream == at.stream);
        self.word = notice.map(|&(_, ends_at_us)| (at, ends_at_us));
    }

    pub fn on_stood_down(&mut self, at: Position, left_ms: u32, now: Now) {
        self.word = Some((at, end_us(left_ms, now)));
    }

    pub fn promoted(&mut self, inherited: Position) {
        self.inherited = Some(inherited);
    }

    /// When the old primary's grace period ends, once the switch is proven. It is given only once.
    pub fn take_proof(&mut self) -> Option<i64> {
        let (_, ends_at_us) = self.word.take_if(|(at, _)| Some(&*at) == self.inherited.as_ref())?;
        self.inherited = None;
        Some(ends_at_us)
    }
}

fn end_us(left_ms: u32, now: Now) -> i64 {
    now.steady_us + i64::from(left_ms) * 1000
}
