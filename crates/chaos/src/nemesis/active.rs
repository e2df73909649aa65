//! One fault in progress: the steps that the kinds share, and then each kind.

use std::ops::Range;
use std::thread;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::{IndexedMutRandom, IndexedRandom};
use testbed::{Partition, Sentinels, Server, wait_for};

use crate::canaries::{Canaries, CanaryKind};
use crate::context::Context;
use crate::deployment::node::{self, call_until_ok};
use crate::deployment::{Deployment, Shard, cluster, poll, sentinel};
use crate::fault::Fault;
use crate::history::{Episode, Grant, MS, Micros, Ttl, now, sleep_ms, sleep_until};
use crate::settings::Confirm;
use crate::shape::Shape;

/// How long to watch after a free fault. It exceeds the pause that is allowed, so that a longer
/// pause shows.
const WATCH_MS: i64 = 3000;
/// How long a replica stays away. It outlasts the primary lease, so the primary has to renew that
/// without the replica.
const ABSENCE_MS: Range<i64> = 7000..8000;

pub struct ActiveFault<'a> {
    pub deployment: &'a mut Deployment,
    pub context: &'a Context,
    pub random: &'a mut StdRng,
    /// The semaphore that the fault is aimed at. `shard` is the one that served it at the start.
    pub target: &'a str,
    pub shard: Shard,
    pub episode: Episode,
}

impl<'a> ActiveFault<'a> {
    pub fn aim(
        fault: Fault,
        target: &'a str,
        deployment: &'a mut Deployment,
        context: &'a Context,
        random: &'a mut StdRng,
    ) -> Self {
        // On a busy machine, a failover may have come by itself while the canaries got in.
        let shard = wait_for("the deployment is settled", || {
            let shard = deployment.shard_of(target);
            (!shard.replicas.is_empty() && deployment.is_settled(context.shape)).then_some(shard)
        });
        let port = deployment.nodes()[shard.primary].port();
        let loses_a_replica = match fault {
            Fault::ReplicaDeath | Fault::ReplicaPartition | Fault::ReplicaRestart => true,
            Fault::SlowCommand => true,
            // After `FAILOVER` the other replicas still follow the old primary.
            Fault::Handover => matches!(deployment, Deployment::Sentinel(_)),
            _ => false,
        };
        let all_wait_for_a_replica = loses_a_replica && context.settings.confirm != Confirm::Long;
        let episode =
            Episode { all_wait_for_a_replica, ..Episode::begin(fault, target, port, now()) };
        Self { deployment, context, random, target, shard, episode }
    }

    pub fn recover(mut self) -> Episode {
        if !self.episode.is_free {
            self.episode.healed = now();
        }
        poll("the deployment settles", || {
            self.look_for_promotion();
            if let Deployment::Cluster(nodes) = &*self.deployment {
                cluster::flatten_chains(nodes);
            }
            self.deployment.is_settled(self.context.shape)
        });
        self.episode
    }

    pub fn primary(&self) -> &Server {
        &self.deployment.nodes()[self.shard.primary]
    }

    pub fn primary_mut(&mut self) -> &mut Server {
        self.deployment.node_mut(self.shard.primary)
    }

    pub fn replicas(&self) -> impl Iterator<Item = &Server> {
        self.shard.replicas.iter().map(|&index| &self.deployment.nodes()[index])
    }

    pub fn any_replica(&mut self) -> usize {
        *self.shard.replicas.choose(self.random).unwrap()
    }

    /// Tosses a coin, and notes the variant if it comes up.
    pub fn by_chance(&mut self, variant: &'static str) -> bool {
        let is_chosen = self.random.random();
        self.episode.variant = self.episode.variant.or(Some(variant).filter(|_| is_chosen));
        is_chosen
    }

    pub fn wait_ms(&mut self, range: Range<i64>) {
        sleep_ms(self.random.random_range(range));
    }

    pub fn cut_off(&self, ports: &[u16]) -> Partition {
        Partition::around(ports, self.deployment.servers())
    }

    pub fn restart(&mut self, index: usize) {
        let server = self.deployment.node_mut(index);
        server.kill();
        server.restart();
    }

    pub fn set_slow_detection(&self, is_slow: bool) {
        self.deployment.set_slow_detection(is_slow, &self.context.settings);
    }

    /// Runs a fault while the Sentinels are slow to detect failures, or they would turn it into a
    /// failover. A cluster is left alone, since the same setting times its elections.
    pub fn without_failover(&mut self, fault: fn(&mut Self)) {
        self.set_slow_detection(matches!(self.deployment, Deployment::Sentinel(_)));
        fault(self);
        self.set_slow_detection(false);
    }

    pub fn look_for_promotion(&mut self) -> bool {
        if self.episode.promoted.is_none() && self.replicas().any(node::is_primary) {
            self.episode.promoted = Some(now());
        }
        self.episode.promoted.is_some()
    }

    pub fn await_successor(&mut self) {
        poll("a replica is promoted", || self.look_for_promotion());
        if self.context.settings.confirm == Confirm::All {
            let (promoted, line) =
                (now(), format!("SEM.ACQUIRE {}:resumed LIMIT 99 TTL 100", self.target));
            poll("the successor grants", || self.replicas().any(|it| node::accepts(it, &line)));
            self.episode.resumed_after = Some(now() - promoted);
            self.episode.awaits_hellos = matches!(self.deployment, Deployment::Sentinel(_));
        }
    }

    /// Makes a planned switch to a replica, which loses no writes.
    pub fn hand_over(&mut self) {
        // A server drops the request after 5 s, as it does when the last election was too recent.
        const ASK_AGAIN_AFTER_MS: i64 = 6000;
        let (successor, mut asked_at) = (self.any_replica(), 0);
        poll("the replica takes over", || {
            let (primary, successor) = (self.primary(), &self.deployment.nodes()[successor]);
            if now() - asked_at > ASK_AGAIN_AFTER_MS * MS {
                let request = format!("FAILOVER TO 127.0.0.1 {} TIMEOUT 5000", successor.port());
                let is_accepted = match self.deployment {
                    Deployment::Sentinel(_) => node::accepts(primary, &request),
                    Deployment::Cluster(_) => node::accepts(successor, "CLUSTER FAILOVER"),
                };
                asked_at = if is_accepted { now() } else { 0 };
            }
            self.look_for_promotion()
        });
    }

    pub fn move_slot(&mut self) {
        let Deployment::Cluster(nodes) = &*self.deployment else { unreachable!("not dealt") };
        let from = nodes.primary_of(self.target);
        let to = *cluster::other_primaries(nodes, from).choose(self.random).unwrap();
        let slot =
            call_until_ok(&nodes.nodes[from], &format!("CLUSTER KEYSLOT {}", self.target)).int();
        let shift = cluster::Move { cluster: nodes, slot, from, to };
        if self.random.random() && shift.start_atomically() {
            self.episode.variant = Some("atomic");
            let mut started_at = now();
            poll("the slot arrives", || {
                // Valkey 9.1 may take a module's command without keys for one across slots, and give up.
                if now() - started_at > 5000 * MS {
                    shift.start_atomically();
                    started_at = now();
                }
                nodes.primary_of(self.target) == to
            });
        } else {
            let began = now();
            shift.key_by_key(self.random.random_range(0..10));
            self.episode.blackout = began..now();
        }
    }
}

/// The free faults, which should cost no lease, and no pause to speak of.
impl ActiveFault<'_> {
    pub fn free_handover(&mut self) {
        self.hand_over();
        self.watch();
    }

    /// The time that the deployment takes to replace the primary is the fault's own. No grace period
    /// may follow, unless that took so long that the proof of the stop had expired.
    pub fn clean_failover(&mut self) {
        let began = now();
        self.primary_mut().shut_down("SAVE");
        self.await_successor();
        if self.episode.promoted < Some(began + self.context.settings.grace_ms() * MS) {
            // Until then, clients can't find the successor.
            match &*self.deployment {
                Deployment::Sentinel(group) => group.successor_of(self.shard.primary),
                Deployment::Cluster(cluster) => cluster.primary_of(self.target),
            };
            self.episode.blackout = began..now();
            self.watch();
        } else {
            self.episode.variant = Some("replaced after the proof expired");
        }
        self.primary_mut().restart();
    }

    pub fn sentinel_restart(&mut self) {
        let (Deployment::Sentinel(group), Shape::Sentinel { hello, .. }) =
            (&mut *self.deployment, self.context.shape)
        else {
            unreachable!("not dealt")
        };
        sentinel::restart_with_new_id(group.sentinels.choose_mut(self.random).unwrap(), hello);
        // What the old id last said has to run out.
        self.wait_ms(4000..5000);
        self.watch();
    }

    pub fn free_slot_move(&mut self) {
        self.move_slot();
        self.watch();
    }

    pub fn slow_command(&mut self) {
        self.set_slow_detection(true);
        let (began, seconds) = (now(), self.random.random_range(0.6..6.0));
        call_until_ok(self.primary(), &format!("DEBUG SLEEP {seconds}"));
        self.episode.blackout = began..now();
        if self.by_chance("then a replica restarts") {
            let replica = self.any_replica();
            self.restart(replica);
        }
        self.watch();
        self.set_slow_detection(false);
    }

    pub fn replica_restart(&mut self) {
        let replica = self.any_replica();
        self.restart(replica);
        self.watch_it_return(replica);
    }

    pub fn replica_death(&mut self) {
        let replica = self.any_replica();
        self.deployment.node_mut(replica).kill();
        self.wait_ms(ABSENCE_MS);
        self.deployment.node_mut(replica).restart();
        self.watch_it_return(replica);
    }

    pub fn replica_partition(&mut self) {
        let replica = self.any_replica();
        let cut = self.cut_off(&[self.deployment.nodes()[replica].port()]);
        self.wait_ms(ABSENCE_MS);
        cut.heal();
        self.watch_it_return(replica);
    }

    fn watch_it_return(&mut self, replica: usize) {
        let replica = &self.deployment.nodes()[replica];
        poll("the replica is back", || node::is_in_sync(replica));
        self.watch();
    }

    fn watch(&mut self) {
        sleep_ms(WATCH_MS);
        self.episode.is_free = true;
        self.episode.healed = now();
    }
}

/// The faults that can make a server forget a lease, or leave two servers in charge.
impl ActiveFault<'_> {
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
        // The old primary wakes at any time in its successor's grace period, or after it.
        self.wait_ms(0..self.context.settings.grace_ms() * 5 / 4);
        self.primary().thaw();
    }

    pub fn stall(&mut self) {
        self.primary().freeze();
        self.wait_until_about_noticed();
        self.primary().thaw();
    }

    /// Makes the replicas lag, and then runs another fault. Returns the canaries that were granted
    /// during the lag.
    ///
    /// A paused replica stops applying the stream but goes on acknowledging what it had. Any
    /// replica lags like that; the pause only makes the lag long enough to aim at.
    pub fn lag_and(&mut self, fault: fn(&mut Self), canaries: &Canaries) -> Vec<Grant> {
        self.tell_replicas("CLIENT PAUSE 600000 WRITE");
        let ttl = Ttl::Ms(self.context.settings.ttl_ms());
        thread::scope(|scope| {
            // Where every lease is confirmed, this one gets no answer before the fault either.
            let ordinary = scope.spawn(move || canaries.try_take([CanaryKind::Mutex], ttl));
            let persistent = while_canaries_ask(canaries, || {
                self.wait_ms(100..600);
                fault(self);
            });
            ordinary.join().unwrap().into_iter().flatten().chain(persistent).collect()
        })
    }

    pub fn partition(&mut self, canaries: &Canaries) -> Option<Grant> {
        let cut = self.cut_off_primary();
        while_canaries_ask(canaries, || {
            self.await_successor();
            poll("the successor grants", || self.replicas().any(node::is_granting));
            // Long enough for clients to find both sides.
            sleep_ms(1500);
            poll("the contender gets its answers", || canaries.challenge());
            cut.heal();
        })
    }

    pub fn flap(&mut self, canaries: &Canaries) -> Option<Grant> {
        let cut = self.cut_off_primary();
        while_canaries_ask(canaries, || {
            self.wait_until_about_noticed();
            cut.heal();
        })
    }

    pub fn sentinel_failover(&mut self, canaries: &Canaries) -> Option<Grant> {
        let Deployment::Sentinel(group) = &*self.deployment else { unreachable!("not dealt") };
        let sentinel = group.sentinels.choose(self.random).unwrap();
        call_until_ok(sentinel, &format!("SENTINEL FAILOVER {}", Sentinels::SERVICE));
        self.await_successor();
        // The other Sentinels still name the old primary.
        while_canaries_ask(canaries, || ())
    }

    pub fn slow_restart(&mut self) {
        if self.by_chance("after a clean stop") {
            self.primary_mut().shut_down("SAVE");
        } else {
            self.primary_mut().kill();
        }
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
        call_until_ok(self.primary(), "CONFIG SET appendonly no");
        // A Sentinel may have had the argument written into redis.conf.
        call_until_ok(self.primary(), "CONFIG REWRITE");
    }

    /// The clock stays ahead until the canaries' leases have truly ended.
    pub fn clock_step(&mut self, leases_end: Micros) {
        let is_small = self.random.random_ratio(1, 4);
        let range = if is_small { 500..1000 } else { 1000..self.context.settings.grace_ms() };
        let step_ms = self.random.random_range(range);
        self.episode.variant = is_small.then_some("under a second");
        self.primary().step_clock(step_ms);
        sleep_until(leases_end);
        self.primary().step_clock(-step_ms);
        // The fault is over only when the clock has passed the tokens that were issued meanwhile.
        sleep_ms(step_ms);
    }

    pub fn handover_in_grace(&mut self) {
        self.restart_primary();
        if matches!(self.deployment, Deployment::Sentinel(_)) {
            poll("the replicas have the primary's notice", || {
                self.replicas().all(node::has_notice)
            });
        }
        self.hand_over();
    }

    pub fn move_slot_in_grace(&mut self) {
        self.restart(self.shard.primary);
        self.move_slot();
    }

    /// Waits for the replicas to connect again, by when the Sentinels will have too.
    fn await_replicas(&mut self) {
        poll("the replicas are back", || {
            self.look_for_promotion() || node::has_online(self.primary(), self.shard.replicas.len())
        });
    }

    /// Partitions the primary from the other servers. Any Sentinels and replicas that a failover can
    /// do without may end up on its side.
    fn cut_off_primary(&mut self) -> Partition {
        let sentinels = self.random.random_range(0..=self.context.shape.spare_sentinels());
        let replicas = self.random.random_range(0..self.shard.replicas.len());
        let mut ports = vec![self.primary().port()];
        if let Deployment::Sentinel(group) = &*self.deployment {
            ports.extend(group.sentinels.choose_multiple(self.random, sentinels).map(Server::port));
        }
        let followers = self.shard.replicas.choose_multiple(self.random, replicas);
        ports.extend(followers.map(|&index| self.deployment.nodes()[index].port()));
        self.episode.variant = match (sentinels, replicas) {
            (0, 0) => None,
            (_, 0) => Some("with Sentinels"),
            (0, _) => Some("with replicas"),
            _ => Some("with Sentinels and replicas"),
        };
        self.cut_off(&ports)
    }

    fn wait_until_about_noticed(&mut self) {
        let detection_time = self.deployment.detection_time(&self.context.settings);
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
        self.replicas().for_each(|replica| drop(call_until_ok(replica, line)));
    }
}

/// Runs `action` while one canary asks for a persistent lease and another for more permits. The
/// server must grant neither unless it can make the grant survive the fault.
fn while_canaries_ask(canaries: &Canaries, action: impl FnOnce()) -> Option<Grant> {
    canaries.request_growth();
    thread::scope(|scope| {
        let canary = scope.spawn(|| canaries.try_take([CanaryKind::Mutex], Ttl::Persist));
        action();
        canary.join().unwrap().map(|[grant]| grant)
    })
}
