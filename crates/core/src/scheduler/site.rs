//! What passes between the scheduler and whoever drives it.

use crate::{Error, Lease, Name, Queue, Recipient, Tally, Terms, Ticket};

/// One semaphore, opened for one operation.
pub struct Site<'a, S> {
    pub name: &'a Name,
    pub store: &'a mut S,
    pub terms: &'a Terms,
    /// What the operation did, and what it found.
    pub tally: Tally,
    pub has_weights_or_slots: bool,
}

impl<'a, S> Site<'a, S> {
    pub fn new(name: &'a Name, store: &'a mut S, terms: &'a Terms) -> Self {
        Self { name, store, terms, tally: Tally::default(), has_weights_or_slots: false }
    }
}

/// Who calls, and how it is willing to be answered.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub recipient: Recipient,
    /// False inside `MULTI` or a script, unless the answer goes to an inbox.
    pub can_wait: bool,
    /// How long it stands in a queue; 0 is for ever.
    pub block_ms: Option<i64>,
    pub seniority_ms: i64,
}

impl Caller {
    pub fn new(recipient: Recipient, can_wait: bool) -> Self {
        Self { recipient, can_wait, block_ms: None, seniority_ms: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Response<T> {
    Now(T),
    /// The answer goes to the caller's inbox, or else the caller is to be parked under this ticket.
    Later(Ticket),
}

/// Why a semaphore's keys can't be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// For now the server takes no writes at all.
    NoWrites,
    SlotOnTheMove,
    /// Its slot is another node's, or the cluster is down.
    Redirected(Error),
    /// Waiting would not help.
    Final(Error),
}

/// Reads the keys, for the work that the scheduler does between commands.
pub trait Lookout {
    /// A number that changes whenever any key or the cluster's layout may have changed.
    fn keyspace_version(&mut self) -> u64;
    /// When a visit would next move this queue, on the steady clock. An obstacle means now.
    fn next_move_us(&mut self, name: &Name, queue: &Queue) -> Option<i64>;
    /// The owner's live lease, if this server is the one to keep it.
    fn lease(&mut self, name: &Name, owner: &[u8]) -> Option<Lease>;
}

/// What the scheduler holds just now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gauges {
    pub waits: usize,
    pub inboxes: usize,
    pub events: usize,
    pub bound_leases: usize,
    pub long_leases: usize,
}
