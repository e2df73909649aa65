//! Speaks the plain commands, and keeps track of what their replies entitle a client to believe.

use std::sync::Arc;
use std::time::Duration;

use crate::history::{Grant, MS, Semaphore, Stamp, Term, now};
use crate::route::{Exchange, Route};
use crate::stage::Stage;

/// A client with this timeout turns to a frozen primary's successor. One with
/// [`testbed::PATIENCE`] reads what that primary says when it wakes.
pub const IMPATIENT: Duration = Duration::from_millis(1500);

#[derive(Clone)]
pub struct Request {
    pub semaphore: Arc<Semaphore>,
    pub owner: String,
    pub permits: i64,
    pub term: Term,
    /// Further options of `SEM.ACQUIRE`.
    pub options: String,
}

impl Request {
    pub fn line(&self) -> String {
        let Self { semaphore, owner, permits, term, options } = self;
        let (Semaphore { name, limit }, term) = (&**semaphore, term.option());
        format!("SEM.ACQUIRE {name} LIMIT {limit} OWNER {owner} PERMITS {permits} {term} {options}")
    }

    /// What this answer means. A grant counts once it has been given to [`Client::stop_believing`].
    pub fn outcome(&self, Exchange { port, sent, received, reply }: Exchange) -> Outcome {
        if reply.is_nil() {
            return Outcome::Busy;
        }
        let not_before = sent + reply["waited"].int() * MS;
        Outcome::Granted(Grant {
            semaphore: Arc::clone(&self.semaphore),
            owner: self.owner.clone(),
            permits: self.permits,
            term: self.term,
            slot: reply.get("slot").map(testbed::Reply::int),
            token: reply["token"].int(),
            port,
            not_before,
            received,
            until: self.term.end(not_before),
            refreshed: Vec::new(),
            disowned: None,
        })
    }
}

pub enum Outcome {
    Granted(Grant),
    Busy,
    /// An error, or no reply. The server may have made the lease all the same.
    Failed,
}

impl Outcome {
    pub fn granted(self) -> Option<Grant> {
        let Self::Granted(grant) = self else { return None };
        Some(grant)
    }
}

pub struct Client<'a> {
    pub route: Route,
    pub stage: &'a Stage,
}

impl<'a> Client<'a> {
    pub fn new(stage: &'a Stage, timeout: Duration) -> Self {
        Self { route: Route::new(stage.directory.clone(), timeout), stage }
    }

    pub fn acquire(&mut self, request: &Request) -> Outcome {
        self.call(&request.line()).map_or(Outcome::Failed, |answer| request.outcome(answer))
    }

    /// Without an answer the client goes on believing what it did before, or the new term if that
    /// ends sooner.
    pub fn refresh(&mut self, grant: &mut Grant, term: Term) {
        grant.until = grant.until.min(term.end(now()));
        let line = format!("SEM.REFRESH {} {}", lease_arguments(grant), term.option());
        let Some(Exchange { port, sent, received, reply }) = self.call(&line) else { return };
        if reply.is_nil() {
            grant.disowned.get_or_insert(received);
            return;
        }
        grant.refreshed.push(Stamp { port, at: sent });
        if received < grant.until {
            grant.until = term.end(sent);
        }
    }

    pub fn release(&mut self, grant: Grant) {
        let line = format!("SEM.RELEASE {}", lease_arguments(&grant));
        self.stop_believing(grant);
        self.call(&line);
    }

    /// Cancels the wait or ends the lease, whichever this request has led to.
    pub fn withdraw(&mut self, request: &Request) {
        self.call(&format!("SEM.RELEASE {} {}", request.semaphore.name, request.owner));
    }

    pub fn stop_believing(&mut self, mut grant: Grant) {
        let deadline = self.stage.owners().retire(&grant.owner);
        grant.until = grant.until.min(deadline).min(now());
        self.stage.history().grants.push(grant);
    }

    /// Gives `None` for an error too.
    pub fn call(&mut self, line: &str) -> Option<Exchange> {
        let exchange = self.route.call(line)?;
        if exchange.reply.code().is_none() {
            return Some(exchange);
        }
        self.stage.note_error(exchange.reply.error());
        None
    }
}

fn lease_arguments(grant: &Grant) -> String {
    format!("{} {} TOKEN {}", grant.semaphore.name, grant.owner, grant.token)
}
