//! Inboxes: where the outcomes of many waits gather until one connection fetches them.

use std::collections::BTreeMap;

use crate::command::InboxId;
use crate::{BATCH, CallId, Caller, Error, Grants, InboxEvent, Name, Now, User};

/// How long an inbox may go without a listener, and a grant lie unread while others wait.
const TIMEOUT_US: i64 = 10_000_000;
/// The most grants and other events in one reply, so that writing it doesn't stall the server.
const MOST_PER_REPLY: usize = 2_000;

struct Inbox {
    name: Box<[u8]>,
    user: User,
    db: i32,
    connection: u64,
    /// The `SEM.LISTEN` that is blocked on it.
    listener: Option<CallId>,
    listened_at_us: i64,
    /// The serial from which the search for a grant that holds others up goes on.
    searched_to: u64,
}

impl Inbox {
    fn is_for(&self, name: &[u8], caller: &Caller) -> bool {
        *self.name == *name && self.user == caller.user && self.db == caller.db
    }
}

struct Posted {
    at_us: i64,
    event: InboxEvent,
}

#[derive(Default)]
pub(crate) struct Inboxes {
    open: BTreeMap<InboxId, Inbox>,
    by_name: BTreeMap<Box<[u8]>, InboxId>,
    /// An entry without an open inbox stands for one that was too slow, until its listener is told.
    by_connection: BTreeMap<u64, InboxId>,
    /// The undelivered events, by their inbox and a serial. A closed inbox's stay until they are popped.
    events: BTreeMap<(InboxId, u64), Posted>,
    last_serial: u64,
}

impl Inboxes {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn events(&self) -> usize {
        self.events.len()
    }

    pub fn connection_of(&self, id: InboxId) -> Option<u64> {
        self.open.get(&id).map(|inbox| inbox.connection)
    }

    /// The open inbox of this name, which must be for the caller's user and database.
    pub fn find(&self, name: &[u8], caller: &Caller) -> Result<InboxId, Error> {
        let is_callers = |id: &InboxId| self.open.get(id).is_some_and(|it| it.is_for(name, caller));
        self.by_name.get(name).copied().filter(is_callers).ok_or(Error::NoInbox)
    }

    /// The connection's inbox, which is opened if it has none.
    pub fn open(&mut self, name: &[u8], caller: &Caller) -> Result<InboxId, Error> {
        if let Some(&id) = self.by_connection.get(&caller.connection) {
            let Some(inbox) = self.open.get(&id) else {
                self.by_connection.remove(&caller.connection);
                return Err(Error::InboxTooSlow);
            };
            return if inbox.is_for(name, caller) { Ok(id) } else { Err(Error::HasOtherInbox) };
        }
        if self.by_name.contains_key(name) {
            return Err(Error::InboxTaken);
        }
        self.last_serial += 1;
        let id = InboxId(self.last_serial);
        let inbox = Inbox {
            name: name.into(),
            user: caller.user.clone(),
            db: caller.db,
            connection: caller.connection,
            listener: None,
            listened_at_us: 0,
            searched_to: 0,
        };
        self.open.insert(id, inbox);
        self.by_name.insert(name.into(), id);
        self.by_connection.insert(caller.connection, id);
        Ok(id)
    }

    pub fn listen(&mut self, id: InboxId, listener: CallId) {
        if let Some(inbox) = self.open.get_mut(&id) {
            inbox.listener = Some(listener);
        }
    }

    pub fn listeners(&self) -> Vec<CallId> {
        self.open.values().filter_map(|inbox| inbox.listener).collect()
    }

    /// Gives the blocked listener, if this is the first event for it. An event for a closed inbox comes back.
    pub fn post(
        &mut self,
        id: InboxId,
        event: InboxEvent,
        now: Now,
    ) -> Result<Option<CallId>, InboxEvent> {
        let Some(inbox) = self.open.get(&id) else { return Err(event) };
        let listener = inbox.listener.filter(|_| self.oldest(id, 0).next().is_none());
        self.last_serial += 1;
        self.events.insert((id, self.last_serial), Posted { at_us: now.steady_us, event });
        Ok(listener)
    }

    fn oldest(&self, id: InboxId, from: u64) -> impl Iterator<Item = (u64, &Posted)> {
        self.events.range((id, from)..=(id, u64::MAX)).map(|(key, posted)| (key.1, posted))
    }

    pub fn pop(&mut self, id: InboxId) -> Option<InboxEvent> {
        let (serial, _) = self.oldest(id, 0).next()?;
        self.events.remove(&(id, serial)).map(|posted| posted.event)
    }

    /// Ends a listen with the oldest events, which from now on count as delivered.
    pub fn fetch(&mut self, id: InboxId, most: usize, now: Now) -> Vec<InboxEvent> {
        let mut events = Vec::new();
        let Some(inbox) = self.open.get_mut(&id) else { return events };
        inbox.listener = None;
        inbox.listened_at_us = now.steady_us;
        let mut size = 0;
        while events.len() < most
            && size < MOST_PER_REPLY
            && let Some(event) = self.pop(id)
        {
            size += event.grants().map_or(1, size_of_reply);
            events.push(event);
        }
        events
    }

    /// Closes the connection's inbox, and says which that was.
    pub fn close_with(&mut self, connection: u64) -> Option<InboxId> {
        let id = self.by_connection.remove(&connection)?;
        self.close(id).then_some(id)
    }

    /// Closes those that nobody listens to, or too slowly, and says which. The time before `since_us`
    /// is not held against them. It takes time in proportion to the open inboxes.
    pub fn close_neglected(
        &mut self,
        since_us: i64,
        now: Now,
        has_waiters: impl Fn(&Name) -> bool,
    ) -> Vec<InboxId> {
        let is_overdue = |at_us: i64| now.steady_us - at_us.max(since_us) >= TIMEOUT_US;
        let mut neglected = Vec::new();
        for (&id, inbox) in &mut self.open {
            if inbox.listener.is_none() && is_overdue(inbox.listened_at_us) {
                self.by_connection.remove(&inbox.connection);
                neglected.push(id);
                continue;
            }
            let from = std::mem::take(&mut inbox.searched_to);
            let events = self.events.range((id, from)..=(id, u64::MAX));
            for (key, posted) in events.take_while(|(_, it)| is_overdue(it.at_us)).take(BATCH) {
                inbox.searched_to = key.1 + 1;
                let grants = posted.event.grants().map_or(&[][..], |grants| &grants.parts);
                if grants.iter().any(|grant| has_waiters(&grant.name)) {
                    neglected.push(id);
                    break;
                }
            }
        }
        neglected.retain(|&id| self.close(id));
        neglected
    }

    fn close(&mut self, id: InboxId) -> bool {
        self.open.remove(&id).and_then(|inbox| self.by_name.remove(&inbox.name)).is_some()
    }
}

/// In grants without slots. Sixteen slots take as long to write as one of those.
fn size_of_reply(grants: &Grants) -> usize {
    grants.parts.iter().map(|grant| 1 + grant.slots.as_ref().map_or(0, |it| it.len() / 16)).sum()
}
