//! Injects one fault, and sees the deployment through its recovery.
//!
//! Whether an ordinary client holds a forgotten lease at the right moment is chance. So before a
//! fault that loses writes, a *witness* takes a new mutex on the longest lease, and afterwards a
//! *rival* asks for it until a primary says yes or no. Both are in the history like any client.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use testbed::{Server, wait_for, wait_until};

use crate::client::{Client, Outcome, Request};
use crate::deployment::node::{self, insist};
use crate::deployment::{Deployment, Shard, cluster};
use crate::history::{Episode, Grant, Micros, Semaphore, now};
use crate::{Evidence, Fault, Settings};

pub struct Nemesis<'a> {
    deployment: &'a mut Deployment,
    settings: &'a Settings,
    random: StdRng,
    /// Plays the witness and the rival.
    client: Client<'a>,
    /// Their mutex, which shares the slot of the semaphore that the fault is aimed at.
    mutex: Request,
    shard: Shard,
    /// The semaphores on that shard.
    names: Vec<String>,
    episode: Episode,
}

impl<'a> Nemesis<'a> {
    /// Picks a busy semaphore to aim at, once the deployment has settled.
    ///
    /// Settled means that no grace period runs. A grace period belongs to a node, so a slot that
    /// left during one would leave the promise too.
    pub fn aim(
        fault: Fault,
        deployment: &'a mut Deployment,
        settings: &'a Settings,
        busy: &[Arc<Semaphore>],
        client: Client<'a>,
        mut random: StdRng,
    ) -> Self {
        wait_until("the deployment is settled", || deployment.is_settled());
        let target = &busy.choose(&mut random).unwrap().name;
        let shard = deployment.shard_of(target);
        let name = format!("{target}:witness:{:08x}", random.random::<u32>());
        let neighbours = busy.iter().map(|semaphore| semaphore.name.clone());
        let names = neighbours
            .filter(|name| deployment.shard_of(name).primary == shard.primary)
            .chain([name.clone()])
            .collect();
        let semaphore = Arc::new(Semaphore { name, limit: 1 });
        let mutex =
            Request { semaphore, permits: 1, ttl_ms: settings.lease_ms(), options: String::new() };
        let episode = Episode::begin(fault, deployment.nodes()[shard.primary].port(), now());
        Self { deployment, settings, random, client, mutex, shard, names, episode }
    }

    pub fn strike(mut self) -> Episode {
        let witness = self.inject();
        self.episode.healed = now();
        if let Some(witness) = witness {
            self.challenge(witness);
        }
        wait_until("the deployment settles", || {
            let is_settled = self.deployment.is_settled();
            self.look_for_promotion();
            is_settled
        });
        self.episode
    }

    fn inject(&mut self) -> Option<Grant> {
        let fault = self.episode.fault;
        let witness = match fault {
            Fault::CutAndCrash | Fault::CutAndFreeze => Some(self.cut_replication()),
            Fault::Restart => Some(wait_for("the witness gets in", || self.take_mutex())),
            _ => None,
        };
        match fault {
            Fault::Crash | Fault::CutAndCrash => self.crash(),
            Fault::Freeze | Fault::CutAndFreeze => self.freeze(),
            Fault::Stall => self.stall(),
            Fault::Restart => self.restart(self.shard.primary),
            Fault::RestartReplica => {
                let replica = *self.shard.replicas.choose(&mut self.random).unwrap();
                self.restart(replica);
            }
            Fault::Handover => self.hand_over(),
            Fault::MoveSlot => self.move_slot(),
        }
        witness
    }

    fn crash(&mut self) {
        self.deployment.node_mut(self.shard.primary).kill();
        self.await_successor();
        self.deployment.node_mut(self.shard.primary).restart();
    }

    fn freeze(&mut self) {
        let name = format!("{}:buffered", self.mutex.semaphore.name);
        let calls =
            [format!("SEM.ACQUIRE {name} LIMIT 1 OWNER late"), format!("SEM.REFRESH {name} late")];
        let mut caller = self.primary().connect();
        caller.ok("PING");
        self.primary().freeze();
        calls.iter().for_each(|call| caller.send(call));
        self.await_successor();
        // It wakes early in its successor's grace period, or late, or after it.
        let most_ms = self.settings.grace_ms() as u64 * 5 / 4;
        thread::sleep(Duration::from_millis(self.random.random_range(0..=most_ms)));
        self.primary().thaw();
        let answers = calls.iter().map_while(|_| caller.try_receive().ok());
        self.episode.answers_on_waking =
            answers.map(|reply| reply.code().unwrap_or(Evidence::SERVED).into()).collect();
    }

    fn stall(&mut self) {
        let length = self.deployment.detection_time().mul_f64(self.random.random_range(0.8..1.8));
        self.primary().freeze();
        thread::sleep(length);
        self.primary().thaw();
    }

    fn restart(&mut self, index: usize) {
        let server = self.deployment.node_mut(index);
        server.kill();
        server.restart();
    }

    fn hand_over(&mut self) {
        // The cluster drops the request after 5 s, as it does when the last election was too recent.
        const ASK_AGAIN_AFTER: Micros = 6_000_000;
        let mut asked_at = 0;
        wait_until("the replica takes over", || {
            if now() - asked_at > ASK_AGAIN_AFTER {
                asked_at = now();
                self.replicas()
                    .for_each(|replica| drop(replica.connect().call("CLUSTER FAILOVER")));
            }
            self.look_for_promotion()
        });
    }

    fn move_slot(&mut self) {
        let Deployment::Cluster(nodes) = &*self.deployment else { unreachable!("not scheduled") };
        let from = self.shard.primary;
        let to = *cluster::other_primaries(nodes, from).choose(&mut self.random).unwrap();
        let dwell = Duration::from_millis(self.random.random_range(0..100));
        cluster::move_slot(nodes, &self.mutex.semaphore.name, from, to, dwell);
    }

    /// A paused replica stops applying the stream but goes on acknowledging, so the primary notices
    /// nothing. Gives the witness's grant, which no replica has applied.
    fn cut_replication(&mut self) -> Grant {
        let length = Duration::from_millis(self.random.random_range(100..600));
        wait_for("the witness gets in behind the cut", || {
            self.tell_replicas("CLIENT PAUSE 600000 WRITE");
            thread::sleep(length);
            let witness = self.take_mutex();
            if witness.is_none() {
                // A primary that stalled by chance grants nothing until its replicas catch up.
                self.tell_replicas("CLIENT UNPAUSE");
                wait_until("the primary is sure of its role", || self.deployment.is_settled());
            }
            witness
        })
    }

    /// Closing the link throws away what a replica has received and not applied.
    fn discard_held_up_writes(&mut self) {
        self.tell_replicas("CLIENT KILL TYPE master");
        self.tell_replicas("CLIENT UNPAUSE");
        let survivor = |name: &String| {
            let tokens = self.replicas().map(|replica| node::last_token(replica, name));
            (name.clone(), tokens.max().unwrap_or(0))
        };
        self.episode.surviving_tokens = self.names.iter().map(survivor).collect();
    }

    fn await_successor(&mut self) {
        if matches!(self.episode.fault, Fault::CutAndCrash | Fault::CutAndFreeze) {
            self.discard_held_up_writes();
        }
        wait_until("a replica is promoted", || self.look_for_promotion());
    }

    fn look_for_promotion(&mut self) -> bool {
        let promoted_at = |replica| node::promoted_at(replica, self.settings.grace_ms());
        let promoted = self.episode.promoted.or_else(|| self.replicas().find_map(promoted_at));
        self.episode.promoted = promoted;
        promoted.is_some()
    }

    fn take_mutex(&mut self) -> Option<Grant> {
        let Outcome::Granted(grant) = self.client.acquire(&self.mutex) else { return None };
        Some(grant)
    }

    fn challenge(&mut self, witness: Grant) {
        let rival = wait_for("the rival gets an answer", || {
            self.look_for_promotion();
            match self.client.acquire(&self.mutex) {
                Outcome::Granted(grant) => Some(Some(grant)),
                Outcome::Busy => Some(None),
                Outcome::Failed => None,
            }
        });
        let Episode { fault, promoted, healed, .. } = self.episode;
        // Without a cut, a replica that is promoted knows of the lease.
        let was_forgotten = fault != Fault::Restart || promoted.is_none();
        self.episode.left_an_orphan = was_forgotten && witness.until > promoted.unwrap_or(healed);
        self.client.release(witness);
        rival.into_iter().for_each(|grant| self.client.release(grant));
    }

    fn primary(&self) -> &Server {
        &self.deployment.nodes()[self.shard.primary]
    }

    fn replicas(&self) -> impl Iterator<Item = &Server> {
        self.shard.replicas.iter().map(|&index| &self.deployment.nodes()[index])
    }

    fn tell_replicas(&self, line: &str) {
        self.replicas().for_each(|replica| drop(insist(replica, line)));
    }
}
