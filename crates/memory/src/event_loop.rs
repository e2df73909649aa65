//! Drives a node as the module does: an event loop with turns, timers, ticks and a disk.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use redis_semaphore_core::journal::DiskJob;
use redis_semaphore_core::{
    Action, CallId, Caller, Command, Event, Key, Name, Node, Outcome, Response, Settings, Start,
    Store,
};

use crate::host::{MemoryHost, Replicated, SNAPSHOT};
use crate::keys::{Keyspace, Memory};

pub const TICK_US: i64 = 100_000;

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
    /// With `checks_invariants` it checks the node after every input, which takes time in proportion to all
    /// that the node holds.
    pub fn boot(mut host: MemoryHost, mut start: Start, checks_invariants: bool) -> Self {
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
            checks_invariants,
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
        *self = Self {
            snapshot,
            turn_us,
            ..Self::boot(take(&mut self.host), self.start.clone(), self.checks_invariants)
        };
    }

    /// Another server, which starts with no keys from a copy of this one's folder.
    pub fn after_losing_everything_but_the_disk(&self) -> Self {
        let mut host = MemoryHost::default();
        (host.clock, host.disk) = (self.host.clock.clone(), self.host.disk.copy());
        host.disk.process_ends();
        Self::boot(host, self.start.clone(), self.checks_invariants)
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

    pub fn is_at_rest(&mut self) -> bool {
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

    /// When the event loop must run again, if no command comes.
    pub fn next_wake_us(&mut self) -> i64 {
        self.node.needs().alarm_at_us.unwrap_or(i64::MAX).min(self.next_tick_us)
    }

    /// Does what is due, for a caller that sets the clock itself.
    pub fn catch_up(&mut self) {
        if self.now_us() >= self.next_tick_us {
            self.tick();
        }
        self.settle();
    }

    /// Sleeps from one alarm or tick to the next, so what the node doesn't ask for doesn't happen.
    pub fn wait(&mut self, ms: i64) {
        let until_us = self.now_us() + ms * 1000;
        while self.now_us() < until_us {
            if self.is_at_rest() {
                let wake_us = self.next_wake_us().min(until_us);
                self.host.pass((wake_us - self.now_us()).max(0));
            }
            if self.now_us() >= self.next_tick_us {
                self.tick();
            }
            self.turn();
        }
        self.settle();
    }

    /// Another program changes a semaphore's keys, and a keyspace event tells of it if need be.
    pub fn meddle(&mut self, name: &Name, change: impl FnOnce(&mut Memory)) {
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
