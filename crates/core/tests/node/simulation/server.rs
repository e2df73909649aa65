//! A server with the module: the real node and its journal, among simulated replication and gossip.

use std::collections::BTreeMap;
use std::mem::take;

use redis_semaphore_core::leadership::{Hello, SentinelConfig, SentinelConnections};
use redis_semaphore_core::{Action, Event, Now};
use redis_semaphore_memory::{MemoryHost, Replicated};

use super::bus::Bus;
use super::clients::Clients;
use super::history::History;
use super::replication::{News, Replication};
use super::setup::{Confirm, Oddity};
use super::world::{
    GRACE_MS, Id, Item, MS, NAMES, OUTSIDE, Packet, Reply, Request, SECOND, TTL_MS, World,
};
use crate::server::{self, Shorthands, TICK_US, usual_start};

pub struct Server {
    id: Id,
    pub is_up: bool,
    pub wall_clock_lead_us: i64,
    pub replication: Replication,
    pub bus: Option<Bus>,
    pub module: server::Server,
    /// Its machine still runs, and refuses connections.
    pub is_refusing: bool,
    clients: Clients,
    /// The Sentinels' run ids, by connection.
    sentinel_links: BTreeMap<u64, u64>,
    alarm_at_us: i64,
}

impl Server {
    /// A new deployment's server, which needs no grace period since nobody can reach it yet.
    pub fn new(id: Id, upstream: Option<Id>, bus: Option<Bus>, world: &mut World) -> Self {
        let mut start = usual_start();
        start.settings.default_ttl_ms = TTL_MS;
        start.settings.failover_grace_ms = Some(GRACE_MS);
        start.settings.confirms_all = match world.setup.confirm {
            Confirm::Changing => world.chance(0.5),
            confirm => confirm == Confirm::All,
        };
        start.is_cluster = bus.is_some();
        start.unguarded = world.setup.ignored;
        let mut host = MemoryHost::default();
        host.clock.set(clock(0, world));
        host.reading_us = 1;
        host.is_replica = upstream.is_some();
        host.stream = Some(Default::default());
        let mut module = server::Server::start(host, start);
        module.host.is_reachable = true;
        let replication = Replication::new(id, upstream, world);
        let clients = Clients::default();
        Self {
            id,
            is_up: true,
            wall_clock_lead_us: 0,
            replication,
            bus,
            module,
            is_refusing: false,
            clients,
            sentinel_links: BTreeMap::new(),
            alarm_at_us: 0,
        }
    }

    pub fn shut_down(&mut self, world: &mut World) {
        self.update_host(world);
        self.module.save();
        self.module.shut_down();
        self.carry_out(world);
    }

    /// It comes up in the role that it last had, with what it last saved.
    pub fn restart(&mut self, world: &mut World) {
        self.replication = Replication::new(self.id, self.replication.upstream, world);
        self.bus = self.bus.as_ref().map(|bus| Bus::new(self.id, bus.view, world));
        self.clients = Clients::default();
        self.sentinel_links.clear();
        self.is_up = true;
        self.update_host(world);
        if world.setup.replicas == 0 {
            world.successor.get_or_insert((self.id, world.now_us));
        }
        self.module.restart();
    }

    /// One turn of the event loop, and as many more as the node needs.
    pub fn handle(&mut self, from: Id, packet: Packet, world: &mut World, history: &mut History) {
        match packet {
            Packet::Tick => world.deliver_after(TICK_US, self.id, self.id, Packet::Tick),
            Packet::ClientsTurn => {
                let delay_us = world.pick(MS..600 * MS);
                world.deliver_after(delay_us, OUTSIDE, self.id, Packet::ClientsTurn);
            }
            _ => {}
        }
        match &packet {
            &Packet::Request(link, _) if !self.is_up && self.is_refusing => {
                return world.send(self.id, from, Packet::Reply(link, Reply::Reset));
            }
            &Packet::Sync { link, .. } if !self.is_up && self.is_refusing => {
                return world.send(self.id, from, Packet::Hangup(link));
            }
            _ if !self.is_up => return,
            Packet::Request(link, request)
                if !self.answer_sentinel(from, *link, request, world) =>
            {
                return;
            }
            _ => self.update_host(world),
        }
        match packet {
            Packet::Tick => {
                self.replication.tick(&self.module.host, world);
                self.bus.iter_mut().for_each(|bus| bus.tick(world));
                self.take_news(world);
                if world.setup.confirm == Confirm::Changing && world.chance(0.02) {
                    self.module.set_confirms_all(world.chance(0.6));
                }
                self.module.tick();
                if self.serves(world) && self.module.info().pause.is_none() {
                    history.service.is_open(world.now_us);
                    if let Some((id, at_us)) = world.successor
                        && id == self.id
                    {
                        history.service.resumed_after_us.get_or_insert(world.now_us - at_us);
                    }
                }
            }
            Packet::ClientsTurn if self.serves(world) => {
                self.clients.take_turn(&mut self.module, world, history);
            }
            Packet::Request(_, hello @ Request::Hello { .. }) => {
                self.overhear(&hello, world);
                self.replication.append(Item::Hello(hello), world);
            }
            Packet::Request(_, Request::ReplicaOf(upstream)) => {
                self.replication.follow(upstream, true, world);
                // Sentinel also has every connection closed.
                self.sentinel_links.clear();
            }
            Packet::Takeover if self.bus.is_none() => self.replication.follow(None, false, world),
            Packet::Module(message) => {
                self.module.event(Event::Message { sender: NAMES[from], message });
            }
            Packet::Gossip(_)
            | Packet::Fail(_)
            | Packet::Takeover
            | Packet::VoteRequest { .. }
            | Packet::Vote { .. }
            | Packet::ForceFailover => {
                let bus = self.bus.as_mut().expect("only a cluster has a bus");
                if let Some(primary) = bus.handle(from, packet, world) {
                    self.replication.follow(
                        Some(primary).filter(|&id| id != self.id),
                        false,
                        world,
                    );
                }
            }
            _ => self.replication.handle(from, packet, &self.module.host, world),
        }
        self.take_news(world);
        self.module.settle();
        self.carry_out(world);
        self.clients.read_replies(&mut self.module, history);
    }

    /// Says whether the module may have to know of the request.
    fn answer_sentinel(
        &mut self,
        from: Id,
        link: u64,
        request: &Request,
        world: &mut World,
    ) -> bool {
        let reply = match *request {
            Request::Connect { run_id } => {
                self.sentinel_links.insert(link, run_id);
                return false;
            }
            Request::Close => {
                self.sentinel_links.remove(&link);
                return false;
            }
            // Any client may publish, and takes no reply here.
            _ if from == OUTSIDE => return true,
            _ if !self.sentinel_links.contains_key(&link) => Reply::Reset,
            Request::Ping => Reply::Pong,
            Request::Info => Reply::Info(self.replication.report(world)),
            Request::Hello { .. } => Reply::Published,
            Request::ReplicaOf(_) | Request::IsDown { .. } => Reply::Done,
        };
        let matters = matches!(reply, Reply::Published | Reply::Done);
        world.send(self.id, from, Packet::Reply(link, reply));
        matters
    }

    fn overhear(&mut self, request: &Request, world: &World) {
        if let &Request::Hello { run_id, view, election } = request
            && self.module.node.needs().hears_hellos
        {
            let config = SentinelConfig { address: NAMES[view.primary].into(), epoch: view.epoch };
            let hello = Hello { sentinel: run_id.to_string().into(), config, election };
            self.module.event(Event::Hello(hello, world.now_us));
        }
    }

    /// Lets the node see the server as it now is.
    fn update_host(&mut self, world: &mut World) {
        world.now_us = world.now_us.max(self.module.now_us());
        let (host, now) = (&mut self.module.host, clock(self.wall_clock_lead_us, world));
        host.clock.set(now);
        host.is_replica = !self.replication.is_primary();
        host.writes_are_paused = self.replication.is_primary() && !self.replication.takes_writes();
        host.position = self.replication.position();
        host.link = Some(self.replication.link(world));
        host.replicas = self.replication.connected(world);
        let mut named: Vec<_> =
            self.sentinel_links.values().map(|id| id.to_string().into()).collect();
        named.sort_unstable();
        named.dedup();
        let address = if world.setup.oddity == Oddity::Nat { "private" } else { NAMES[self.id] };
        host.sentinels =
            SentinelConnections { named, unnamed: 0, own_addresses: vec![address.into()] };
        if let Some(bus) = &self.bus {
            host.layout = bus.layout(world);
            host.refuses_writes = !bus.serves_slot(world);
        }
    }

    fn take_news(&mut self, world: &mut World) {
        self.carry_out(world);
        for news in take(&mut self.replication.news) {
            self.update_host(world);
            let module = &mut self.module;
            match news {
                News::Promoted { inherited, in_transaction } => {
                    module.host.inherited = inherited;
                    module.event(Event::Promoted { in_transaction });
                }
                News::Demoted => {
                    module.event(Event::Demoted);
                    self.clients.disconnect(module);
                }
                News::ReplicaJoined { in_promotion } => {
                    module.event(Event::ReplicaJoined { in_promotion })
                }
                News::ReplicaLeft => module.event(Event::ReplicaLeft),
                News::PrimaryLeft(notice) => module.event(Event::PrimaryLeft(notice)),
                News::Item(Item::Snapshot(keys)) => _ = module.host.keyspace.replace(keys),
                News::Item(Item::Module(Replicated::Write(name, keys))) => {
                    module.host.put(&name, *keys)
                }
                News::Item(Item::Hello(hello)) => self.overhear(&hello, world),
                News::Item(_) => {}
            }
            self.carry_out(world);
        }
    }

    /// Sends what the node has written and said, and sets its alarm.
    fn carry_out(&mut self, world: &mut World) {
        world.now_us = world.now_us.max(self.module.now_us());
        for item in self.module.host.stream.as_ref().map(|it| it.take()).unwrap_or_default() {
            self.replication.append(Item::Module(item), world);
        }
        self.module.log.drain(..).for_each(|line| world.trace(self.id, line));
        self.module.host.position = self.replication.position();
        for action in take(&mut self.module.outgoing) {
            let Action::Send(node, message) = action else { continue };
            let is_meant =
                |&to: &Id| to != self.id && node.as_deref().is_none_or(|node| node == NAMES[to]);
            for to in world.setup.nodes().filter(is_meant) {
                world.send(self.id, to, Packet::Module(message.clone()));
            }
        }
        if let Some(at_us) = self.module.node.needs().alarm_at_us
            && at_us > world.now_us
            && (at_us < self.alarm_at_us || self.alarm_at_us <= world.now_us)
        {
            self.alarm_at_us = at_us;
            world.deliver_after(at_us - world.now_us, self.id, self.id, Packet::Alarm);
        }
    }

    fn serves(&self, world: &World) -> bool {
        self.replication.takes_writes()
            && self.bus.as_ref().is_none_or(|bus| bus.serves_slot(world))
    }
}

fn clock(wall_clock_lead_us: i64, world: &World) -> Now {
    let unix_us = 1_800_000_000 * SECOND + world.now_us + wall_clock_lead_us;
    Now { unix_us, steady_us: world.now_us, lag_ms: 0 }
}
