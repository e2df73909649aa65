//! One semaphore's name, with the way to the server that has it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use redis::{Cmd, FromRedisValue, Value, from_redis_value};

use crate::call::Call;
use crate::error::Result;
use crate::network::{Network, Node};

/// How long a release, a resize or a renewal may go unanswered. It is long enough for the server to
/// wait for its replicas, and short enough to leave time for a retry.
const LEASE_UPDATE_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Target {
    pub network: Arc<Network>,
    pub name: BString,
}

impl Target {
    /// Starts a command that takes the name first.
    pub fn command(&self, verb: &str) -> Cmd {
        // Enough room for an acquire.
        Cmd::with_capacity(16, 256).arg(verb).arg(self.name.as_slice()).take()
    }

    /// Builds a release without a token, which ends the owner's wait and any lease that it has.
    pub fn eviction(&self, owner: &[u8]) -> Cmd {
        self.command("SEM.RELEASE").arg(owner).take()
    }

    /// Runs a command that is safe to repeat, for a caller on any thread.
    pub fn repeatable<T: FromRedisValue + Send + 'static>(&self, command: Cmd) -> Call<Result<T>> {
        let target = self.clone();
        Call::in_background(async move {
            Ok(from_redis_value(target.call_with_retries(&command).await?)?)
        })
    }

    /// Runs a command once.
    pub async fn call(&self, command: &Cmd) -> Result<Value> {
        self.noting_failure(self.primary().await?.call(command).await)
    }

    /// Runs a command that is safe to repeat, through transient errors.
    pub async fn call_with_retries(&self, command: &Cmd) -> Result<Value> {
        self.network.retrying(|| self.call(command)).await
    }

    pub async fn call_hedged(&self, command: &Cmd, timeout: Duration) -> Result<Value> {
        self.noting_failure(self.primary().await?.call_hedged(command, timeout).await)
    }

    /// Runs a release, a resize or a renewal once.
    pub async fn update_lease(&self, command: &Cmd) -> Result<Value> {
        self.call_on_keep_alive(command, LEASE_UPDATE_TIMEOUT).await
    }

    pub async fn call_on_keep_alive(&self, command: &Cmd, timeout: Duration) -> Result<Value> {
        self.noting_failure(self.primary().await?.call_on_keep_alive(command, timeout).await)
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
