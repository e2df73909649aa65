//! The servers that a client talks to. Each takes three connections, however many waits and leases
//! there are.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{Cmd, ConnectionAddr, Value};
use tokio::time::Instant;

use super::connection::{REPLY_TIMEOUT, Reconnecting};
use super::endpoint::{Access, Endpoint};
use super::inbox::Inbox;
use super::settings::Settings;
use crate::error::{Error, Result};

/// One server. Its third connection belongs to the inbox.
pub struct Node {
    endpoint: Endpoint,
    /// For acquires, none of which blocks, and for everything else that is not about a held lease.
    general: Reconnecting,
    /// For the refreshes, resizes and releases of held leases, so that they never queue behind
    /// acquires.
    keep_alive: Reconnecting,
    inbox: Mutex<Option<Inbox>>,
}

impl Node {
    pub fn new(endpoint: Endpoint) -> Self {
        let [general, keep_alive] = [endpoint.clone(), endpoint.clone()].map(Reconnecting::new);
        Self { endpoint, general, keep_alive, inbox: Mutex::default() }
    }

    pub fn address(&self) -> &ConnectionAddr {
        &self.endpoint.address
    }

    /// Runs a command once.
    pub async fn call(&self, command: &Cmd) -> Result<Value> {
        self.general.call(command, REPLY_TIMEOUT).await
    }

    /// Runs a command that is safe to repeat, and again if the connection had died while idle.
    pub async fn call_with_reconnect(&self, command: &Cmd) -> Result<Value> {
        let sent = Instant::now();
        match self.call(command).await {
            Err(error) if error.outcome_is_unknown() && sent.elapsed() < REPLY_TIMEOUT / 2 => {
                self.call(command).await
            }
            outcome => outcome,
        }
    }

    /// Runs a refresh, a resize or a release once. `timeout` bounds the connection's silence.
    pub async fn update(&self, command: &Cmd, timeout: Duration) -> Result<Value> {
        let (inbox, timeout) = (self.current_inbox(), timeout.min(REPLY_TIMEOUT));
        // An ordinary lease needs no inbox, so it doesn't wait for one to open.
        let reply = match inbox.update(&self.keep_alive, command, timeout).await {
            Err(error) if error.code() == Some("SEMNOINBOX") => {
                inbox.when_open().await?.update(&self.keep_alive, command, timeout).await
            }
            reply => reply,
        };
        reply?.ok_or_else(|| Error::unreachable(self.address(), "no confirmation came"))
    }

    /// Whether there may be waits or leases on this server, which a blocked connection would hold up.
    pub fn has_inbox(&self) -> bool {
        self.inbox.lock().unwrap().as_ref().is_some_and(|inbox| !inbox.is_closed())
    }

    /// The inbox, once it is open.
    pub async fn inbox(&self) -> Result<Inbox> {
        self.current_inbox().when_open().await
    }

    fn current_inbox(&self) -> Inbox {
        let mut inbox = self.inbox.lock().unwrap();
        inbox.take_if(|inbox| inbox.is_closed());
        let open =
            || Inbox::open(self.endpoint.clone(), self.general.clone(), self.keep_alive.clone());
        inbox.get_or_insert_with(open).clone()
    }
}

/// The servers that a client has talked to, by address.
pub struct Nodes {
    pub settings: Settings,
    known: Mutex<Vec<Arc<Node>>>,
}

impl Nodes {
    pub fn new(settings: Settings) -> Self {
        Self { settings, known: Mutex::default() }
    }

    /// A server that holds data.
    pub fn at(&self, address: &ConnectionAddr) -> Arc<Node> {
        self.with_access(address, &self.settings.access)
    }

    pub fn with_access(&self, address: &ConnectionAddr, access: &Arc<Access>) -> Arc<Node> {
        let mut nodes = self.known.lock().unwrap();
        if let Some(node) = nodes.iter().find(|node| node.address() == address) {
            return Arc::clone(node);
        }
        let endpoint = Endpoint { address: address.clone(), access: Arc::clone(access) };
        let node = Arc::new(Node::new(endpoint));
        nodes.push(Arc::clone(&node));
        node
    }
}
