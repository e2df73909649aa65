//! One schedule's servers and Sentinels, and what can be done to them.

use std::collections::BTreeMap;

use super::bus::Bus;
use super::history::History;
use super::sentinel::Sentinel;
use super::server::Server;
use super::setup::{Deployment, Oddity};
use super::world::{FIRST_VOTER, Id, MS, OUTSIDE, Packet, SECOND, View, World};

pub struct Run {
    pub world: World,
    pub history: History,
    /// A replica was promoted at least 2 s before the old primary came back.
    pub was_replaced_in_its_outage: bool,
    servers: BTreeMap<Id, Server>,
    sentinels: BTreeMap<Id, Sentinel>,
}

impl Run {
    pub fn new(mut world: World) -> Self {
        let (setup, mut servers, mut sentinels) = (world.setup, BTreeMap::new(), BTreeMap::new());
        let view = View {
            primary: 0,
            epoch: if setup.oddity == Oddity::Nat { 0 } else { setup.first_epoch },
        };
        for id in setup.nodes() {
            // A Sentinel finds the replicas at its first look, and otherwise only 10 s later.
            let is_sentinel = id >= FIRST_VOTER && setup.deployment == Deployment::Sentinels;
            let phase_us = if is_sentinel {
                world.pick(2 * SECOND..4 * SECOND)
            } else {
                world.pick(0..100 * MS)
            };
            world.deliver_after(phase_us, id, id, Packet::Tick);
            if is_sentinel {
                world.now_us = phase_us;
                sentinels.insert(id, Sentinel::new(id, view, &mut world));
                world.now_us = 0;
                continue;
            }
            world.deliver_after(3 * SECOND, OUTSIDE, id, Packet::ClientsTurn);
            let is_chained = setup.oddity == Oddity::Chained && id == setup.replicas;
            let upstream = (1..FIRST_VOTER).contains(&id).then_some(usize::from(is_chained));
            let bus = (setup.deployment == Deployment::Cluster).then(|| Bus::new(id, view, &world));
            servers.insert(id, Server::new(id, upstream, bus, &mut world));
        }
        Self {
            world,
            history: History::default(),
            was_replaced_in_its_outage: false,
            servers,
            sentinels,
        }
    }

    pub fn pass(&mut self, duration_us: i64) {
        let end_us = self.world.now_us + duration_us;
        while let Some((from, to, packet)) = self.world.next_before(end_us) {
            match (self.servers.get_mut(&to), self.sentinels.get_mut(&to)) {
                (Some(server), _) => {
                    server.handle(from, packet, &mut self.world, &mut self.history)
                }
                (_, Some(sentinel)) => sentinel.handle(from, packet, &mut self.world),
                _ => unreachable!("there is no node {to}"),
            }
        }
    }

    pub fn pass_up_to(&mut self, most_us: i64) {
        let duration_us = self.world.pick(0..most_us);
        self.pass(duration_us);
    }

    /// Says whether the condition came true within this time.
    pub fn pass_until(&mut self, most_us: i64, holds: impl Fn(&Self) -> bool) -> bool {
        let end_us = self.world.now_us + most_us;
        while !holds(self) && self.world.now_us < end_us {
            self.pass(200 * MS);
        }
        holds(self)
    }

    pub fn server(&mut self, id: Id) -> &mut Server {
        self.servers.get_mut(&id).unwrap()
    }

    pub fn primaries(&self) -> Vec<Id> {
        self.world.setup.shard().filter(|id| self.servers[id].replication.is_primary()).collect()
    }

    pub fn replicas_in_sync_with(&self, primary: Id) -> Vec<Id> {
        self.world
            .setup
            .shard()
            .filter(|id| self.servers[id].replication.is_in_sync_with(primary))
            .collect()
    }

    pub fn is_granting(&self) -> bool {
        self.world.now_us - self.history.service.open_at_us < 200 * MS
    }

    /// One primary grants, and every Sentinel names it.
    pub fn is_settled(&self) -> bool {
        let [primary] = self.primaries()[..] else { return false };
        let agrees = |sentinel: &Sentinel| {
            !sentinel.is_up || sentinel.view.primary == primary && sentinel.is_idle()
        };
        self.is_granting() && self.sentinels.values().all(agrees)
    }

    /// A killed process closes its connections; a machine that dies doesn't.
    pub fn crash(&mut self, id: Id) {
        let is_refusing = self.world.chance(0.5);
        self.end_process(id, is_refusing);
    }

    pub fn stop(&mut self, id: Id) {
        self.servers.get_mut(&id).unwrap().shut_down(&mut self.world);
        self.end_process(id, true);
    }

    fn end_process(&mut self, id: Id, is_refusing: bool) {
        let server = self.servers.get_mut(&id).unwrap();
        server.is_up = false;
        server.is_refusing = is_refusing;
        if is_refusing {
            server.replication.close_connections(&mut self.world);
        }
    }

    pub fn restart(&mut self, id: Id) {
        self.servers.get_mut(&id).unwrap().restart(&mut self.world);
    }

    pub fn kill_sentinel(&mut self, id: Id) {
        self.sentinels.get_mut(&id).unwrap().kill(&mut self.world);
    }

    /// It starts from a new file, which names this primary and no epoch.
    pub fn replace_sentinel(&mut self, id: Id, primary: Id) {
        self.sentinels.insert(id, Sentinel::new(id, View { primary, epoch: 0 }, &mut self.world));
    }

    pub fn order(&mut self, to: Id, packet: Packet) {
        self.world.send(OUTSIDE, to, packet);
    }
}
