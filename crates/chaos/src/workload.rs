//! What the ordinary clients do.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rand::Rng;
use rand::rngs::StdRng;
use testbed::PATIENCE;

use crate::client::{Client, Outcome, Request};
use crate::history::{Grant, Micros, Semaphore, now};

/// A lease whose release was lost keeps its permits to the end, and the run would wait for it.
const LONGEST_LEASE_MS: i64 = 5000;
const BACK_OFF: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    /// Holds for a millisecond or so, which keeps the queue moving.
    Brisk,
    /// Holds for seconds, on the longest lease, and so right through a failover.
    Slow,
}

/// One client's part in the workload.
pub struct Role {
    pub semaphore: Arc<Semaphore>,
    /// Patient clients read what a frozen primary says when it wakes. The others turn to its successor.
    pub timeout: Duration,
    pace: Pace,
    longest_lease_ms: i64,
}

/// The hash tags start out on three different primaries of a cluster.
pub fn roles(longest_lease_ms: i64) -> Vec<Role> {
    let semaphores = [
        ("{b}:mutex", 1, Pace::Brisk, 6),
        ("{c}:narrow", 4, Pace::Brisk, 10),
        ("{a}:wide", 16, Pace::Brisk, 16),
        ("{b}:slow", 4, Pace::Slow, 8),
    ];
    let longest_lease_ms = longest_lease_ms.min(LONGEST_LEASE_MS);
    let mut roles = Vec::new();
    for (name, limit, pace, clients) in semaphores {
        let semaphore = Arc::new(Semaphore { name: name.into(), limit });
        for timeout in [PATIENCE, Duration::from_millis(1500)].into_iter().cycle().take(clients) {
            roles.push(Role { semaphore: Arc::clone(&semaphore), timeout, pace, longest_lease_ms });
        }
    }
    roles
}

pub struct Worker<'a> {
    pub role: &'a Role,
    pub client: Client<'a>,
    pub random: StdRng,
    pub stop: &'a AtomicBool,
}

impl Worker<'_> {
    pub fn run(mut self) {
        while !self.stop.load(Ordering::Relaxed) {
            match self.random.random_range(0..1000) {
                0..3 => {
                    let request = self.request(20, "");
                    self.client.acquire_and_vanish(&request);
                }
                3..10 => self.hold_until_hanging_up(),
                10..12 => self.hold_until_lapsed(),
                12..16 => self.hold_and_release(30, 40_000),
                _ => self.do_usual_job(),
            }
        }
    }

    fn do_usual_job(&mut self) {
        let longest_ms = self.role.longest_lease_ms;
        let (ttl_ms, most_work) = match self.role.pace {
            Pace::Brisk => (self.random.random_range(longest_ms / 10..=longest_ms), 1500),
            Pace::Slow => (longest_ms, longest_ms * 1000),
        };
        let work = self.random.random_range(0..=most_work);
        self.hold_and_release(ttl_ms, work);
    }

    fn hold_and_release(&mut self, ttl_ms: i64, work: Micros) {
        let Some(mut grant) = self.acquire(ttl_ms, "") else { return };
        let done = now() + work;
        loop {
            sleep_until(done.min(grant.until).min(now() + ttl_ms * 1000 / 4));
            if now() >= done.min(grant.until) {
                return self.client.release(grant);
            }
            self.client.refresh(&mut grant, ttl_ms);
        }
    }

    fn hold_until_hanging_up(&mut self) {
        let Some(grant) = self.acquire(200, "BIND") else { return };
        sleep_until(now() + 1000);
        self.client.stop_believing(grant);
        self.client.route.hang_up();
    }

    /// Believes to the last microsecond, while the server hands the permits on at the expiry.
    fn hold_until_lapsed(&mut self) {
        let Some(grant) = self.acquire(20, "") else { return };
        sleep_until(grant.until);
        self.client.stop_believing(grant);
    }

    fn acquire(&mut self, ttl_ms: i64, option: &str) -> Option<Grant> {
        let request = self.request(ttl_ms, option);
        match self.client.acquire(&request) {
            Outcome::Granted(grant) => return Some(grant),
            Outcome::Busy => {}
            Outcome::Failed => thread::sleep(BACK_OFF),
        }
        None
    }

    fn request(&mut self, ttl_ms: i64, option: &str) -> Request {
        let (semaphore, random) = (Arc::clone(&self.role.semaphore), &mut self.random);
        let is_heavy = random.random_ratio(1, 5);
        let permits = if is_heavy { random.random_range(1..=semaphore.limit) } else { 1 };
        let slot = if !is_heavy && random.random() { "SLOT" } else { "" };
        let block = match random.random_range(0..10) {
            0 => "",
            1 => "BLOCK 2",
            2..6 => "BLOCK 1000",
            // Outlasts a freeze, so that a woken primary finds waiters to hand off to.
            _ => "BLOCK 15000",
        };
        let options = format!("PRIORITY {} {block} {slot} {option}", random.random_range(-1..=1));
        Request { semaphore, permits, ttl_ms: ttl_ms.clamp(1, self.role.longest_lease_ms), options }
    }
}

fn sleep_until(time: Micros) {
    thread::sleep(Duration::from_micros((time - now()).max(0) as u64));
}
