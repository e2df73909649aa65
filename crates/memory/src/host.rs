//! A server in memory, as a node sees it. Tests set its fields to say what the server is like.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use redis_semaphore_core::journal::Disk;
use redis_semaphore_core::leadership::{
    Layout, Link, Position, PrimaryNotice, Replica, SentinelConnections,
};
use redis_semaphore_core::{
    Access, Clock, Error, Grants, Host, Key, Name, Now, Persistence, Replication, Store, UnixMs,
    User,
};

use crate::disk::MemoryDisk;
use crate::keys::{Contents, Keeper, Keyspace, Memory};

pub const SNAPSHOT: &str = "/dir/dump.rdb";

/// The length of everything in a replication stream.
pub const ITEM_BYTES: i64 = 40;

/// What a node puts in its server's replication stream.
#[derive(Clone, Debug)]
pub enum Replicated {
    Write(Name, Box<Contents>),
    GetAck,
    Notice(PrimaryNotice),
}

#[derive(Default)]
pub struct MemoryHost {
    pub clock: Cell<Now>,
    /// The time that each opening of a semaphore's keys takes, and each reading of the clocks.
    pub open_us: i64,
    pub reading_us: i64,
    pub keyspace: RefCell<Keyspace>,
    /// What was written since the test last looked, and how many elements were read or written.
    pub written: RefCell<BTreeSet<Name>>,
    pub work: Cell<usize>,
    pub opened: Cell<usize>,
    pub disk: MemoryDisk,

    pub is_replica: bool,
    pub writes_are_paused: bool,
    pub refuses_writes: bool,
    pub refused_probes: Cell<usize>,
    pub has_spare_memory: bool,
    pub is_reachable: bool,
    pub position: Position,
    /// What follows that position, if the test passes it on to replicas.
    pub stream: Option<RefCell<Vec<Replicated>>>,
    pub inherited: Position,
    pub replicas: Vec<Replica>,
    pub link: Option<Link>,
    pub sentinels: SentinelConnections,
    pub layout: Layout,
    pub cluster_is_down: bool,

    open: RefCell<BTreeSet<Name>>,
    scanned_to: RefCell<Option<Name>>,
}

impl MemoryHost {
    pub fn pass(&self, us: i64) {
        let now = self.clock.get();
        self.clock.set(Now { unix_us: now.unix_us + us, steady_us: now.steady_us + us, ..now });
    }

    pub fn step_wall_clock(&self, by_us: i64) {
        let now = self.clock.get();
        self.clock.set(Now { unix_us: now.unix_us + by_us, ..now });
    }

    /// Also for a test, which then writes as another program.
    pub fn keys(&self, name: &Name) -> Memory<'_> {
        assert!(self.open.borrow_mut().insert(name.clone()), "a semaphore is opened twice");
        let keys = self.keyspace.borrow_mut().get_mut(name).map(std::mem::take).unwrap_or_default();
        Memory::new(self, name, keys, self.clock.get().unix_ms())
    }

    pub fn replicate(&self, item: Replicated) {
        assert!(!self.is_replica && !self.writes_are_paused, "the server can't replicate now");
        if let Some(stream) = &self.stream {
            stream.borrow_mut().push(item);
        }
    }

    pub fn put(&self, name: &Name, keys: Contents) {
        match keys == Contents::default() {
            true => self.keyspace.borrow_mut().remove(name),
            false => self.keyspace.borrow_mut().insert(name.clone(), keys),
        };
    }
}

impl Keeper for MemoryHost {
    fn on_close(&self, name: &Name, keys: Contents, work: usize, is_modified: bool) {
        self.open.borrow_mut().remove(name);
        self.work.set(self.work.get() + work);
        self.written.borrow_mut().extend(is_modified.then(|| name.clone()));
        if is_modified && self.stream.is_some() {
            self.replicate(Replicated::Write(name.clone(), Box::new(keys.clone())));
        }
        self.put(name, keys);
    }
}

impl Clock for MemoryHost {
    fn now(&self) -> Now {
        self.pass(self.reading_us);
        self.clock.get()
    }
}

impl Host for MemoryHost {
    type Keys<'a> = Memory<'a>;

    fn open(&self, name: &Name, access: Access) -> Result<Memory<'_>, Error> {
        let would_crash = self.is_replica || self.writes_are_paused;
        assert!(access != Access::Write || !would_crash, "a write that the server can't take");
        self.pass(self.open_us);
        self.opened.set(self.opened.get() + 1);
        Ok(self.keys(name))
    }

    fn last_expiry(&self, name: &Name) -> Option<UnixMs> {
        self.keys(name).last_expiry()
    }

    fn scan(&self, from_the_start: bool) -> Option<Vec<(Name, Key)>> {
        let last = self.scanned_to.take().filter(|_| !from_the_start);
        let next = self.keyspace.borrow().keys().find(|name| Some(*name) > last.as_ref()).cloned();
        self.scanned_to.replace(next.clone());
        next.map(|name| vec![(name.clone(), Key::Owners), (name, Key::Fencing)])
    }

    fn is_replica(&self) -> bool {
        self.is_replica
    }

    fn writes_are_paused(&self) -> bool {
        self.writes_are_paused
    }

    fn accepts(&self, name: &Name, access: Access) -> bool {
        let is_elsewhere = self.cluster_is_down || self.layout.redirection_of(name).is_some();
        let is_refused = is_elsewhere || self.refuses_writes && access == Access::Write;
        self.refused_probes.set(self.refused_probes.get() + usize::from(is_refused));
        !is_refused
    }

    fn has_spare_memory(&self) -> bool {
        self.has_spare_memory
    }

    fn user_may_read(&self, _: &User, _: &Name) -> bool {
        true
    }

    fn caller_may_hold(&self, _: &Grants) -> bool {
        true
    }

    fn replication(&self) -> Replication {
        let (mut position, inherited) = (self.position.clone(), self.inherited.clone());
        position.offset +=
            self.stream.as_ref().map_or(0, |it| it.borrow().len() as i64 * ITEM_BYTES);
        Replication { position, inherited, connected: self.replicas.clone() }
    }

    fn offsets(&self) -> (i64, Vec<Replica>) {
        let online = self.replicas.iter().filter(|replica| replica.is_online);
        (self.replication().position.offset, online.cloned().collect())
    }

    fn link(&self) -> Link {
        self.link.clone().unwrap_or(Link::Down)
    }

    fn has_pubsub_channels(&self) -> bool {
        !self.sentinels.named.is_empty()
    }

    fn sentinel_connections(&self) -> SentinelConnections {
        self.sentinels.clone()
    }

    fn cluster_layout(&self) -> Layout {
        self.layout.clone()
    }

    fn cluster_is_down(&self) -> bool {
        self.cluster_is_down
    }

    fn others_can_connect(&self) -> bool {
        self.is_reachable
    }

    fn persistence(&self) -> Persistence {
        Persistence { snapshot: SNAPSHOT.into(), ..Persistence::default() }
    }

    fn disk(&self) -> &dyn Disk {
        &self.disk
    }
}
