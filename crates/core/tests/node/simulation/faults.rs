//! One schedule: a healthy deployment, one fault, and time for all that follows from it.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::bus::SLOT_TAKER;
use super::history::Service;
use super::run::Run;
use super::setup::{Deployment, Oddity, Setup};
use super::world::{FIRST_VOTER, GRACE_MS, Id, MS, Packet, Request, SECOND, View};

const GRACE_US: i64 = GRACE_MS * MS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
pub enum Fault {
    SlowCommand,
    SlowCommandsBesideADeadReplica,
    ReplicaDies,
    ReplicaFreezes,
    ReplicaLags,
    ReplicaIsCutOff,
    VoterIsCutOff,
    /// It shares a machine with a replica, and has a new id at each start.
    SentinelIsInACrashLoop,
    AllSentinelsAreReplaced,
    /// A client publishes hellos, and `REPLICAOF NO ONE` reaches the primary.
    IdleCommands,
    PlannedSwitch,

    /// With a replica or a Sentinel on its side, or alone.
    PrimaryIsCutOff,
    OnlyTheVotersAreCutOff,
    PrimaryFreezes,
    /// Sometimes a replica's machine goes down with it.
    PrimaryRestartsCleanly,
    PrimaryCrashes,
    PrimaryLosesItsFolder,
    ForcedFailover,
    TakeoverInAPartition,
    /// The promoted replica is on the side without a majority.
    ForcedFailoverInAPartition,
    /// The successor of a frozen primary dies before that has been demoted.
    FailBack,
    /// The grace period of a restart is under way.
    PlannedSwitchInGrace,
    SlotMovesInGrace,
    /// Sentinel's own failover, which follows `FAILOVER`, picks another replica.
    PlannedSwitchIsOverruled,
    ClockSteps,
}

impl Fault {
    pub fn can_strike(self, setup: &Setup) -> bool {
        use Fault::*;
        let has_sentinels = setup.deployment == Deployment::Sentinels;
        let synced = setup.replicas
            - usize::from(matches!(setup.oddity, Oddity::FirstSync | Oddity::Chained));
        match self {
            SlowCommand | PrimaryFreezes | PrimaryRestartsCleanly | PrimaryCrashes | ClockSteps => {
                true
            }
            PrimaryLosesItsFolder | PrimaryIsCutOff => true,
            IdleCommands => setup.deployment != Deployment::Cluster,
            SlowCommandsBesideADeadReplica | ReplicaDies | ReplicaFreezes | ReplicaLags => {
                setup.replicas > 0
            }
            ReplicaIsCutOff => setup.replicas > 0,
            PlannedSwitch | PlannedSwitchInGrace => synced > 0,
            VoterIsCutOff | OnlyTheVotersAreCutOff => setup.other_voters > 0,
            SentinelIsInACrashLoop | AllSentinelsAreReplaced => has_sentinels,
            ForcedFailoverInAPartition => {
                setup.replicas > 0 && setup.other_voters > if has_sentinels { 2 } else { 1 }
            }
            ForcedFailover => setup.other_voters > 0 && setup.replicas > 0,
            FailBack => has_sentinels && setup.replicas == 1,
            PlannedSwitchIsOverruled => has_sentinels && synced > 1,
            TakeoverInAPartition => !has_sentinels && setup.other_voters > 0 && setup.replicas > 0,
            SlotMovesInGrace => !has_sentinels && setup.other_voters > 0,
        }
    }
}

impl Run {
    /// Says whether the deployment settled again.
    pub fn play(&mut self, fault: Fault) -> bool {
        let setup = self.world.setup;
        self.pass(16 * SECOND);
        // A primary that took over knows other things than one that has been there from the start.
        let is_plain = matches!(setup.oddity, Oddity::None | Oddity::Nat | Oddity::OneAddress);
        if is_plain && Fault::ForcedFailover.can_strike(&setup) && self.world.chance(0.2) {
            self.inflict(Fault::ForcedFailover);
            let is_whole = |run: &Run| {
                run.is_settled()
                    && run.replicas_in_sync_with(run.primaries()[0]).len() == setup.replicas
            };
            if !self.pass_until(1000 * SECOND, is_whole) {
                return false;
            }
            self.pass(12 * SECOND);
        }
        self.pass_up_to(2 * SECOND);
        self.history.service = Service { counts_from_us: self.world.now_us, ..Service::default() };
        self.world.promotions = 0;
        self.world.successor = None;
        self.inflict(fault);
        let has_settled = self.pass_until(1000 * SECOND, Run::is_settled);
        self.pass(4 * SECOND);
        has_settled
    }

    /// A restart so quick that nobody takes over.
    fn bounce(&mut self, primary: Id) {
        self.crash(primary);
        self.pass_up_to(SECOND / 4);
        self.restart(primary);
    }

    /// Returns once the fault is over.
    fn inflict(&mut self, fault: Fault) {
        let [primary] = self.primaries()[..] else { panic!("the deployment has not settled") };
        let (setup, synced) = (self.world.setup, self.replicas_in_sync_with(primary));
        let replicas: Vec<_> = setup.shard().filter(|&id| id != primary).collect();
        let random = &mut self.world.random;
        let [favourite, replica] = [(); 2].map(|()| *replicas.choose(random).unwrap_or(&primary));
        let successor = *synced.choose(random).unwrap_or(&primary);
        let voter = FIRST_VOTER + random.random_range(0..setup.other_voters.max(1));
        self.world.favourite = favourite;
        // Half of the outages end about when the failover begins, and the rest at any time.
        let near_failover = setup.detection_us - SECOND..setup.detection_us + 2 * SECOND;
        let any_time = 0..setup.detection_us + 7 * SECOND + 2 * GRACE_US;
        let lengths = if self.world.chance(0.5) { near_failover } else { any_time };
        let outage_us = self.world.pick(lengths);
        let outage_ends_us = self.world.now_us + outage_us;
        // How long it lasts from here on.
        let rest_us = match fault {
            Fault::SlowCommand => {
                let stall_us =
                    self.world.pick(0..(setup.detection_us - SECOND / 2).min(5 * SECOND));
                self.world.stall(primary, stall_us);
                self.history.service.counts_from_us += stall_us;
                stall_us
            }
            Fault::SlowCommandsBesideADeadReplica => {
                self.crash(replica);
                self.pass(6 * SECOND);
                for _ in 0..10 {
                    self.world.stall(primary, 700 * MS);
                    self.pass(2 * SECOND);
                }
                self.restart(replica);
                0
            }
            Fault::ReplicaDies => {
                self.crash(replica);
                self.pass(outage_us);
                self.restart(replica);
                0
            }
            Fault::ReplicaFreezes => {
                self.world.stall(replica, outage_us);
                outage_us
            }
            Fault::ReplicaLags => {
                let lag_us = self.world.pick(0..setup.detection_us.min(8 * SECOND));
                self.world.delay(primary, replica, lag_us, outage_us);
                outage_us + lag_us
            }
            Fault::ReplicaIsCutOff => {
                match self.world.chance(0.5) {
                    true => self.world.cut(primary, replica, outage_us),
                    false => self.world.partition(&[replica], outage_us),
                }
                outage_us
            }
            Fault::VoterIsCutOff => {
                self.world.partition(&[voter], outage_us);
                outage_us
            }
            Fault::SentinelIsInACrashLoop => {
                (replica != primary).then(|| self.crash(replica));
                for _ in 0..4 {
                    self.kill_sentinel(voter);
                    self.pass_up_to(4 * SECOND);
                    self.replace_sentinel(voter, primary);
                    self.pass_up_to(5 * SECOND);
                }
                (replica != primary).then(|| self.restart(replica));
                0
            }
            Fault::AllSentinelsAreReplaced => {
                setup.voters().for_each(|id| self.kill_sentinel(id));
                self.pass(outage_us);
                setup.voters().for_each(|id| self.replace_sentinel(id, primary));
                GRACE_US
            }
            Fault::IdleCommands => {
                let view = View { primary: voter, epoch: 9 };
                for _ in 0..10 {
                    self.order(primary, Packet::Takeover);
                    self.order(
                        primary,
                        Packet::Request(0, Request::Hello { run_id: 0, view, election: 9 }),
                    );
                    self.pass(SECOND);
                }
                0
            }
            Fault::PlannedSwitch | Fault::PlannedSwitchIsOverruled => {
                let other = synced.iter().copied().find(|&id| id != successor);
                let is_overruled = fault == Fault::PlannedSwitchIsOverruled;
                self.world.favourite = other.filter(|_| is_overruled).unwrap_or(successor);
                self.order(primary, Packet::SwitchTo(successor));
                0
            }
            Fault::PrimaryIsCutOff => {
                let mut side = vec![primary];
                side.extend((setup.replicas > 1 && self.world.chance(0.5)).then_some(replica));
                let has_sentinel =
                    setup.deployment == Deployment::Sentinels && setup.other_voters > 2;
                side.extend((has_sentinel && self.world.chance(0.5)).then_some(voter));
                self.world.partition(&side, outage_us);
                outage_us
            }
            Fault::OnlyTheVotersAreCutOff => {
                setup.voters().for_each(|voter| self.world.cut(primary, voter, outage_us));
                outage_us
            }
            Fault::PrimaryFreezes => {
                self.world.stall(primary, outage_us);
                outage_us
            }
            Fault::PrimaryRestartsCleanly => {
                let with_replica = setup.replicas > 1 && self.world.chance(0.3);
                self.stop(primary);
                with_replica.then(|| self.stop(replica));
                self.pass(outage_us);
                self.restart(primary);
                with_replica.then(|| self.restart(replica));
                0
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
                0
            }
            Fault::ForcedFailover => {
                let is_cluster = setup.deployment == Deployment::Cluster;
                self.order(if is_cluster { replica } else { voter }, Packet::ForceFailover);
                0
            }
            Fault::TakeoverInAPartition => {
                self.world.partition(&[primary], 2 * GRACE_US);
                self.pass_up_to(4 * SECOND);
                self.order(replica, Packet::Takeover);
                2 * GRACE_US
            }
            Fault::ForcedFailoverInAPartition => {
                // The old primary goes on confirming long leases without that replica.
                self.world.setup.long_share = 0.0;
                let is_cluster = setup.deployment == Deployment::Cluster;
                self.world
                    .partition(&[replica, if is_cluster { replica } else { voter }], outage_us);
                match is_cluster {
                    true => self.order(replica, Packet::Takeover),
                    false => self.order(voter, Packet::ForceFailover),
                }
                outage_us
            }
            Fault::FailBack => {
                // The successor's long leases die with it, as its second fault.
                self.world.setup.long_share = 0.0;
                let frozen_us = setup.detection_us + GRACE_US + 8 * SECOND;
                self.world.stall(primary, frozen_us);
                self.pass(frozen_us);
                self.crash(replica);
                self.pass(setup.detection_us + 2 * GRACE_US);
                self.restart(replica);
                self.history.long_leases.clear();
                0
            }
            Fault::PlannedSwitchInGrace => {
                self.bounce(primary);
                self.pass(2 * SECOND + SECOND / 2 + setup.full_sync_us);
                self.pass_up_to(3 * SECOND);
                self.world.favourite = successor;
                self.order(primary, Packet::SwitchTo(successor));
                0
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
                0
            }
            Fault::ClockSteps => {
                let most_us = if self.world.chance(0.5) { 2 * SECOND } else { 60 * SECOND };
                self.server(primary).wall_clock_lead_us += self.world.pick(-most_us / 4..most_us);
                GRACE_US
            }
        };
        self.pass(rest_us + 6 * SECOND);
        self.was_replaced_in_its_outage =
            self.world.successor.is_some_and(|(_, at_us)| at_us + 2 * SECOND < outage_ends_us);
    }
}
