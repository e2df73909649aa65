//! Finds the primary as an ordinary client would, and stays with it until it is sent away.

use std::time::Duration;

use rand::seq::IndexedRandom;
use testbed::{Connection, Reply, Sentinels};

use crate::history::{Micros, now};

/// Whom to ask for the primary.
#[derive(Clone)]
pub enum Directory {
    Sentinels(Vec<u16>),
    ClusterNodes(Vec<u16>),
}

pub struct Exchange {
    pub port: u16,
    pub sent: Micros,
    pub received: Micros,
    pub reply: Reply,
}

pub struct Route {
    directory: Directory,
    timeout: Duration,
    link: Option<(u16, Connection)>,
}

impl Route {
    pub fn new(directory: Directory, timeout: Duration) -> Self {
        Self { directory, timeout, link: None }
    }

    /// Gives `None` if no reply came, in which case the command may have run or not.
    pub fn call(&mut self, line: &str) -> Option<Exchange> {
        let mut link = self.link.take().or_else(|| self.look_up())?;
        let mut exchange = Self::exchange(&mut link, line)?;
        if let Some(redirect @ ("MOVED" | "ASK")) = exchange.reply.code() {
            link = self.open(exchange.reply.error().rsplit(':').next()?.parse().ok()?)?;
            if redirect == "ASK" {
                Self::exchange(&mut link, "ASKING")?;
            }
            exchange = Self::exchange(&mut link, line)?;
        }
        // Staying after any other error gives a deposed primary every chance to do harm.
        if exchange.reply.code() != Some("READONLY") {
            self.link = Some(link);
        }
        Some(exchange)
    }

    /// Sends a command and closes the connection without reading the reply.
    pub fn send_and_hang_up(&mut self, line: &str) {
        if let Some((_, mut connection)) = self.link.take() {
            _ = connection.try_send(line);
        }
    }

    pub fn hang_up(&mut self) {
        self.link = None;
    }

    fn look_up(&self) -> Option<(u16, Connection)> {
        let open_any = |ports: &[u16]| self.open(*ports.choose(&mut rand::rng())?);
        match &self.directory {
            Directory::ClusterNodes(ports) => open_any(ports),
            Directory::Sentinels(ports) => {
                let question = format!("SENTINEL GET-MASTER-ADDR-BY-NAME {}", Sentinels::SERVICE);
                let address = open_any(ports)?.1.try_call(question).ok()?;
                self.open(address.list()[1].int() as u16)
            }
        }
    }

    fn open(&self, port: u16) -> Option<(u16, Connection)> {
        let mut connection = Connection::open(port).ok()?;
        connection.set_timeout(self.timeout);
        Some((port, connection))
    }

    fn exchange((port, connection): &mut (u16, Connection), line: &str) -> Option<Exchange> {
        let sent = now();
        let reply = connection.try_call(line).ok()?;
        Some(Exchange { port: *port, sent, received: now(), reply })
    }
}
