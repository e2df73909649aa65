//! Asynchronous replication, and the changes of role that go with it.

use std::collections::BTreeMap;

use redis_semaphore_core::leadership::{Link, Position, PrimaryNotice, Replica};
use redis_semaphore_memory::{ITEM_BYTES, MemoryHost, Replicated};

use super::setup::{Deployment, Oddity};
use super::world::{Id, Item, NAMES, Packet, Report, SECOND, World};

/// What the module gets to see.
pub enum News {
    Promoted { inherited: Position, in_transaction: bool },
    Demoted,
    ReplicaJoined { in_promotion: bool },
    ReplicaLeft,
    PrimaryLeft(PrimaryNotice),
    Item(Item),
}

struct ReplicaState {
    /// The connection's number, so that a packet of an earlier one is told from it.
    link: u64,
    offset: i64,
    acked_at_us: i64,
    /// Until then it waits for its snapshot.
    syncs_until_us: Option<i64>,
}

pub struct Replication {
    id: Id,
    pub upstream: Option<Id>,
    pub news: Vec<News>,
    offset: i64,
    stream: u64,
    earlier_stream: Option<u64>,
    /// The connection to its primary, and the name that the primary last gave it.
    link: Option<u64>,
    link_name: Option<PrimaryNotice>,
    is_linked: bool,
    /// Its primary has answered, and has yet to send the snapshot.
    is_joining: bool,
    /// When it last heard from its primary, if it ever has.
    heard_at_us: Option<i64>,
    dialled_at_us: i64,
    replicas: BTreeMap<Id, ReplicaState>,
    /// Writes are paused for a planned switch to this replica, until this time.
    successor: Option<(Id, i64)>,
    next_second_us: i64,
}

impl Replication {
    pub fn new(id: Id, upstream: Option<Id>, world: &mut World) -> Self {
        Self {
            id,
            upstream,
            news: Vec::new(),
            offset: 0,
            stream: world.serial(),
            earlier_stream: None,
            link: None,
            link_name: None,
            is_linked: false,
            is_joining: false,
            heard_at_us: None,
            dialled_at_us: 0,
            replicas: BTreeMap::new(),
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

    pub fn is_in_sync_with(&self, primary: Id) -> bool {
        self.upstream == Some(primary) && self.is_linked
    }

    /// As `INFO replication` shows them.
    pub fn connected(&self, world: &World) -> Vec<Replica> {
        let replica = |(&id, state): (&Id, &ReplicaState)| Replica {
            address: address_of(id, world),
            offset: state.offset,
            is_online: state.syncs_until_us.is_none(),
        };
        self.replicas.iter().map(replica).collect()
    }

    pub fn link(&self, world: &World) -> Link {
        match (self.is_linked, self.is_joining) {
            (true, _) => {
                Link::Up { notice: self.link_name.clone(), own_address: address_of(self.id, world) }
            }
            (false, true) => Link::Joining,
            (false, false) => Link::Down,
        }
    }

    /// What Sentinel reads in `INFO`. A replica that never synced gives its link's downtime as -1.
    pub fn report(&self, world: &World) -> Report {
        let is_unlinked = !self.is_primary() && !self.is_linked;
        let unlinked_us =
            self.heard_at_us.filter(|_| is_unlinked).map_or(0, |it| world.now_us - it);
        let replicas = self.replicas.keys().copied().collect();
        Report { upstream: self.upstream, offset: self.offset, unlinked_us, replicas }
    }

    pub fn position(&self) -> Position {
        Position { stream: self.stream.to_string().into(), offset: self.offset }
    }

    pub fn append(&mut self, item: Item, world: &mut World) {
        if self.takes_writes() {
            self.offset += ITEM_BYTES;
            self.pass_on(&item, world);
        }
    }

    fn pass_on(&self, item: &Item, world: &mut World) {
        for (&to, state) in self.replicas.iter().filter(|(_, it)| it.syncs_until_us.is_none()) {
            world.send(self.id, to, self.packet(state.link, item.clone()));
        }
    }

    fn packet(&self, link: u64, item: Item) -> Packet {
        Packet::Stream { link, stream: self.stream, offset: self.offset, item }
    }

    /// `replicationCron`
    pub fn tick(&mut self, host: &MemoryHost, world: &mut World) {
        let now_us = world.now_us;
        self.successor.take_if(|&mut (_, until_us)| now_us > until_us);
        if now_us < self.next_second_us {
            return;
        }
        self.next_second_us = now_us + SECOND - 1_000;
        let oldest_us = now_us - world.setup.repl_timeout_us;
        if self.heard_at_us.unwrap_or(0).max(self.dialled_at_us) < oldest_us {
            self.drop_link(world);
        }
        match (self.upstream, self.link) {
            (Some(_), None) => self.dial(None, world),
            (Some(to), Some(link)) => {
                world.send(self.id, to, Packet::Ack { link, offset: self.offset })
            }
            (None, _) if now_us / SECOND % (world.setup.repl_timeout_us / SECOND / 6) == 0 => {
                self.append(Item::Ping, world);
            }
            (None, _) => {}
        }
        self.drop_replicas(|state| state.acked_at_us < oldest_us, world);
        for id in self.replicas.keys().copied().collect::<Vec<_>>() {
            self.finish_sync(id, false, host, world);
        }
    }

    fn finish_sync(&mut self, id: Id, in_promotion: bool, host: &MemoryHost, world: &mut World) {
        let state = self.replicas.get_mut(&id).unwrap();
        let link = state.link;
        if state.syncs_until_us.take_if(|until_us| world.now_us >= *until_us).is_some() {
            self.news.push(News::ReplicaJoined { in_promotion });
            world.send(
                self.id,
                id,
                self.packet(link, Item::Snapshot(host.keyspace.borrow().clone())),
            );
        } else if state.syncs_until_us.is_some() {
            world.send(self.id, id, Packet::Newline(link));
        }
    }

    fn dial(&mut self, failover: Option<Position>, world: &mut World) {
        let Some(to) = self.upstream else { return };
        let link = *self.link.insert(world.serial());
        self.dialled_at_us = world.now_us;
        world.send(self.id, to, Packet::Sync { link, stream: self.stream, failover });
    }

    fn drop_link(&mut self, world: &mut World) {
        if let (Some(to), Some(link)) = (self.upstream, self.link.take()) {
            world.send(self.id, to, Packet::Hangup(link));
        }
        self.is_joining = false;
        if std::mem::take(&mut self.is_linked) {
            self.news.extend(self.link_name.clone().map(News::PrimaryLeft));
        }
    }

    fn drop_replicas(&mut self, must_go: impl Fn(&ReplicaState) -> bool, world: &mut World) {
        for (&id, state) in self.replicas.iter().filter(|(_, state)| must_go(state)) {
            world.send(self.id, id, Packet::Hangup(state.link));
            self.news.extend(state.syncs_until_us.is_none().then_some(News::ReplicaLeft));
        }
        self.replicas.retain(|_, state| !must_go(state));
    }

    pub fn close_connections(&mut self, world: &mut World) {
        self.drop_link(world);
        self.drop_replicas(|_| true, world);
    }

    /// `REPLICAOF`, which fires no event if it changes nothing.
    pub fn follow(&mut self, upstream: Option<Id>, in_transaction: bool, world: &mut World) {
        if upstream == self.upstream {
            return;
        }
        world.trace(self.id, ("follows", upstream));
        self.close_connections(world);
        if upstream.is_some() {
            self.news.push(News::Demoted);
        } else {
            self.news.push(News::Promoted { inherited: self.position(), in_transaction });
            self.earlier_stream = Some(std::mem::replace(&mut self.stream, world.serial()));
            world.promotions += 1;
            world.successor.get_or_insert((self.id, world.now_us));
        }
        self.upstream = upstream;
        self.successor = None;
    }

    pub fn handle(&mut self, from: Id, packet: Packet, host: &MemoryHost, world: &mut World) {
        let now_us = world.now_us;
        match packet {
            Packet::SwitchTo(successor) => self.successor = Some((successor, now_us + 5 * SECOND)),
            Packet::Sync { link, stream, failover } => {
                let in_promotion = failover.as_ref() == Some(&self.position());
                if failover.is_some() {
                    self.follow(None, false, world);
                }
                if !self.is_primary() && !self.is_linked {
                    return world.send(self.id, from, Packet::Hangup(link));
                }
                let is_endless = world.setup.oddity == Oddity::FirstSync
                    && (self.id, from) == (0, world.setup.replicas);
                let sync_us = match [Some(self.stream), self.earlier_stream].contains(&Some(stream))
                {
                    true => 0,
                    false if is_endless && world.promotions == 0 => 1000 * SECOND,
                    false => world.setup.full_sync_us,
                };
                let state = ReplicaState {
                    link,
                    offset: 0,
                    acked_at_us: now_us,
                    syncs_until_us: Some(now_us + sync_us),
                };
                self.replicas.insert(from, state);
                self.finish_sync(from, in_promotion, host, world);
            }
            Packet::Newline(link) if self.link == Some(link) => {
                self.dialled_at_us = now_us;
                self.is_joining = true;
            }
            Packet::Stream { link, stream, offset, item } if self.link == Some(link) => {
                if let Item::Snapshot(_) = item {
                    self.drop_replicas(|_| true, world);
                    (self.is_linked, self.offset) = (true, offset);
                }
                // The answer to a question leaves out the question itself.
                if let Item::Snapshot(_) | Item::Module(Replicated::GetAck) = item {
                    world.send(self.id, from, Packet::Ack { link, offset: self.offset });
                }
                if let Item::Module(Replicated::Notice(notice)) = &item {
                    self.link_name = Some(notice.clone());
                }
                (self.stream, self.offset, self.heard_at_us) = (stream, offset, Some(now_us));
                self.pass_on(&item, world);
                self.news.push(News::Item(item));
            }
            Packet::Ack { link, offset } => {
                let Some(state) = self.replicas.get_mut(&from).filter(|it| it.link == link) else {
                    return world.send(self.id, from, Packet::Hangup(link));
                };
                state.acked_at_us = now_us;
                if state.syncs_until_us.is_none() && state.offset.max(offset) <= self.offset {
                    state.offset = offset;
                }
                if self.successor.is_some_and(|(id, _)| id == from) && state.offset == self.offset {
                    self.hand_over(from, world);
                }
            }
            Packet::Hangup(link) if self.link == Some(link) => self.drop_link(world),
            Packet::Hangup(link) => self.drop_replicas(|state| state.link == link, world),
            _ => {}
        }
    }

    /// The successor has everything. `FAILOVER` leaves the other replicas with the old primary.
    fn hand_over(&mut self, successor: Id, world: &mut World) {
        if world.setup.deployment == Deployment::Cluster {
            self.successor = Some((self.id, world.now_us + 5 * SECOND));
            return world.send(self.id, successor, Packet::ForceFailover);
        }
        self.news.push(News::Demoted);
        self.upstream = Some(successor);
        self.successor = None;
        self.dial(Some(self.position()), world);
    }
}

fn address_of(replica: Id, world: &World) -> Box<str> {
    if world.setup.oddity == Oddity::OneAddress { "shared" } else { NAMES[replica] }.into()
}
