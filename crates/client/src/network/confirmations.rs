//! Pairs the refreshes, resizes and releases that were answered `WAITING` with their events.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

use super::mailboxes::Outcome;

#[derive(Clone, Default)]
pub struct Confirmations(Arc<Mutex<Expected>>);

#[derive(Default)]
struct Expected {
    by_tag: HashMap<u64, oneshot::Sender<Outcome>>,
    last_tag: u64,
    has_been_used: bool,
}

/// One call's place among them, which it gives up when this is dropped.
pub struct Ticket {
    pub tag: u64,
    pub outcome: oneshot::Receiver<Outcome>,
    confirmations: Confirmations,
}

impl Confirmations {
    /// Must come before the call is sent, since its event may overtake its `WAITING`.
    pub fn expect(&self) -> Ticket {
        let ((sender, outcome), mut expected) = (oneshot::channel(), self.0.lock().unwrap());
        expected.last_tag += 1;
        expected.has_been_used = true;
        let tag = expected.last_tag;
        expected.by_tag.insert(tag, sender);
        Ticket { tag, outcome, confirmations: self.clone() }
    }

    pub fn deliver(&self, tag: u64, outcome: Outcome) {
        if let Some(caller) = self.0.lock().unwrap().by_tag.remove(&tag) {
            drop(caller.send(outcome));
        }
    }

    /// Whether any call has come since this was last asked.
    pub fn take_use(&self) -> bool {
        std::mem::take(&mut self.0.lock().unwrap().has_been_used)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.confirmations.0.lock().unwrap().by_tag.remove(&self.tag);
    }
}
