//! One fault in progress, and the steps that the kinds share.

use std::ops::Range;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use testbed::{Partition, Server, wait_for};

use crate::deployment::node::{self, insist};
use crate::deployment::{Deployment, Shard, cluster, poll};
use crate::fault::Fault;
use crate::history::{Episode, MS, now, sleep_ms};
use crate::stage::Stage;

pub struct Blow<'a> {
    pub deployment: &'a mut Deployment,
    pub stage: &'a Stage,
    pub random: &'a mut StdRng,
    /// The semaphore that it is aimed at, and who served that at the start.
    pub target: &'a str,
    pub shard: Shard,
    pub episode: Episode,
}

impl<'a> Blow<'a> {
    pub fn aim(
        fault: Fault,
        target: &'a str,
        deployment: &'a mut Deployment,
        stage: &'a Stage,
        random: &'a mut StdRng,
    ) -> Self {
        // On a busy machine, a failover may have come by itself while the witnesses got in.
        let shard = wait_for("the deployment is settled", || {
            let shard = deployment.shard_of(target);
            (!shard.replicas.is_empty() && deployment.is_settled()).then_some(shard)
        });
        let port = deployment.nodes()[shard.primary].port();
        let episode = Episode::begin(fault, target, port, now());
        Self { deployment, stage, random, target, shard, episode }
    }

    pub fn recover(mut self) -> Episode {
        if !self.episode.is_free {
            self.episode.healed = now();
        }
        poll("the deployment settles", || {
            self.look_for_promotion();
            self.deployment.is_settled()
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

    pub fn set_patience(&self, is_patient: bool) {
        self.deployment.set_patience(is_patient, &self.stage.settings);
    }

    /// Keeps the Sentinels from failing over meanwhile, which they are quick to do. A cluster is left
    /// alone, since its elections are timed by the same setting.
    pub fn unnoticed(&mut self, fault: fn(&mut Self)) {
        self.set_patience(matches!(self.deployment, Deployment::Sentinel(_)));
        fault(self);
        self.set_patience(false);
    }

    pub fn look_for_promotion(&mut self) -> bool {
        if self.episode.promoted.is_none() && self.replicas().any(node::is_primary) {
            self.episode.promoted = Some(now());
        }
        self.episode.promoted.is_some()
    }

    pub fn await_successor(&mut self) {
        poll("a replica is promoted", || self.look_for_promotion());
    }

    /// The switch that loses nothing.
    pub fn hand_over(&mut self) {
        // A server drops the request after 5 s, as it does when the last election was too recent.
        const ASK_AGAIN_AFTER_MS: i64 = 6000;
        let (heir, mut asked_at) = (self.any_replica(), 0);
        poll("the replica takes over", || {
            let (primary, heir) = (self.primary(), &self.deployment.nodes()[heir]);
            if now() - asked_at > ASK_AGAIN_AFTER_MS * MS {
                let request = format!("FAILOVER TO 127.0.0.1 {} TIMEOUT 5000", heir.port());
                let is_accepted = match self.deployment {
                    Deployment::Sentinel(_) => node::accepts(primary, &request),
                    Deployment::Cluster(_) => node::accepts(heir, "CLUSTER FAILOVER"),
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
        let slot = insist(&nodes.nodes[from], &format!("CLUSTER KEYSLOT {}", self.target)).int();
        let shift = cluster::Move { cluster: nodes, slot, from, to };
        if self.random.random() && shift.start_atomically() {
            self.episode.variant = Some("atomic");
            poll("the slot arrives", || nodes.primary_of(self.target) == to);
        } else {
            let began = now();
            shift.key_by_key(self.random.random_range(0..10));
            self.episode.blackout = began..now();
        }
    }
}
