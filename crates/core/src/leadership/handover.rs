//! Tells a change of primary that lost nothing from a failover.
//!
//! The proof has three parts: the old primary has stopped, this server has all that it wrote, and it has
//! said what was left of its grace period. It comes in one of three ways:
//! - A clean stop ends the replication stream with a [`PrimaryNotice`] that says so.
//! - In `FAILOVER` the old primary promotes this server by asking to follow it, from the end of its stream.
//! - In `CLUSTER FAILOVER` the old primary sends its last offset over the cluster's bus.

use super::cluster::Position;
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
    /// It is stopping, and writes nothing more.
    pub stopped_at: Option<UnixMs>,
}

impl PrimaryNotice {
    pub fn parse(name: &str) -> Option<Self> {
        let fields: Vec<_> = name.strip_prefix(NOTICE_PREFIX)?.split(':').collect();
        // A later release may add fields.
        let [stream, grace_ms, left_ms, replicas, epoch, stopped_at, ..] = fields[..] else {
            return None;
        };
        Some(Self {
            stream: stream.into(),
            grace_ms: grace_ms.parse().ok()?,
            left_ms: left_ms.parse().ok()?,
            replicas: replicas.parse::<u16>().ok()?.into(),
            epoch: epoch.parse().ok()?,
            stopped_at: stopped_at.parse().ok(),
        })
    }

    pub fn text(&self) -> String {
        let Self { stream, grace_ms, left_ms, replicas, epoch, stopped_at } = self;
        let stopped_at = stopped_at.map_or("-".into(), |at| at.to_string());
        format!("{NOTICE_PREFIX}{stream}:{grace_ms}:{left_ms}:{replicas}:{epoch}:{stopped_at}")
    }
}

/// Each method that gives a proof gives the end of the old primary's grace period, on the steady clock.
#[derive(Debug, Default)]
pub(super) struct Handover {
    /// The last notice, and when it was read.
    notice: Option<(PrimaryNotice, i64)>,
    /// How much of the old primary's stream this server had when it was promoted.
    inherited: Option<Position>,
    /// Where a cluster's old primary says that it stopped, and when its grace period ends.
    stood_down: Option<(Position, i64)>,
}

impl Handover {
    pub fn on_notice(&mut self, notice: PrimaryNotice, now: Now) {
        self.notice = Some((notice, now.steady_us));
    }

    pub fn on_stood_down(&mut self, at: Position, left_ms: u32, now: Now) {
        self.stood_down = Some((at, now.steady_us + i64::from(left_ms) * 1000));
    }

    /// Another server has been promoted since the stop, and may have granted.
    pub fn forget_stop(&mut self) {
        if let Some((notice, _)) = &mut self.notice {
            notice.stopped_at = None;
        }
    }

    /// Gives the old primary's last notice, if there was one.
    pub fn on_promotion(&mut self, inherited: Position, now: Now) -> Option<&PrimaryNotice> {
        self.notice.take_if(|(notice, _)| notice.stream != inherited.stream);
        self.inherited = Some(inherited);
        let (notice, read_at_us) = self.notice.as_mut()?;
        // The old primary may be back by now. The notice may have been read late, and the two servers'
        // wall clocks may differ, so each measure of its age checks the other.
        let age_ms = |at: UnixMs| (now.unix_ms() - at).max(now.ms_since(*read_at_us));
        notice.stopped_at = notice.stopped_at.filter(|&at| age_ms(at) < notice.grace_ms);
        Some(notice)
    }

    /// Whether the Sentinels had replaced the old primary by the time of this epoch.
    pub fn was_superseded_by(&self, epoch: u64) -> bool {
        self.notice.as_ref().is_some_and(|(notice, _)| notice.epoch < epoch)
    }

    pub fn proof_of_stop(&self) -> Option<i64> {
        self.notice.as_ref()?.0.stopped_at.and(self.proof_of_failover())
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
