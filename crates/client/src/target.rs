//! One semaphore's name, with the way to the server that has it.

use std::sync::Arc;

use bstr::BString;
use redis::{Cmd, Value, cmd};

use crate::error::Result;
use crate::network::{Network, REPLY_TIMEOUT};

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
        self.network.call(&self.name, command, REPLY_TIMEOUT).await
    }

    /// Runs a command that is safe to repeat, through transient errors.
    pub async fn call_with_retries(&self, command: &Cmd) -> Result<Value> {
        self.network.retrying(|| self.call(command)).await
    }
}

impl std::fmt::Debug for Target {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.name.fmt(out)
    }
}
