//! Opens a connection to one server, and logs in.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, Pipeline, ProtocolVersion, RedisConnectionInfo,
    RedisResult, Value, cmd,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::options::{Credentials, Provider};
use super::socket;
use super::tls::Tls;
use crate::error::{Error, Result};

/// How long a connection waits for a credential provider that has answered before. One written in
/// an interpreted language may be held up for longer than a lease lasts.
const PROVIDER_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Endpoint {
    /// Never the TLS variant: that is for `access` to say.
    pub address: ConnectionAddr,
    pub access: Arc<Access>,
}

/// How to get into the servers of one kind: those that hold data, or the Sentinels.
#[derive(Default)]
pub struct Access {
    pub tls: Option<Arc<Tls>>,
    pub credentials: Credentials,
    pub provider: Option<Arc<Provider>>,
    pub database: i64,
    pub protocol: ProtocolVersion,
    pub client_name: Option<String>,
}

/// Dropping it closes the socket.
pub struct Connected {
    pub link: MultiplexedConnection,
    driver: AbortHandle,
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Endpoint {
    pub async fn connect(&self) -> Result<Connected> {
        let Some(provider) = &self.access.provider else {
            return self.connect_as(&self.access.credentials).await;
        };
        let (last, mut asking) = (provider.last(), pin!(provider.ask()));
        let mut answer = None;
        if let Some(last) = last {
            answer = timeout(PROVIDER_WAIT, &mut asking).await.ok();
            if !matches!(answer, Some(Ok(_))) {
                match self.connect_as(&last).await {
                    Err(error) if !error.is_transient() => {}
                    outcome => return outcome,
                }
            }
        }
        let answer = match answer {
            Some(answer) => answer,
            None => asking.await,
        };
        self.connect_as(&answer.map_err(|cause| Error::unreachable(&self.address, cause))?).await
    }

    async fn connect_as(&self, credentials: &Credentials) -> Result<Connected> {
        let connect = async {
            let mut connected = self.dial().await?;
            let greeting = self.access.greeting(credentials);
            if !greeting.is_empty() {
                self.greet(&mut connected.link, greeting).await?;
            }
            Ok(connected)
        };
        connect.await.map_err(|error| Error::from_redis(error, &self.address))
    }

    /// The first refusal is the cause of any others.
    async fn greet(&self, link: &mut MultiplexedConnection, steps: Vec<Cmd>) -> RedisResult<()> {
        let (count, mut pipeline) = (steps.len(), Pipeline::new());
        for step in steps {
            pipeline.add_command(step);
        }
        let replies = link.send_packed_commands(&pipeline, 0, count).await?;
        replies.into_iter().try_for_each(|reply| Value::extract_error(reply).map(drop))
    }

    async fn dial(&self) -> RedisResult<Connected> {
        match (&self.address, &self.access.tls) {
            (ConnectionAddr::Tcp(host, port), None) => speak(socket::tcp(host, *port).await?).await,
            (ConnectionAddr::Tcp(host, port), Some(tls)) => {
                speak(tls.secure(host, socket::tcp(host, *port).await?).await?).await
            }
            (ConnectionAddr::Unix(path), _) => speak(socket::unix(path)?).await,
            _ => Err(io::Error::from(io::ErrorKind::Unsupported).into()),
        }
    }
}

async fn speak(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> RedisResult<Connected> {
    // With these settings the redis crate sends nothing of its own.
    let silent = RedisConnectionInfo::default().set_skip_set_lib_name();
    let config = AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_pipeline_buffer_size(Semaphore::MAX_PERMITS);
    let (link, driver) = MultiplexedConnection::new_with_config(&silent, stream, config).await?;
    Ok(Connected { link, driver: tokio::spawn(driver).abort_handle() })
}

impl Access {
    fn greeting(&self, Credentials { username, password }: &Credentials) -> Vec<Cmd> {
        // A user without a password takes any.
        let password = password.as_deref().or(username.as_ref().map(|_| &b""[..]));
        [
            password.map(|password| cmd("AUTH").arg(username).arg(password).take()),
            self.protocol.supports_resp3().then(|| cmd("HELLO").arg(3).take()),
            // Unlike CLIENT SETNAME, no ACL can deny it.
            self.client_name.as_ref().map(|name| {
                let version = if self.protocol.supports_resp3() { 3 } else { 2 };
                cmd("HELLO").arg((version, "SETNAME", name)).take()
            }),
            (self.database != 0).then(|| cmd("SELECT").arg(self.database).take()),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}
