//! The deployment of one schedule, drawn from its seed.

use std::ops::Range;

use rand::Rng;
use rand::seq::IndexedRandom;
use redis_semaphore_core::Guard;

use super::world::{FIRST_VOTER, Id, MS, SECOND};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deployment {
    Replicas,
    Sentinels,
    Cluster,
}

/// What is unusual about the replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Oddity {
    None,
    /// The last one's first sync takes longer than the schedule.
    FirstSync,
    /// The last one follows the first.
    Chained,
    OneAddress,
    /// No server knows the address under which the Sentinels know it.
    Nat,
}

/// `semaphore.confirm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirm {
    Long,
    All,
    /// Each server has its own, and an operator changes them now and then.
    Changing,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub deployment: Deployment,
    pub ignored: Option<Guard>,
    pub replicas: usize,
    pub oddity: Oddity,
    /// The Sentinels, or the primaries of the other shards.
    pub other_voters: usize,
    pub quorum: usize,
    pub first_epoch: u64,
    /// `down-after-milliseconds` or `cluster-node-timeout`.
    pub detection_us: i64,
    pub failover_timeout_us: i64,
    pub hello_period_us: i64,
    pub repl_timeout_us: i64,
    pub full_sync_us: i64,
    pub most_latency_us: i64,
    /// How likely a client is to take a long lease at each of its turns.
    pub long_share: f64,
    pub confirm: Confirm,
}

impl Setup {
    pub fn draw(deployment: Deployment, ignored: Option<Guard>, random: &mut impl Rng) -> Self {
        fn one_of<T: Copy>(choices: &[T], random: &mut impl Rng) -> T {
            *choices.choose(random).unwrap()
        }
        let replicas = one_of(&[0, 1, 1, 2, 2, 2, 3], random);
        let (other_voters, oddities) = match deployment {
            Deployment::Replicas => (0, [Oddity::Chained, Oddity::OneAddress]),
            Deployment::Sentinels => {
                (one_of(&[1, 2, 3, 3, 3, 4, 5], random), [Oddity::Chained, Oddity::Nat])
            }
            Deployment::Cluster => (one_of(&[0, 1, 2, 2], random), [Oddity::OneAddress; 2]),
        };
        let oddity = match one_of(
            &[Oddity::None, Oddity::None, Oddity::FirstSync, oddities[0], oddities[1]],
            random,
        ) {
            Oddity::FirstSync if replicas == 0 => Oddity::None,
            Oddity::Chained | Oddity::OneAddress if replicas < 2 => Oddity::None,
            oddity => oddity,
        };
        let is_slow = random.random_bool(0.05);
        let mut setup = Self {
            deployment,
            ignored,
            replicas,
            oddity,
            other_voters,
            quorum: random.random_range(1..=other_voters.max(1)),
            first_epoch: random.random_range(0..2),
            detection_us: if is_slow {
                65 * SECOND
            } else {
                random.random_range(SECOND..8 * SECOND)
            },
            failover_timeout_us: one_of(&[3, 10, 10, 180], random) * SECOND,
            hello_period_us: one_of(&[2000, 2000, 2000, 1000, 500, 100], random) * MS,
            repl_timeout_us: one_of(&[6, 60], random) * SECOND,
            full_sync_us: one_of(&[0, 0, 5], random) * SECOND,
            most_latency_us: one_of(&[1, 10, 60], random) * MS,
            long_share: one_of(&[0.0, 0.1, 1.0], random),
            confirm: one_of(
                &[Confirm::Long, Confirm::Long, Confirm::All, Confirm::Changing],
                random,
            ),
        };
        // A replica that lacks a long lease may then be promoted, which docs/reference/guarantees.md warns of.
        if oddity == Oddity::FirstSync
            || deployment == Deployment::Sentinels && !setup.quorum_is_a_majority()
        {
            setup.long_share = 0.0;
        }
        setup
    }

    pub fn quorum_is_a_majority(&self) -> bool {
        self.quorum > self.other_voters / 2
    }

    pub fn shard(&self) -> Range<Id> {
        0..self.replicas + 1
    }

    pub fn voters(&self) -> Range<Id> {
        FIRST_VOTER..FIRST_VOTER + self.other_voters
    }

    pub fn nodes(&self) -> impl Iterator<Item = Id> + use<> {
        self.shard().chain(self.voters())
    }
}
