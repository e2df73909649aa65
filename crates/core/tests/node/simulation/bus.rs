//! A cluster node's gossip, failure detection and elections. Only the first shard has replicas.
//!
//! Each method follows the function of cluster.c that its comment names.

use std::collections::BTreeMap;

use redis_semaphore_core::leadership::{Layout, SlotOwner};

use super::clients::MUTEX;
use super::world::{FIRST_VOTER, Gossip, Id, MS, NAMES, Packet, SECOND, View, World};
use crate::server::name;

/// Where the semaphore's slot may be moved to.
pub const SLOT_TAKER: Id = FIRST_VOTER;

#[derive(Default)]
struct Peer {
    ping_sent_us: Option<i64>,
    pong_at_us: i64,
    /// When it was marked as `FAIL`.
    failed_at_us: Option<i64>,
    /// When each primary last reported it as failing.
    reports_us: BTreeMap<Id, i64>,
}

struct Election {
    starts_at_us: i64,
    /// Set once the votes have been asked for.
    epoch: Option<u64>,
    is_manual: bool,
    votes: usize,
}

pub struct Bus {
    id: Id,
    pub view: View,
    pub slot_has_moved: bool,
    peers: BTreeMap<Id, Peer>,
    /// The primary that each node of the first shard last said it had.
    upstreams: BTreeMap<Id, Id>,
    /// A primary takes no writes for a while after a start, and after it has been in a minority.
    serves_from_us: i64,
    current_epoch: u64,
    voted_in_epoch: u64,
    voted_at_us: i64,
    election: Option<Election>,
}

impl Bus {
    pub fn new(id: Id, view: View, world: &World) -> Self {
        let peer = |id| (id, Peer { pong_at_us: -SECOND * 100, ..Peer::default() });
        let replicas = world.setup.shard().filter(|&it| it != view.primary);
        Self {
            id,
            view,
            slot_has_moved: false,
            peers: world.setup.nodes().filter(|&it| it != id).map(peer).collect(),
            upstreams: replicas.map(|it| (it, view.primary)).collect(),
            serves_from_us: world.now_us + 2 * SECOND,
            current_epoch: view.epoch,
            voted_in_epoch: 0,
            voted_at_us: i64::MIN / 2,
            election: None,
        }
    }

    fn slot_owner(&self) -> Id {
        if self.slot_has_moved { SLOT_TAKER } else { self.view.primary }
    }

    pub fn serves_slot(&self, world: &World) -> bool {
        self.slot_owner() == self.id && world.now_us > self.serves_from_us
    }

    fn primaries(&self, world: &World) -> impl Iterator<Item = Id> + use<> {
        [self.view.primary].into_iter().chain(world.setup.voters())
    }

    fn majority(world: &World) -> usize {
        world.setup.other_voters.div_ceil(2) + 1
    }

    /// `PFAIL`
    fn has_timed_out(&self, node: Id, world: &World) -> bool {
        let ping_sent_us = self.peers.get(&node).and_then(|peer| peer.ping_sent_us);
        ping_sent_us.is_some_and(|at_us| world.now_us - at_us > world.setup.detection_us)
    }

    fn has_failed(&self, node: Id) -> bool {
        self.peers.get(&node).is_some_and(|peer| peer.failed_at_us.is_some())
    }

    fn is_failing(&self, node: Id, world: &World) -> bool {
        self.has_timed_out(node, world) || self.has_failed(node)
    }

    pub fn layout(&self, world: &World) -> Layout {
        let slot = name(MUTEX).slot().unwrap();
        let owner = |(id, other_slot): (Id, u16)| {
            let slots = [other_slot].into_iter().chain((id == self.slot_owner()).then_some(slot));
            SlotOwner {
                id: NAMES[id].into(),
                address: Some(([10, 0, 0, id as u8].into(), 6379)),
                is_me: id == self.id,
                is_failing: self.is_failing(id, world),
                slots: slots.map(|slot| slot..=slot).collect(),
            }
        };
        let own_replicas = self.upstreams.values().filter(|&&it| it == self.id).count();
        let is_replica = self.id < FIRST_VOTER && self.view.primary != self.id;
        let own_primary = is_replica.then(|| NAMES[self.view.primary].into());
        let owners = self.primaries(world).zip(0..).map(owner).collect();
        Layout { owners, own_replicas, own_primary }
    }

    fn send_gossip(&self, to: Id, is_ping: bool, world: &mut World) {
        let failing = self.primaries(world).filter(|&it| self.is_failing(it, world)).collect();
        let gossip =
            Gossip { view: self.view, slot_has_moved: self.slot_has_moved, failing, is_ping };
        world.send(self.id, to, Packet::Gossip(gossip));
    }

    /// `clusterCron` and `clusterUpdateState`
    pub fn tick(&mut self, world: &mut World) {
        let (now_us, timeout_us) = (world.now_us, world.setup.detection_us);
        for id in self.peers.keys().copied().collect::<Vec<_>>() {
            let peer = self.peers.get_mut(&id).unwrap();
            // Each second one is chosen at random, and a lost connection is made again.
            let is_due = peer.ping_sent_us.is_none() && now_us - peer.pong_at_us > timeout_us / 2;
            if is_due || world.chance(if peer.ping_sent_us.is_some() { 0.2 } else { 0.03 }) {
                peer.ping_sent_us.get_or_insert(now_us);
                self.send_gossip(id, true, world);
            }
            self.mark_as_failed_if_needed(id, world);
        }
        if self.primaries(world).filter(|&it| !self.is_failing(it, world)).count()
            < Self::majority(world)
        {
            self.serves_from_us = now_us + timeout_us.clamp(500 * MS, 5 * SECOND);
        }
        self.stand_if_needed(world);
    }

    /// `markNodeAsFailingIfNeeded`
    fn mark_as_failed_if_needed(&mut self, node: Id, world: &mut World) {
        let is_recent = |at_us: &&i64| world.now_us - **at_us <= 2 * world.setup.detection_us;
        let reports = self.peers[&node].reports_us.values().filter(is_recent).count()
            + usize::from(self.primaries(world).any(|it| it == self.id));
        if self.has_timed_out(node, world)
            && !self.has_failed(node)
            && reports >= Self::majority(world)
        {
            self.peers.get_mut(&node).unwrap().failed_at_us = Some(world.now_us);
            self.peers.keys().for_each(|&to| world.send(self.id, to, Packet::Fail(node)));
        }
    }

    /// `clusterHandleSlaveFailover`, with `cluster-replica-validity-factor 0`.
    fn stand_if_needed(&mut self, world: &mut World) {
        let retry_us = 4 * world.setup.detection_us.max(SECOND);
        self.election.take_if(|election| world.now_us - election.starts_at_us > retry_us);
        let has_cause = self.id < FIRST_VOTER && self.has_failed(self.view.primary);
        if self.election.is_none() && has_cause {
            let rank = if self.id == world.favourite { 0 } else { self.id as i64 + 1 };
            let starts_at_us = world.now_us + world.pick(500 * MS..SECOND) + rank * SECOND;
            self.election =
                Some(Election { starts_at_us, epoch: None, is_manual: false, votes: 0 });
        }
        let primaries = self.primaries(world);
        if let Some(election) = &mut self.election
            && election.epoch.is_none()
            && world.now_us >= election.starts_at_us
            && (has_cause || election.is_manual)
        {
            self.current_epoch += 1;
            election.epoch = Some(self.current_epoch);
            let (against, epoch, is_forced) =
                (self.view.primary, self.current_epoch, election.is_manual);
            primaries.for_each(|to| {
                world.send(self.id, to, Packet::VoteRequest { against, epoch, is_forced })
            });
        }
    }

    /// `clusterFailoverReplaceYourMaster`
    fn take_over(&mut self, epoch: u64, world: &mut World) {
        self.view = View { primary: self.id, epoch };
        self.election = None;
        self.peers.keys().for_each(|&to| self.send_gossip(to, false, world));
    }

    /// `clusterProcessPacket` for a ping or a pong, and `clearNodeFailureIfNeeded`.
    fn on_gossip(&mut self, from: Id, gossip: Gossip, world: &mut World) {
        let now_us = world.now_us;
        self.slot_has_moved |= gossip.slot_has_moved;
        if gossip.view.epoch > self.view.epoch {
            self.view = gossip.view;
            self.current_epoch = self.current_epoch.max(gossip.view.epoch);
            self.election = None;
            self.upstreams.remove(&gossip.view.primary);
        }
        if from < FIRST_VOTER && gossip.view.primary != from {
            self.upstreams.insert(from, gossip.view.primary);
        }
        let is_primary = self.primaries(world).any(|it| it == from);
        for (id, peer) in self.peers.iter_mut().filter(|_| is_primary) {
            match gossip.failing.contains(id) {
                true => peer.reports_us.insert(from, now_us),
                false => peer.reports_us.remove(&from),
            };
        }
        if gossip.is_ping {
            return self.send_gossip(from, false, world);
        }
        let peer = self.peers.get_mut(&from).unwrap();
        (peer.ping_sent_us, peer.pong_at_us) = (None, now_us);
        peer.failed_at_us
            .take_if(|at_us| !is_primary || now_us - *at_us > 2 * world.setup.detection_us);
    }

    /// Gives the new primary, when this node's own shard has one.
    pub fn handle(&mut self, from: Id, packet: Packet, world: &mut World) -> Option<Id> {
        let (before, now_us) = (self.view, world.now_us);
        match packet {
            Packet::ForceFailover => {
                self.election =
                    Some(Election { starts_at_us: now_us, epoch: None, is_manual: true, votes: 0 });
                self.stand_if_needed(world);
            }
            Packet::Takeover => self.take_over(self.current_epoch + 1, world),
            Packet::Gossip(gossip) => self.on_gossip(from, gossip, world),
            Packet::Fail(node) => {
                self.peers
                    .entry(node)
                    .and_modify(|peer| _ = peer.failed_at_us.get_or_insert(now_us));
            }
            // `clusterSendFailoverAuthIfNeeded`
            Packet::VoteRequest { against, epoch, is_forced } => {
                self.current_epoch = self.current_epoch.max(epoch);
                let has_rested = now_us - self.voted_at_us >= 2 * world.setup.detection_us;
                if against == self.view.primary
                    && epoch == self.current_epoch
                    && epoch > self.voted_in_epoch
                    && (is_forced || self.has_failed(against) && has_rested)
                {
                    (self.voted_in_epoch, self.voted_at_us) = (epoch, now_us);
                    world.send(self.id, from, Packet::Vote { epoch });
                }
            }
            Packet::Vote { epoch } => {
                let lasts_us = 2 * world.setup.detection_us.max(SECOND);
                let is_open = |it: &&mut Election| {
                    it.epoch == Some(epoch) && now_us - it.starts_at_us <= lasts_us
                };
                if let Some(election) = self.election.as_mut().filter(is_open) {
                    election.votes += 1;
                    if election.votes >= Self::majority(world) {
                        self.take_over(epoch, world);
                    }
                }
            }
            _ => {}
        }
        (self.view != before && self.id < FIRST_VOTER).then_some(self.view.primary)
    }
}
