//! Finds the primary as an ordinary client would, and stays with it until it is sent away.

use std::time::Duration;

use itertools::Itertools;
use rand::seq::IndexedRandom;
use testbed::{Connection, Reply, Sentinels};

use crate::history::{Micros, now};

/// Whom to ask for the primary.
#[derive(Clone)]
pub enum Directory {
    Sentinels(Vec<u16>),
    ClusterNodes(Vec<u16>),
}

impl Directory {
    /// As the shipped clients take it.
    pub fn url(&self) -> String {
        let (Self::Sentinels(ports) | Self::ClusterNodes(ports)) = self;
        let service = format!("sentinel={}", Sentinels::SERVICE);
        let service = matches!(self, Self::Sentinels(_)).then_some(service);
        let others = ports[1..].iter().map(|port| format!("node=127.0.0.1:{port}"));
        format!("redis://127.0.0.1:{}?{}", ports[0], others.chain(service).join("&"))
    }
}

pub struct Exchange {
    pub port: u16,
    pub sent: Micros,
    pub received: Micros,
    pub reply: Reply,
}

struct Link {
    port: u16,
    serial: u64,
    connection: Connection,
}

pub struct Route {
    directory: Directory,
    timeout: Duration,
    link: Option<Link>,
    links_opened: u64,
}

impl Route {
    pub fn new(directory: Directory, timeout: Duration) -> Self {
        Self { directory, timeout, link: None, links_opened: 0 }
    }

    /// A number that is unique to the present connection, if there is one.
    pub fn link(&self) -> Option<u64> {
        self.link.as_ref().map(|link| link.serial)
    }

    /// Gives `None` if no reply came, in which case the command may have run or not.
    pub fn call(&mut self, line: &str) -> Option<Exchange> {
        let mut link = self.link.take().or_else(|| self.look_up())?;
        let mut exchange = link.exchange(line)?;
        if let Some(redirect @ ("MOVED" | "ASK")) = exchange.reply.code() {
            link = self.open(exchange.reply.error().rsplit(':').next()?.parse().ok()?)?;
            if redirect == "ASK" {
                link.exchange("ASKING")?;
            }
            exchange = link.exchange(line)?;
        }
        // Staying after any other error gives a deposed primary every chance to do harm.
        if exchange.reply.code() != Some("READONLY") {
            self.link = Some(link);
        }
        Some(exchange)
    }

    /// Sends a command and closes the connection without reading the reply.
    pub fn send_and_hang_up(&mut self, line: &str) {
        if let Some(mut link) = self.link.take() {
            _ = link.connection.try_send(line);
        }
    }

    /// The next call asks any Sentinel or node, so in a partition it may end up on either side.
    pub fn hang_up(&mut self) {
        self.link = None;
    }

    fn look_up(&mut self) -> Option<Link> {
        let (Directory::Sentinels(ports) | Directory::ClusterNodes(ports)) = &self.directory;
        let mut guide = self.open(*ports.choose(&mut rand::rng())?)?;
        if matches!(self.directory, Directory::ClusterNodes(_)) {
            return Some(guide);
        }
        let question = format!("SENTINEL GET-MASTER-ADDR-BY-NAME {}", Sentinels::SERVICE);
        let mut named = self.open(guide.exchange(&question)?.reply.list()[1].int() as u16)?;
        // After FAILOVER the Sentinels go on naming the old primary, which knows better.
        match named.exchange("ROLE")?.reply {
            Reply::List(role) if role[0] == "slave" => self.open(role[2].int() as u16),
            _ => Some(named),
        }
    }

    fn open(&mut self, port: u16) -> Option<Link> {
        let mut connection = Connection::open(port).ok()?;
        connection.set_timeout(self.timeout);
        self.links_opened += 1;
        Some(Link { port, serial: self.links_opened, connection })
    }
}

impl Link {
    fn exchange(&mut self, line: &str) -> Option<Exchange> {
        let sent = now();
        let reply = self.connection.try_call(line).ok()?;
        Some(Exchange { port: self.port, sent, received: now(), reply })
    }
}
