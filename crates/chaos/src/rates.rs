//! Callers that keep a window full. A call is recorded as a grant that ends with its window, so the checker
//! counts the calls in every window as it counts the holders at every moment.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rand::Rng;
use rand::rngs::StdRng;

use crate::client::{Client, SHORT_TIMEOUT};
use crate::context::Context;
use crate::history::{Group, Semaphore, Ttl, sleep_ms, sleep_until};
use crate::request::{Outcome, Part, Request};
use crate::workload::GROUPS;

/// High enough for most calls to be answered within an allowance.
const LIMIT: i64 = 120;
const PAUSE_MS: i64 = 60;

pub struct RateWorker<'a> {
    pub context: &'a Context,
    pub name: &'static str,
    pub window_ms: i64,
    pub random: StdRng,
}

impl RateWorker<'_> {
    pub fn run(mut self, stop: &AtomicBool) {
        let (context, ttl) = (self.context, Ttl::Ms(self.window_ms));
        let (mut client, mut counted_until) = (Client::new(context, SHORT_TIMEOUT), 0);
        while !stop.load(Ordering::Relaxed) {
            sleep_ms(PAUSE_MS);
            // A fault that destroys every copy waits until no long window counts a call.
            if context.owners().admit(self.name, ttl) < ttl {
                sleep_until(counted_until);
                context.owners().retire(self.name);
            } else if let Outcome::Granted(grants) = client.acquire(&self.request(ttl)) {
                counted_until = grants[0].until;
                context.history().grants.extend(grants);
                context.tally("calls that a window counted");
            }
        }
    }

    fn request(&mut self, ttl: Ttl) -> Request {
        let semaphore = Arc::new(Semaphore { name: self.name.into(), limit: LIMIT });
        // Together they ask for some twice the limit.
        let most = (4 * LIMIT * PAUSE_MS / self.window_ms).clamp(1, LIMIT / 2);
        let permits = self.random.random_range(1..=most);
        let group = Group { id: self.random.random_range(0..GROUPS).min(1), limit: LIMIT * 3 / 5 };
        Request {
            parts: vec![Part { semaphore, permits, wants_slots: false }],
            owner: self.context.unique("caller"),
            ttl,
            is_window: true,
            group: Some(group),
            options: if self.random.random() { "BLOCK 20" } else { "" }.into(),
        }
    }
}
