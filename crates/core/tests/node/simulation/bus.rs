//! A cluster node's gossip, failure detection and elections. Only the first shard has replicas.

use redis_semaphore_core::leadership::{Layout, SlotOwner};

use super::clients::MUTEX;
use super::world::{FIRST_VOTER, Id, NAMES, Packet, SECOND, View, World};
use crate::server::name;

/// Where the semaphore's slot may be moved to.
pub const SLOT_TAKER: Id = FIRST_VOTER;

#[derive(Clone)]
pub struct Bus {
    id: Id,
    pub view: View,
    pub slot_has_moved: bool,
    heard_at_us: [i64; NAMES.len()],
    started_at_us: i64,
    next_gossip_us: i64,
    condemns_until_us: i64,
    /// The last epoch in which this node voted or stood.
    epoch: u64,
    votes: usize,
}

impl Bus {
    pub fn new(id: Id, view: View, world: &World) -> Self {
        let (heard_at_us, epoch) = ([world.now_us; NAMES.len()], view.epoch);
        Self {
            id,
            view,
            slot_has_moved: false,
            heard_at_us,
            started_at_us: world.now_us,
            next_gossip_us: 0,
            condemns_until_us: 0,
            epoch,
            votes: 0,
        }
    }

    fn slot_owner(&self) -> Id {
        if self.slot_has_moved { SLOT_TAKER } else { self.view.primary }
    }

    /// A node takes no writes for its first 2 s.
    pub fn serves_slot(&self, world: &World) -> bool {
        self.slot_owner() == self.id && world.now_us - self.started_at_us > 2 * SECOND
    }

    /// For how long a node has counted as failing.
    fn overdue_us(&self, node: Id, world: &World) -> i64 {
        let silent_us = if node == self.id { 0 } else { world.now_us - self.heard_at_us[node] };
        silent_us - world.setup.detection_us - SECOND
    }

    fn is_failing(&self, node: Id, world: &World) -> bool {
        self.overdue_us(node, world) > 0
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
        let owners = [self.view.primary].into_iter().chain(world.setup.voters());
        Layout(owners.zip(0..).map(owner).collect())
    }

    pub fn tick(&mut self, world: &mut World) {
        if world.now_us >= self.next_gossip_us {
            self.gossip(world);
            // The other replica ranks lower, and gives the favourite a head start.
            let rank_us = if self.id == world.setup.favourite { 0 } else { 3 * SECOND };
            if self.id < FIRST_VOTER && self.overdue_us(self.view.primary, world) > rank_us {
                self.stand(false, world);
            }
        }
    }

    fn gossip(&mut self, world: &mut World) {
        self.next_gossip_us = world.now_us + world.pick(SECOND / 2..SECOND);
        let (view, slot_has_moved) = (self.view, self.slot_has_moved);
        for to in world.setup.nodes().filter(|&to| to != self.id) {
            world.send(self.id, to, Packet::Gossip { view, slot_has_moved });
        }
    }

    fn stand(&mut self, is_forced: bool, world: &mut World) {
        (self.epoch, self.votes) = (self.epoch + 1, 0);
        let (against, epoch) = (self.view.primary, self.epoch);
        for to in world.setup.voters() {
            world.send(self.id, to, Packet::VoteRequest { against, epoch, is_forced });
        }
    }

    /// Gives the new primary, when this node's own shard has one.
    pub fn handle(&mut self, from: Id, packet: Packet, world: &mut World) -> Option<Id> {
        let before = self.view;
        match packet {
            Packet::ForceFailover => self.stand(true, world),
            Packet::Gossip { view, slot_has_moved } => {
                // A primary that has been voted against stays marked as failed for a while.
                if from != self.view.primary || world.now_us >= self.condemns_until_us {
                    self.heard_at_us[from] = world.now_us;
                }
                self.slot_has_moved |= slot_has_moved;
                if view.epoch > self.view.epoch {
                    (self.view, self.epoch) = (view, self.epoch.max(view.epoch));
                    (self.heard_at_us[view.primary], self.condemns_until_us) = (world.now_us, 0);
                }
            }
            Packet::VoteRequest { against, epoch, is_forced } => {
                let is_due = is_forced || self.is_failing(against, world);
                if against == self.view.primary && epoch > self.epoch && is_due {
                    self.epoch = epoch;
                    if !is_forced {
                        self.condemns_until_us = world.now_us + world.setup.detection_us;
                    }
                    world.send(self.id, from, Packet::Vote { epoch });
                }
            }
            Packet::Vote { epoch } if epoch == self.epoch && epoch > self.view.epoch => {
                self.votes += 1;
                if self.votes == world.setup.voters().len() {
                    self.view = View { primary: self.id, epoch };
                    self.gossip(world);
                }
            }
            _ => {}
        }
        (self.view != before && self.id < FIRST_VOTER).then_some(self.view.primary)
    }
}
