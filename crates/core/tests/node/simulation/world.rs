//! Time, chance and the network. Each link keeps its packets in order and loses none, as TCP does.

use std::collections::BTreeMap;
use std::ops::Range;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use redis_semaphore_core::Guard;
use redis_semaphore_core::leadership::{MARGIN_MS, Message, Position};

use crate::host::{Keyspace, Replicated};

pub const MS: i64 = 1_000;
pub const SECOND: i64 = 1_000_000;
pub const GRACE_MS: i64 = 13_000;
pub const TTL_MS: i64 = GRACE_MS - MARGIN_MS;

/// Node 0 begins as the primary, and 1 and 2 as its replicas. The voters follow.
pub type Id = usize;
pub const FIRST_VOTER: Id = 3;
/// The sender of what clients and operators do.
pub const OUTSIDE: Id = 6;
const NODES: usize = 7;
pub const NAMES: [&str; 6] = ["a", "b", "c", "x", "y", "z"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deployment {
    Replicas,
    Sentinels,
    Cluster,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub deployment: Deployment,
    pub ignored: Option<Guard>,
    pub replicas: usize,
    /// The replica that is promoted, if it can be.
    pub favourite: Id,
    pub first_epoch: u64,
    /// `down-after-milliseconds` or `cluster-node-timeout`.
    pub detection_us: i64,
    pub repl_timeout_us: i64,
    pub most_latency_us: i64,
    /// How likely a client is to take a long lease at each of its turns.
    pub long_share: f64,
}

impl Setup {
    pub fn shard(&self) -> Range<Id> {
        0..self.replicas + 1
    }

    pub fn voters(&self) -> Range<Id> {
        let count = match self.deployment {
            Deployment::Replicas => 0,
            Deployment::Sentinels => 3,
            Deployment::Cluster => 2,
        };
        FIRST_VOTER..FIRST_VOTER + count
    }

    pub fn nodes(&self) -> impl Iterator<Item = Id> + use<> {
        self.shard().chain(self.voters())
    }
}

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
    Hello(Id, View),
}

#[derive(Clone, Debug)]
pub enum Packet {
    Tick,
    Alarm,
    ClientsTurn,
    /// `FAILOVER` or `CLUSTER FAILOVER`, to this replica.
    SwitchTo(Id),
    /// `SENTINEL FAILOVER` or `CLUSTER FAILOVER FORCE`.
    ForceFailover,

    Sync {
        failover: Option<Position>,
    },
    Stream {
        stream: u32,
        offset: i64,
        item: Item,
    },
    Ack(i64),
    Hangup,

    Connect,
    Hello(View),
    Ping,
    Pong {
        is_primary: bool,
    },
    ReplicaOf(Option<Id>),

    VoteRequest {
        against: Id,
        epoch: u64,
        is_forced: bool,
    },
    Vote {
        epoch: u64,
    },
    Gossip {
        view: View,
        slot_has_moved: bool,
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
    queue: BTreeMap<(i64, u64), (Id, Id, Packet)>,
    sent: u64,
    links: [[Link; NODES]; NODES],
    /// For a stalled node, when it gets to what each sender has left in its buffers.
    reads_at_us: [[i64; NODES]; NODES],
}

impl World {
    pub fn new(deployment: Deployment, ignored: Option<Guard>, seed: u64) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let replicas = random.random_range(1..=2);
        let setup = Setup {
            deployment,
            ignored,
            replicas,
            favourite: 1,
            first_epoch: random.random_range(0..2),
            detection_us: random.random_range(3 * SECOND..8 * SECOND),
            repl_timeout_us: [6, 60][random.random_range(0..2)] * SECOND,
            most_latency_us: [1, 10, 60][random.random_range(0..3)] * MS,
            long_share: [0.0, 0.1, 1.0][random.random_range(0..3)],
        };
        let (queue, links, reads_at_us) = Default::default();
        Self { setup, now_us: 0, random, queue, sent: 0, links, reads_at_us }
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
