//! Inboxes: where the answers to many waits gather until one connection fetches them.

use std::collections::{BTreeMap, LinkedList};
use std::sync::Arc;

use super::Letter;
use crate::{BATCH, Error, Name, Now, Recipient, Ticket, Waiter};

/// How long an inbox may go without a listener, and a grant lie unread while others wait.
const PATIENCE_US: i64 = 10_000_000;

/// How a caller names an inbox.
#[derive(Clone, Copy)]
pub struct Address<'a> {
    pub name: &'a [u8],
    pub user: &'a [u8],
    pub db: i32,
}

#[derive(Default)]
pub(super) struct Inbox {
    name: Box<[u8]>,
    user: Box<[u8]>,
    db: i32,
    pub connection: u64,
    /// By a serial number, each with the time of its posting.
    events: BTreeMap<u64, (i64, Letter)>,
    pub waits: BTreeMap<Ticket, Arc<Waiter>>,
    /// The `SEM.LISTEN` that is parked on it.
    pub listener: Option<Ticket>,
    pub listened_at_us: i64,
    /// Where the search for a grant that holds others up goes on.
    searched_to: u64,
}

impl Inbox {
    fn is_at(&self, address: Address) -> bool {
        *self.name == *address.name && *self.user == *address.user && self.db == address.db
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// Looks through a batch of the events that are overdue.
    fn holds_others_up(&mut self, now: Now, is_awaited: &impl Fn(&Name) -> bool) -> bool {
        let from = std::mem::take(&mut self.searched_to);
        let overdue = self
            .events
            .range(from..)
            .take_while(|(_, (at_us, _))| now.steady_us - at_us >= PATIENCE_US);
        overdue.take(BATCH).any(|(&serial, (_, letter))| {
            self.searched_to = serial + 1;
            letter.grants().any(|(name, _)| is_awaited(name))
        })
    }
}

/// What a closed inbox leaves to undo.
pub(super) enum Leftover {
    Wait(Arc<Waiter>),
    Event(Letter),
}

#[derive(Default)]
pub(super) struct Inboxes {
    open: BTreeMap<Recipient, Inbox>,
    by_name: BTreeMap<Box<[u8]>, Recipient>,
    /// An entry without an open inbox stands for one that was too slow, until its listener is told.
    by_connection: BTreeMap<u64, Recipient>,
    closed: LinkedList<Inbox>,
    events: usize,
    /// The server could not serve its listeners before this time.
    pub served_since_us: i64,
    last_serial: u64,
}

impl Inboxes {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn events(&self) -> usize {
        self.events
    }

    pub fn get(&self, id: Recipient) -> Option<&Inbox> {
        self.open.get(&id)
    }

    pub fn get_mut(&mut self, id: Recipient) -> Option<&mut Inbox> {
        self.open.get_mut(&id)
    }

    pub fn find(&self, address: Address) -> Result<Recipient, Error> {
        let id = self.by_name.get(address.name).copied();
        id.filter(|&id| self.get(id).is_some_and(|inbox| inbox.is_at(address)))
            .ok_or(Error::NoInbox)
    }

    /// The connection's inbox, which is opened if it has none.
    pub fn open(&mut self, connection: u64, address: Address) -> Result<Recipient, Error> {
        if let Some(&id) = self.by_connection.get(&connection) {
            let Some(inbox) = self.get(id) else {
                self.by_connection.remove(&connection);
                return Err(Error::InboxTooSlow);
            };
            return if inbox.is_at(address) { Ok(id) } else { Err(Error::HasOtherInbox) };
        }
        if self.by_name.contains_key(address.name) {
            return Err(Error::InboxTaken);
        }
        self.last_serial += 1;
        let (id, db) = (Recipient::inbox(self.last_serial), address.db);
        let (name, user) = (address.name.into(), address.user.into());
        self.open.insert(id, Inbox { name, user, db, connection, ..Inbox::default() });
        self.by_name.insert(address.name.into(), id);
        self.by_connection.insert(connection, id);
        Ok(id)
    }

    /// Gives the parked listener, if this is the event that it waits for. A letter for a closed inbox
    /// comes back.
    pub fn post(
        &mut self,
        id: Recipient,
        letter: Letter,
        now: Now,
    ) -> Result<Option<Ticket>, Letter> {
        let Some(inbox) = self.open.get_mut(&id) else { return Err(letter) };
        (self.last_serial, self.events) = (self.last_serial + 1, self.events + 1);
        inbox.events.insert(self.last_serial, (now.steady_us, letter));
        Ok(inbox.listener.filter(|_| inbox.events.len() == 1))
    }

    /// The oldest events, which from now on count as delivered.
    pub fn fetch(&mut self, id: Recipient, most: usize, now: Now) -> Vec<Letter> {
        let Some(inbox) = self.open.get_mut(&id) else { return Vec::new() };
        (inbox.listener, inbox.listened_at_us) = (None, now.steady_us);
        let oldest = std::iter::from_fn(|| inbox.events.pop_first());
        let letters: Vec<_> = oldest.take(most).map(|(_, (_, letter))| letter).collect();
        self.events -= letters.len();
        letters
    }

    /// Closes the connection's inbox, and says which that was.
    pub fn close_with(&mut self, connection: u64) -> Option<Recipient> {
        let id = self.by_connection.remove(&connection)?;
        self.close(id);
        Some(id)
    }

    /// Closes those that nobody listens to, or too slowly, and says which.
    pub fn close_neglected(
        &mut self,
        now: Now,
        is_awaited: impl Fn(&Name) -> bool,
    ) -> Vec<Recipient> {
        let mut neglected = Vec::new();
        if now.steady_us - self.served_since_us < PATIENCE_US {
            return neglected;
        }
        for (&id, inbox) in &mut self.open {
            if inbox.listener.is_none() && now.steady_us - inbox.listened_at_us >= PATIENCE_US {
                self.by_connection.remove(&inbox.connection);
                neglected.push(id);
            } else if inbox.has_events() && inbox.holds_others_up(now, &is_awaited) {
                neglected.push(id);
            }
        }
        neglected.iter().for_each(|&id| self.close(id));
        neglected
    }

    fn close(&mut self, id: Recipient) {
        if let Some(inbox) = self.open.remove(&id) {
            self.by_name.remove(&inbox.name);
            self.closed.push_back(inbox);
        }
    }

    pub fn has_leftovers(&self) -> bool {
        !self.closed.is_empty()
    }

    /// Waits come first, or the permits of the unread grants would go to them.
    pub fn next_leftover(&mut self) -> Option<Leftover> {
        while let Some(inbox) = self.closed.front_mut() {
            if let Some((_, waiter)) = inbox.waits.pop_first() {
                return Some(Leftover::Wait(waiter));
            }
            if let Some((_, (_, letter))) = inbox.events.pop_first() {
                self.events -= 1;
                return Some(Leftover::Event(letter));
            }
            self.closed.pop_front();
        }
        None
    }
}
