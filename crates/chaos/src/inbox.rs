//! Waits through an inbox, and holds the server to exactly one answer for each wait.

use std::collections::HashSet;

use testbed::Reply;

use crate::client::Client;
use crate::history::{MS, Micros, now};
use crate::request::{Outcome, Request};
use crate::route::Exchange;

/// The server closes an inbox that nobody has listened to for 10 s, and tells nobody.
const TRUSTED_FOR: Micros = 5000 * MS;
/// An answer may be held up past its timeout, for the replicas or a pause of writes.
const OVERDUE_AFTER: Micros = 12_000 * MS;

#[derive(Default)]
pub struct Inbox {
    name: String,
    /// The connection that has it open.
    link: Option<u64>,
    listened: Micros,
    /// The owners whose waits have had no answer yet.
    waiting: HashSet<String>,
}

impl Inbox {
    /// Queues a wait without reading its answer. Gives the reply, which need not be `WAITING`.
    pub fn queue(&mut self, client: &mut Client, request: &Request) -> Option<Exchange> {
        if !self.is_open(client) {
            self.open(client)?;
        }
        let options = format!("{} INBOX {}", request.options, self.name);
        let exchange = client.call(&Request { options, ..request.clone() }.line())?;
        if exchange.reply == "WAITING" {
            self.waiting.insert(request.owner.clone());
        }
        Some(exchange)
    }

    pub fn acquire(&mut self, client: &mut Client, request: &Request, block_ms: i64) -> Outcome {
        let Some(queued) = self.queue(client, request) else { return Outcome::Failed };
        if queued.reply != "WAITING" {
            return request.outcome(queued);
        }
        let due = queued.received + block_ms * MS + OVERDUE_AFTER;
        while self.is_open(client) {
            let Some(listen) = client.call(&format!("SEM.LISTEN {} BLOCK 1000", self.name)) else {
                break;
            };
            let was_open = self.is_open(client);
            self.listened = listen.sent;
            let mut outcome = None;
            for event in listen.reply.list() {
                if self.is_an_outcome(client, event) && event["owner"] == request.owner.as_str() {
                    let arrival = Exchange { sent: queued.sent, reply: event.clone(), ..listen };
                    outcome = Some(outcome_of(client, request, arrival));
                }
            }
            match outcome {
                Some(outcome) => return outcome,
                None if !was_open => break,
                None if listen.sent > due => {
                    client.context.note_unexpected(format!("no event: {}", request.line()));
                    break;
                }
                None => {}
            }
        }
        client.route.hang_up();
        Outcome::Failed
    }

    fn is_open(&self, client: &Client) -> bool {
        self.link.is_some()
            && self.link == client.route.link()
            && now() < self.listened + TRUSTED_FOR
    }

    /// A connection has one inbox, and an old connection may still have the last name.
    fn open(&mut self, client: &mut Client) -> Option<()> {
        if self.link == client.route.link() {
            client.route.hang_up();
        }
        let name = client.context.unique("inbox");
        let listened = client.call(&format!("SEM.LISTEN {name}"))?.sent;
        *self = Self { name, link: client.route.link(), listened, waiting: HashSet::new() };
        Some(())
    }

    fn is_an_outcome(&mut self, client: &Client, event: &Reply) -> bool {
        let kind = event["event"].text();
        client.context.tally(format!("{kind} events"));
        if matches!(&*kind, "revoked" | "ended") {
            return false;
        }
        if !self.waiting.remove(&event["owner"].text()) {
            client.context.note_unexpected(format!("an event for no wait: {event:?}"));
        }
        true
    }
}

fn outcome_of(client: &Client, request: &Request, event: Exchange) -> Outcome {
    if let Some(error) = event.reply.get("error") {
        client.context.note_error(&error.text());
        return Outcome::Failed;
    }
    let reply = event.reply.get("grant").cloned().unwrap_or(Reply::Nil);
    request.outcome(Exchange { reply, ..event })
}
