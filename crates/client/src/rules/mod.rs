//! The rules of a client: waiting, keep-alive, loss, retries and deadlines, with no I/O and no clock.
//!
//! A driver gives [`Rules`] the callers' requests, the servers' replies and the time, and carries out its
//! [`Action`]s. `driver` does that with sockets, and `tests` simulates them. There are two kinds of work:
//!
//! - A *claim* is one acquire, from its first attempt until the server has nothing left of it. `waiting` takes
//!   it to its grant, and `holding` from there to its release.
//! - A *task* is one other command with its retries, such as a refresh or a status. That is `tasks`.
//!
//! Both find their server through `routing`, and talk to it over its `links`. No command ever blocks a link:
//! what has to wait is answered through the server's `inbox`.

mod claim;
mod holding;
mod inbox;
mod links;
mod routing;
mod tasks;
#[cfg(test)]
mod tests;
mod timers;
mod timing;
mod waiting;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bstr::BString;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::claim::Claim;
pub use self::claim::{Change, Grant, Grants, Owner};
use self::links::Server;
use self::routing::Routing;
use self::tasks::Task;
pub use self::tasks::{Question, Recipient};
use self::timers::{Timer, Timers};
pub use self::timing::TIMEOUT_SLACK;
use crate::error::{Error, Result};
use crate::layout::{Layout, Peer};
use crate::refusal::Refusal;
use crate::resp::Command;

/// The number by which a caller knows its answer. An acquire's is its claim's id too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

pub type ClaimId = Ticket;

/// A task has a new id for each attempt, so that no late reply is taken for a later attempt's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct TaskId(u64);

/// An index into [`Rules::servers`].
type ServerId = usize;

/// What one of a server's three connections carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Lane {
    /// Acquires, and everything else that is not about a grant.
    General,
    /// Refreshes, resizes, settlements and releases, so that they never queue behind acquires.
    KeepAlive,
    /// `SEM.LISTEN`.
    Listener,
}

/// One connection, from the attempt to open it until it closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId {
    serial: u64,
    server: ServerId,
    lane: Lane,
}

/// What a reply is for.
#[derive(Clone, Copy)]
enum Expected {
    /// These two open the inbox that has this serial number.
    Hello(u64),
    FirstListen(u64),
    Events,
    Acquire(ClaimId),
    Task(TaskId),
}

/// What the driver must do.
#[derive(Debug)]
pub enum Action {
    /// It reports back with [`Rules::on_connected`] or [`Rules::on_closed`].
    Connect(LinkId, Peer),
    /// There are [unsent bytes](Rules::unsent). If the link was idle, no more are likely to join them.
    Send {
        link: LinkId,
        was_idle: bool,
    },
    Disconnect(LinkId),
    /// It finds out who the primaries are, given the last layout, and reports with [`Rules::on_layout`].
    LookUp(Option<Arc<Layout>>),
    /// This acquire has to wait.
    Queued(ClaimId),
    Answer(Ticket, Result<Answer>),
    /// [`Rules::loss`] now has one for this claim.
    Lost(ClaimId),
    Warn(Box<Warning>),
}

#[derive(Debug)]
pub enum Answer {
    /// The caller gets it from [`Rules::take_grant`].
    Granted,
    Refused(Box<Refusal>),
    /// A release, a refresh or a change is over. A change gives the permits now held.
    Done(u64),
    /// The encoded reply to a [`Question`].
    Reply(Vec<u8>),
    Layout(Arc<Layout>),
}

/// Something that went wrong in the background, or that was no reason to fail a call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Warning {
    /// What kind of thing it is.
    pub concern: Concern,
    /// The first name of the acquire.
    pub name: BString,
    /// Its owner id.
    pub owner: BString,
    /// What happened, such as "refresh failed; retrying: …".
    pub text: String,
}

/// What a [`Warning`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Concern {
    /// A call failed and is retried, or met a grace period.
    Delay,
    /// A lease is lost.
    Loss,
    /// A release, a refund or a settlement has failed so far. Its caller has moved on, and it is still retried.
    Unfinished,
    /// One of those has failed for good.
    GivenUp,
}

impl fmt::Display for Warning {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?}, owner {:?}: {}", self.name, self.owner, self.text)
    }
}

/// Why an attempt failed.
#[derive(Clone, Debug)]
struct Failure {
    error: Error,
    /// False if no connection was made, so that the server can't have run the command.
    was_sent: bool,
}

impl Failure {
    fn unsent(error: Error) -> Self {
        Self { error, was_sent: false }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, was_sent: true }
    }
}

/// What the user can choose of the timing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timeouts {
    /// How long a call that doesn't wait in line bears with a silent server.
    pub socket: Option<Duration>,
    /// How long calls are retried while no server has ever answered.
    pub first_contact: Duration,
}

pub struct Rules {
    /// The time of the input in hand.
    now: Instant,
    /// The origin of the grid on which refreshes fall.
    began: Instant,
    timeouts: Timeouts,
    random: SmallRng,
    last_id: u64,
    actions: VecDeque<Action>,
    timers: Timers,

    routing: Routing,
    servers: Vec<Server>,
    /// When any link last made progress.
    heard_at: Instant,
    /// The command that is being built. It is kept for its buffer.
    command: Command,

    claims: FxHashMap<ClaimId, Claim>,
    /// An inbox's events name their claim by its owner. Only ids that callers chose can have more than one.
    by_owner: FxHashMap<Owner, SmallVec<[ClaimId; 1]>>,
    /// The claims that pause after a failure. They come back together, so that none gets ahead by luck.
    rejoining: Vec<ClaimId>,
    tasks: FxHashMap<TaskId, Task>,
    /// The claims that are not over, and the tasks that work for any claim.
    under_way: usize,
    last_under_way: Instant,
    /// Nobody can start anything new, so the links close whenever they are not needed.
    is_closing: bool,
}

impl Rules {
    pub fn new(timeouts: Timeouts, seed: u64, now: Instant) -> Self {
        Self {
            now,
            began: now,
            timeouts,
            random: SmallRng::seed_from_u64(seed),
            last_id: 0,
            actions: VecDeque::new(),
            timers: Timers::default(),
            routing: Routing::default(),
            servers: Vec::new(),
            heard_at: now,
            command: Command::default(),
            claims: FxHashMap::default(),
            by_owner: FxHashMap::default(),
            rejoining: Vec::new(),
            tasks: FxHashMap::default(),
            under_way: 0,
            last_under_way: now,
            is_closing: false,
        }
    }

    /// Comes before every input.
    pub fn at(&mut self, now: Instant) -> &mut Self {
        self.now = now;
        self
    }

    /// To be called after every input, until it gives `None`.
    pub fn next_action(&mut self) -> Option<Action> {
        if self.is_closing && self.actions.is_empty() && self.is_idle() && self.tasks.is_empty() {
            self.hang_up();
        }
        self.actions.pop_front()
    }

    /// When [`Self::on_timer`] is due.
    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn on_timer(&mut self) {
        while let Some(timer) = self.timers.take_due(self.now) {
            match timer {
                Timer::Wait(claim) => self.on_wait_timer(claim),
                Timer::Rejoin => self.rejoin(),
                Timer::KeepAlive(claim) => self.keep_alive(claim),
                Timer::Task(task) => self.on_task_timer(task),
                Timer::Link(server, lane) => self.on_link_timer(server, lane),
                Timer::Lookup => self.release_parked(None),
                Timer::Watch => self.watch_layout(),
            }
        }
    }

    /// Whether it holds nothing, waits for nothing, and has nothing left to release.
    pub fn is_idle(&self) -> bool {
        self.under_way == 0
    }

    /// From now on the connections close whenever nothing needs them.
    pub fn close(&mut self) {
        self.is_closing = true;
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn next_ticket(&mut self) -> Ticket {
        Ticket(self.next_id())
    }

    fn answer(&mut self, ticket: Ticket, answer: Result<Answer>) {
        self.actions.push_back(Action::Answer(ticket, answer));
    }

    fn claim(&mut self, id: ClaimId) -> &mut Claim {
        self.claims.get_mut(&id).expect("a claim stays while anything refers to it")
    }

    fn warn(&mut self, id: ClaimId, concern: Concern, text: String) {
        let claim = self.claim(id);
        let (name, owner) = (claim.name().into(), claim.owner[..].into());
        self.actions.push_back(Action::Warn(Box::new(Warning { concern, name, owner, text })));
    }

    fn one_less_under_way(&mut self) {
        self.under_way -= 1;
        self.last_under_way = self.now;
    }
}
