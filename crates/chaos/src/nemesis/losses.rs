//! The faults that can make a server forget a lease, or leave two servers in charge.

use std::thread;

use rand::Rng;
use rand::seq::IndexedRandom;
use testbed::{Partition, Sentinels};

use super::blow::Blow;
use crate::deployment::node::{self, insist};
use crate::deployment::{Deployment, poll};
use crate::fault::Fault;
use crate::history::{Grant, Micros, Term, sleep_ms, sleep_until};
use crate::witnesses::{Claim, Witnesses};

impl Blow<'_> {
    pub fn crash(&mut self) {
        self.primary_mut().kill();
        self.replace_primary();
        if self.by_chance("back on an empty folder") {
            self.primary().lose_folder();
        }
        self.primary_mut().restart();
    }

    pub fn freeze(&mut self) {
        self.primary().freeze();
        self.replace_primary();
        // It wakes early in its successor's grace period, or late, or after it.
        self.wait_ms(0..self.stage.settings.grace_ms() * 5 / 4);
        self.primary().thaw();
    }

    pub fn stall(&mut self) {
        self.primary().freeze();
        self.wait_until_about_noticed();
        self.primary().thaw();
    }

    /// A paused replica stops applying the stream but goes on acknowledging what it had. That is
    /// the lag of any replica, made long enough to aim at. Gives the witnesses that got in behind it.
    pub fn lag_and(&mut self, strike: fn(&mut Self), witnesses: &Witnesses) -> Vec<Grant> {
        self.tell_replicas("CLIENT PAUSE 600000 WRITE");
        let ordinary = witnesses.try_take([Claim::Mutex], Term::Ms(self.stage.settings.ttl_ms()));
        let persistent = while_a_witness_asks(witnesses, || {
            self.wait_ms(100..600);
            strike(self);
        });
        ordinary.into_iter().flatten().chain(persistent).collect()
    }

    pub fn partition(&mut self, witnesses: &Witnesses) -> Option<Grant> {
        let cut = self.cut_off_primary();
        while_a_witness_asks(witnesses, || {
            self.await_successor();
            poll("the successor grants", || self.replicas().any(node::is_granting));
            // Long enough for clients to find both sides.
            sleep_ms(1500);
            poll("the rival gets its answers", || witnesses.challenge());
            cut.heal();
        })
    }

    pub fn flap(&mut self, witnesses: &Witnesses) -> Option<Grant> {
        let cut = self.cut_off_primary();
        while_a_witness_asks(witnesses, || {
            self.wait_until_about_noticed();
            cut.heal();
        })
    }

    pub fn sentinel_failover(&mut self, witnesses: &Witnesses) -> Option<Grant> {
        let Deployment::Sentinel(group) = &*self.deployment else { unreachable!("not dealt") };
        let sentinel = group.sentinels.choose(self.random).unwrap();
        insist(sentinel, &format!("SENTINEL FAILOVER {}", Sentinels::SERVICE));
        self.await_successor();
        // The other Sentinels still name the old primary.
        while_a_witness_asks(witnesses, || ())
    }

    pub fn slow_restart(&mut self) {
        self.primary_mut().kill();
        self.wait_until_about_noticed();
        self.primary_mut().restart();
    }

    pub fn restart_primary(&mut self) {
        self.restart(self.shard.primary);
        self.await_replicas();
    }

    pub fn restart_on_empty_folder(&mut self) {
        let primary = self.primary_mut();
        primary.kill();
        primary.lose_folder();
        primary.restart();
        self.await_replicas();
    }

    pub fn clean_restart(&mut self, args: &[&str]) {
        let primary = self.primary_mut();
        primary.shut_down("SAVE");
        primary.restart_with(args);
        self.await_replicas();
    }

    pub fn unloaded_restart(&mut self) {
        self.clean_restart(&["--appendonly", "yes"]);
        insist(self.primary(), "CONFIG SET appendonly no");
        // A Sentinel may have had the argument written into redis.conf.
        insist(self.primary(), "CONFIG REWRITE");
    }

    /// The clock stays ahead until the witnesses' leases have truly ended.
    pub fn clock_step(&mut self, leases_end: Micros) {
        let is_small = self.random.random_ratio(1, 4);
        let range = if is_small { 500..1000 } else { 1000..self.stage.settings.grace_ms() };
        let step_ms = self.random.random_range(range);
        self.episode.variant = is_small.then_some("under a second");
        self.primary().step_clock(step_ms);
        sleep_until(leases_end);
        self.primary().step_clock(-step_ms);
    }

    pub fn handover_in_grace(&mut self) {
        self.restart_primary();
        self.hand_over();
    }

    pub fn move_slot_in_grace(&mut self) {
        self.restart(self.shard.primary);
        self.move_slot();
    }

    /// The Sentinels take about as long to connect again.
    fn await_replicas(&mut self) {
        poll("the replicas are back", || {
            self.look_for_promotion() || node::has_online(self.primary(), self.shard.replicas.len())
        });
    }

    /// Under Sentinel, it may take a minority of the others with it.
    fn cut_off_primary(&mut self) -> Partition {
        let mut ports = vec![self.primary().port()];
        if let Deployment::Sentinel(group) = &*self.deployment {
            let sentinel = group.sentinels.choose(self.random).unwrap().port();
            let replica = group.nodes[*self.shard.replicas.choose(self.random).unwrap()].port();
            let companies = [
                (None, &[][..]),
                (Some("with a Sentinel"), &[sentinel]),
                (Some("with a replica"), &[replica]),
                (Some("with a Sentinel and a replica"), &[sentinel, replica]),
            ];
            let (variant, company) = *companies.choose(self.random).unwrap();
            self.episode.variant = variant;
            ports.extend(company);
        }
        self.cut_off(&ports)
    }

    fn wait_until_about_noticed(&mut self) {
        let detection_time = self.deployment.detection_time(&self.stage.settings);
        thread::sleep(detection_time.mul_f64(self.random.random_range(0.8..1.8)));
    }

    fn replace_primary(&mut self) {
        if matches!(self.episode.fault, Fault::CutAndCrash | Fault::CutAndFreeze) {
            self.discard_held_up_writes();
        }
        self.await_successor();
    }

    /// Closing the link throws away what a replica has received and not applied.
    fn discard_held_up_writes(&mut self) {
        self.tell_replicas("CLIENT KILL TYPE master");
        self.tell_replicas("CLIENT UNPAUSE");
        let tokens = self.replicas().map(|replica| node::last_token(replica, self.target));
        self.episode.surviving_token = tokens.max();
    }

    fn tell_replicas(&self, line: &str) {
        self.replicas().for_each(|replica| drop(insist(replica, line)));
    }
}

/// The server must answer neither a persistent grant nor a growth that it can't make safe.
fn while_a_witness_asks(witnesses: &Witnesses, action: impl FnOnce()) -> Option<Grant> {
    witnesses.order_growth();
    thread::scope(|scope| {
        let witness = scope.spawn(|| witnesses.try_take([Claim::Mutex], Term::Persist));
        action();
        witness.join().unwrap().map(|[grant]| grant)
    })
}
