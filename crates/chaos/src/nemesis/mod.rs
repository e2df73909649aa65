//! Injects one fault at a time among witnesses, and sees the deployment through its recovery.

mod blow;
mod free;
mod losses;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use testbed::{PATIENCE, Server, wait_until};

use self::blow::Blow;
use crate::client::Client;
use crate::deployment::{Deployment, poll};
use crate::fault::Fault;
use crate::history::{Episode, Grant, MS, Micros, Term, sleep_until};
use crate::stage::Stage;
use crate::watchers::probe;
use crate::witnesses::{Claim, Witnesses};

/// How many persistent leases stay on from earlier faults, to meet later ones on other servers.
const VETERANS: usize = 6;

pub struct Nemesis<'a> {
    deployment: &'a mut Deployment,
    stage: &'a Stage,
    random: StdRng,
    veterans: VecDeque<Grant>,
    last_healed: Micros,
}

/// Stops threads however their scope is left, so that a panic ends the trial and doesn't hang it.
pub struct StopOnDrop<'a>(pub &'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl<'a> Nemesis<'a> {
    pub fn new(deployment: &'a mut Deployment, stage: &'a Stage, random: StdRng) -> Self {
        Self { deployment, stage, random, veterans: VecDeque::new(), last_healed: 0 }
    }

    /// Aims the fault at the primary of a busy semaphore.
    pub fn strike(&mut self, fault: Fault) -> Episode {
        self.prepare_for(fault);
        let stage = self.stage;
        let target = stage.history().busy.choose(&mut self.random).unwrap().name.clone();
        let witnesses = Witnesses::new(stage, &target);
        let (ordinary, long) =
            (Term::Ms(stage.settings.ttl_ms()), Term::Ms(stage.settings.grace_ms() + 3000));
        let mut persistent = witnesses.take([Claim::Group, Claim::Growth], Term::Persist);
        witnesses.grow(&mut Client::new(stage, PATIENCE), &mut persistent[1]);
        let mut idle = witnesses.take([Claim::Slots], long).to_vec();
        idle.extend(witnesses.take([Claim::Mutex], ordinary));
        let kept = [(Claim::Weight, long), (Claim::Mutex, ordinary), (Claim::Growth, ordinary)]
            .map(|(claim, term)| witnesses.take([claim], term));
        if self.random.random() {
            self.revoke(&idle[0]);
        }

        let stop = AtomicBool::new(false);
        let (witnesses, stop) = (&witnesses, &stop);
        let episode = thread::scope(|scope| {
            let stopper = StopOnDrop(stop);
            let keepers = kept.map(|[grant]| scope.spawn(move || witnesses.keep(grant, stop)));
            let probe = scope.spawn(|| probe(stage, &target, stop));
            scope.spawn(|| witnesses.run_rival(stop));

            let long_lease_ends = idle[0].until;
            let mut blow = Blow::aim(fault, &target, self.deployment, stage, &mut self.random);
            idle.extend(inject(&mut blow, witnesses, long_lease_ends));
            let episode = blow.recover();
            self.veterans.iter().for_each(|veteran| witnesses.contest(veteran));
            wait_until("the rival gets its answers", || witnesses.challenge());

            drop(stopper);
            let kept = keepers.map(|keeper| keeper.join().unwrap()).into();
            Episode { kept, pauses: probe.join().unwrap(), ..episode }
        });
        self.release(idle.into_iter().chain(episode.kept.iter().cloned()));
        self.veterans.extend(persistent);
        self.dismiss_veterans(VETERANS);
        self.last_healed = episode.healed;
        episode
    }

    /// Releases the oldest, until at most this many are left.
    pub fn dismiss_veterans(&mut self, left: usize) {
        let dismissed: Vec<_> =
            self.veterans.drain(..self.veterans.len().saturating_sub(left)).collect();
        self.release(dismissed);
    }

    fn prepare_for(&mut self, fault: Fault) {
        *self.stage.server_pids() =
            self.deployment.servers().into_iter().map(Server::pid).collect();
        self.stage.owners().longest_allowed = Term::Persist;
        if fault == Fault::LostFolder {
            // It empties the replicas too, and nothing can save a long lease without any copy.
            self.stage.owners().longest_allowed = Term::Ms(self.stage.settings.ttl_ms());
            self.dismiss_veterans(0);
            wait_until("the long leases end", || self.stage.owners().all_are_allowed());
        }
        if matches!(fault, Fault::Handover | Fault::HandoverInGrace) {
            sleep_until(self.last_healed + self.deployment.time_between_elections_ms() * MS);
        }
        poll("the deployment is settled", || self.deployment.is_settled());
    }

    /// A revoked lease counts until it ends, so its witness goes on believing.
    fn revoke(&self, witness: &Grant) {
        let line = format!("SEM.REVOKE {} {}", witness.semaphore.name, witness.owner);
        Client::new(self.stage, PATIENCE).call(&line);
    }

    fn release(&self, witnesses: impl IntoIterator<Item = Grant>) {
        Client::new(self.stage, PATIENCE).release(witnesses.into_iter().collect());
    }
}

/// Gives the witnesses that got in during the fault.
fn inject(blow: &mut Blow, witnesses: &Witnesses, leases_end: Micros) -> Vec<Grant> {
    let mut latecomers = Vec::new();
    match blow.episode.fault {
        Fault::Crash => blow.crash(),
        Fault::CutAndCrash => latecomers = blow.lag_and(Blow::crash, witnesses),
        Fault::Freeze => blow.freeze(),
        Fault::CutAndFreeze => latecomers = blow.lag_and(Blow::freeze, witnesses),
        Fault::Stall => blow.stall(),
        Fault::Partition => latecomers.extend(blow.partition(witnesses)),
        Fault::Flap => latecomers.extend(blow.flap(witnesses)),
        Fault::SentinelFailover => latecomers.extend(blow.sentinel_failover(witnesses)),
        Fault::SlowRestart => blow.slow_restart(),
        Fault::Restart => blow.unnoticed(Blow::restart_primary),
        Fault::LostFolder => blow.unnoticed(Blow::restart_on_empty_folder),
        Fault::CleanRestart => blow.unnoticed(|blow| blow.clean_restart(&[])),
        Fault::UnloadedRestart => blow.unnoticed(Blow::unloaded_restart),
        Fault::ClockStep => blow.clock_step(leases_end),
        Fault::HandoverInGrace => blow.unnoticed(Blow::handover_in_grace),
        Fault::MoveSlotInGrace => blow.move_slot_in_grace(),
        // Sentinel answers FAILOVER with a failover of its own, which is not free.
        Fault::Handover => blow.unnoticed(Blow::free_handover),
        Fault::MoveSlot => blow.free_slot_move(),
        Fault::SlowCommand => blow.slow_command(),
        Fault::ReplicaRestart => blow.replica_restart(),
        Fault::ReplicaDeath => blow.replica_death(),
        Fault::ReplicaPartition => blow.replica_partition(),
    }
    latecomers
}
