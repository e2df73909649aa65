//! Speaks the Redis protocol for a server in memory. It has no clock and no sockets.
//!
//! The `SEM.*` commands go through the module's own parser to its own node. Of Redis's commands it has only the
//! few that this client sends.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::marker::PhantomData;
use std::mem::take;

use redis_semaphore_core::journal::Identity;
use redis_semaphore_core::protocol::{self, Output, Session, Verb};
use redis_semaphore_core::{Command, Name, Now, Owner, Settings, Shown, Start, Ttl};
use redis_semaphore_memory::{MemoryHost, Server};

use crate::resp::{Frames, Reply, write_header, write_text};

/// The module's own.
const DEFAULT_TTL_MS: i64 = 30_000;
/// How often the keys that have expired are dropped.
const PURGE_EVERY_MS: i64 = 10_000;

const VERBS: [(&str, Verb); 18] = [
    ("SEM.ACQUIRE", Verb::Acquire),
    ("SEM.MACQUIRE", Verb::AcquireAll),
    ("SEM.LISTEN", Verb::Listen),
    ("SEM.REFRESH", Verb::Refresh),
    ("SEM.RESIZE", Verb::Resize),
    ("SEM.RELEASE", Verb::Release),
    ("SEM.REVOKE", Verb::Revoke),
    ("SEM.CHECK", Verb::Check),
    ("SEM.SETTLE", Verb::Settle),
    ("SEM.PAUSE", Verb::Pause),
    ("SEM.STATUS", Verb::Status),
    ("SEM.QUEUES", Verb::Queues),
    ("SEM.SETLIMIT", Verb::SetLimit),
    ("SEM.INCRLIMIT", Verb::IncrLimit),
    ("SEM.UNSETLIMIT", Verb::UnsetLimit),
    ("SEM.CLEANUP", Verb::Cleanup),
    ("SEM.RESET", Verb::Reset),
    ("SEM.ENDGRACE", Verb::EndGrace),
];

pub struct Front {
    pub server: Server,
    connections: BTreeMap<u64, Connection>,
    last_id: u64,
    purged_at_ms: i64,
}

#[derive(Default)]
struct Connection {
    input: Frames,
    output: Resp2,
    is_blocked: bool,
}

impl Front {
    pub fn new(now: Now) -> Self {
        let host = MemoryHost::default();
        host.clock.set(now);
        let settings = Settings {
            default_ttl_ms: DEFAULT_TTL_MS,
            failover_grace_ms: None,
            confirms_all: false,
            aof_is_on: false,
            folder: "/".into(),
        };
        let identity = Identity {
            run_id: String::new(),
            port: 0,
            snapshot_name: String::new(),
            listens_at: String::new(),
        };
        let start = Start {
            settings,
            identity,
            is_cluster: false,
            uptime_us: None,
            defers_replies: false,
            unguarded: None,
        };
        Self::of(Server::boot(host, start, false))
    }

    pub fn of(server: Server) -> Self {
        Self { server, connections: BTreeMap::new(), last_id: 0, purged_at_ms: 0 }
    }

    pub fn set_clock(&mut self, now: Now) {
        self.server.host.clock.set(now);
    }

    pub fn connect(&mut self) -> u64 {
        self.last_id += 1;
        self.connections.insert(self.last_id, Connection::default());
        self.last_id
    }

    pub fn disconnect(&mut self, connection: u64) {
        if self.connections.remove(&connection).is_some() {
            self.server.disconnect(connection);
        }
    }

    pub fn receive(&mut self, connection: u64, bytes: &[u8]) {
        if let Some(Connection { input, .. }) = self.connections.get_mut(&connection) {
            input.receive(bytes);
            self.serve(connection);
        }
    }

    /// The replies so far, from which the caller removes what it has taken.
    pub fn output(&mut self, connection: u64) -> Option<&mut Vec<u8>> {
        self.connections.get_mut(&connection).map(|connection| &mut connection.output.0)
    }

    /// Does all that is due by the clock, or that the commands have left to do.
    pub fn run(&mut self) {
        self.server.catch_up();
        while !self.server.replies.is_empty() {
            for (id, outcome) in take(&mut self.server.replies) {
                let Some(connection) = self.connections.get_mut(&id) else { continue };
                protocol::write(&outcome, &mut connection.output);
                connection.is_blocked = false;
                self.serve(id);
            }
            self.server.settle();
        }
        self.server.log.clear();
        self.server.host.written.borrow_mut().clear();
        let now_ms = self.server.host.clock.get().unix_ms();
        if now_ms > self.purged_at_ms + PURGE_EVERY_MS {
            self.purged_at_ms = now_ms;
            let keyspace = self.server.host.keyspace.get_mut();
            keyspace.retain(|_, keys| keys.lasts_until().is_none_or(|until| until >= now_ms));
        }
    }

    fn serve(&mut self, id: u64) {
        let Connection { input, output, is_blocked } =
            self.connections.get_mut(&id).expect("it is connected");
        while !*is_blocked && let Ok(Some(command)) = input.next() {
            let words: Vec<&[u8]> = Reply(command).read().unwrap_or_default();
            let (name, words) =
                words.split_first().map_or((&b""[..], &[][..]), |(name, rest)| (*name, rest));
            let Some(&(_, verb)) = VERBS.iter().find(|(known, _)| known.as_bytes() == name) else {
                answer_as_redis(&self.server.host, name, words, output);
                continue;
            };
            let default_ttl_ms = self.server.start.settings.default_ttl_ms;
            match protocol::parse(verb, words, &mut Caller { default_ttl_ms, words: PhantomData }) {
                Err(mistake) => output.error(mistake),
                Ok(command)
                    if self.server.host.is_replica && !matches!(command, Command::Status(_)) =>
                {
                    output.error("READONLY this command needs the primary");
                }
                Ok(command) => match self.server.command(id, &command) {
                    Some(outcome) => protocol::write(&outcome, output),
                    None => *is_blocked = true,
                },
            }
        }
    }
}

fn answer_as_redis(host: &MemoryHost, name: &[u8], words: &[&[u8]], out: &mut Resp2) {
    match (name, words) {
        (b"HELLO", _) => {
            let role = if host.is_replica { "replica" } else { "master" };
            let version =
                env!("CARGO_PKG_VERSION").split('.').filter_map(|part| part.parse::<i64>().ok());
            out.map(3);
            out.texts(&["mode", "standalone", "role", role, "modules"]);
            out.array(1);
            out.map(2);
            out.texts(&["name", "semaphore", "ver"]);
            out.integer(version.fold(0, |number, part| number * 100 + part));
        }
        (b"TIME", _) => {
            let unix_us = host.clock.get().unix_us;
            out.array(2);
            out.integer(unix_us / 1_000_000);
            out.integer(unix_us % 1_000_000);
        }
        // Every semaphore has a hash here, and every hash is a semaphore's.
        (b"SCAN", [_, b"MATCH", pattern, b"TYPE", kind, ..]) => {
            let pattern = glob::Pattern::new(&String::from_utf8_lossy(pattern)).unwrap_or_default();
            let mut names = Vec::from_iter(host.keyspace.borrow().keys().cloned());
            names.retain(|name| {
                *kind == b"hash" && pattern.matches(&String::from_utf8_lossy(name.bytes()))
            });
            out.array(2);
            out.integer(0);
            out.array(names.len());
            names.iter().for_each(|name| out.text(name.bytes()));
        }
        (b"HEXISTS", [name, _]) => {
            out.integer(host.keys(&Name::new(0, name)).keys.summary.is_some().into())
        }
        _ => out.error(format!("ERR memory:// has no command '{}'", Shown::new(name))),
    }
}

struct Caller<'a> {
    default_ttl_ms: i64,
    words: PhantomData<&'a [u8]>,
}

impl<'a> Session for Caller<'a> {
    type Word = &'a [u8];

    fn name(&mut self, text: &[u8]) -> Name {
        Name::new(0, text)
    }

    fn new_owner(&mut self) -> Owner {
        rand::random::<u128>().to_string().as_bytes().into()
    }

    fn default_ttl(&self) -> Ttl {
        Ttl::Millis(self.default_ttl_ms)
    }
}

#[derive(Default)]
struct Resp2(Vec<u8>);

impl Resp2 {
    fn texts(&mut self, texts: &[&str]) {
        texts.iter().for_each(|text| self.text(text.as_bytes()));
    }
}

impl Output for Resp2 {
    fn nil(&mut self) {
        write_header(&mut self.0, b'$', -1);
    }

    fn integer(&mut self, number: i64) {
        write_header(&mut self.0, b':', number);
    }

    fn text(&mut self, bytes: &[u8]) {
        write_text(&mut self.0, bytes);
    }

    fn waiting(&mut self) {
        self.0.extend(b"+WAITING\r\n");
    }

    fn error(&mut self, error: impl Display) {
        self.0.extend(format!("-{error}\r\n").bytes());
    }

    fn array(&mut self, length: usize) {
        write_header(&mut self.0, b'*', length as i64);
    }

    fn map(&mut self, entries: usize) {
        self.array(entries * 2);
    }
}
