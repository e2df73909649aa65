//! Workers that use the rules as an application would, and the checks of what they see.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::Rng;
use rand::seq::IndexedRandom;
use redis_semaphore_core::Guard;

use super::network::{GRACE, HostState, Network};
use crate::error::Loss;
use crate::options::{AcquireOptions, Kind, Part};
use crate::resp::{Reply, command};
use crate::rules::{Answer, Change, ClaimId, Rules, Ticket};
use crate::status::Status;

const CLIENTS: usize = 2;
const WORKERS: usize = 8;
const SEMAPHORES: [(&str, u64); 2] = [("gpus", 3), ("lock", 1)];
/// No run fills it or outlasts it, so the server's count can be compared with the true costs.
const RATE: &str = "tokens";
const RUN: Duration = Duration::from_secs(40);
/// No lease is a long one, which a replica would have to confirm.
const TTLS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(GRACE.as_secs() - 1)];

/// Each has the faults of those before it too.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Weather {
    /// Messages overtake each other, and callers cancel at any moment.
    Calm,
    /// Links break, and replies are lost with them.
    Resets,
    /// Links stall or go silent, and operators revoke.
    Silences,
    /// Primaries crash, and are replaced by replicas that lack writes.
    Failovers,
}

enum State {
    Resting,
    Waiting { claim: ClaimId, answer_by: Option<Instant> },
    Holding(ClaimId),
    Releasing(ClaimId, Ticket),
}

struct Worker {
    client: usize,
    state: State,
    /// When it starts, gives up, or does the next thing with its permit.
    acts_at: Instant,
    /// Its application is stalled, and doesn't look at answers.
    looks_from: Instant,
    options: Arc<AcquireOptions>,
}

pub struct Run {
    network: Network,
    weather: Weather,
    workers: Vec<Worker>,
    owners: u64,
    /// The true costs of all the calls that began.
    spent: u64,
    pub tally: BTreeMap<&'static str, u64>,
}

impl Run {
    pub fn new(seed: u64, weather: Weather, unguarded: Option<Guard>) -> Self {
        let network = Network::new(seed, CLIENTS, unguarded);
        let (acts_at, looks_from) = (network.now, network.now);
        let worker = |index| Worker {
            client: index % CLIENTS,
            state: State::Resting,
            acts_at,
            looks_from,
            options: Arc::default(),
        };
        let workers = (0..WORKERS).map(worker).collect();
        Self { network, weather, workers, owners: 0, spent: 0, tally: BTreeMap::new() }
    }

    /// Gives the first broken promise.
    pub fn run(&mut self) -> Result<(), String> {
        let (end, mut next_fault) = (self.network.now + RUN, self.network.now);
        while self.network.now < end
            || self.workers.iter().any(|it| !matches!(it.state, State::Resting))
        {
            let (now, is_ending) = (self.network.now, self.network.now >= end);
            if now >= next_fault && !is_ending {
                self.inject_fault();
                next_fault = now + self.up_to_ms(600);
            }
            (0..WORKERS).try_for_each(|worker| self.work(worker, is_ending))?;
            self.check_limits()?;
            if now > end + Duration::from_secs(120) {
                return Err("a worker waits for ever".into());
            }
            let times = self.workers.iter().flat_map(|worker| [worker.acts_at, worker.looks_from]);
            self.network
                .step(times.chain([next_fault]).filter(|&at| at > now).min().unwrap_or(now + RUN));
        }
        self.check_end()
    }

    fn up_to_ms(&mut self, most: u64) -> Duration {
        Duration::from_micros(self.network.random.random_range(0..=most * 1000))
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn inject_fault(&mut self) {
        let (length, is_up) = (self.up_to_ms(7000), self.network.is_up());
        match (self.network.random.random_range(0..100), self.weather) {
            (_, Weather::Calm) => {}
            (0..40, _) => self.network.sever_a_link(),
            (_, Weather::Resets) => {}
            (40..50, _) => self.network.stall_a_link(length),
            (50..55, _) => self.network.silence_a_link(),
            (55..65, _) if is_up => {
                let owner =
                    self.network.random.random_range(self.owners.saturating_sub(8)..=self.owners);
                self.network.call(command!["SEM.REVOKE", SEMAPHORES[0].0, owner]);
            }
            (_, Weather::Silences) => {}
            (65, _) if is_up => self.network.crash(length),
            (66, _) if is_up => self.network.fail_over(HostState::Down, length),
            (67, _) if is_up => self.network.fail_over(HostState::Frozen, length),
            (68..80, _) => self.network.replicate(),
            _ => {}
        }
    }

    fn work(&mut self, index: usize, is_ending: bool) -> Result<(), String> {
        let now = self.network.now;
        let Worker { client, acts_at, looks_from, .. } = self.workers[index];
        match self.workers[index].state {
            State::Resting if now >= acts_at && !is_ending => self.start_acquire(index),
            State::Resting => {}
            State::Waiting { claim, .. } if now >= acts_at => {
                self.network.tell(client, |rules| rules.cancel(claim));
                self.count("cancelled");
                self.rest(index);
            }
            State::Waiting { claim, answer_by } => {
                let is_answered = self.network.answers.contains_key(&(client, claim));
                if !is_answered && answer_by.is_some_and(|by| now > by) {
                    return Err("a wait outlasted its timeout by 0.5 s".into());
                } else if is_answered && now >= looks_from {
                    self.on_answer(index, claim)?;
                }
            }
            State::Holding(claim) => {
                let loss = self.network.tell(client, |rules| rules.loss(claim));
                if loss.is_some() && self.weather <= Weather::Resets {
                    return Err(format!("a lease was lost with no outage: {loss:?}"));
                } else if now >= acts_at || loss.is_some() {
                    self.count(if loss.is_some() { "lost" } else { "used" });
                    self.use_permit(index, claim, loss.is_some());
                }
            }
            State::Releasing(claim, ticket) => match self.network.answers.remove(&(client, ticket))
            {
                Some(Err(error)) if self.weather <= Weather::Resets => {
                    return Err(format!("a release: {error}"));
                }
                Some(_) => {
                    self.network.tell(client, |rules| rules.forget(claim));
                    self.rest(index);
                }
                None => {}
            },
        }
        Ok(())
    }

    fn rest(&mut self, index: usize) {
        self.workers[index].acts_at = self.network.now + self.up_to_ms(200);
        self.workers[index].state = State::Resting;
    }

    fn start_acquire(&mut self, index: usize) {
        let (now, random) = (self.network.now, &mut self.network.random);
        let mut parts = Vec::new();
        for (name, limit) in
            SEMAPHORES.into_iter().filter(|_| random.random_bool(0.5)).collect::<Vec<_>>()
        {
            let (permits, ttl) =
                (Some(random.random_range(1..=limit.min(2))), TTLS.choose(random).copied());
            parts.push(Part {
                name: name.into(),
                limit: Some(limit),
                permits,
                ttl,
                ..Part::default()
            });
        }
        if parts.is_empty() || random.random_bool(0.4) {
            let (permits, ttl) =
                (Some(random.random_range(0..10)), Some(Duration::from_secs(3600)));
            let rate = Part {
                name: RATE.into(),
                kind: Kind::Rate,
                limit: Some(1 << 30),
                ..Part::default()
            };
            parts.insert(random.random_range(0..=parts.len()), Part { permits, ttl, ..rate });
        }
        let timeout =
            [None, Some(0), Some(5), Some(1500)].choose(random).unwrap().map(Duration::from_millis);
        let stays_ms = *[6, 3000, 30_000, 30_000].choose(random).unwrap();
        let stall_ms = *[0, 0, 0, 0, 0, 0, 0, 3000].choose(random).unwrap();
        self.owners += 1;
        let (options, owner) =
            (Arc::new(AcquireOptions { parts, ..AcquireOptions::default() }), self.owners);
        let (client, given) = (self.workers[index].client, Arc::clone(&options));
        let claim = self
            .network
            .tell(client, |it| it.acquire(given, owner.to_string().as_bytes().into(), timeout));
        let answer_by =
            timeout.filter(|it| !it.is_zero()).map(|it| now + it + Duration::from_millis(500));
        let (acts_at, looks_from) = (now + self.up_to_ms(stays_ms), now + self.up_to_ms(stall_ms));
        self.workers[index] = Worker {
            client,
            state: State::Waiting { claim, answer_by },
            acts_at,
            looks_from,
            options,
        };
    }

    fn on_answer(&mut self, index: usize, claim: ClaimId) -> Result<(), String> {
        let client = self.workers[index].client;
        let outcome = match self.network.answers.remove(&(client, claim)).unwrap() {
            Ok(Answer::Granted) => self.network.tell(client, |rules| rules.take_grant(claim)),
            Ok(_) => {
                self.count("refused");
                self.rest(index);
                return Ok(());
            }
            Err(error) => Some(Err(error)),
        };
        match outcome {
            None => {
                self.count("retaken");
                self.workers[index].state = State::Waiting { claim, answer_by: None };
            }
            Some(Ok(_)) => {
                let parts = &self.workers[index].options.parts;
                self.spent +=
                    parts.iter().filter(|part| part.is_rate()).map(Part::permits).sum::<u64>();
                let longest_ms = *[0, 100, 100, 3000].choose(&mut self.network.random).unwrap();
                self.workers[index].acts_at = self.network.now + self.up_to_ms(longest_ms);
                self.workers[index].state = State::Holding(claim);
            }
            Some(Err(error)) if self.weather == Weather::Calm => {
                return Err(format!("an acquire failed: {error}"));
            }
            Some(Err(error)) if error.is_transient() || matches!(error, crate::Error::Lost(_)) => {
                self.count("failed");
                self.rest(index);
            }
            Some(Err(error)) => return Err(format!("an acquire failed for good: {error}")),
        }
        Ok(())
    }

    /// Changes a weight or a cost, or releases, without waiting for the answers to earlier changes.
    fn use_permit(&mut self, index: usize, claim: ClaimId, must_stop: bool) {
        let (client, options) =
            (self.workers[index].client, Arc::clone(&self.workers[index].options));
        let part = self.network.random.random_range(0..options.parts.len());
        let change = match self.network.random.random_range(0..6) {
            _ if must_stop => None,
            0 | 1 if options.parts[part].is_rate() => {
                let cost = self.network.random.random_range(0..20);
                self.spent =
                    self.spent + cost - self.network.clients[client].grant(claim, part).permits;
                Some(Change::To(part, cost))
            }
            0 => Some(Change::To(part, 1)),
            1 if options.parts.len() == 1 => Some(Change::Renew),
            _ => None,
        };
        if let Some(change) = change {
            self.network.tell(client, |rules| rules.change(claim, change));
            self.workers[index].acts_at = self.network.now + self.up_to_ms(8);
        } else {
            let ticket = self.network.tell(client, |rules| rules.release(claim, Duration::ZERO));
            self.workers[index].state = State::Releasing(claim, ticket);
        }
    }

    /// A holder counts on its permits until it hears of a loss, and after a revocation until its deadline.
    fn check_limits(&mut self) -> Result<(), String> {
        let mut used = BTreeMap::new();
        for Worker { client, state, options, .. } in &self.workers {
            let (State::Holding(claim), now) = (state, self.network.now) else { continue };
            let rules = self.network.clients[*client].at(now);
            if matches!(rules.loss(*claim), None | Some(Loss::Revoked))
                && rules.deadline(*claim) > Some(now)
            {
                for (index, part) in options.parts.iter().enumerate() {
                    *used.entry(part.name.to_string()).or_insert(0) +=
                        rules.grant(*claim, index).permits;
                }
            }
        }
        match SEMAPHORES.iter().find(|(name, limit)| used.get(*name) > Some(limit)) {
            Some((name, _)) => Err(format!("{} permits of {name} are held", used[*name])),
            None => Ok(()),
        }
    }

    fn status(&mut self, name: &str) -> Status {
        Reply(&self.network.call(command!["SEM.STATUS", name])).read().unwrap()
    }

    fn check_end(&mut self) -> Result<(), String> {
        let give_up_at = self.network.now + Duration::from_secs(120);
        while !(self.network.clients.iter().all(Rules::is_idle) && self.network.is_up()) {
            self.network.step(give_up_at);
            if self.network.now >= give_up_at {
                return Err("a client never becomes idle".into());
            }
        }
        // A command on a link that was given up may yet arrive, and its lease then ends with its TTL.
        if self.weather >= Weather::Silences {
            self.network.run_for(Duration::from_secs(25));
        }
        for (name, _) in SEMAPHORES {
            let status = self.status(name);
            if (status.holders, status.waiters) != (0, Some(0)) {
                return Err(format!("{name} is left with {status:?}"));
            }
        }
        // A cost that was raised and then lowered stays at its highest, so even calm weather may count more.
        let counted = self.status(RATE).used;
        if self.weather < Weather::Failovers && counted < self.spent {
            return Err(format!("the rate counted {counted} of {} that were spent", self.spent));
        }
        (0..CLIENTS).for_each(|client| self.network.tell(client, Rules::close));
        self.network.run_for(Duration::from_secs(8));
        let is_empty = |it: &Rules| {
            it.claims.is_empty() && it.by_owner.is_empty() && it.next_timer().is_none()
        };
        let is_clean =
            self.network.clients.iter().all(is_empty) && self.network.open_connections() == 0;
        if is_clean { Ok(()) } else { Err("a closed client has something left".into()) }
    }
}
