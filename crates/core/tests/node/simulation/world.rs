//! Time, chance and the network. Each link keeps its packets in order and loses none, as TCP does.

use std::collections::BTreeMap;
use std::ops::Range;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use redis_semaphore_core::Guard;
use redis_semaphore_core::leadership::{MARGIN_MS, Message, Position};
use redis_semaphore_memory::{Keyspace, Replicated};

use super::setup::{Deployment, Setup};

pub const MS: i64 = 1_000;
pub const SECOND: i64 = 1_000_000;
pub const GRACE_MS: i64 = 13_000;
pub const TTL_MS: i64 = GRACE_MS - MARGIN_MS;

/// Node 0 begins as the primary, and the next three as its replicas. The voters follow.
pub type Id = usize;
pub const FIRST_VOTER: Id = 4;
/// The sender of what clients and operators do.
pub const OUTSIDE: Id = 9;
const NODES: usize = 10;
pub const NAMES: [&str; 9] = ["a", "b", "c", "d", "v", "w", "x", "y", "z"];

/// Whom a node takes for the primary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub primary: Id,
    pub epoch: u64,
}

/// What a replication stream carries.
#[derive(Clone, Debug)]
pub enum Item {
    Snapshot(Keyspace),
    Module(Replicated),
    Ping,
    Hello(Request),
}

/// What a Sentinel sends, to a server or to another Sentinel.
#[derive(Clone, Debug)]
pub enum Request {
    Connect { run_id: u64 },
    Close,
    Ping,
    Info,
    Hello { run_id: u64, view: View, election: u64 },
    ReplicaOf(Option<Id>),
    IsDown { primary: Id, epoch: u64, wants_vote: bool },
}

#[derive(Clone, Debug)]
pub enum Reply {
    /// The connection was refused, or has been closed.
    Reset,
    Pong,
    Info(Report),
    Published,
    Done,
    IsDown {
        is_down: bool,
        vote: Option<(Id, u64)>,
    },
}

/// A server's `INFO replication`.
#[derive(Clone, Debug)]
pub struct Report {
    pub upstream: Option<Id>,
    pub offset: i64,
    pub unlinked_us: i64,
    pub replicas: Vec<Id>,
}

#[derive(Clone, Debug)]
pub struct Gossip {
    pub view: View,
    pub slot_has_moved: bool,
    pub failing: Vec<Id>,
    pub is_ping: bool,
}

/// A number in a packet is that of its connection.
#[derive(Clone, Debug)]
pub enum Packet {
    Tick,
    Alarm,
    ClientsTurn,
    /// `FAILOVER` or `CLUSTER FAILOVER`, to this replica.
    SwitchTo(Id),
    /// `SENTINEL FAILOVER` or `CLUSTER FAILOVER FORCE`.
    ForceFailover,
    /// `CLUSTER FAILOVER TAKEOVER`, or `REPLICAOF NO ONE`.
    Takeover,

    Sync {
        link: u64,
        stream: u64,
        failover: Option<Position>,
    },
    /// It keeps the connection alive while a snapshot is made.
    Newline(u64),
    Stream {
        link: u64,
        stream: u64,
        offset: i64,
        item: Item,
    },
    Ack {
        link: u64,
        offset: i64,
    },
    Hangup(u64),

    Request(u64, Request),
    Reply(u64, Reply),

    Gossip(Gossip),
    Fail(Id),
    VoteRequest {
        against: Id,
        epoch: u64,
        is_forced: bool,
    },
    Vote {
        epoch: u64,
    },
    Module(Message),
}

#[derive(Clone, Copy, Default)]
struct Link {
    /// Nothing that is sent from now on arrives before this.
    busy_until_us: i64,
    /// Until then, everything takes this much longer.
    lag: (i64, i64),
}

pub struct World {
    pub setup: Setup,
    pub now_us: i64,
    pub random: SmallRng,
    /// The replica that is promoted, if it can be.
    pub favourite: Id,
    pub promotions: usize,
    /// The first server that was promoted, or restarted with no replica, and when.
    pub successor: Option<(Id, i64)>,
    pub is_traced: bool,
    queue: BTreeMap<(i64, u64), (Id, Id, Packet)>,
    sent: u64,
    links: [[Link; NODES]; NODES],
    /// For a stalled node, when it gets to what each sender has left in its buffers.
    reads_at_us: [[i64; NODES]; NODES],
}

impl World {
    pub fn new(deployment: Deployment, ignored: Option<Guard>, seed: u64) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let setup = Setup::draw(deployment, ignored, &mut random);
        let (queue, links, reads_at_us) = Default::default();
        Self {
            setup,
            now_us: 0,
            random,
            favourite: 1,
            promotions: 0,
            successor: None,
            is_traced: false,
            queue,
            sent: 0,
            links,
            reads_at_us,
        }
    }

    pub fn trace(&self, node: Id, text: impl std::fmt::Debug) {
        if self.is_traced {
            println!("{:8.2} {}: {text:?}", self.now_us as f64 / 1e6, NAMES[node]);
        }
    }

    /// A number that no other call gives.
    pub fn serial(&mut self) -> u64 {
        self.sent += 1;
        self.sent
    }

    pub fn pick(&mut self, range: Range<i64>) -> i64 {
        self.random.random_range(range)
    }

    pub fn chance(&mut self, share: f64) -> bool {
        self.random.random_bool(share)
    }

    pub fn send(&mut self, from: Id, to: Id, packet: Packet) {
        let latency_us = self.pick(100..self.setup.most_latency_us);
        let link = &mut self.links[from][to];
        let lag_us = if self.now_us < link.lag.0 { link.lag.1 } else { 0 };
        link.busy_until_us = link.busy_until_us.max(self.now_us + latency_us + lag_us);
        let delay_us = link.busy_until_us - self.now_us;
        self.deliver_after(delay_us, from, to, packet);
    }

    pub fn deliver_after(&mut self, delay_us: i64, from: Id, to: Id, packet: Packet) {
        self.sent += 1;
        self.queue.insert((self.now_us + delay_us, self.sent), (from, to, packet));
    }

    /// The next packet with its sender and receiver, unless the time runs out first.
    pub fn next_before(&mut self, end_us: i64) -> Option<(Id, Id, Packet)> {
        while let Some(entry) = self.queue.first_entry().filter(|entry| entry.key().0 < end_us) {
            let ((at_us, serial), (from, to, packet)) = entry.remove_entry();
            if at_us >= self.reads_at_us[to][from] {
                self.now_us = self.now_us.max(at_us);
                return Some((from, to, packet));
            }
            self.queue.insert((self.reads_at_us[to][from], serial), (from, to, packet));
        }
        self.now_us = self.now_us.max(end_us);
        None
    }

    /// It wakes to full buffers, and reads them in any order.
    pub fn stall(&mut self, node: Id, for_us: i64) {
        for from in 0..NODES {
            self.reads_at_us[node][from] = self.now_us + for_us + self.pick(0..2 * MS);
        }
    }

    /// Afterwards, each direction resumes at its next retransmission.
    pub fn cut(&mut self, one: Id, other: Id, for_us: i64) {
        for (from, to) in [(one, other), (other, one)] {
            let backoff_us = if self.chance(0.3) { for_us.min(2 * SECOND) } else { 0 };
            let resumes_at_us = self.now_us + for_us + self.pick(0..200 * MS + backoff_us);
            self.links[from][to].busy_until_us = resumes_at_us;
        }
    }

    /// Cuts these nodes off from all others. Clients still reach both sides.
    pub fn partition(&mut self, side: &[Id], for_us: i64) {
        for other in self.setup.nodes().filter(|node| !side.contains(node)) {
            side.iter().for_each(|&one| self.cut(one, other, for_us));
        }
    }

    pub fn delay(&mut self, from: Id, to: Id, by_us: i64, for_us: i64) {
        self.links[from][to].lag = (self.now_us + for_us, by_us);
    }
}
