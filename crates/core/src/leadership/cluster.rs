//! The cluster: who owns which slot, the messages on its bus, and its primaries as voters.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::replicas::AddressDigest;
use super::timing::{ASK_EVERY_US, JITTER_US, LONGEST_FAILOVER_US, NEVER};
use super::voter::Backing;
use crate::{Error, Name};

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
    /// The sender confirms every lease, and may drop any of its replicas but these.
    Standbys {
        replicas: Vec<AddressDigest>,
    },
    /// "I have replaced this primary. Did it ever tell you that it may drop me, and not take that back?"
    WasStandby {
        primary: NodeId,
        replica: AddressDigest,
    },
    /// It is sent only by a node that takes the asker for the primary, and so no longer backs the old one.
    StandbyAnswer {
        was_standby: bool,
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
pub struct Layout {
    pub owners: Vec<SlotOwner>,
    /// How many nodes the cluster lists as this one's replicas, in any state.
    pub own_replicas: usize,
    /// The node that this one follows, if it is a replica.
    pub own_primary: Option<NodeId>,
}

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
        let owners: Vec<_> = nodes.lines().filter_map(owner).collect();
        let own_id = owners.iter().find(|owner| owner.is_me).map(|owner| &*owner.id);
        let primaries_named = nodes.lines().filter_map(|line| line.split(' ').nth(3));
        let is_own = |line: &&str| line.split(' ').nth(2).is_some_and(|it| it.contains("myself"));
        let own_primary = nodes.lines().find(is_own).and_then(|line| line.split(' ').nth(3));
        Self {
            own_replicas: primaries_named.filter(|&id| Some(id) == own_id).count(),
            own_primary: own_primary.filter(|&id| id != "-").map(Into::into),
            owners,
        }
    }

    pub fn own_slots(&self) -> &[RangeInclusive<u16>] {
        self.owners.iter().find(|owner| owner.is_me).map_or(&[], |owner| &owner.slots)
    }

    /// What to tell a caller, if another node owns the slot.
    pub fn redirection(&self, slot: u16) -> Option<Error> {
        let owner = self.owners.iter().find(|owner| owner.owns(slot))?;
        owner.address.filter(|_| !owner.is_me).map(|(ip, port)| Error::Moved { slot, ip, port })
    }

    /// The same for a semaphore. Outside a cluster there is none.
    pub fn redirection_of(&self, name: &Name) -> Option<Error> {
        self.redirection(name.slot()?)
    }

    pub fn owner(&self, id: &str) -> Option<&SlotOwner> {
        self.owners.iter().find(|owner| *owner.id == *id)
    }
}

#[derive(Debug)]
struct Peer {
    backing: Backing,
    asked_at_us: i64,
    /// The oldest question that it has not answered.
    unanswered_since_us: Option<i64>,
    /// An operator has said that it will not come back. It counts again if it does.
    is_dropped: bool,
    disagrees: bool,
}

impl Peer {
    fn is_silent(&self, now_us: i64) -> bool {
        self.unanswered_since_us.is_some_and(|since_us| now_us - since_us > JITTER_US)
    }
}

/// The other primaries. Each is asked whether it still takes this node for one, and the time of the
/// question comes back with the answer, so no delay can make an old answer look new.
#[derive(Debug, Default)]
pub(super) struct Peers {
    pub layout: Layout,
    peers: BTreeMap<NodeId, Peer>,
    /// The primary that this node followed last.
    pub last_primary: Option<NodeId>,
    /// What each primary last said of its standbys, and when it last owned slots.
    standbys: BTreeMap<NodeId, (Vec<AddressDigest>, i64)>,
}

impl Peers {
    /// A lone shard has nobody to elect its replica.
    pub fn are_voters(&self) -> bool {
        self.layout.owners.len() > 1
    }

    /// Whether so many of the other primaries include one of every majority that backed the old primary.
    pub fn meet_every_majority(&self, count: usize) -> bool {
        self.are_voters() && count >= self.layout.owners.len().div_ceil(2)
    }

    pub fn on_standbys(&mut self, sender: &str, replicas: Vec<AddressDigest>, now_us: i64) {
        if self.layout.owner(sender).is_some() {
            self.standbys.insert(sender.into(), (replicas, now_us));
        }
    }

    /// A primary that has said nothing has never had this node's word to drop a replica.
    pub fn was_standby(&self, primary: &str, replica: AddressDigest) -> bool {
        self.standbys.get(primary).is_none_or(|(replicas, _)| replicas.contains(&replica))
    }

    pub fn on_layout(&mut self, layout: Layout, now_us: i64) {
        self.last_primary = layout.own_primary.clone().or(self.last_primary.take());
        self.standbys.retain(|id, (_, owned_at_us)| {
            if self.layout.owner(id).is_some() {
                *owned_at_us = now_us;
            }
            now_us - *owned_at_us <= LONGEST_FAILOVER_US
        });
        let mut known = std::mem::take(&mut self.peers);
        for owner in layout.owners.iter().filter(|owner| !owner.is_me) {
            let peer = known.remove(&owner.id).unwrap_or(Peer {
                backing: Backing::NONE,
                asked_at_us: NEVER,
                unanswered_since_us: None,
                is_dropped: false,
                disagrees: false,
            });
            self.peers.insert(owner.id.clone(), peer);
        }
        self.layout = layout;
    }

    /// The nodes to question now, for a primary that needs their word.
    pub fn take_due(&mut self, now_us: i64) -> Vec<NodeId> {
        let mut due = Vec::new();
        for (id, peer) in &mut self.peers {
            if now_us - peer.asked_at_us >= ASK_EVERY_US {
                peer.asked_at_us = now_us;
                peer.unanswered_since_us.get_or_insert(now_us);
                due.push(id.clone());
            }
        }
        due
    }

    pub fn on_answer(&mut self, id: &str, asked_us: i64, agrees: bool, now_us: i64) {
        // An answer to an earlier run's question has a time from another clock.
        let Some(peer) = self.peers.get_mut(id).filter(|peer| asked_us <= peer.asked_at_us) else {
            return;
        };
        let waited_us = now_us - peer.unanswered_since_us.take().unwrap_or(asked_us);
        if !agrees || waited_us > JITTER_US {
            peer.backing.calm_since_us = now_us;
        }
        peer.backing.said_at_us = if agrees { asked_us } else { NEVER };
        peer.is_dropped = false;
        peer.disagrees = !agrees;
    }

    pub fn discard_backing(&mut self) {
        self.peers.values_mut().for_each(|peer| peer.backing = Backing::NONE);
    }

    pub fn drop_the_silent(&mut self, now_us: i64) {
        for peer in self.peers.values_mut() {
            peer.is_dropped |= peer.is_silent(now_us);
        }
    }

    /// They are asked only when the replicas give no proof, so these are the ones that show no sign of
    /// refusing.
    pub fn count_willing(&self, now_us: i64) -> usize {
        let refuses = |peer: &Peer| peer.disagrees || peer.is_silent(now_us);
        let owners = self.layout.owners.iter().filter(|owner| !owner.is_failing);
        owners.filter(|owner| !self.peers.get(&owner.id).is_some_and(refuses)).count()
    }

    /// This node is one of the voters, and backs itself.
    pub fn backings(&self, now_us: i64) -> Vec<Backing> {
        let others = self.peers.values().filter(|peer| !peer.is_dropped).map(|peer| peer.backing);
        let own = self.layout.owners.iter().filter(|owner| owner.is_me);
        others.chain(own.map(|_| Backing { said_at_us: now_us, ..Backing::NONE })).collect()
    }
}
