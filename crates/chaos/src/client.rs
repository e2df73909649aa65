//! Speaks the plain commands, and keeps track of what their replies entitle a client to believe.

use std::time::Duration;

use crate::history::{Grant, Stamp, Term, now};
use crate::request::{Outcome, Request};
use crate::route::{Exchange, Route};
use crate::stage::Stage;

/// A client with this timeout turns to a frozen primary's successor. One with
/// [`testbed::PATIENCE`] reads what that primary says when it wakes.
pub const IMPATIENT: Duration = Duration::from_millis(1500);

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

    /// Fewer permits count from the call, and more from its answer.
    pub fn resize(&mut self, grant: &mut Grant, permits: i64) {
        let Grant { semaphore, owner, token, .. } = &*grant;
        let line = format!("SEM.RESIZE {} {owner} {permits} TOKEN {token}", semaphore.name);
        if permits <= grant.latest_permits() {
            grant.resized.push((now(), permits));
            self.call(&line);
        } else if self.call(&line).is_some_and(|answer| answer.reply == permits) {
            grant.resized.push((now(), permits));
        }
    }

    pub fn release(&mut self, grants: Vec<Grant>) {
        let line = |grant| format!("SEM.RELEASE {}", lease_arguments(grant));
        let lines: Vec<_> = grants.iter().map(line).collect();
        self.stop_believing(grants);
        lines.iter().for_each(|line| drop(self.call(line)));
    }

    /// Cancels the wait or ends the leases, whichever this request has led to.
    pub fn withdraw(&mut self, request: &Request) {
        for name in request.names() {
            self.call(&format!("SEM.RELEASE {name} {}", request.owner));
        }
    }

    /// A call that was refused must have got none of its semaphores.
    pub fn check_holds_nothing(&mut self, request: &Request) {
        for name in request.names() {
            let status = self.call(&format!("SEM.STATUS {name} OWNER {}", request.owner));
            if status.is_some_and(|status| !status.reply["lease"].is_nil()) {
                self.stage.note_surprise(format!("refused, yet holds {name}: {}", request.line()));
            }
        }
    }

    pub fn stop_believing(&mut self, mut grants: Vec<Grant>) {
        let retire = |grant: &Grant| self.stage.owners().retire(&grant.owner);
        let stopped = now();
        let stopped = grants.iter().map(retire).fold(stopped, i64::min);
        grants.iter_mut().for_each(|grant| grant.until = grant.until.min(stopped));
        self.stage.history().grants.extend(grants);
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
