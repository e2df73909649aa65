//! Drives a node as the module does: an event loop with turns, timers, ticks and a disk.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use proptest::test_runner::{Config, RngSeed};
use redis_semaphore_core::journal::{DiskJob, Identity};
use redis_semaphore_core::{
    Acquire, Action, CallId, Caller, Change, Command, Event, Grant, GroupStatus, Info, Key, Lease,
    LeaseRef, Membership, Name, Node, Now, Outcome, Part, Reply, Request, Response, Settings,
    Start, Status, StatusQuery, Store, Ttl, Update,
};

use crate::host::{Keyspace, MemoryHost, Replicated, SNAPSHOT};

pub const START: Now = Now { unix_us: 1_800_000_000_000_000, steady_us: 1_000_000, lag_ms: 0 };
/// Longer leases are long.
pub const GRACE_MS: i64 = 30_000;
pub const DEFAULT_TTL_MS: i64 = 1_000;
pub const TICK_US: i64 = 100_000;
/// The connection of [`Server::call`].
const OPERATOR: u64 = u64::MAX;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn name(text: &str) -> Name {
    Name::new(0, text.as_bytes())
}

pub fn request(limit: i64, ttl_ms: i64) -> Request {
    Request::new(Some(limit), Ttl::from_ms_or_minus_one(ttl_ms))
}

pub fn window(limit: i64, window_ms: i64) -> Request {
    Request { is_window: true, ..request(limit, window_ms) }
}

pub fn member(id: &[u8], limit: Option<i64>) -> Option<Arc<Membership>> {
    Some(Arc::new(Membership { id: id.into(), limit, weight: 1, is_first: true }))
}

pub fn acquire(name: &Name, owner: impl AsRef<[u8]>, request: &Request) -> Acquire {
    let parts = [Part { name: name.clone(), request: request.clone() }].into();
    let owner = owner.as_ref().into();
    Acquire {
        owner,
        parts,
        block_ms: None,
        seniority_ms: 0,
        inbox: None,
        most_waiters: None,
        explains: false,
        as_array: false,
    }
}

/// The same call, which waits for as long as it takes.
pub fn waiting(acquire: Acquire) -> Command {
    Command::Acquire(Acquire { block_ms: Some(0), ..acquire })
}

pub fn lease(name: &Name, owner: impl AsRef<[u8]>) -> LeaseRef {
    LeaseRef { name: name.clone(), owner: owner.as_ref().into(), token: None }
}

pub fn refresh(lease: LeaseRef, ttl: Option<Ttl>) -> Command {
    Command::Update(Update { lease, change: Change::Refresh(ttl), inbox: None })
}

pub fn resize(lease: LeaseRef, permits: i64) -> Command {
    Command::Update(Update { lease, change: Change::Resize(permits), inbox: None })
}

pub fn release(lease: LeaseRef) -> Command {
    Command::Update(Update { lease, change: Change::Release, inbox: None })
}

pub fn set_limit(name: &Name, limit: i64) -> Command {
    Command::SetLimit { name: name.clone(), group: None, limit, only_if_unset: false }
}

pub fn usual_start() -> Start {
    Start {
        settings: Settings {
            default_ttl_ms: DEFAULT_TTL_MS,
            failover_grace_ms: Some(GRACE_MS),
            confirms_all: false,
            aof_is_on: false,
            folder: "/dir".into(),
        },
        identity: Identity {
            run_id: String::new(),
            port: 6379,
            snapshot_name: "dump.rdb".into(),
            listens_at: String::new(),
        },
        is_cluster: false,
        uptime_us: None,
        defers_replies: false,
        unguarded: None,
    }
}

pub struct Server {
    pub node: Node,
    pub host: MemoryHost,
    pub start: Start,
    /// The blocked clients' connections, and the replies that such clients have got.
    pub blocked: BTreeMap<CallId, u64>,
    pub replies: Vec<(u64, Outcome)>,
    /// What the node wants sent to other servers.
    pub outgoing: Vec<Action>,
    pub log: Vec<String>,
    /// The time that a turn of the event loop takes by itself.
    pub turn_us: i64,
    pub disk_is_stalled: bool,
    pub checks_invariants: bool,
    snapshot: Keyspace,
    disk_jobs: VecDeque<DiskJob>,
    to_unblock: Vec<CallId>,
    timers: usize,
    next_tick_us: i64,
}

/// Starts and stops.
impl Server {
    pub fn new() -> Self {
        Self::with(usual_start())
    }

    pub fn with(start: Start) -> Self {
        let host = MemoryHost::default();
        host.clock.set(START);
        Self::start(host, start)
    }

    pub fn start(mut host: MemoryHost, mut start: Start) -> Self {
        static LAST_PROCESS: AtomicU32 = AtomicU32::new(0);
        host.disk.process = LAST_PROCESS.fetch_add(1, Relaxed);
        start.identity.run_id = format!("{:040}", host.disk.process);
        let mut server = Self {
            node: Node::new(&host, start.clone()),
            host,
            start,
            blocked: BTreeMap::new(),
            replies: Vec::new(),
            outgoing: Vec::new(),
            log: Vec::new(),
            turn_us: 0,
            disk_is_stalled: false,
            checks_invariants: true,
            snapshot: Keyspace::new(),
            disk_jobs: VecDeque::new(),
            to_unblock: Vec::new(),
            timers: 0,
            next_tick_us: 0,
        };
        server.tick();
        server
    }

    pub fn save(&mut self) {
        self.event(Event::BlockingSaveStarted);
        self.snapshot = self.host.keyspace.borrow().clone();
        self.host.disk.put(SNAPSHOT, b"keys");
        self.event(Event::SaveEnded { succeeded: true });
    }

    pub fn shut_down(&mut self) {
        self.run_disk_jobs();
        self.event(Event::ShuttingDown);
        self.host.disk.process_ends();
    }

    /// A new process loads the last snapshot. Unless the old one was shut down, that is a crash.
    pub fn restart(&mut self) {
        self.host.disk.process_ends();
        let (snapshot, turn_us) = (take(&mut self.snapshot), self.turn_us);
        self.host.keyspace.replace(snapshot.clone());
        *self = Self { snapshot, turn_us, ..Self::start(take(&mut self.host), self.start.clone()) };
    }

    /// Another server, which starts with no keys from a copy of this one's folder.
    pub fn after_losing_everything_but_the_disk(&self) -> Self {
        let mut host = MemoryHost::default();
        (host.clock, host.disk) = (self.host.clock.clone(), self.host.disk.copy());
        host.disk.process_ends();
        Self::start(host, self.start.clone())
    }
}

/// Inputs, and the event loop.
impl Server {
    pub fn command(&mut self, connection: u64, command: &Command) -> Option<Outcome> {
        self.command_as(connection, true, command)
    }

    /// Gives `None` if the client is blocked.
    pub fn command_as(
        &mut self,
        connection: u64,
        can_block: bool,
        command: &Command,
    ) -> Option<Outcome> {
        let caller = Caller { connection, db: 0, user: None, can_block };
        let response = self.node.command(&self.host, &caller, command);
        self.carry_out();
        match response {
            Response::Now(outcome) => Some(outcome),
            Response::Later(call) => {
                assert!(can_block, "a call is blocked inside a script");
                self.blocked.insert(call, connection);
                None
            }
        }
    }

    pub fn event(&mut self, event: Event) {
        self.node.event(&self.host, event);
        self.carry_out();
    }

    fn carry_out(&mut self) {
        while let Some(action) = self.node.next_action() {
            match action {
                Action::Unblock(call) => self.to_unblock.push(call),
                Action::StartTimers(count) => self.timers += count,
                Action::Disk(job) => self.disk_jobs.push_back(job),
                Action::Log(_, text) => self.log.push(text),
                Action::Publish(..) => {}
                Action::AskReplicas => self.host.replicate(Replicated::GetAck),
                Action::TellReplicas(notice) => self.host.replicate(Replicated::Notice(notice)),
                to_peers => self.outgoing.push(to_peers),
            }
        }
        if self.checks_invariants {
            self.node.check_invariants();
        }
    }

    pub fn call_of(&self, connection: u64) -> Option<CallId> {
        self.blocked.iter().find_map(|(&call, &blocked)| (blocked == connection).then_some(call))
    }

    /// For the node's own unblocking, and for `CLIENT UNBLOCK`.
    pub fn unblock(&mut self, call: CallId) {
        if let Some(connection) = self.blocked.remove(&call) {
            self.replies.push((connection, self.node.reply(&self.host, call)));
            self.carry_out();
        }
    }

    pub fn disconnect(&mut self, connection: u64) {
        self.event(Event::Disconnected { connection });
        if let Some(call) = self.call_of(connection) {
            self.blocked.remove(&call);
            self.event(Event::CallAbandoned(call));
        }
    }

    fn run_disk_jobs(&mut self) {
        while let Some(job) = self.disk_jobs.pop_front() {
            let mut reports = Vec::new();
            job.run(&self.host.disk, |report| reports.push(report));
            reports.into_iter().for_each(|report| self.event(Event::Disk(report)));
        }
    }

    pub fn tick(&mut self) {
        self.next_tick_us = self.now_us() + TICK_US;
        self.event(Event::Tick { every_us: TICK_US });
    }

    pub fn now_us(&self) -> i64 {
        self.host.clock.get().steady_us
    }

    fn alarm_is_due(&mut self) -> bool {
        self.node.needs().alarm_at_us.is_some_and(|at_us| at_us <= self.now_us())
    }

    /// The node gets only the events that it has asked for.
    pub fn turn(&mut self) {
        self.host.pass(self.turn_us);
        if self.node.needs().follows_turns {
            self.event(Event::TurnBegan);
        }
        for _ in 0..take(&mut self.timers) {
            self.event(Event::Timer);
        }
        if self.alarm_is_due() {
            self.event(Event::Alarm);
        }
        if self.node.needs().follows_turns {
            if !self.disk_is_stalled {
                self.run_disk_jobs();
            }
            self.event(Event::TurnEnded);
            take(&mut self.to_unblock).into_iter().for_each(|call| self.unblock(call));
        }
    }

    fn is_at_rest(&mut self) -> bool {
        let has_disk_jobs = !(self.disk_is_stalled || self.disk_jobs.is_empty());
        !(self.node.needs().needs_turn || self.alarm_is_due() || self.timers > 0 || has_disk_jobs)
    }

    /// Takes turns until the event loop would sleep.
    pub fn settle(&mut self) {
        for _ in 0..100_000 {
            self.turn();
            if self.is_at_rest() {
                return;
            }
        }
        panic!("the node never comes to rest");
    }

    /// Sleeps from one alarm or tick to the next, so what the node doesn't ask for doesn't happen.
    pub fn wait(&mut self, ms: i64) {
        let until_us = self.now_us() + ms * 1000;
        while self.now_us() < until_us {
            if self.is_at_rest() {
                let alarm_us = self.node.needs().alarm_at_us.unwrap_or(i64::MAX);
                self.host
                    .pass((alarm_us.min(self.next_tick_us).min(until_us) - self.now_us()).max(0));
            }
            if self.now_us() >= self.next_tick_us {
                self.tick();
            }
            self.turn();
        }
        self.settle();
    }

    /// Another program changes a semaphore's keys, and a keyspace event tells of it if need be.
    pub fn meddle(&mut self, name: &Name, change: impl FnOnce(&mut crate::memory::Memory)) {
        change(&mut self.host.keys(name));
        if self.node.needs().watches_keys && self.node.watches(name) {
            self.event(Event::KeyChanged(name));
        }
    }

    /// `CONFIG SET`, which a restart forgets.
    pub fn set_confirms_all(&mut self, confirms_all: bool) {
        self.event(Event::SettingsChanged(Settings {
            confirms_all,
            ..self.start.settings.clone()
        }));
    }

    pub fn flush(&mut self) {
        self.host.keyspace.borrow_mut().clear();
        self.event(Event::Flushed { db: None });
    }

    pub fn evict(&mut self, name: &Name, key: Key) {
        self.host.keys(name).delete(key);
        self.event(Event::KeyEvicted(&[(name.clone(), key)]));
    }
}

/// Shorthands for calls whose reply is awaited.
impl Server {
    #[track_caller]
    pub fn call(&mut self, command: &Command) -> Outcome {
        if let Some(outcome) = self.command(OPERATOR, command) {
            return outcome;
        }
        while self.call_of(OPERATOR).is_some() {
            if self.is_at_rest() { self.wait(1) } else { self.turn() }
        }
        let index = self.replies.iter().position(|&(connection, _)| connection == OPERATOR);
        self.replies.remove(index.unwrap()).1
    }

    #[track_caller]
    pub fn take(&mut self, name: &Name, owner: &str, request: &Request) -> Grant {
        match self.call(&Command::Acquire(acquire(name, owner, request))) {
            Ok(Reply::Granted(grants)) => grants.parts[0].clone(),
            other => panic!("{owner} was not granted: {other:?}"),
        }
    }

    #[track_caller]
    pub fn query(&mut self, query: StatusQuery) -> Status {
        match self.call(&Command::Status(query)) {
            Ok(Reply::Status(status)) => *status,
            other => panic!("no status: {other:?}"),
        }
    }

    /// With the first 100 leases and waiters.
    pub fn status(&mut self, name: &Name) -> Status {
        self.query(StatusQuery { most: Some(100), ..brief(name) })
    }

    pub fn lease(&mut self, name: &Name, owner: &[u8]) -> Option<Lease> {
        let status = self.query(StatusQuery { owner: Some(owner.into()), ..brief(name) });
        status.owner.unwrap().lease.map(|(_, lease)| lease)
    }

    pub fn group(&mut self, name: &Name, id: &[u8]) -> GroupStatus {
        self.query(StatusQuery { group: Some(id.into()), ..brief(name) }).group.unwrap()
    }

    pub fn info(&mut self) -> Info<'_> {
        self.node.info(self.host.clock.get())
    }

    /// Also gives the number of elements that the action read or wrote in the keys.
    pub fn work_of<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> (T, usize) {
        let before = self.host.work.get();
        (action(self), self.host.work.get() - before)
    }
}

pub fn brief(name: &Name) -> StatusQuery {
    StatusQuery { name: name.clone(), owner: None, most: None, group: None }
}
