//! Workers that hold their leases through the Rust client, which finds the primary, waits and
//! refreshes by itself. They count on a lease for as long as that client says they may.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use itertools::Itertools;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use redis_semaphore_client::{self as shipped, Error, Loss, Permit, Share};

use crate::context::Context;
use crate::history::{Grant, Group, MS, Micros, Ttl, now, sleep_ms, sleep_until};
use crate::request::Part;
use crate::workload::{BACK_OFF_MS, LONGEST_JOB, Workload, any_ttl};

/// The client takes no shorter lease.
const SHORTEST_TTL: Ttl = Ttl::Ms(100);
const LOOK_FOR_LOSS_EVERY: Micros = 50 * MS;

pub struct ShippedWorker<'a> {
    context: &'a Context,
    workload: &'a Workload,
    client: shipped::Client,
    random: StdRng,
}

impl<'a> ShippedWorker<'a> {
    pub fn new(context: &'a Context, workload: &'a Workload, random: StdRng) -> Self {
        let client = shipped::Client::open(&context.directory.url()).expect("the URL is valid");
        Self { context, workload, client, random }
    }

    pub fn run(mut self, stop: &AtomicBool) {
        while !stop.load(Ordering::Relaxed) {
            self.do_job();
        }
    }

    fn do_job(&mut self) {
        let (parts, group) = self.workload.any_parts(&mut self.random);
        let (request, ttl) = self.request(&parts, group);
        let owner = request.owner_id().to_string();
        let timeout = Duration::from_secs(*[0, 1, 15, 15].choose(&mut self.random).unwrap());
        let not_before = now();
        let permit = match request.acquire_timeout(timeout).blocking() {
            Ok(Some(permit)) => permit,
            refusal => {
                self.context.owners().retire(&owner);
                if let Err(error) = refusal {
                    self.note_error(&error);
                }
                return sleep_ms(self.random.random_range(0..BACK_OFF_MS));
            }
        };
        let received = now();
        let until = self.work_under(&permit).min(self.context.owners().retire(&owner));
        let mut group = group;
        let grant = |(part, share): (&Part, &Share)| Grant {
            semaphore: Arc::clone(&part.semaphore),
            owner: owner.clone(),
            permits: part.permits,
            resized: Vec::new(),
            ttl,
            group: group.take(),
            slots: share.slots().iter().map(|&slot| slot as i64).collect(),
            token: share.token() as i64,
            port: 0,
            not_before,
            received,
            until,
            refreshed: Vec::new(),
            refused_at: None,
        };
        self.context.history().grants.extend(parts.iter().zip_eq(permit.shares()).map(grant));
        self.context.tally("grants through the Rust client");
        if let Err(error) = permit.release().blocking() {
            self.note_error(&error);
        }
    }

    /// Gives the request, whose owner is in use from now on, and its TTL.
    fn request(&mut self, parts: &[Part], group: Option<Group>) -> (shipped::Request, Ttl) {
        let mut owners = self.context.owners();
        let wanted = any_ttl(&self.context.settings, &mut self.random);
        let ttl = wanted.clamp(SHORTEST_TTL, owners.longest_allowed);
        let add = |request: Option<shipped::Request>, part: &Part| {
            let semaphore = self.client.semaphore(&part.semaphore.name);
            let mut semaphore = semaphore.limit(part.semaphore.limit as u64);
            if let Ttl::Ms(ttl_ms) = ttl {
                semaphore = semaphore.ttl(Duration::from_millis(ttl_ms as u64));
            }
            let request = request.map_or_else(|| semaphore.request(), |it| it.and(&semaphore));
            let request = request.permits(part.permits as u64);
            let request = if part.wants_slots { request.slot() } else { request };
            Some(if ttl == Ttl::Persist { request.persist() } else { request })
        };
        let mut request = parts.iter().fold(None, add).expect("there is a part").label("shipped");
        if let Some(Group { id, limit }) = group {
            request = request.group(id.to_string()).group_limit(limit as u64);
        }
        owners.admit(&request.owner_id().to_string(), ttl);
        (request.priority(self.random.random_range(-1..=1)), ttl)
    }

    /// Works until the job is done or the client reports a loss, and gives the time at which it stopped.
    fn work_under(&mut self, permit: &Permit) -> Micros {
        // Some jobs are long on any semaphore, so that the heartbeat meets the faults.
        let is_long = self.random.random_ratio(1, 10);
        let longest = if is_long { LONGEST_JOB } else { self.workload.longest_job };
        let done = now() + self.random.random_range(0..=longest);
        while now() < done && permit.loss().is_none() {
            sleep_until(done.min(now() + LOOK_FOR_LOSS_EVERY));
        }
        // The client reports a loss from its deadline on, however late this thread looks.
        let (stopped, instant) = (now(), Instant::now());
        let overdue = permit.deadline().map(|deadline| instant.saturating_duration_since(deadline));
        stopped - overdue.unwrap_or_default().as_micros() as Micros
    }

    fn note_error(&self, error: &Error) {
        match error {
            Error::Lost(loss @ (Loss::Ended | Loss::Revoked | Loss::Deadline)) => {
                self.context.tally(format!("losses in the Rust client, {loss:?}"));
            }
            // The client refuses a lease that it couldn't keep alive, as a fault may make it.
            Error::Invalid(reason) if reason.starts_with("the TTL is too short for a server") => {
                self.context.tally("TTLs too short for the Rust client");
            }
            _ if error.is_transient() => self.context.tally("passing errors in the Rust client"),
            _ => self.context.note_unexpected(format!("the Rust client failed: {error}")),
        }
    }
}
