//! What the ordinary clients do.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::{IndexedMutRandom, IndexedRandom};
use testbed::TIMEOUT;

use crate::client::{Client, SHORT_TIMEOUT};
use crate::context::Context;
use crate::history::{Grant, Group, MS, Micros, Semaphore, Ttl, now, sleep_ms, sleep_until};
use crate::inbox::Inbox;
use crate::request::{Outcome, Part, Request};
use crate::settings::Settings;

pub const BACK_OFF_MS: i64 = 300;
pub const GROUPS: u8 = 3;
pub const LONGEST_JOB: Micros = 3000 * MS;

/// A semaphore that its clients keep full.
pub struct Workload {
    pub semaphore: Arc<Semaphore>,
    pub clients: usize,
    pub longest_job: Micros,
    /// The semaphores that its clients may take in the same call.
    partners: Vec<Arc<Semaphore>>,
}

impl Workload {
    /// What to ask for in one call, and the group at its first semaphore.
    pub fn any_parts(&self, random: &mut StdRng) -> (Vec<Part>, Option<Group>) {
        let Self { semaphore, partners, .. } = self;
        let group = Group { id: random.random_range(0..GROUPS), limit: semaphore.limit / 2 + 1 };
        let group = random.random_ratio(2, 3).then_some(group);
        let mut parts = vec![any_part(semaphore, group, random)];
        let count = random.random_range(0..=partners.len());
        let others: Vec<_> = partners.choose_multiple(random, count).collect();
        parts.extend(others.into_iter().map(|other| any_part(other, None, random)));
        (parts, group)
    }
}

/// The hash tags start out on different primaries of a cluster that has three.
pub fn workloads(settings: &Settings) -> [Workload; 6] {
    let job = settings.job.as_micros() as Micros;
    let workload = |name: &str, limit, clients, longest_job| Workload {
        semaphore: Arc::new(Semaphore { name: name.into(), limit }),
        clients,
        longest_job,
        partners: Vec::new(),
    };
    let mut workloads = [
        workload("{b}:mutex", 1, 4, job),
        workload("{a}:wide", 8, 8, job * 8),
        workload("{b}:slow", 4, 4, LONGEST_JOB),
        workload("{c}:calls", 6, 4, job * 4),
        workload("{c}:gpus", 4, 4, job * 4),
        workload("{c}:licences", 3, 4, job * 4),
    ];
    let multi = &mut workloads[3..];
    let all: Vec<_> = multi.iter().map(|workload| Arc::clone(&workload.semaphore)).collect();
    for workload in multi {
        workload.partners =
            all.iter().filter(|&other| *other != workload.semaphore).cloned().collect();
    }
    workloads
}

pub struct Worker<'a> {
    workload: &'a Workload,
    client: Client<'a>,
    /// The inbox that it waits in. A worker without one uses blocking calls.
    inbox: Option<Inbox>,
    /// Whether it looks the primary up again now and then. The others stay until they are sent away.
    rediscovers: bool,
    waiting_since: Micros,
    random: StdRng,
}

impl<'a> Worker<'a> {
    /// Any four workers in a row are of the four kinds.
    pub fn new(
        context: &'a Context,
        workload: &'a Workload,
        number: usize,
        random: StdRng,
    ) -> Self {
        let rediscovers = number.is_multiple_of(2);
        let client = Client::new(context, if rediscovers { SHORT_TIMEOUT } else { TIMEOUT });
        let inbox = (number % 4 < 2).then(Inbox::default);
        Self { workload, client, inbox, rediscovers, waiting_since: now(), random }
    }

    pub fn run(mut self, stop: &AtomicBool) {
        while !stop.load(Ordering::Relaxed) {
            match self.random.random_range(0..100) {
                0..2 => self.ask_and_vanish(),
                2..6 => self.ask_and_withdraw(),
                6..8 if self.inbox.is_none() => self.hold_until_hanging_up(),
                8..12 => self.hold_until_lapsed(),
                12..20 if self.rediscovers => self.client.route.hang_up(),
                _ => self.do_job(),
            }
        }
    }

    fn do_job(&mut self) {
        let ttl = self.any_ttl();
        let Some(mut grants) = self.acquire(ttl, "") else { return };
        let done = now() + self.random.random_range(0..=self.workload.longest_job);
        loop {
            let end = grants.iter().map(|grant| grant.until).fold(done, Micros::min);
            sleep_until(
                end.min(now() + self.random.random_range(0..=self.workload.longest_job * 2)),
            );
            if now() >= end {
                return self.client.release(grants);
            }
            let grant = grants.choose_mut(&mut self.random).unwrap();
            if grant.slots.is_empty() && self.random.random() {
                let permits = self.random.random_range(1..=grant.latest_permits() + 2);
                self.client.resize(grant, permits);
            } else {
                let ttl = if self.random.random_ratio(1, 4) { self.any_ttl() } else { ttl };
                let ttl = self.client.context.owners().admit(&grant.owner, ttl);
                self.client.refresh(grant, ttl);
            }
        }
    }

    fn any_ttl(&mut self) -> Ttl {
        any_ttl(&self.client.context.settings, &mut self.random)
    }

    fn ask_and_vanish(&mut self) {
        let request = self.request(Ttl::Ms(20), "BLOCK 1000");
        match &mut self.inbox {
            Some(inbox) => drop(inbox.queue(&mut self.client, &request)),
            None => self.client.route.send_and_hang_up(&request.line()),
        }
        self.client.route.hang_up();
        self.client.context.owners().retire(&request.owner);
    }

    /// Queues a wait and withdraws it at once, so that its outcome reaches the inbox during the
    /// next wait.
    fn ask_and_withdraw(&mut self) {
        if self.inbox.is_none() {
            return;
        }
        let ttl = self.any_ttl();
        let request = self.request(ttl, "BLOCK 1000");
        self.inbox.as_mut().and_then(|inbox| inbox.queue(&mut self.client, &request));
        self.client.withdraw(&request);
        self.client.context.owners().retire(&request.owner);
    }

    fn hold_until_hanging_up(&mut self) {
        let Some(mut grants) = self.acquire(Ttl::Ms(200), "BIND") else { return };
        sleep_ms(1);
        // The server may have closed the connection, so only an answer shows that it still held.
        let connected_until = self.client.call("PING").map_or(0, |pong| pong.sent);
        grants.iter_mut().for_each(|grant| grant.until = grant.until.min(connected_until));
        self.client.stop_holding(grants);
        self.client.route.hang_up();
    }

    /// Counts on a lease up to its last microsecond, while the server hands the permits on at the
    /// expiry.
    fn hold_until_lapsed(&mut self) {
        let Some(grants) = self.acquire(Ttl::Ms(20), "") else { return };
        sleep_until(grants[0].until);
        self.client.stop_holding(grants);
    }

    fn acquire(&mut self, ttl: Ttl, option: &str) -> Option<Vec<Grant>> {
        let (block_ms, block) = match self.random.random_range(0..10) {
            0 => (0, ""),
            1 => (2, "BLOCK 2"),
            2..6 => (1000, "BLOCK 1000"),
            // Outlasts a freeze, so that a woken primary finds waiters to hand off to.
            _ => (15_000, "BLOCK 15000"),
        };
        let seniority = format!("SENIORITY {}", (now() - self.waiting_since) / MS);
        let seniority = if block_ms > 0 && self.random.random() { &seniority } else { "" };
        let request = self.request(ttl, &format!("{block} {seniority} {option}"));
        let outcome = match &mut self.inbox {
            Some(inbox) => inbox.acquire(&mut self.client, &request, block_ms),
            None => self.client.acquire(&request),
        };
        let context = self.client.context;
        match outcome {
            Outcome::Granted(grants) => {
                self.waiting_since = now();
                let mut latest = context.latest_grants();
                for grant in &grants {
                    let latest = latest.entry(grant.semaphore.name.clone()).or_default();
                    *latest = grant.not_before.max(*latest);
                }
                return Some(grants);
            }
            Outcome::Busy if request.parts.len() > 1 => self.client.check_holds_nothing(&request),
            Outcome::Busy => {}
            Outcome::Failed => {
                self.client.withdraw(&request);
                sleep_ms(BACK_OFF_MS);
            }
        }
        context.owners().retire(&request.owner);
        None
    }

    fn request(&mut self, ttl: Ttl, options: &str) -> Request {
        let (parts, group) = self.workload.any_parts(&mut self.random);
        let options = format!("PRIORITY {} {options}", self.random.random_range(-1..=1));
        let owner = self.client.context.unique("worker");
        let ttl = self.client.context.owners().admit(&owner, ttl);
        Request { parts, owner, ttl, is_window: false, group, options }
    }
}

pub fn any_ttl(settings: &Settings, random: &mut StdRng) -> Ttl {
    let (ttl_ms, grace_ms) = (settings.ttl_ms(), settings.grace_ms());
    match random.random_range(0..20) {
        0 => Ttl::Persist,
        1 => Ttl::Ms(600_000),
        2 => Ttl::Ms(random.random_range(ttl_ms + 1..=grace_ms * 2)),
        3..10 => Ttl::Ms(ttl_ms),
        _ => Ttl::Ms(random.random_range(30..=ttl_ms)),
    }
}

fn any_part(semaphore: &Arc<Semaphore>, group: Option<Group>, random: &mut StdRng) -> Part {
    let most = group.map_or(semaphore.limit, |group| group.limit);
    let permits = if random.random_ratio(1, 4) { random.random_range(1..=most) } else { 1 };
    Part { semaphore: Arc::clone(semaphore), permits, wants_slots: random.random() }
}
