//! The cluster: who owns which slot, the messages on its bus, and its primaries as voters.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::replicas::NEVER;
use crate::{Error, Name, Now};

/// How often to ask when there is no hurry, as of a node that has never answered.
const GREETING_US: i64 = 900_000;
/// The least time between two questions to a node.
const ASKING_US: i64 = 90_000;

pub type NodeId = Box<str>;

/// A point in a replication stream.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub stream: Box<str>,
    pub offset: i64,
}

/// What the modules of a cluster tell each other. Other versions read it: add variants only at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// "Am I still a primary, as you see it?"
    Question {
        asked_us: i64,
    },
    Answer {
        asked_us: i64,
        agrees: bool,
    },
    /// The sender's grace period, which goes with any of these slots that leaves it.
    Grace {
        left_ms: u32,
        slots: Vec<RangeInclusive<u16>>,
    },
    /// The sender has stopped being a primary, and wrote nothing beyond this.
    StoodDown {
        at: Position,
        left_ms: u32,
    },
}

/// A node that owns slots.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotOwner {
    pub id: NodeId,
    pub address: Option<(IpAddr, u16)>,
    pub is_me: bool,
    /// The cluster's own failure detection has given it up, or is about to.
    pub is_failing: bool,
    /// In rising order.
    pub slots: Vec<RangeInclusive<u16>>,
}

impl SlotOwner {
    pub(super) fn owns(&self, slot: u16) -> bool {
        let index = self.slots.partition_point(|slots| *slots.end() < slot);
        self.slots.get(index).is_some_and(|slots| slots.contains(&slot))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout(pub Vec<SlotOwner>);

impl Layout {
    /// Reads the reply to `CLUSTER NODES`.
    pub fn parse(nodes: &str) -> Self {
        let owner = |line: &str| {
            let words: Vec<_> = line.split(' ').collect();
            let has_flag = |wanted| {
                words.get(2).is_some_and(|flags| flags.split(',').any(|flag| flag == wanted))
            };
            let range = |word: &&str| {
                let (first, last) = word.split_once('-').unwrap_or((word, word));
                Some(first.parse().ok()?..=last.parse().ok()?)
            };
            let slots: Vec<_> = words.get(8..)?.iter().filter_map(range).collect();
            let (ip, port) = words[1].split('@').next()?.rsplit_once(':')?;
            (!slots.is_empty()).then(|| SlotOwner {
                id: words[0].into(),
                address: ip.parse().ok().zip(port.parse().ok()),
                is_me: has_flag("myself"),
                is_failing: has_flag("fail") || has_flag("fail?"),
                slots,
            })
        };
        Self(nodes.lines().filter_map(owner).collect())
    }

    pub fn own_slots(&self) -> &[RangeInclusive<u16>] {
        self.0.iter().find(|owner| owner.is_me).map_or(&[], |owner| &owner.slots)
    }

    /// What to tell a caller, if another node owns the slot.
    pub fn redirection(&self, slot: u16) -> Option<Error> {
        let owner = self.0.iter().find(|owner| owner.owns(slot))?;
        owner.address.filter(|_| !owner.is_me).map(|(ip, port)| Error::Moved { slot, ip, port })
    }

    /// The same for a semaphore. Outside a cluster there is none.
    pub fn redirection_of(&self, name: &Name) -> Option<Error> {
        self.redirection(name.slot()?)
    }

    pub fn owner(&self, id: &str) -> Option<&SlotOwner> {
        self.0.iter().find(|owner| *owner.id == *id)
    }
}

#[derive(Debug)]
struct Peer {
    asked_at_us: i64,
    /// `None` until it first answers: it may run no module, or one that can't.
    backed_at_us: Option<i64>,
}

#[derive(Debug, Default)]
pub(super) struct Peers {
    pub layout: Layout,
    peers: BTreeMap<NodeId, Peer>,
}

impl Peers {
    pub fn see(&mut self, layout: Layout) {
        let others = layout.0.iter().filter(|owner| !owner.is_me);
        let mut known = std::mem::take(&mut self.peers);
        for owner in others {
            let peer =
                known.remove(&owner.id).unwrap_or(Peer { asked_at_us: NEVER, backed_at_us: None });
            self.peers.insert(owner.id.clone(), peer);
        }
        self.layout = layout;
    }

    /// The nodes to question now.
    pub fn take_due(&mut self, is_urgent: bool, needs_backing: bool, now: Now) -> Vec<NodeId> {
        let is_due = |peer: &Peer| match now.steady_us - peer.asked_at_us {
            since_us if is_urgent => since_us >= ASKING_US,
            since_us => (needs_backing || peer.backed_at_us.is_none()) && since_us >= GREETING_US,
        };
        let due = self.peers.iter_mut().filter(|(_, peer)| is_due(peer));
        due.map(|(id, peer)| {
            peer.asked_at_us = now.steady_us;
            id.clone()
        })
        .collect()
    }

    /// `backed_at_us` is `None` for a node that disagrees, or has only shown that it can answer.
    pub fn hear(&mut self, id: &str, backed_at_us: Option<i64>) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.backed_at_us = Some(backed_at_us.unwrap_or(NEVER));
        }
    }

    pub fn discard_backing(&mut self) {
        self.peers
            .values_mut()
            .for_each(|peer| peer.backed_at_us = peer.backed_at_us.and(Some(NEVER)));
    }

    /// When each owner of slots last took this server for a primary. One that can't say counts for as
    /// long as the cluster takes it to be reachable.
    pub fn backing_us(&self, now: Now) -> Vec<i64> {
        let backing = |owner: &SlotOwner| {
            let said = self.peers.get(&owner.id).and_then(|peer| peer.backed_at_us);
            said.unwrap_or(if owner.is_failing { NEVER } else { now.steady_us })
        };
        self.layout.0.iter().map(backing).collect()
    }
}
