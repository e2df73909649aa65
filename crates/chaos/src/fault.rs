//! The kinds of fault, and the order in which a run injects them.

use std::iter;

use clap::ValueEnum;
use rand::Rng;
use rand::seq::SliceRandom;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Topology {
    /// A primary with replicas, under Sentinels
    Sentinel,
    /// Several primaries, each with replicas
    Cluster,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
pub enum Fault {
    /// kill -9 a primary, and start it again once it has been replaced
    Crash,
    /// Hold up a primary's replication while it grants, then crash it
    CutAndCrash,
    /// Stop a primary's process, and wake it once it has been replaced
    Freeze,
    /// Hold up a primary's replication while it grants, then freeze it
    CutAndFreeze,
    /// Stop a primary for about as long as it takes to notice, so that it wakes amid a failover
    Stall,
    /// Cut a primary off from the other servers until its successor grants
    Partition,
    /// Cut a primary off for about as long as it takes to notice
    Flap,
    /// kill -9 or stop a primary, and leave it down for about as long as it takes to notice
    SlowRestart,
    /// SENTINEL FAILOVER (Sentinel only)
    SentinelFailover,
    /// kill -9 a primary and start it again before it is replaced
    Restart,
    /// The same, on an empty folder
    LostFolder,
    /// SHUTDOWN SAVE, and start the primary again
    CleanRestart,
    /// The same with appendonly newly on, so that what was saved isn't loaded
    UnloadedRestart,
    /// Step a primary's clock forward, and later back
    ClockStep,
    /// Restart a primary, and hand over during its grace period
    HandoverInGrace,
    /// Restart a primary, and move a slot off it during its grace period (Cluster only)
    MoveSlotInGrace,
    /// FAILOVER under Sentinel, or CLUSTER FAILOVER
    Handover,
    /// SHUTDOWN SAVE, and start the primary again once it has been replaced
    CleanFailover,
    /// Move a busy slot (Cluster only)
    MoveSlot,
    /// Keep a primary busy for up to 6 s, without a failover
    SlowCommand,
    /// kill -9 a replica and start it again at once
    ReplicaRestart,
    /// kill -9 a replica and leave it dead for a while
    ReplicaDeath,
    /// Cut a replica off from the other servers
    ReplicaPartition,
    /// kill -9 a Sentinel and start it again with a new id (Sentinel only)
    SentinelRestart,
}

impl Fault {
    pub fn all_for(topology: Topology) -> Vec<Self> {
        let applies = |kind: &Self| match kind {
            Self::MoveSlot | Self::MoveSlotInGrace => topology == Topology::Cluster,
            Self::SentinelFailover | Self::SentinelRestart => topology == Topology::Sentinel,
            _ => true,
        };
        Self::value_variants().iter().copied().filter(applies).collect()
    }

    /// Whether it lasts until the deployment has replaced the primary by itself.
    pub(crate) fn awaits_failover(self) -> bool {
        use Fault::{CleanFailover, Crash, CutAndCrash, CutAndFreeze, Freeze, Partition};
        matches!(self, Crash | CutAndCrash | Freeze | CutAndFreeze | Partition | CleanFailover)
    }

    /// Deals the kinds like a deck of cards, so that even a short run meets each.
    pub(crate) fn deal(deck: &[Self], count: usize, random: &mut impl Rng) -> Vec<Self> {
        let shuffled = || {
            let mut deck = deck.to_vec();
            deck.shuffle(random);
            deck
        };
        iter::repeat_with(shuffled).take(count).flatten().take(count).collect()
    }
}
