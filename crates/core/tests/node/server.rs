//! The server in memory as the tests set it up, and shorthands for their commands.

use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};
use redis_semaphore_core::journal::Identity;
use redis_semaphore_core::{
    Acquire, Change, Command, Grant, GroupStatus, Info, Lease, LeaseRef, Membership, Name, Now,
    Outcome, Part, Reply, Request, Settings, Start, Status, StatusQuery, Ttl, Update,
};
use redis_semaphore_memory::MemoryHost;
pub use redis_semaphore_memory::{Server, TICK_US};

pub const START: Now = Now { unix_us: 1_800_000_000_000_000, steady_us: 1_000_000, lag_ms: 0 };
/// Longer leases are long.
pub const GRACE_MS: i64 = 30_000;
pub const DEFAULT_TTL_MS: i64 = 1_000;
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

/// Servers that check their invariants, and calls whose reply is awaited.
pub trait Shorthands {
    fn new() -> Self;
    fn with(start: Start) -> Self;
    fn start(host: MemoryHost, start: Start) -> Self;
    fn call(&mut self, command: &Command) -> Outcome;
    fn take(&mut self, name: &Name, owner: &str, request: &Request) -> Grant;
    fn query(&mut self, query: StatusQuery) -> Status;
    /// With the first 100 leases and waiters.
    fn status(&mut self, name: &Name) -> Status;
    fn lease(&mut self, name: &Name, owner: &[u8]) -> Option<Lease>;
    fn group(&mut self, name: &Name, id: &[u8]) -> GroupStatus;
    fn info(&mut self) -> Info<'_>;
    /// Also gives the number of elements that the action read or wrote in the keys.
    fn work_of<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> (T, usize);
}

impl Shorthands for Server {
    fn new() -> Self {
        Self::with(usual_start())
    }

    fn with(start: Start) -> Self {
        let host = MemoryHost::default();
        host.clock.set(START);
        Self::start(host, start)
    }

    fn start(host: MemoryHost, start: Start) -> Self {
        Self::boot(host, start, true)
    }

    #[track_caller]
    fn call(&mut self, command: &Command) -> Outcome {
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
    fn take(&mut self, name: &Name, owner: &str, request: &Request) -> Grant {
        match self.call(&Command::Acquire(acquire(name, owner, request))) {
            Ok(Reply::Granted(grants)) => grants.parts[0].clone(),
            other => panic!("{owner} was not granted: {other:?}"),
        }
    }

    #[track_caller]
    fn query(&mut self, query: StatusQuery) -> Status {
        match self.call(&Command::Status(query)) {
            Ok(Reply::Status(status)) => *status,
            other => panic!("no status: {other:?}"),
        }
    }

    fn status(&mut self, name: &Name) -> Status {
        self.query(StatusQuery { most: Some(100), ..brief(name) })
    }

    fn lease(&mut self, name: &Name, owner: &[u8]) -> Option<Lease> {
        let status = self.query(StatusQuery { owner: Some(owner.into()), ..brief(name) });
        status.owner.unwrap().lease.map(|(_, lease)| lease)
    }

    fn group(&mut self, name: &Name, id: &[u8]) -> GroupStatus {
        self.query(StatusQuery { group: Some(id.into()), ..brief(name) }).group.unwrap()
    }

    fn info(&mut self) -> Info<'_> {
        self.node.info(self.host.clock.get())
    }

    fn work_of<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> (T, usize) {
        let before = self.host.work.get();
        (action(self), self.host.work.get() - before)
    }
}

pub fn brief(name: &Name) -> StatusQuery {
    StatusQuery { name: name.clone(), owner: None, most: None, group: None }
}
