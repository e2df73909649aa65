//! A simulated network between clients' rules and servers in memory, on one clock that jumps from event to event.

use std::collections::BTreeMap;
use std::mem::take;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::seq::IteratorRandom;
use rand::{Rng, SeedableRng};
use redis_semaphore_core::{Event as ServerEvent, Guard, Now};
use redis_semaphore_memory::{Keyspace, MemoryHost, Server};

use crate::error::{Error, Result};
use crate::layout::{Address, Layout};
use crate::memory::Front;
use crate::resp::{Command, Frames, Reply};
use crate::rules::{Action, Answer, LinkId, Rules, Ticket, Timeouts};

const UNIX_START_US: i64 = 1_800_000_000_000_000;
pub const GRACE: Duration = Duration::from_secs(9);

pub struct Network {
    pub random: SmallRng,
    pub now: Instant,
    start: Instant,
    pub clients: Vec<Rules>,
    /// What the rules have answered, and nobody has looked at.
    pub answers: BTreeMap<(usize, Ticket), Result<Answer>>,
    /// Each failover adds one, and the last is the primary. Its position is its port.
    servers: Vec<Host>,
    /// The position of the one that a lookup finds.
    announced: usize,
    /// What a replica has: the primary's keys of a moment ago.
    replicated: Keyspace,
    wires: BTreeMap<(usize, LinkId), Wire>,
    events: BTreeMap<(Instant, u64), Event>,
    last_event: u64,
}

struct Host {
    front: Front,
    state: HostState,
}

#[derive(Clone, Copy, PartialEq)]
pub enum HostState {
    Up,
    /// It refuses connections.
    Down,
    /// It accepts them, and says nothing.
    Frozen,
}

struct Wire {
    server: usize,
    connection: Option<u64>,
    replies: Frames,
    /// Nothing arrives before these times, at the server and at the client, which keeps each direction in order.
    clear_at: [Instant; 2],
    /// It carries nothing any more.
    is_dead: bool,
}

enum Event {
    Connect((usize, LinkId)),
    /// No bytes stand for the end of the connection.
    AtServer((usize, LinkId), Vec<u8>),
    AtClient((usize, LinkId), Vec<u8>),
    Layout(usize),
    Announce(usize),
    Restart(usize),
}

impl Network {
    pub fn new(seed: u64, clients: usize, unguarded: Option<Guard>) -> Self {
        let start = Instant::now();
        let mut settings = Front::new(Now::default()).server.start;
        settings.settings.failover_grace_ms = Some(GRACE.as_millis() as i64);
        settings.unguarded = unguarded;
        let host = MemoryHost::default();
        host.clock.set(Now { unix_us: UNIX_START_US, steady_us: 0, lag_ms: 0 });
        Self {
            random: SmallRng::seed_from_u64(seed),
            now: start,
            start,
            clients: (0..clients as u64)
                .map(|it| Rules::new(Timeouts::default(), seed + it, start))
                .collect(),
            answers: BTreeMap::new(),
            servers: vec![Host {
                front: Front::of(Server::boot(host, settings, false)),
                state: HostState::Up,
            }],
            announced: 0,
            replicated: Keyspace::new(),
            wires: BTreeMap::new(),
            events: BTreeMap::new(),
            last_event: 0,
        }
    }

    /// Gives one client's rules an input, and carries out their actions.
    pub fn tell<T>(&mut self, client: usize, input: impl FnOnce(&mut Rules) -> T) -> T {
        let outcome = input(self.clients[client].at(self.now));
        while let Some(action) = self.clients[client].next_action() {
            match action {
                Action::Connect(link, peer) => {
                    let Address::Tcp(_, port) = peer.address else { unreachable!() };
                    let (replies, clear_at) = (Frames::default(), [self.now; 2]);
                    let wire = Wire {
                        server: port.into(),
                        connection: None,
                        replies,
                        clear_at,
                        is_dead: false,
                    };
                    self.wires.insert((client, link), wire);
                    self.soon(Event::Connect((client, link)));
                }
                Action::Send { link, .. } => self.flush((client, link)),
                Action::Disconnect(link) => self.transmit((client, link), 0, Vec::new()),
                Action::LookUp(_) => self.soon(Event::Layout(client)),
                Action::Answer(ticket, answer) => {
                    drop(self.answers.insert((client, ticket), answer))
                }
                Action::Queued(_) | Action::Lost(_) | Action::Warn(_) => {}
            }
        }
        outcome
    }

    /// Runs a command on the primary, as another program would.
    pub fn call(&mut self, command: Command) -> Vec<u8> {
        let (mut bytes, front) = (Vec::new(), &mut self.servers.last_mut().unwrap().front);
        command.write_to(&mut bytes);
        let connection = front.connect();
        front.receive(connection, &bytes);
        front.run();
        let reply = take(front.output(connection).unwrap());
        front.disconnect(connection);
        reply
    }

    /// Goes on to the next thing that happens, but no further than `until`.
    pub fn step(&mut self, until: Instant) {
        let start = self.start;
        let running = self.servers.iter_mut().filter(|host| host.state == HostState::Up);
        let alarms = running
            .map(|host| start + Duration::from_micros(host.front.server.next_wake_us() as u64));
        let timers = self.clients.iter().filter_map(Rules::next_timer);
        let event = self.events.keys().next().map(|&(at, _)| at);
        self.now = alarms.chain(timers).chain(event).fold(until, Instant::min).max(self.now);
        self.run_servers();
        while let Some(event) = self.events.first_entry().filter(|event| event.key().0 <= self.now)
        {
            let event = event.remove();
            self.on_event(event);
            self.run_servers();
        }
        for client in 0..self.clients.len() {
            self.tell(client, Rules::on_timer);
        }
    }

    pub fn run_for(&mut self, length: Duration) {
        let until = self.now + length;
        while self.now < until {
            self.step(until);
        }
    }

    fn clock(&self) -> Now {
        let steady_us = (self.now - self.start).as_micros() as i64;
        Now { unix_us: UNIX_START_US + steady_us, steady_us, lag_ms: 0 }
    }

    fn run_servers(&mut self) {
        let clock = self.clock();
        for host in self.servers.iter_mut().filter(|host| host.state == HostState::Up) {
            host.front.set_clock(clock);
            host.front.run();
        }
        let mut replies = Vec::new();
        for (&id, wire) in &self.wires {
            let output = wire
                .connection
                .and_then(|connection| self.servers[wire.server].front.output(connection));
            replies.extend(
                output.filter(|output| !output.is_empty()).map(|output| (id, take(output))),
            );
        }
        replies.into_iter().for_each(|(id, bytes)| self.transmit(id, 1, bytes));
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Connect(id @ (client, link)) => {
                let Some(wire) = self.wires.get_mut(&id) else { return };
                let host = &mut self.servers[wire.server];
                if host.state == HostState::Down {
                    self.wires.remove(&id);
                    return self.tell(client, |rules| {
                        rules.on_closed(link, Error::unreachable("it", "refused"))
                    });
                }
                wire.connection = Some(host.front.connect());
                self.tell(client, |rules| rules.on_connected(link));
                self.flush(id);
            }
            Event::AtServer(id, bytes) => {
                let Some(wire) = self.wires.get(&id) else { return };
                let host = &mut self.servers[wire.server];
                match wire.connection.filter(|_| host.state == HostState::Up && !wire.is_dead) {
                    Some(connection) if bytes.is_empty() => host.front.disconnect(connection),
                    Some(connection) => host.front.receive(connection, &bytes),
                    None => {}
                }
                if bytes.is_empty() {
                    self.wires.remove(&id);
                }
            }
            Event::AtClient(id @ (client, link), bytes) => {
                if bytes.is_empty() {
                    return self.tell(client, |rules| {
                        rules.on_closed(link, Error::unreachable("it", "reset"))
                    });
                }
                let Some(wire) = self.wires.get_mut(&id).filter(|wire| !wire.is_dead) else {
                    return;
                };
                wire.replies.receive(&bytes);
                let mut replies = Vec::new();
                while let Some(reply) = wire.replies.next().unwrap() {
                    replies.push(reply.to_vec());
                }
                self.tell(client, |rules| {
                    replies.iter().for_each(|reply| rules.on_reply(link, Reply(reply)))
                });
            }
            Event::Layout(client) => {
                let primary = Address::Tcp("server".into(), self.announced as u16);
                self.tell(client, |rules| rules.on_layout(Ok(Layout::Sentinel { primary })));
            }
            Event::Announce(server) => self.announced = self.announced.max(server),
            Event::Restart(server) if server + 1 == self.servers.len() => {
                let (clock, Host { front, state }) = (self.clock(), &mut self.servers[server]);
                front.set_clock(clock);
                front.server.restart();
                *state = HostState::Up;
            }
            Event::Restart(_) => {}
        }
    }

    fn flush(&mut self, id @ (client, link): (usize, LinkId)) {
        if self.wires.get(&id).is_some_and(|wire| wire.connection.is_some())
            && let Some(bytes) =
                self.clients[client].unsent(link).filter(|bytes| !bytes.is_empty()).map(take)
        {
            self.transmit(id, 0, bytes);
        }
    }

    fn transmit(&mut self, id: (usize, LinkId), direction: usize, bytes: Vec<u8>) {
        let arrival = self.now + self.latency();
        let Some(wire) = self.wires.get_mut(&id) else { return };
        let at = wire.clear_at[direction].max(arrival);
        wire.clear_at[direction] = at;
        self.schedule(
            at,
            if direction == 0 { Event::AtServer(id, bytes) } else { Event::AtClient(id, bytes) },
        );
    }

    /// It differs for each message, so those of different links overtake each other.
    fn latency(&mut self) -> Duration {
        Duration::from_micros(self.random.random_range(50..4000))
    }

    fn soon(&mut self, event: Event) {
        let at = self.now + self.latency();
        self.schedule(at, event);
    }

    fn schedule(&mut self, at: Instant, event: Event) {
        self.last_event += 1;
        self.events.insert((at, self.last_event), event);
    }

    pub fn open_connections(&self) -> usize {
        self.wires.len()
    }
}

/// Faults.
impl Network {
    fn any_wire(&mut self) -> Option<(usize, LinkId)> {
        let connected =
            self.wires.iter().filter(|(_, wire)| wire.connection.is_some() && !wire.is_dead);
        connected.map(|(&id, _)| id).choose(&mut self.random)
    }

    /// One link breaks with what it carries, and both ends are told.
    pub fn sever_a_link(&mut self) {
        if let Some(id) = self.any_wire() {
            self.sever(id);
        }
    }

    fn sever(&mut self, id: (usize, LinkId)) {
        let wire = self.wires.get_mut(&id).unwrap();
        wire.is_dead = true;
        wire.connection
            .take()
            .into_iter()
            .for_each(|it| self.servers[wire.server].front.disconnect(it));
        self.soon(Event::AtClient(id, Vec::new()));
    }

    /// One link goes dead, and neither end is told.
    pub fn silence_a_link(&mut self) {
        if let Some(id) = self.any_wire() {
            self.wires.get_mut(&id).unwrap().is_dead = true;
        }
    }

    /// One direction of one link holds everything up, and then delivers it, even if the link has been given up.
    pub fn stall_a_link(&mut self, length: Duration) {
        if let Some(id) = self.any_wire() {
            let clear_at = &mut self.wires.get_mut(&id).unwrap().clear_at;
            let clear_at = &mut clear_at[self.random.random_range(0..2)];
            *clear_at = (self.now + length).max(*clear_at);
        }
    }

    pub fn set_primary(&mut self, state: HostState) {
        let primary = self.servers.len() - 1;
        self.servers[primary].state = state;
        if state == HostState::Down {
            let ids =
                self.wires.iter().filter(|(_, wire)| wire.server == primary).map(|(&id, _)| id);
            Vec::from_iter(ids).into_iter().for_each(|id| self.sever(id));
        }
    }

    pub fn is_up(&self) -> bool {
        self.servers.last().unwrap().state == HostState::Up
    }

    /// The primary is killed, and starts again without its keys.
    pub fn crash(&mut self, outage: Duration) {
        // A crash leaves the connections no time to give anything back.
        self.servers.last_mut().unwrap().front.server.host.disk.process_ends();
        self.set_primary(HostState::Down);
        self.schedule(self.now + outage, Event::Restart(self.servers.len() - 1));
    }

    pub fn replicate(&mut self) {
        self.replicated = self.servers.last().unwrap().front.server.host.keyspace.borrow().clone();
    }

    /// A replica that lacks the latest writes takes over from a primary that is dead or frozen.
    pub fn fail_over(&mut self, old: HostState, until_announced: Duration) {
        self.set_primary(old);
        let mut host = MemoryHost::default();
        host.is_replica = true;
        host.clock.set(self.clock());
        host.keyspace.replace(self.replicated.clone());
        let mut server = Server::boot(host, self.servers[0].front.server.start.clone(), false);
        server.host.is_replica = false;
        server.event(ServerEvent::Promoted { in_transaction: true });
        self.servers.push(Host { front: Front::of(server), state: HostState::Up });
        self.schedule(self.now + until_announced, Event::Announce(self.servers.len() - 1));
    }
}
