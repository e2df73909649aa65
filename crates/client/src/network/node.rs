//! The three connections to one server, however many waits and leases there are.

use std::sync::Mutex;
use std::time::Duration;

use redis::{Cmd, ConnectionAddr, Value};
use tokio::time::{Instant, sleep};

use super::connection::{REPLY_TIMEOUT, Reconnecting};
use super::endpoint::Endpoint;
use super::inbox::Inbox;
use crate::error::Result;

pub struct Node {
    endpoint: Endpoint,
    /// For acquires, none of which blocks, and for all else but the upkeep of leases.
    general: Reconnecting,
    /// For refreshes and releases.
    upkeep: Reconnecting,
    inbox: Mutex<Option<Inbox>>,
}

impl Node {
    pub fn new(endpoint: Endpoint) -> Self {
        let [general, upkeep] = [endpoint.clone(), endpoint.clone()].map(Reconnecting::new);
        Self { endpoint, general, upkeep, inbox: Mutex::default() }
    }

    pub fn address(&self) -> &ConnectionAddr {
        &self.endpoint.address
    }

    /// Runs a command once.
    pub async fn call(&self, command: &Cmd) -> Result<Value> {
        self.general.call(command, REPLY_TIMEOUT).await
    }

    /// Runs a command that is safe to repeat, and again if the connection had died while idle.
    pub async fn call_afresh(&self, command: &Cmd) -> Result<Value> {
        let sent = Instant::now();
        match self.call(command).await {
            Err(error) if error.outcome_is_unknown() && sent.elapsed() < REPLY_TIMEOUT / 2 => {
                self.call(command).await
            }
            outcome => outcome,
        }
    }

    /// Runs a command once, where no acquire is ahead of it.
    pub async fn call_for_upkeep(&self, command: &Cmd, patience: Duration) -> Result<Value> {
        self.upkeep.call(command, patience.min(REPLY_TIMEOUT)).await
    }

    /// Like [`Self::call_for_upkeep`], but also tries the other connection if the reply is late.
    pub async fn call_urgently(&self, command: &Cmd, patience: Duration) -> Result<Value> {
        let detour = async {
            sleep(patience / 2).await;
            self.call(command).await
        };
        tokio::select! {
            biased;
            reply = self.call_for_upkeep(command, patience) => reply,
            Ok(reply) = detour => Ok(reply),
        }
    }

    /// The inbox, once it is open.
    pub async fn inbox(&self) -> Result<Inbox> {
        let inbox = {
            let mut inbox = self.inbox.lock().unwrap();
            inbox.take_if(|inbox| inbox.is_closed());
            let open =
                || Inbox::open(self.endpoint.clone(), self.general.clone(), self.upkeep.clone());
            inbox.get_or_insert_with(open).clone()
        };
        inbox.when_open().await
    }
}
