//! Tells a change of primary that lost nothing from a failover.
//!
//! The proof has three parts: the old primary has stopped, this server has all that it wrote, and it has
//! said what was left of its grace period. It comes in one of three ways:
//! - A clean stop ends the replication stream with a [`PrimaryNotice`] that says so.
//! - In `FAILOVER` the old primary promotes this server by asking to follow it, from the end of its stream.
//! - In `CLUSTER FAILOVER` the old primary sends its last offset over the cluster's bus.

use super::cluster::Position;
use super::replicas::AddressDigest;
use crate::{Now, UnixMs};

const NOTICE_PREFIX: &str = "semaphore:";

/// What a primary keeps its replicas told. It travels in the stream as `CLIENT SETNAME`, which needs no
/// key, and which only the primary can send on that connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PrimaryNotice {
    /// The replication id. A connection's name outlives a change of primary, and this shows it.
    pub stream: Box<str>,
    /// The length of its grace periods, and what is left of the one that it is in.
    pub grace_ms: i64,
    pub left_ms: i64,
    pub replicas: usize,
    /// That of the Sentinels' config which it goes by, or 0.
    pub epoch: u64,
    pub sent_at: UnixMs,
    /// The id of its [`Term`](crate::Term), which a successor that has all its writes goes on with.
    pub term: i64,
    /// It is stopping, and writes nothing more.
    pub is_stopping: bool,
    /// It answers no lease that these replicas lack, until it drops them.
    pub in_sync: Vec<AddressDigest>,
}

impl PrimaryNotice {
    pub fn parse(name: &str) -> Option<Self> {
        // A later release may add fields at the end.
        let mut fields = name.strip_prefix(NOTICE_PREFIX)?.split(':');
        let digest = |text: &str| text.parse().ok().map(AddressDigest);
        Some(Self {
            stream: fields.next()?.into(),
            grace_ms: fields.next()?.parse().ok()?,
            left_ms: fields.next()?.parse().ok()?,
            replicas: fields.next()?.parse::<u16>().ok()?.into(),
            epoch: fields.next()?.parse().ok()?,
            sent_at: fields.next()?.parse().ok()?,
            term: fields.next()?.parse().ok()?,
            is_stopping: fields.next()?.parse().ok()?,
            in_sync: fields.next()?.split_terminator(',').map(digest).collect::<Option<_>>()?,
        })
    }

    pub fn text(&self) -> String {
        let Self { stream, grace_ms, left_ms, replicas, epoch, sent_at, term, is_stopping, .. } =
            self;
        let in_sync = Vec::from_iter(self.in_sync.iter().map(|it| it.0.to_string())).join(",");
        format!(
            "{NOTICE_PREFIX}{stream}:{grace_ms}:{left_ms}:{replicas}:{epoch}:{sent_at}:{term}:{is_stopping}:{in_sync}"
        )
    }
}

/// Each method that gives a proof gives the end of the old primary's grace period, on the steady clock.
#[derive(Debug, Default)]
pub(super) struct Handover {
    /// The last notice, and when it was first read.
    notice: Option<(PrimaryNotice, i64)>,
    /// That notice tells of a stop, which may no longer prove anything.
    stop_is_void: bool,
    /// How much of the old primary's stream this server had when it was promoted.
    inherited: Option<Position>,
    /// Where a cluster's old primary says that it stopped, and when its grace period ends.
    stood_down: Option<(Position, i64)>,
}

impl Handover {
    pub fn has_read(&self, notice: &PrimaryNotice) -> bool {
        self.notice.as_ref().is_some_and(|(last, _)| last == notice)
    }

    pub fn on_notice(&mut self, notice: PrimaryNotice, now: Now) {
        self.notice = Some((notice, now.steady_us));
        self.stop_is_void = false;
    }

    pub fn on_stood_down(&mut self, at: Position, left_ms: u32, now: Now) {
        self.stood_down = Some((at, now.steady_us + i64::from(left_ms) * 1000));
    }

    /// Another server has been promoted since the stop, and may have granted.
    pub fn forget_stop(&mut self) {
        self.stop_is_void = true;
    }

    /// Gives the old primary's last notice, if there was one.
    pub fn on_promotion(&mut self, inherited: Position, now: Now) -> Option<&PrimaryNotice> {
        self.notice.take_if(|(notice, _)| notice.stream != inherited.stream);
        self.inherited = Some(inherited);
        let (notice, read_at_us) = self.notice.as_ref()?;
        // The old primary may be back by now. The notice may have been read late, and the two servers'
        // wall clocks may differ, so each measure of its age checks the other.
        let age_ms = (now.unix_ms() - notice.sent_at).max(now.ms_since(*read_at_us));
        self.stop_is_void |= age_ms >= notice.grace_ms;
        Some(notice)
    }

    /// Whether the Sentinels had replaced the old primary by the time of this epoch.
    pub fn was_superseded_by(&self, epoch: u64) -> bool {
        self.notice.as_ref().is_some_and(|(notice, _)| notice.epoch < epoch)
    }

    pub fn term(&self) -> Option<i64> {
        self.notice.as_ref().map(|(notice, _)| notice.term)
    }

    pub fn proof_of_stop(&self) -> Option<i64> {
        let has_stopped = self.notice.as_ref()?.0.is_stopping && !self.stop_is_void;
        self.proof_of_failover().filter(|_| has_stopped)
    }

    pub fn proof_of_failover(&self) -> Option<i64> {
        let (notice, read_at_us) = self.notice.as_ref()?;
        Some(read_at_us + notice.left_ms * 1000)
    }

    pub fn proof_of_cluster_failover(&self) -> Option<i64> {
        let (at, ends_at_us) = self.stood_down.as_ref()?;
        (Some(at) == self.inherited.as_ref()).then_some(*ends_at_us)
    }
}
