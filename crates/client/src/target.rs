//! One semaphore's name, with the way to the server that has it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use redis::{Cmd, FromRedisValue, Value, from_redis_value};

use crate::call::Call;
use crate::error::{Error, Result};
use crate::network::{Acquire, Network, Node};

/// How long a release or a resize may go unanswered. It leaves time for a retry.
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

    /// Runs a refresh or a release by owner id, which is safe to repeat. A client that only operates
    /// opens no inbox for it, and so needs no permission for one.
    pub fn repeatable_update<T>(&self, command: Cmd) -> Call<Result<T>>
    where
        T: FromRedisValue + Send + 'static,
    {
        let target = self.clone();
        Call::in_background(async move {
            let attempt = || async {
                match target.primary().await?.has_inbox() {
                    true => target.update_lease(&command).await,
                    false => target.call(&command).await,
                }
            };
            Ok(from_redis_value(target.network.retrying(attempt).await?)?)
        })
    }

    /// Runs a release or a resize once.
    pub async fn update_lease(&self, command: &Cmd) -> Result<Value> {
        self.update_lease_within(command, LEASE_UPDATE_TIMEOUT).await
    }

    /// The same for a refresh. A primary that is frozen or cut off can't say that it has been replaced.
    pub async fn update_lease_within(&self, command: &Cmd, timeout: Duration) -> Result<Value> {
        let node = self.primary().await?;
        self.noting_failure(tokio::select! {
            biased;
            reply = node.update(command, timeout) => reply,
            error = self.replaced(&node) => Err(error),
        })
    }

    /// Runs an acquire that doesn't wait in line, once.
    pub async fn acquire(&self, call: Acquire) -> Result<Value> {
        let inbox = self.primary().await?.inbox().await;
        self.noting_failure(async { inbox?.send(call).outcome().await }.await)
    }

    /// Returns once another server is the primary.
    pub async fn replaced(&self, node: &Node) -> Error {
        self.network.replaced(&self.name, node).await;
        Error::unreachable(node.address(), "it is no longer the primary")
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
