//! What keeps a client's connections open, and the way to ask the server that has a name.

use std::fmt;
use std::sync::{Arc, LazyLock};

use bstr::BString;
use serde::de::DeserializeOwned;

use super::call::Call;
use crate::driver::Driver;
use crate::error::Result;
use crate::resp::{Command, Reply, command};
use crate::rules::{Question, Recipient, Rules};

static HOST: LazyLock<String> =
    LazyLock::new(|| gethostname::gethostname().to_string_lossy().into_owned());

/// Whatever can start something new has one. Once the last is gone, the connections close as soon as no lease
/// or wait needs them.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    driver: Arc<Driver>,
    /// `host:pid:`, with which the owner ids begin.
    owner_prefix: String,
}

impl Handle {
    pub fn new(driver: Arc<Driver>) -> Self {
        Self(Arc::new(Shared {
            driver,
            owner_prefix: format!("{}:{}:", *HOST, std::process::id()),
        }))
    }

    pub fn driver(&self) -> &Arc<Driver> {
        &self.0.driver
    }

    pub fn owner_prefix(&self) -> &str {
        &self.0.owner_prefix
    }

    pub fn target(&self, name: &[u8]) -> Target {
        Target { handle: self.clone(), name: name.into() }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.driver.tell(Rules::close);
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Client").finish_non_exhaustive()
    }
}

/// One semaphore's name, with the way to the server that has it.
#[derive(Clone, Debug)]
pub struct Target {
    handle: Handle,
    pub name: BString,
}

impl Target {
    /// Runs a command that is safe to repeat, through transient errors.
    pub fn ask<T: DeserializeOwned + Send + 'static>(self, command: Command) -> Call<Result<T>> {
        self.ask_and_read(command, |reply| reply.read())
    }

    pub fn ask_and_read<T: Send + 'static>(
        self,
        command: Command,
        read: fn(Reply) -> Result<T>,
    ) -> Call<Result<T>> {
        Call::new(async move { read(Reply(&self.send(self.question(command)).await?)) })
    }

    /// The same for a refresh or a release by owner id.
    pub fn update<T: DeserializeOwned + Send + 'static>(self, command: Command) -> Call<Result<T>> {
        let question = Question { may_be_confirmed: true, ..self.question(command) };
        Call::new(async move { Reply(&self.send(question).await?).read() })
    }

    /// Retries only what the server is known to have refused.
    pub fn ask_at_most_once(self, command: Command) -> Call<Result<u64>> {
        Call::new(async move {
            // This finds a connection that died while idle, when it is still safe to try again.
            self.send(self.question(command!["HELLO"])).await?;
            Reply(&self.send(Question { is_repeatable: false, ..self.question(command) }).await?)
                .read()
        })
    }

    fn question(&self, command: Command) -> Question {
        let to = Recipient::PrimaryOf(self.name.clone());
        Question { command, to, is_repeatable: true, may_be_confirmed: false }
    }

    async fn send(&self, question: Question) -> Result<Vec<u8>> {
        self.handle.driver().ask(question).await
    }
}
