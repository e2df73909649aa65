//! Sends the plain commands, and records for how long their replies entitle a client to count on
//! each lease.

use std::time::Duration;

use crate::context::Context;
use crate::history::{Grant, Stamp, Ttl, now};
use crate::request::{Outcome, Request};
use crate::route::{Exchange, Route};

/// A client with this timeout gives up on a frozen primary, and turns to its successor. One with
/// [`testbed::TIMEOUT`] waits, and so reads what the old primary replies when it wakes.
pub const SHORT_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct Client<'a> {
    pub route: Route,
    pub context: &'a Context,
}

impl<'a> Client<'a> {
    pub fn new(context: &'a Context, timeout: Duration) -> Self {
        Self { route: Route::new(context.directory.clone(), timeout), context }
    }

    pub fn acquire(&mut self, request: &Request) -> Outcome {
        self.call(&request.line()).map_or(Outcome::Failed, |answer| request.outcome(answer))
    }

    /// Refreshes a lease with this TTL. If no reply comes, the refresh may or may not have run, so
    /// the lease counts until the earlier of its old end and its new one.
    pub fn refresh(&mut self, grant: &mut Grant, ttl: Ttl) {
        grant.until = grant.until.min(ttl.end(now()));
        let line = format!("SEM.REFRESH {} {}", lease_arguments(grant), ttl.option());
        let Some(Exchange { port, sent, received, reply }) = self.call(&line) else { return };
        if reply.is_nil() {
            grant.refused_at.get_or_insert(received);
            return;
        }
        grant.refreshed.push(Stamp { port, at: sent });
        if received < grant.until {
            grant.until = ttl.end(sent);
        }
    }

    /// Resizes a lease. A smaller weight counts from when the command is sent, and a larger one
    /// only from its reply.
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
        self.stop_holding(grants);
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
                self.context
                    .note_unexpected(format!("refused, yet holds {name}: {}", request.line()));
            }
        }
    }

    pub fn stop_holding(&mut self, mut grants: Vec<Grant>) {
        let retire = |grant: &Grant| self.context.owners().retire(&grant.owner);
        let stopped = now();
        let stopped = grants.iter().map(retire).fold(stopped, i64::min);
        grants.iter_mut().for_each(|grant| grant.until = grant.until.min(stopped));
        self.context.history().grants.extend(grants);
    }

    /// Gives `None` for an error too.
    pub fn call(&mut self, line: &str) -> Option<Exchange> {
        let exchange = self.route.call(line)?;
        if exchange.reply.code().is_none() {
            return Some(exchange);
        }
        self.context.note_error(exchange.reply.error());
        None
    }
}

fn lease_arguments(grant: &Grant) -> String {
    format!("{} {} TOKEN {}", grant.semaphore.name, grant.owner, grant.token)
}
