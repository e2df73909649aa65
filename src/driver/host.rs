//! Answers the node's questions about the server.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use lazy_static::lazy_static;
use redis_semaphore_core::journal::{Disk, Identity};
use redis_semaphore_core::leadership::{
    Layout, Link, Position, PrimaryNotice, Replica, SentinelConnections,
};
use redis_semaphore_core::{
    Access, Clock, Error, Grants, Guard, Host, Key, Name, Now, Persistence, Replication, Start,
    UnixMs, User,
};
use rustix::time::{ClockId, clock_gettime};
use uuid::Uuid;

use super::hellos::HELLO_CHANNEL;
use crate::disk::Files;
use crate::server::{self, Context, KeyAccess, KeyScan, Str};
use crate::settings;
use crate::store::{self, KeyNames, Keys, Namer};

lazy_static! {
    static ref STEADY_EPOCH_US: i64 = read_us(ClockId::Monotonic);
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Now {
        let epoch_us = *STEADY_EPOCH_US;
        let unix_us = read_us(ClockId::Realtime);
        Now { unix_us, steady_us: read_us(ClockId::Monotonic) - epoch_us, lag_ms: 0 }
    }
}

/// Through `std::time` a reading takes three times the work, and every command and event makes two.
fn read_us(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * 1_000_000 + time.tv_nsec / 1000
}

/// What the answers need that lasts from one callback to the next.
pub struct Resources {
    pub files: Arc<Files>,
    pub namer: RefCell<Namer>,
    /// The database that a walk over the keys has come to, and its place there.
    walk: RefCell<Option<(i32, KeyScan)>>,
    /// Finding it takes time in proportion to the server's clients, so it is kept until it closes.
    pub link: RefCell<Option<LinkToPrimary>>,
}

pub struct LinkToPrimary {
    pub client_id: u64,
    own_address: Box<str>,
}

pub fn name_as_notice(context: &Context, client_id: u64) -> Option<PrimaryNotice> {
    PrimaryNotice::parse(str::from_utf8(context.client_name(client_id)?.bytes()).ok()?)
}

impl Resources {
    pub fn new(phantom_id: Uuid) -> Self {
        Self {
            files: Arc::default(),
            namer: Namer::new(phantom_id).into(),
            walk: RefCell::default(),
            link: RefCell::default(),
        }
    }

    pub fn key_names(&self, name: &Name) -> Arc<KeyNames> {
        self.namer.borrow_mut().get(name)
    }
}

/// The server, during one callback.
pub struct Server<'a> {
    pub context: &'a Context,
    pub resources: &'a Resources,
}

impl Server<'_> {
    pub fn start(&self) -> Start {
        let context = self.context;
        let server = context.server_info(c"server");
        // Only a client can send MODULE LOAD.
        let is_serving = context.server_info(c"clients").number("connected_clients") != Some(0);
        let uptime_s = server.number("uptime_in_seconds").unwrap_or(0);
        Start {
            settings: settings::read(context),
            identity: Identity {
                run_id: server.text("run_id").unwrap_or_default().into(),
                port: server.number("tcp_port").unwrap_or(0),
                snapshot_name: self.config_or("dbfilename", "dump.rdb"),
                listens_at: ["bind", "unixsocket"].map(|name| self.config_or(name, "")).join(" "),
            },
            is_cluster: context.is_cluster(),
            // The server's figure may be up to a second too high.
            uptime_us: is_serving.then_some((uptime_s - 1).max(0) * 1_000_000),
            defers_replies: context.is_valkey(),
            unguarded: unguarded(),
        }
    }

    fn config_or(&self, name: &str, default: &str) -> String {
        self.context.config(name).unwrap_or_else(|| default.into())
    }

    /// Where `SLAVEOF` was renamed, `INFO` stands in for it: Sentinel needs that too, and it is `@dangerous`.
    fn may_replace_primary(&self, user: &str) -> bool {
        let words: &[&str] = if self.context.has_command(c"SLAVEOF") {
            &["SLAVEOF", "NO", "ONE"]
        } else {
            &["INFO"]
        };
        let words: Vec<_> = words.iter().map(|word| Str::new(word.as_bytes())).collect();
        self.context.may_run(Some(&Str::new(user.as_bytes())), &Vec::from_iter(&words))
    }

    /// How Sentinel knows this server when it has met it as a replica.
    fn announced_addresses(&self, local_addresses: &[Box<str>]) -> Vec<Box<str>> {
        let host = Some(self.config_or("replica-announce-ip", "")).filter(|it| !it.is_empty());
        let port = Some(self.config_or("replica-announce-port", "0")).filter(|it| it != "0");
        let announced = |(local_host, local_port): (&str, &str)| {
            let (host, port) =
                (host.as_deref().unwrap_or(local_host), port.as_deref().unwrap_or(local_port));
            format!("{host}:{port}").into()
        };
        local_addresses.iter().filter_map(|it| it.rsplit_once(':')).map(announced).collect()
    }

    /// A primary knows a replica by the address that it connects from and the port that it listens on,
    /// unless it announces others.
    fn find_link(&self) -> Option<LinkToPrimary> {
        let line = self.context.link_to_primary()?;
        let field = |name| line.split(' ').find_map(|it| it.strip_prefix(name));
        let host = field("laddr=")?.rsplit_once(':')?.0.trim_matches(['[', ']']);
        let port = match &*self.config_or("tls-replication", "no") {
            "yes" => self.context.config("tls-port")?,
            _ => self.context.server_info(c"server").text("tcp_port")?.into(),
        };
        let own_address = self.announced_addresses(&[format!("{host}:{port}").into()]).pop()?;
        Some(LinkToPrimary { client_id: field("id=")?.parse().ok()?, own_address })
    }

    /// A command's semaphores are in its own database, so this changes only a timer's or an event's.
    fn select(&self, db: i32) -> bool {
        self.context.db() == db || self.context.select_db(db)
    }
}

/// Lets the fault-injection run show that its checker notices a guard's absence. Only a debug build
/// reads `SEMAPHORE_UNGUARDED`.
fn unguarded() -> Option<Guard> {
    let name = cfg!(debug_assertions).then(|| std::env::var("SEMAPHORE_UNGUARDED").ok())??;
    Some(match &*name {
        "primary-lease" => Guard::PrimaryLease,
        "confirmation" => Guard::Confirmation,
        "journal" => Guard::Journal,
        "first-start" => Guard::FirstStart,
        "saved-data" => Guard::SavedData,
        "slot-grace" => Guard::SlotGrace,
        "handover" => Guard::Handover,
        "clock" => Guard::Clock,
        _ => return None,
    })
}

impl Clock for Server<'_> {
    fn now(&self) -> Now {
        SystemClock.now()
    }
}

impl Host for Server<'_> {
    type Keys<'a>
        = Keys<'a>
    where
        Self: 'a;

    #[inline(always)]
    fn open(&self, name: &Name, access: Access) -> Result<Keys<'_>, Error> {
        // A journal can name a database that the server no longer has.
        if !self.select(name.db()) {
            return Err(Error::WrongType);
        }
        Ok(Keys::open(self.context, self.resources.key_names(name), access))
    }

    fn last_expiry(&self, name: &Name) -> Option<UnixMs> {
        self.select(name.db()).then(|| store::last_expiry(self.context, name.bytes()))?
    }

    fn scan(&self, from_the_start: bool) -> Option<Vec<(Name, Key)>> {
        let mut walk = self.resources.walk.borrow_mut();
        let (db, mut scan) =
            walk.take().filter(|_| !from_the_start).unwrap_or_else(|| (0, KeyScan::new()));
        let mut found = Vec::new();
        let visit = |key: &[u8]| found.extend(store::semaphore_with_suffixed_key(db, key));
        let has_more = self.select(db).then(|| scan.step(self.context, visit))?;
        *walk = Some(if has_more { (db, scan) } else { (db + 1, KeyScan::new()) });
        Some(found)
    }

    fn is_replica(&self) -> bool {
        self.context.is_replica()
    }

    fn writes_are_paused(&self) -> bool {
        self.context.writes_are_paused()
    }

    fn accepts(&self, name: &Name, access: Access) -> bool {
        let names = self.resources.key_names(name);
        // Where the database is missing, opening the keys says so.
        !self.select(name.db())
            || match access {
                Access::Write => self.context.may_write(names.phantoms()),
                Access::Read | Access::Peek => self.context.may_read(names.phantoms()),
            }
    }

    fn has_spare_memory(&self) -> bool {
        server::used_memory_ratio() < 0.9
    }

    fn user_may_read(&self, user: &User, name: &Name) -> bool {
        let user = user.as_deref().map(Str::new);
        self.context.may_see(user.as_ref(), &self.resources.key_names(name).keys())
    }

    fn caller_may_hold(&self, grants: &Grants) -> bool {
        let (context, user) = (self.context, self.context.user_name());
        grants.parts.iter().all(|grant| {
            let (user, names) = (user.as_ref(), self.resources.key_names(&grant.name));
            let may_run = match grants.as_array {
                true => context
                    .may_run(user, &[&Str::new(b"sem.macquire"), &Str::new(b"1"), &names.hash]),
                false => context.may_run(user, &[&Str::new(b"sem.acquire"), &names.hash]),
            };
            may_run
                && context
                    .forbidden_key(user, &[&names.owners, &names.fencing], KeyAccess::Write)
                    .is_none()
        })
    }

    fn replication(&self) -> Replication {
        let info = self.context.server_info(c"replication");
        let replica = |line: &str| {
            let field = |name| line.split(',').find_map(|part| part.strip_prefix(name));
            // A backup tool names no port, and could not be promoted. Valkey lists the connection
            // that carries a replica's snapshot beside the replica.
            let port = field("port=")
                .filter(|&port| port != "0" && field("type=") != Some("rdb-channel"))?;
            Some(Replica {
                address: format!("{}:{port}", field("ip=")?).into(),
                offset: field("offset=")?.parse().ok()?,
                is_online: field("state=") == Some("online"),
            })
        };
        let position = |stream, offset: Option<i64>| Position {
            stream: info.text(stream).unwrap_or_default().into(),
            offset: offset.unwrap_or(0),
        };
        Replication {
            position: position("master_replid", info.number("master_repl_offset")),
            // The server gives the offset of the first byte that is its own.
            inherited: position(
                "master_replid2",
                info.number("second_repl_offset").map(|it| it - 1),
            ),
            connected: (0..)
                .map_while(|index| info.text(&format!("slave{index}")))
                .filter_map(replica)
                .collect(),
        }
    }

    fn offsets(&self) -> (i64, Vec<Replica>) {
        let mut online = Vec::new();
        let visit = |host: &str, port: &str, offset| {
            online.push(Replica {
                address: [host, ":", port].concat().into(),
                offset,
                is_online: true,
            });
        };
        match self.context.call_role(visit) {
            Some(own_offset) => (own_offset, online),
            // `ROLE` was renamed.
            None => {
                let Replication { position, connected, .. } = self.replication();
                (position.offset, connected)
            }
        }
    }

    fn link(&self) -> Link {
        if !self.context.follows_its_primary() {
            return if self.context.dials_its_primary() { Link::Down } else { Link::Joining };
        }
        let mut link = self.resources.link.borrow_mut();
        if link.is_none() {
            *link = self.find_link();
        }
        link.as_ref().map_or(Link::Joining, |link| Link::Up {
            notice: name_as_notice(self.context, link.client_id),
            own_address: link.own_address.clone(),
        })
    }

    fn has_pubsub_channels(&self) -> bool {
        server::statistics(["pubsub_channels"]) != [0]
    }

    fn sentinel_connections(&self) -> SentinelConnections {
        let mut found = SentinelConnections::default();
        let subscribed = self.context.count_subscribers_of(HELLO_CHANNEL);
        if subscribed == Some(0) {
            return found;
        }
        let mut nameless = 0;
        let mut local_addresses = Vec::new();
        let mut verdicts = BTreeMap::new();
        let subscribers = self.context.subscribers();
        for line in subscribers.iter().flat_map(|list| list.lines()) {
            let field =
                |name| line.split(' ').find_map(|it| it.strip_prefix(name)).unwrap_or_default();
            let user = field("user=");
            if !*verdicts.entry(user.to_owned()).or_insert_with(|| self.may_replace_primary(user)) {
                continue;
            }
            let id =
                field("name=").strip_prefix("sentinel-").and_then(|it| it.strip_suffix("-pubsub"));
            nameless += usize::from(field("name=").is_empty());
            found.named.extend(id.map(Into::into));
            // A hello has no brackets around an IPv6 address.
            local_addresses.push(field("laddr=").replace(['[', ']'], "").into());
        }
        // A connection that was lost may linger beside its Sentinel's new one.
        let named_connections = found.named.len();
        found.named.sort_unstable();
        found.named.dedup();
        if named_connections == 0 {
            found.unnamed =
                subscribed.unwrap_or(0).min(subscribers.map_or(usize::MAX, |_| nameless));
        }
        local_addresses.extend(self.announced_addresses(&local_addresses));
        local_addresses.sort_unstable();
        local_addresses.dedup();
        SentinelConnections { own_addresses: local_addresses, ..found }
    }

    fn cluster_layout(&self) -> Layout {
        Layout::parse(&self.context.cluster_nodes().unwrap_or_default())
    }

    fn cluster_is_down(&self) -> bool {
        self.context.cluster_is_down()
    }

    /// What can't be read counts as open to all.
    fn others_can_connect(&self) -> bool {
        let is_loopback = |address: &str| {
            let address = address.trim_start_matches('-');
            address == "localhost" || address.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        };
        let is_local = self.config_or("bind", "*").split_whitespace().all(is_loopback);
        let has_no_port =
            self.config_or("port", "") == "0" && self.config_or("tls-port", "0") == "0";
        let is_protected =
            self.config_or("protected-mode", "no") == "yes" && self.context.default_user_is_open();
        !(is_local || has_no_port || is_protected)
    }

    fn persistence(&self) -> Persistence {
        let info = self.context.server_info(c"persistence");
        Persistence {
            snapshot: self.config_or("dbfilename", "dump.rdb").into(),
            aof_folder: self.config_or("appenddirname", "appendonlydir").into(),
            aof_file: self.config_or("appendfilename", "appendonly.aof").into(),
            last_aof_write_succeeded: info.text("aof_last_write_status") == Some("ok"),
            has_changes_since_save: info.number("rdb_changes_since_last_save") != Some(0),
        }
    }

    fn disk(&self) -> &dyn Disk {
        &*self.resources.files
    }
}
