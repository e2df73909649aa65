//! Asynchronous replication, and the changes of role that go with it.

use std::collections::BTreeMap;

use rand::Rng;
use redis_semaphore_core::Now;
use redis_semaphore_core::leadership::{Position, Replica};

use super::world::{Deployment, Id, Item, NAMES, Packet, SECOND, World};
use crate::host::{ITEM_BYTES, MemoryHost, Replicated};

/// What the module gets to see.
pub enum News {
    Promoted(Position),
    Demoted,
    ReplicaJoined,
    ReplicaLeft,
    FailoverRequest(Position),
    Item(Item),
}

struct ReplicaState {
    offset: i64,
    acked_at_us: i64,
}

pub struct Replication {
    id: Id,
    pub upstream: Option<Id>,
    pub offset: i64,
    pub news: Vec<News>,
    stream: u32,
    is_linked: bool,
    states: BTreeMap<Id, ReplicaState>,
    /// Writes are paused for a planned switch to this replica.
    successor: Option<Id>,
    next_second_us: i64,
}

impl Replication {
    pub fn new(id: Id, upstream: Option<Id>, world: &mut World) -> Self {
        Self {
            id,
            upstream,
            offset: 0,
            news: Vec::new(),
            stream: world.random.random(),
            is_linked: false,
            states: BTreeMap::new(),
            successor: None,
            next_second_us: world.now_us + world.pick(0..SECOND),
        }
    }

    pub fn is_primary(&self) -> bool {
        self.upstream.is_none()
    }

    pub fn takes_writes(&self) -> bool {
        self.is_primary() && self.successor.is_none()
    }

    /// As `INFO replication` shows them.
    pub fn online(&self, now: Now) -> Vec<Replica> {
        let replica = |(&id, state): (&Id, &ReplicaState)| Replica {
            address: NAMES[id].into(),
            offset: state.offset,
            silent_s: now.steady_us / SECOND - state.acked_at_us / SECOND,
        };
        self.states.iter().map(replica).collect()
    }

    pub fn position(&self) -> Position {
        Position { stream: self.stream.to_string().into(), offset: self.offset }
    }

    /// Says whether the stream took it.
    pub fn append(&mut self, item: Item, world: &mut World) -> bool {
        if self.takes_writes() {
            self.offset += ITEM_BYTES;
            self.pass_on(&item, world);
        }
        self.takes_writes()
    }

    fn pass_on(&self, item: &Item, world: &mut World) {
        self.states.keys().for_each(|&to| world.send(self.id, to, self.packet(item.clone())));
    }

    fn packet(&self, item: Item) -> Packet {
        Packet::Stream { stream: self.stream, offset: self.offset, item }
    }

    pub fn tick(&mut self, world: &mut World) {
        if world.now_us < self.next_second_us {
            return;
        }
        self.next_second_us = world.now_us + SECOND - 1_000;
        if let Some(upstream) = self.upstream {
            let sync = Packet::Sync { failover: None };
            world.send(
                self.id,
                upstream,
                if self.is_linked { Packet::Ack(self.offset) } else { sync },
            );
        }
        let oldest_us = world.now_us - world.setup.repl_timeout_us;
        self.drop_replicas(|state| state.acked_at_us < oldest_us, world);
    }

    fn drop_replicas(&mut self, must_go: impl Fn(&ReplicaState) -> bool, world: &mut World) {
        self.states.retain(|&id, state| {
            if must_go(state) {
                world.send(self.id, id, Packet::Hangup);
                self.news.push(News::ReplicaLeft);
            }
            !must_go(state)
        });
    }

    pub fn close_connections(&mut self, world: &mut World) {
        self.upstream.inspect(|&upstream| world.send(self.id, upstream, Packet::Hangup));
        self.is_linked = false;
        self.drop_replicas(|_| true, world);
    }

    /// `REPLICAOF`.
    pub fn follow(&mut self, upstream: Option<Id>, world: &mut World) {
        self.change_upstream(upstream, None, world);
    }

    fn change_upstream(&mut self, to: Option<Id>, failover: Option<Position>, world: &mut World) {
        if to == self.upstream {
            return;
        }
        if self.is_primary() {
            self.news.push(News::Demoted);
        } else if to.is_none() {
            self.news.push(News::Promoted(self.position()));
            self.stream = world.random.random();
        }
        self.close_connections(world);
        (self.upstream, self.successor) = (to, None);
        to.inspect(|&to| world.send(self.id, to, Packet::Sync { failover }));
    }

    pub fn handle(&mut self, from: Id, packet: Packet, host: &MemoryHost, world: &mut World) {
        match packet {
            Packet::SwitchTo(successor) => self.successor = Some(successor),
            Packet::Sync { failover } => {
                if let Some(at) = failover {
                    self.news.push(News::FailoverRequest(at));
                    self.follow(None, world);
                }
                if (self.is_primary() || self.is_linked) && self.upstream != Some(from) {
                    self.states.insert(from, ReplicaState { offset: 0, acked_at_us: world.now_us });
                    self.news.push(News::ReplicaJoined);
                    world.send(
                        self.id,
                        from,
                        self.packet(Item::Snapshot(host.keyspace.borrow().clone())),
                    );
                }
            }
            Packet::Stream { stream, offset, item } if self.upstream == Some(from) => {
                if let Item::Snapshot(_) = item {
                    self.drop_replicas(|_| true, world);
                    (self.is_linked, self.offset) = (true, offset);
                }
                if !self.is_linked {
                    return;
                }
                // The answer to a question leaves out the question itself.
                if let Item::Snapshot(_) | Item::Module(Replicated::GetAck) = item {
                    world.send(self.id, from, Packet::Ack(self.offset));
                }
                (self.stream, self.offset) = (stream, offset);
                self.pass_on(&item, world);
                self.news.push(News::Item(item));
            }
            Packet::Ack(offset) => {
                let Some(state) = self.states.get_mut(&from) else {
                    return world.send(self.id, from, Packet::Hangup);
                };
                *state = ReplicaState { offset, acked_at_us: world.now_us };
                if self.successor == Some(from) && offset == self.offset {
                    self.hand_over(from, world);
                }
            }
            Packet::Hangup => {
                self.is_linked &= self.upstream != Some(from);
                self.news.extend(self.states.remove(&from).map(|_| News::ReplicaLeft));
            }
            _ => {}
        }
    }

    /// The successor has everything.
    fn hand_over(&mut self, successor: Id, world: &mut World) {
        if world.setup.deployment == Deployment::Cluster {
            world.send(self.id, successor, Packet::ForceFailover);
        } else {
            self.change_upstream(Some(successor), Some(self.position()), world);
        }
    }
}
