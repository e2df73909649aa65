//! One schedule: a healthy deployment, one fault, and time for all that follows from it.

use std::collections::BTreeMap;

use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};

use super::bus::{Bus, SLOT_TAKER};
use super::history::{History, Service};
use super::sentinel::Sentinel;
use super::server::Server;
use super::world::{
    Deployment, FIRST_VOTER, GRACE_MS, Id, MS, OUTSIDE, Packet, SECOND, View, World,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    SlowCommand,
    ReplicaDies,
    ReplicaFreezes,
    ReplicaLags,
    ReplicaIsCutOff,
    VoterIsCutOff,
    PlannedSwitch,

    /// With a replica or a Sentinel on its side, or alone.
    PrimaryIsCutOff,
    PrimaryFreezes,
    PrimaryRestartsCleanly,
    PrimaryCrashes,
    PrimaryLosesItsFolder,
    ForcedFailover,
    /// The grace period of a restart is under way.
    PlannedSwitchInGrace,
    SlotMovesInGrace,
    /// Sentinel's own failover, which follows `FAILOVER`, picks the other replica.
    PlannedSwitchIsOverruled,
    ClockSteps,
}

pub struct Run {
    pub world: World,
    pub history: History,
    servers: BTreeMap<Id, Server>,
    sentinels: BTreeMap<Id, Sentinel>,
}

impl Run {
    pub fn new(mut world: World) -> Self {
        let (setup, mut servers, mut sentinels) = (world.setup, BTreeMap::new(), BTreeMap::new());
        let view = View { primary: 0, epoch: setup.first_epoch };
        for id in setup.nodes() {
            let phase_us = world.pick(0..100 * MS);
            world.deliver_after(phase_us, id, id, Packet::Tick);
            if id >= FIRST_VOTER && setup.deployment == Deployment::Sentinels {
                sentinels.insert(id, Sentinel::new(id, view, &mut world));
                continue;
            }
            world.deliver_after(3 * SECOND, OUTSIDE, id, Packet::ClientsTurn);
            let upstream = (1..FIRST_VOTER).contains(&id).then_some(0);
            let bus = (setup.deployment == Deployment::Cluster).then(|| Bus::new(id, view, &world));
            servers.insert(id, Server::new(id, upstream, bus, &mut world));
        }
        Self { world, history: History::default(), servers, sentinels }
    }

    fn pass(&mut self, duration_us: i64) {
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

    fn pass_up_to(&mut self, most_us: i64) {
        let duration_us = self.world.pick(0..most_us);
        self.pass(duration_us);
    }

    fn server(&mut self, id: Id) -> &mut Server {
        self.servers.get_mut(&id).unwrap()
    }

    fn primaries(&self) -> Vec<Id> {
        self.world.setup.shard().filter(|id| self.servers[id].replication.is_primary()).collect()
    }

    /// A killed process closes its connections; a machine that dies doesn't.
    fn crash(&mut self, id: Id) {
        let server = self.servers.get_mut(&id).unwrap();
        server.is_up = false;
        if self.world.chance(0.5) {
            server.replication.close_connections(&mut self.world);
        }
    }

    fn restart(&mut self, id: Id) {
        self.servers.get_mut(&id).unwrap().restart(&mut self.world);
    }

    /// A restart so quick that nobody takes over.
    fn bounce(&mut self, primary: Id) {
        self.crash(primary);
        self.pass_up_to(SECOND / 2);
        self.restart(primary);
    }

    fn order(&mut self, to: Id, packet: Packet) {
        self.world.send(OUTSIDE, to, packet);
    }

    pub fn play(&mut self, fault: Fault) {
        self.pass(8 * SECOND);
        // A primary that took over knows other things than one that has been there from the start.
        if self.world.setup.deployment != Deployment::Replicas && self.world.chance(0.2) {
            let earlier = [Fault::PlannedSwitch, Fault::ForcedFailover];
            let earlier = *earlier.choose(&mut self.world.random).unwrap();
            let aftermath_us = self.inflict(earlier);
            self.pass(aftermath_us + 5 * SECOND);
        }
        self.pass_up_to(2 * SECOND);
        self.history.service = Service { counts_from_us: self.world.now_us, ..Service::default() };
        let aftermath_us = self.inflict(fault);
        self.pass(aftermath_us);
    }

    /// Gives the time in which all must have settled.
    fn inflict(&mut self, fault: Fault) -> i64 {
        let [primary] = self.primaries()[..] else { panic!("the deployment has not settled") };
        let mut replicas: Vec<_> = self.world.setup.shard().filter(|&id| id != primary).collect();
        replicas.shuffle(&mut self.world.random);
        self.world.setup.favourite = replicas[0];
        let (setup, replica) =
            (self.world.setup, *replicas.choose(&mut self.world.random).unwrap());
        let voter = FIRST_VOTER + self.world.random.random_range(0..setup.voters().len().max(1));
        let failover_us = setup.detection_us + 7 * SECOND + GRACE_MS * MS;
        // Half of the outages end about when the failover begins, and the rest at any time.
        let near_failover = setup.detection_us - SECOND..setup.detection_us + 2 * SECOND;
        let lengths = if self.world.chance(0.5) { near_failover } else { 0..failover_us };
        let outage_us = self.world.pick(lengths);
        let second_failover_us = match setup.deployment {
            Deployment::Sentinels => setup.detection_us + 25 * SECOND,
            _ => 0,
        };
        match fault {
            Fault::SlowCommand => {
                let stall_us =
                    self.world.pick(0..(setup.detection_us - SECOND / 2).min(5 * SECOND));
                self.world.stall(primary, stall_us);
                self.history.service.counts_from_us += stall_us;
                return stall_us + 8 * SECOND;
            }
            Fault::ReplicaDies => {
                self.crash(replica);
                self.pass(outage_us);
                self.restart(replica);
                return 5 * SECOND;
            }
            Fault::ReplicaFreezes => self.world.stall(replica, outage_us),
            Fault::ReplicaLags => {
                let lag_us = self.world.pick(0..setup.detection_us - SECOND);
                self.world.delay(primary, replica, lag_us, outage_us);
            }
            Fault::ReplicaIsCutOff if self.world.chance(0.5) => {
                self.world.cut(primary, replica, outage_us)
            }
            Fault::ReplicaIsCutOff => self.world.partition(&[replica], outage_us),
            Fault::VoterIsCutOff => self.world.partition(&[voter], outage_us),
            Fault::PlannedSwitch => {
                self.order(primary, Packet::SwitchTo(setup.favourite));
                return second_failover_us + 8 * SECOND;
            }
            Fault::PlannedSwitchIsOverruled => {
                self.order(primary, Packet::SwitchTo(replicas[replicas.len() - 1]));
                return second_failover_us + GRACE_MS * MS + 3 * SECOND;
            }
            Fault::PrimaryIsCutOff => {
                let mut side = vec![primary];
                side.extend((setup.replicas == 2 && self.world.chance(0.5)).then_some(replica));
                let has_sentinel =
                    setup.deployment == Deployment::Sentinels && self.world.chance(0.5);
                side.extend(has_sentinel.then_some(voter));
                self.world.partition(&side, outage_us);
                return failover_us + 2 * SECOND;
            }
            Fault::PrimaryFreezes => {
                self.world.stall(primary, outage_us);
                return failover_us + 2 * SECOND;
            }
            Fault::PrimaryRestartsCleanly => {
                self.servers.get_mut(&primary).unwrap().shut_down(&mut self.world);
                self.crash(primary);
                self.pass(outage_us);
                self.restart(primary);
                return GRACE_MS * MS + 8 * SECOND;
            }
            Fault::PrimaryCrashes | Fault::PrimaryLosesItsFolder => {
                self.crash(primary);
                self.pass(outage_us);
                if fault == Fault::PrimaryLosesItsFolder {
                    // The replicas will copy its emptiness, which destroys every copy of a long lease.
                    if self.primaries() == [primary] {
                        self.history.long_leases.clear();
                    }
                    self.server(primary).module.host.disk.folder().files.clear();
                }
                self.restart(primary);
                return GRACE_MS * MS + 8 * SECOND;
            }
            Fault::ForcedFailover => {
                let is_cluster = setup.deployment == Deployment::Cluster;
                self.order(if is_cluster { replica } else { voter }, Packet::ForceFailover);
                return GRACE_MS * MS + 8 * SECOND;
            }
            Fault::PlannedSwitchInGrace => {
                self.bounce(primary);
                self.pass(2 * SECOND + SECOND / 2);
                self.pass_up_to(3 * SECOND);
                self.order(primary, Packet::SwitchTo(setup.favourite));
                return GRACE_MS * MS + 3 * SECOND;
            }
            Fault::SlotMovesInGrace => {
                self.bounce(primary);
                self.pass(2 * SECOND);
                self.pass_up_to(3 * SECOND);
                let keys = self.server(primary).module.host.keyspace.take();
                self.server(SLOT_TAKER).module.host.keyspace.replace(keys);
                for id in [primary, SLOT_TAKER] {
                    self.server(id).bus.as_mut().unwrap().slot_has_moved = true;
                }
                return GRACE_MS * MS;
            }
            Fault::ClockSteps => {
                let most_us = if self.world.chance(0.5) { 2 * SECOND } else { 60 * SECOND };
                self.server(primary).wall_clock_lead_us += self.world.pick(-most_us / 4..most_us);
                return GRACE_MS * MS + 3 * SECOND;
            }
        }
        outage_us + 6 * SECOND
    }
}
