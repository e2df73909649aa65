//! Speaks the plain commands, and keeps track of what their replies entitle a client to believe.

use std::sync::{Arc, Mutex};

use testbed::Reply;

use crate::history::{Grant, History, Micros, Semaphore, Stamp, now};
use crate::route::{Exchange, Route};

/// The errors that a fault may cause.
const EXPLAINED: &[&str] = &[
    "ASK",
    "CLUSTERDOWN",
    "LOADING",
    "MOVED",
    "NOREPLICAS",
    "READONLY",
    "SEMGRACE",
    "TRYAGAIN",
    "UNBLOCKED",
];

pub struct Request {
    pub semaphore: Arc<Semaphore>,
    pub permits: i64,
    pub ttl_ms: i64,
    /// Further options of `SEM.ACQUIRE`.
    pub options: String,
}

pub enum Outcome {
    Granted(Grant),
    Busy,
    /// An error, or no reply.
    Failed,
}

pub struct Client<'a> {
    pub route: Route,
    name: String,
    requests: u64,
    history: &'a Mutex<History>,
}

impl<'a> Client<'a> {
    pub fn new(name: String, route: Route, history: &'a Mutex<History>) -> Self {
        Self { route, name, requests: 0, history }
    }

    /// A grant counts once it has been given to [`Self::stop_believing`].
    pub fn acquire(&mut self, request: &Request) -> Outcome {
        let (owner, line) = self.next_acquire(request);
        let Some(Exchange { port, sent, received, reply }) = self.call(&line) else {
            return Outcome::Failed;
        };
        if reply.is_nil() {
            return Outcome::Busy;
        }
        let not_before = sent + reply["waited"].int() * 1000;
        Outcome::Granted(Grant {
            semaphore: Arc::clone(&request.semaphore),
            owner,
            permits: request.permits,
            slot: reply.get("slot").map(Reply::int),
            token: reply["token"].int(),
            not_before,
            received,
            until: lease_end(not_before, reply["ttl"].int()),
            granted: stamp(port, &reply["expires_at"], request.ttl_ms),
            refreshed: Vec::new(),
        })
    }

    /// Asks, and is gone before the answer.
    pub fn acquire_and_vanish(&mut self, request: &Request) {
        let (_, line) = self.next_acquire(request);
        self.route.send_and_hang_up(&line);
    }

    /// Without an answer the client goes on believing what it did before.
    pub fn refresh(&mut self, grant: &mut Grant, ttl_ms: i64) {
        let line = format!("SEM.REFRESH {} TTL {ttl_ms}", lease_arguments(grant));
        let Some(Exchange { port, sent, received, reply }) = self.call(&line) else { return };
        if reply.is_nil() {
            grant.until = grant.until.min(received);
            return;
        }
        grant.refreshed.push(stamp(port, &reply, ttl_ms));
        if received < grant.until {
            grant.until = lease_end(sent, ttl_ms);
        }
    }

    pub fn release(&mut self, grant: Grant) {
        let line = format!("SEM.RELEASE {}", lease_arguments(&grant));
        self.stop_believing(grant);
        self.call(&line);
    }

    pub fn stop_believing(&mut self, mut grant: Grant) {
        grant.until = grant.until.min(now());
        self.history.lock().unwrap().grants.push(grant);
    }

    /// Gives `None` for an error too.
    pub fn call(&mut self, line: &str) -> Option<Exchange> {
        let exchange = self.route.call(line)?;
        let Some(code) = exchange.reply.code() else { return Some(exchange) };
        let mut history = self.history.lock().unwrap();
        *history.errors.entry(code.into()).or_default() += 1;
        if !EXPLAINED.contains(&code) {
            history.surprises.push(exchange.reply.error().into());
        }
        None
    }

    fn next_acquire(&mut self, request: &Request) -> (String, String) {
        self.requests += 1;
        let owner = format!("{}-{}", self.name, self.requests);
        let Request { semaphore, permits, ttl_ms, options } = request;
        let Semaphore { name, limit } = &**semaphore;
        let line = format!(
            "SEM.ACQUIRE {name} LIMIT {limit} OWNER {owner} PERMITS {permits} TTL {ttl_ms} {options}"
        );
        (owner, line)
    }
}

fn lease_arguments(grant: &Grant) -> String {
    format!("{} {} TOKEN {}", grant.semaphore.name, grant.owner, grant.token)
}

/// The server rounds its clock down to the millisecond, hence one less.
fn lease_end(not_before: Micros, ttl_ms: i64) -> Micros {
    not_before + (ttl_ms - 1) * 1000
}

fn stamp(port: u16, expires_at: &Reply, ttl_ms: i64) -> Stamp {
    Stamp { port, at: (expires_at.int() - ttl_ms) * 1000 }
}
