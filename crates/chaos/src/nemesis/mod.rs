//! Injects one fault at a time among canaries, and sees the deployment through its recovery.

mod active;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use testbed::{Server, TIMEOUT, wait_until};

use self::active::ActiveFault;
use crate::canaries::{Canaries, CanaryKind};
use crate::client::Client;
use crate::context::Context;
use crate::deployment::{Deployment, node, poll};
use crate::fault::Fault;
use crate::history::{Episode, Grant, MS, Micros, Ttl, sleep_until};
use crate::settings::Confirm;
use crate::watchers::probe;

/// How many persistent canaries stay on from earlier faults, so that they also go through later
/// faults, on other servers.
const OLD_CANARIES: usize = 6;

pub struct Nemesis<'a> {
    deployment: &'a mut Deployment,
    context: &'a Context,
    random: StdRng,
    old_canaries: VecDeque<Grant>,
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
    pub fn new(deployment: &'a mut Deployment, context: &'a Context, random: StdRng) -> Self {
        Self { deployment, context, random, old_canaries: VecDeque::new(), last_healed: 0 }
    }

    /// Aims the fault at the primary of a busy semaphore.
    pub fn inject(&mut self, fault: Fault) -> Episode {
        self.prepare_for(fault);
        let context = self.context;
        let target = context.history().busy.choose(&mut self.random).unwrap().name.clone();
        let canaries = Canaries::new(context, &target);
        let (ordinary, long) =
            (Ttl::Ms(context.settings.ttl_ms()), Ttl::Ms(context.settings.grace_ms() + 3000));
        let mut persistent = canaries.take([CanaryKind::Group, CanaryKind::Growth], Ttl::Persist);
        canaries.grow(&mut Client::new(context, TIMEOUT), &mut persistent[1]);
        let mut idle = canaries.take([CanaryKind::Slots], long).to_vec();
        idle.extend(canaries.take([CanaryKind::Mutex], ordinary));
        let refreshed_canaries = [
            (CanaryKind::Weight, long),
            (CanaryKind::Mutex, ordinary),
            (CanaryKind::Growth, ordinary),
        ]
        .map(|(kind, ttl)| canaries.take([kind], ttl));
        if self.random.random() {
            self.revoke(&idle[0]);
        }

        let stop = AtomicBool::new(false);
        let (canaries, stop) = (&canaries, &stop);
        let episode = thread::scope(|scope| {
            let stopper = StopOnDrop(stop);
            let refreshers = refreshed_canaries
                .map(|[grant]| scope.spawn(move || canaries.keep_alive(grant, stop)));
            let probe = scope.spawn(|| probe(context, &target, stop));
            scope.spawn(|| canaries.run_contender(stop));

            let long_lease_ends = idle[0].until;
            let mut active =
                ActiveFault::aim(fault, &target, self.deployment, context, &mut self.random);
            idle.extend(run_fault(&mut active, canaries, long_lease_ends));
            let episode = active.recover();
            self.old_canaries.iter().for_each(|canary| canaries.contest(canary));
            wait_until("the contender gets its answers", || canaries.challenge());

            drop(stopper);
            let refreshed_canaries = refreshers.map(|refresher| refresher.join().unwrap()).into();
            Episode { refreshed_canaries, pauses: probe.join().unwrap(), ..episode }
        });
        self.release(idle.into_iter().chain(episode.refreshed_canaries.iter().cloned()));
        self.old_canaries.extend(persistent);
        self.release_old_canaries(OLD_CANARIES);
        self.last_healed = episode.healed;
        episode
    }

    /// Releases the oldest, until at most this many are left.
    pub fn release_old_canaries(&mut self, left: usize) {
        let oldest: Vec<_> =
            self.old_canaries.drain(..self.old_canaries.len().saturating_sub(left)).collect();
        self.release(oldest);
    }

    fn prepare_for(&mut self, fault: Fault) {
        *self.context.server_pids() =
            self.deployment.servers().into_iter().map(Server::pid).collect();
        self.context.owners().longest_allowed = Ttl::Persist;
        if fault == Fault::LostFolder {
            // This fault empties the replicas too, and a long lease can't survive the loss of every
            // copy. So only ordinary leases may be held during it.
            self.context.owners().longest_allowed = Ttl::Ms(self.context.settings.ttl_ms());
            self.release_old_canaries(0);
            wait_until("the long leases end", || self.context.owners().all_are_allowed());
        }
        if matches!(fault, Fault::Handover | Fault::HandoverInGrace | Fault::CleanFailover) {
            sleep_until(self.last_healed + self.deployment.time_between_elections_ms() * MS);
        }
        poll("the deployment is settled", || self.deployment.is_settled(self.context.shape));
        match self.context.settings.confirm {
            Confirm::Long => {}
            Confirm::All => poll("the replicas are standbys", || {
                self.deployment.nodes().iter().all(node::is_primary_or_standby)
            }),
            Confirm::Changing => {
                for server in self.deployment.nodes() {
                    let mode = ["long", "all", "all"].choose(&mut self.random).unwrap();
                    node::call_until_ok(server, &format!("CONFIG SET semaphore.confirm {mode}"));
                }
            }
        }
    }

    /// Revokes a canary's lease. A revoked lease counts until it ends, so the canary goes on
    /// holding it.
    fn revoke(&self, canary: &Grant) {
        let line = format!("SEM.REVOKE {} {}", canary.semaphore.name, canary.owner);
        Client::new(self.context, TIMEOUT).call(&line);
    }

    fn release(&self, canaries: impl IntoIterator<Item = Grant>) {
        Client::new(self.context, TIMEOUT).release(canaries.into_iter().collect());
    }
}

/// Gives the canaries that got in during the fault.
fn run_fault(fault: &mut ActiveFault, canaries: &Canaries, leases_end: Micros) -> Vec<Grant> {
    let mut latecomers = Vec::new();
    match fault.episode.fault {
        Fault::Crash => fault.crash(),
        Fault::CutAndCrash => latecomers = fault.lag_and(ActiveFault::crash, canaries),
        Fault::Freeze => fault.freeze(),
        Fault::CutAndFreeze => latecomers = fault.lag_and(ActiveFault::freeze, canaries),
        Fault::Stall => fault.stall(),
        Fault::Partition => latecomers.extend(fault.partition(canaries)),
        Fault::Flap => latecomers.extend(fault.flap(canaries)),
        Fault::SentinelFailover => latecomers.extend(fault.sentinel_failover(canaries)),
        Fault::SlowRestart => fault.slow_restart(),
        Fault::Restart => fault.without_failover(ActiveFault::restart_primary),
        Fault::LostFolder => fault.without_failover(ActiveFault::restart_on_empty_folder),
        Fault::CleanRestart => fault.without_failover(|fault| fault.clean_restart(&[])),
        Fault::UnloadedRestart => fault.without_failover(ActiveFault::unloaded_restart),
        Fault::ClockStep => fault.clock_step(leases_end),
        Fault::HandoverInGrace => fault.without_failover(ActiveFault::handover_in_grace),
        Fault::MoveSlotInGrace => fault.move_slot_in_grace(),
        // Sentinel answers FAILOVER with a failover of its own, which is not free.
        Fault::Handover => fault.without_failover(ActiveFault::free_handover),
        Fault::CleanFailover => fault.clean_failover(),
        Fault::MoveSlot => fault.free_slot_move(),
        Fault::SlowCommand => fault.slow_command(),
        Fault::ReplicaRestart => fault.replica_restart(),
        Fault::ReplicaDeath => fault.replica_death(),
        Fault::ReplicaPartition => fault.replica_partition(),
        Fault::SentinelRestart => fault.sentinel_restart(),
    }
    latecomers
}
