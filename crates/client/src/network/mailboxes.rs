//! Routes an inbox's events to the acquires that they are for. There is no I/O here.
//!
//! An acquire's *reply* is either its *outcome* or `WAITING`, in which case the outcome comes later
//! as an *event*. Replies and events come over different connections, so an event may overtake its
//! acquire's `WAITING`. Each `WAITING` has exactly one outcome, and an owner's outcomes come in the
//! order of its acquires, which is enough to pair them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use bstr::BString;
use redis::Value;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::{Error, Loss, Result};
use crate::reply::{Fields, grants};

/// The name and the owner, by which an event says which wait or lease it is about.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LeaseKey {
    pub name: BString,
    pub owner: BString,
}

/// What a blocking acquire would have replied.
pub type Outcome = Result<Value>;

pub fn is_waiting(reply: &Value) -> bool {
    matches!(reply, Value::SimpleString(status) if status == "WAITING")
}

/// What the inbox tells a subscriber.
pub enum Update {
    Queued,
    Outcome(Box<Outcome>),
    Notice(Notice),
}

/// The server's notice that a lease is lost.
#[derive(Clone)]
pub struct Notice {
    pub name: BString,
    /// None if the server no longer knows the lease's token.
    pub token: Option<u64>,
    pub loss: Loss,
}

/// The inbox's end of one acquire's subscription. The outcome comes under the first key, and
/// notices may come under any.
#[derive(Clone)]
pub struct Subscriber {
    pub keys: Arc<[LeaseKey]>,
    pub updates: UnboundedSender<Update>,
}

#[derive(Default)]
pub struct Mailboxes {
    boxes: HashMap<LeaseKey, Mailbox>,
    /// The tokens of grants whose acquire had been given up. The inbox releases them.
    pub unwanted: Vec<(LeaseKey, u64)>,
    /// The outcomes of refreshes, resizes and releases, by their tags. The inbox passes them on.
    pub confirmed: Vec<(u64, Outcome)>,
}

/// The acquires that share one key. There is only one, unless callers choose the same owner id.
#[derive(Default)]
struct Mailbox {
    subscribers: Vec<Subscriber>,
    waiting: VecDeque<Subscriber>,
    early_outcomes: VecDeque<Outcome>,
}

impl Mailboxes {
    pub fn is_empty(&self) -> bool {
        self.boxes.is_empty()
    }

    /// Must be called before the acquire is sent, since a notice may overtake the reply too.
    pub fn subscribe(&mut self, subscriber: &Subscriber) {
        for key in subscriber.keys.iter() {
            self.boxes.entry(key.clone()).or_default().subscribers.push(subscriber.clone());
        }
    }

    /// Forgets the subscribers that have left, and a mailbox that expects nothing more.
    pub fn tidy(&mut self, key: &LeaseKey) {
        let Some(mailbox) = self.boxes.get_mut(key) else { return };
        mailbox.subscribers.retain(|subscriber| !subscriber.updates.is_closed());
        let Mailbox { subscribers, waiting, early_outcomes } = mailbox;
        if subscribers.is_empty() && waiting.is_empty() && early_outcomes.is_empty() {
            self.boxes.remove(key);
        }
    }

    pub fn on_reply(&mut self, subscriber: Subscriber, reply: Outcome) {
        if reply.as_ref().is_ok_and(is_waiting) {
            drop(subscriber.updates.send(Update::Queued));
            let key = subscriber.keys[0].clone();
            self.boxes.entry(key.clone()).or_default().waiting.push_back(subscriber);
            self.pair(key);
        } else {
            self.deliver(&subscriber, reply);
        }
    }

    pub fn on_event(&mut self, event: Value) -> Result<()> {
        let mut event = Fields::of(event)?;
        let key = LeaseKey { name: event.bytes("name")?, owner: event.bytes("owner")? };
        let outcome = match event.take::<String>("event")?.as_str() {
            "granted" => Ok(event.take("grant")?),
            "confirmed" => Ok(event.take("reply")?),
            "refused" => Ok(Value::Nil),
            "failed" | "unconfirmed" => Err(Error::from_text(&event.bytes("error")?.to_string())),
            "revoked" => return self.notify(&key, event, Loss::Revoked),
            "ended" => return self.notify(&key, event, Loss::Ended),
            _ => return Ok(()),
        };
        if let Some(tag) = event.take("tag")? {
            self.confirmed.push((tag, outcome));
        } else {
            self.boxes.entry(key.clone()).or_default().early_outcomes.push_back(outcome);
            self.pair(key);
        }
        Ok(())
    }

    fn notify(&self, key: &LeaseKey, mut event: Fields, loss: Loss) -> Result<()> {
        let notice = Notice { name: key.name.clone(), token: event.take("token")?, loss };
        for subscriber in self.boxes.get(key).into_iter().flat_map(|mailbox| &mailbox.subscribers) {
            drop(subscriber.updates.send(Update::Notice(notice.clone())));
        }
        Ok(())
    }

    fn pair(&mut self, key: LeaseKey) {
        if let Some(Mailbox { waiting, early_outcomes, .. }) = self.boxes.get_mut(&key)
            && !early_outcomes.is_empty()
            && let Some(subscriber) = waiting.pop_front()
            && let Some(outcome) = early_outcomes.pop_front()
        {
            self.tidy(&key);
            self.deliver(&subscriber, outcome);
        }
    }

    fn deliver(&mut self, subscriber: &Subscriber, outcome: Outcome) {
        if !subscriber.updates.is_closed() {
            drop(subscriber.updates.send(Update::Outcome(outcome.into())));
        } else if let Ok(grants) = outcome.and_then(|reply| grants(reply, subscriber.keys.len())) {
            for (key, mut grant) in subscriber.keys.iter().zip(grants) {
                self.unwanted.extend(grant.take("token").map(|token| (key.clone(), token)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

    use super::*;

    fn text(text: &str) -> Value {
        Value::BulkString(text.into())
    }

    fn ann() -> LeaseKey {
        LeaseKey { name: "jobs".into(), owner: "ann".into() }
    }

    fn subscriber() -> (Subscriber, UnboundedReceiver<Update>) {
        let (updates, received) = unbounded_channel();
        (Subscriber { keys: [ann()].into(), updates }, received)
    }

    fn waiting() -> Outcome {
        Ok(Value::SimpleString("WAITING".into()))
    }

    fn event(kind: &str, field: &str, value: Value) -> Value {
        let head = ["event", kind, "name", "jobs", "owner", "ann", field].map(text);
        Value::Array(head.into_iter().chain([value]).collect())
    }

    fn grant(token: i64) -> Value {
        Value::Array(vec![text("token"), Value::Int(token)])
    }

    fn outcome(updates: &mut UnboundedReceiver<Update>) -> Option<Outcome> {
        std::iter::from_fn(|| updates.try_recv().ok()).find_map(|update| match update {
            Update::Outcome(outcome) => Some(*outcome),
            _ => None,
        })
    }

    #[test]
    fn one_owners_outcomes_pair_up_however_events_and_replies_interleave() {
        for steps in ["RREE", "RERE", "REER", "ERRE", "ERER", "EERR"] {
            let mut mailboxes = Mailboxes::default();
            let [(older, mut replaced), (newer, mut granted)] = [(); 2].map(|()| subscriber());
            let mut subscribers = vec![newer, older];
            let mut events = vec![
                event("granted", "grant", grant(7)),
                event("failed", "error", text("UNBLOCKED replaced")),
            ];
            for step in steps.chars() {
                match step {
                    'R' => mailboxes.on_reply(subscribers.pop().unwrap(), waiting()),
                    _ => mailboxes.on_event(events.pop().unwrap()).unwrap(),
                }
            }
            assert_eq!(outcome(&mut replaced).unwrap().unwrap_err().code(), Some("UNBLOCKED"));
            assert_eq!(outcome(&mut granted), Some(Ok(grant(7))), "{steps}");
            assert!(mailboxes.is_empty(), "{steps}");
        }
    }

    #[test]
    fn the_grant_of_an_abandoned_wait_is_given_back_and_not_to_the_next() {
        let mut mailboxes = Mailboxes::default();
        let ((abandoned, _), (next, mut updates)) = (subscriber(), subscriber());
        mailboxes.on_reply(abandoned, waiting());
        mailboxes.tidy(&ann());
        mailboxes.on_reply(next, waiting());
        mailboxes.on_event(event("granted", "grant", grant(7))).unwrap();
        assert_eq!(outcome(&mut updates), None);
        assert!(mailboxes.unwanted == [(ann(), 7)]);
    }
}
