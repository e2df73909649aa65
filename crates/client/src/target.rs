//! One semaphore's name, with the way to the server that has it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use redis::{Cmd, Value, cmd};

use crate::error::Result;
use crate::network::{Network, Node};

/// Long enough for the server to wait for its replicas, and short enough for a retry.
const RELEASE_PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Target {
    pub network: Arc<Network>,
    pub name: BString,
}

impl Target {
    /// Starts a command that takes the name first.
    pub fn command(&self, verb: &str) -> Cmd {
        cmd(verb).arg(self.name.as_slice()).take()
    }

    /// Runs a command once.
    pub async fn call(&self, command: &Cmd) -> Result<Value> {
        self.noting_failure(self.primary().await?.call(command).await)
    }

    /// Runs a command that is safe to repeat, through transient errors.
    pub async fn call_with_retries(&self, command: &Cmd) -> Result<Value> {
        self.network.retrying(|| self.call(command)).await
    }

    pub async fn call_urgently(&self, command: &Cmd, patience: Duration) -> Result<Value> {
        self.noting_failure(self.primary().await?.call_urgently(command, patience).await)
    }

    pub async fn send_release(&self, command: &Cmd) -> Result<Value> {
        self.call_for_upkeep(command, RELEASE_PATIENCE).await
    }

    pub async fn call_for_upkeep(&self, command: &Cmd, patience: Duration) -> Result<Value> {
        self.noting_failure(self.primary().await?.call_for_upkeep(command, patience).await)
    }

    pub async fn primary(&self) -> Result<Arc<Node>> {
        self.network.primary_of(&self.name).await
    }

    fn noting_failure(&self, outcome: Result<Value>) -> Result<Value> {
        outcome.inspect_err(|error| self.network.note_failure(error))
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(out)
    }
}
