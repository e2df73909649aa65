//! What passes between a node and the server that it runs in, other than commands and replies.
//!
//! The server tells the node what happened in an [`Event`], answers its questions as a [`Host`], and
//! carries out its [`Action`]s. A host decides nothing.

use std::path::PathBuf;

use crate::journal::{Disk, DiskJob, DiskReport, Identity};
use crate::leadership::{
    Hello, Layout, Link, MARGIN_MS, Message, NodeId, Position, PrimaryNotice, Replica,
    SentinelConnections,
};
use crate::{CallId, Error, Grants, Key, Name, Now, Reply, Store, UnixMs, User};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// A read that no client asked for. It counts as no hit, miss or use of the keys.
    Peek,
}

pub trait Clock {
    fn now(&self) -> Now;
}

/// The questions that a node asks of its server.
pub trait Host: Clock {
    type Keys<'a>: Store
    where
        Self: 'a;

    /// Opens one semaphore's keys until they are dropped. Those that are open together are in one
    /// database and one cluster slot, and so are all that one command or event writes.
    fn open(&self, name: &Name, access: Access) -> Result<Self::Keys<'_>, Error>;
    /// The latest expiry among its owners. It is cheaper than opening the keys.
    fn last_expiry(&self, name: &Name) -> Option<UnixMs>;
    /// Goes on with a walk over every database, or begins one. Gives those of the next few keys that
    /// may be a semaphore's owners or its fencing key, or `None` at the end.
    fn scan(&self, from_the_start: bool) -> Option<Vec<(Name, Key)>>;

    fn is_replica(&self) -> bool;
    /// By `CLIENT PAUSE`, `FAILOVER` or a shutdown. A write would crash the server then.
    fn writes_are_paused(&self) -> bool;
    /// Whether the server would accept a client's read or write of this semaphore's keys just now.
    fn accepts(&self, name: &Name, access: Access) -> bool;
    /// Whether a tenth of `maxmemory` is free.
    fn has_spare_memory(&self) -> bool;

    fn user_may_read(&self, user: &User, name: &Name) -> bool;
    /// Whether the client that is being replied to still has the permissions that it acquired with.
    fn caller_may_hold(&self, grants: &Grants) -> bool;

    fn replication(&self) -> Replication;
    /// The end of a primary's stream, and its online replicas. It is far cheaper than the last question.
    fn offsets(&self) -> (i64, Vec<Replica>);
    /// Only a replica is asked.
    fn link(&self) -> Link;
    /// Without any channel there is no Sentinel. It is far cheaper than the next question.
    fn has_pubsub_channels(&self) -> bool;
    fn sentinel_connections(&self) -> SentinelConnections;
    fn cluster_layout(&self) -> Layout;
    fn cluster_is_down(&self) -> bool;
    fn others_can_connect(&self) -> bool;

    /// Only a start and a stop ask for these two, since the disk may keep them waiting.
    fn persistence(&self) -> Persistence;
    fn disk(&self) -> &dyn Disk;
}

/// As `INFO replication` shows it.
#[derive(Clone, Debug)]
pub struct Replication {
    /// The end of this server's own stream.
    pub position: Position,
    /// After a promotion, how much of its old primary's stream it has.
    pub inherited: Position,
    pub connected: Vec<Replica>,
}

/// The server's own data files.
#[derive(Clone, Debug, Default)]
pub struct Persistence {
    pub snapshot: PathBuf,
    pub aof_folder: PathBuf,
    /// Without that folder, the server loads this single file, such as a backup.
    pub aof_file: PathBuf,
    pub last_aof_write_succeeded: bool,
    pub has_changes_since_save: bool,
}

/// What `CONFIG SET` can change.
#[derive(Clone, Debug)]
pub struct Settings {
    pub default_ttl_ms: i64,
    /// `None` follows the default TTL.
    pub failover_grace_ms: Option<i64>,
    /// `semaphore.confirm all`.
    pub confirms_all: bool,
    pub aof_is_on: bool,
    /// `dir`, where the journal is.
    pub folder: PathBuf,
}

impl Settings {
    pub fn grace_ms(&self) -> i64 {
        self.failover_grace_ms.unwrap_or(self.default_ttl_ms + MARGIN_MS)
    }
}

/// What a node is told when the module is loaded.
#[derive(Clone, Debug)]
pub struct Start {
    pub settings: Settings,
    pub identity: Identity,
    pub is_cluster: bool,
    /// For `MODULE LOAD`, how long the server has been serving. `None` if it has yet to load its data.
    pub uptime_us: Option<i64>,
    /// The server is known to send a reply only a turn after its client was unblocked.
    pub defers_replies: bool,
    pub unguarded: Option<Guard>,
}

/// A safety rule that a test can leave out, to show that its checker then finds two holders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    Grace,
    PrimaryLease,
    Confirmation,
    Journal,
    FirstStart,
    SavedData,
    SlotGrace,
    Handover,
    Clock,
    ClockLag,
}

/// Everything that a server tells its node, other than commands.
#[derive(Debug)]
pub enum Event<'a> {
    /// The server's housekeeping, which comes this often once the data is loaded.
    Tick {
        every_us: i64,
    },
    /// The time that [`Needs::alarm_at_us`] asked for has come.
    Alarm,
    /// One of the timers that [`Action::StartTimers`] asked for.
    Timer,
    /// These two come while [`Needs::follows_turns`]. A turn of the event loop runs commands and
    /// timers, ends, and only then sends their replies.
    TurnBegan,
    TurnEnded,
    Disk(DiskReport),

    /// A blocked client has gone, or the server has failed its call, before it got a reply.
    CallAbandoned(CallId),
    /// The server dropped this reply together with its client.
    ReplyLost(&'a Reply),
    Disconnected {
        connection: u64,
    },

    /// Another program wrote to a key of this semaphore, or the key expired.
    KeyChanged(&'a Name),
    /// The semaphores that the evicted key could be a part of, and which part.
    KeyEvicted(&'a [(Name, Key)]),
    /// One database was emptied, or all.
    Flushed {
        db: Option<i32>,
    },
    DatabasesSwapped,

    /// A save in the main process, which no write can overtake, has begun.
    BlockingSaveStarted,
    SaveEnded {
        succeeded: bool,
    },
    SettingsChanged(Settings),
    /// This event and the next are a node's last, and come after the report of every [`DiskJob`].
    ShuttingDown,
    Unloading,

    /// Sentinel promotes inside `MULTI`, and an operator or `FAILOVER` doesn't.
    Promoted {
        in_transaction: bool,
    },
    /// It has become a replica, or been given another primary.
    Demoted,
    /// In `FAILOVER`, one command of the old primary's both promotes this server and joins it.
    ReplicaJoined {
        in_promotion: bool,
    },
    ReplicaLeft,
    /// The server has accepted this hello, which came at this time on the steady clock.
    Hello(Hello, i64),
    /// The connection to this server's primary has ended, and this was the last notice on it.
    PrimaryLeft(PrimaryNotice),
    /// From the node on another server of the cluster.
    Message {
        sender: &'a str,
        message: Message,
    },
}

/// What a node wants done. The server does it before it returns from the command or the event.
#[derive(Debug)]
pub enum Action {
    /// The server then gets the reply from [`Node::reply`](crate::Node::reply). The call may be over.
    Unblock(CallId),
    /// This many [`Event::Timer`]s, in the next turn.
    StartTimers(usize),
    /// To be run on another thread. One job that syncs and one that doesn't can be under way together.
    Disk(DiskJob),
    /// This keyspace event, this many times.
    Publish(Name, KeyspaceEvent, i64),
    Log(LogLevel, String),
    /// Has the replicas acknowledge at once. Neither this action nor the next follows a write in the
    /// same command or event, whose transaction would take it in.
    AskReplicas,
    /// During a stop too, when the server takes no other write.
    TellReplicas(PrimaryNotice),
    /// On the cluster's bus; without a node, to all.
    Send(Option<NodeId>, Message),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyspaceEvent {
    Expire,
    Release,
    Limit,
    Acquire,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogLevel {
    Notice,
    Warning,
}

/// The events that a node needs from now on. An idle node needs only the ticks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// The steady clock, as the node last read it.
    pub now_us: i64,
    pub alarm_at_us: Option<i64>,
    pub follows_turns: bool,
    /// The event loop must not sleep before it has ended another turn.
    pub needs_turn: bool,
    /// Once it needs [`Event::KeyChanged`], it always will.
    pub watches_keys: bool,
    /// [`Event::Hello`] takes a command filter, which costs every command on the server.
    pub hears_hellos: bool,
}
