//! The kinds of fault, and the order in which a run injects them.

use std::iter;

use clap::ValueEnum;
use rand::Rng;
use rand::seq::SliceRandom;
use serde::Serialize;

use crate::{Settings, Topology};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
pub enum Fault {
    /// kill -9 a primary, and start it again once it has been replaced
    Crash,
    /// Cut a primary's replication while it grants, then crash it
    CutAndCrash,
    /// Stop a primary's process, and wake it once it has been replaced
    Freeze,
    /// Cut a primary's replication while it grants, then freeze it
    CutAndFreeze,
    /// Stop a primary for about as long as it takes to notice, so that it wakes amid a failover
    Stall,
    /// kill -9 a primary and start it again at once, empty
    Restart,
    /// kill -9 a replica and start it again at once, empty
    RestartReplica,
    /// CLUSTER FAILOVER (Cluster only)
    Handover,
    /// Move a busy slot key by key (Cluster only)
    MoveSlot,
}

impl Fault {
    fn applies_to(self, topology: Topology) -> bool {
        topology == Topology::Cluster || !matches!(self, Self::Handover | Self::MoveSlot)
    }

    /// Deals the kinds like a deck of cards, so that even a short run meets each.
    pub(crate) fn schedule(
        topology: Topology,
        settings: &Settings,
        random: &mut impl Rng,
    ) -> Vec<Self> {
        let wanted = if settings.only.is_empty() { Self::value_variants() } else { &settings.only };
        let deck: Vec<_> =
            wanted.iter().copied().filter(|kind| kind.applies_to(topology)).collect();
        let count = settings.faults.unwrap_or(deck.len());
        let shuffled = || {
            let mut deck = deck.clone();
            deck.shuffle(random);
            deck
        };
        iter::repeat_with(shuffled).take(count).flatten().take(count).collect()
    }
}
