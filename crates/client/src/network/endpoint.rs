//! Opens a connection to one server, and logs in.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use redis::{Cmd, ConnectionAddr, ProtocolVersion, RedisResult, cmd};
use tokio::time::timeout;

use super::link::Link;
use super::options::{Credentials, Provider};
use super::socket;
use super::tls::Tls;
use crate::error::{Error, Result};

/// How long a connection waits for a credential provider that has answered before. One written in
/// an interpreted language may be held up for longer than a lease lasts.
const PROVIDER_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Endpoint {
    /// A plain TCP or Unix address, even with TLS, which `access` configures.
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

impl Endpoint {
    pub async fn connect(&self) -> Result<Link> {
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

    async fn connect_as(&self, credentials: &Credentials) -> Result<Link> {
        let connect = async {
            let (mut link, greeting) = (self.dial().await?, self.access.greeting(credentials));
            let mut unsent = greeting.iter().flat_map(Cmd::get_packed_command).collect();
            // The first error is returned, since it is the cause of any later ones.
            for _ in greeting {
                link.exchange(&mut unsent).await?;
            }
            Ok(link)
        };
        connect.await.map_err(|error| Error::from_redis(error, &self.address))
    }

    async fn dial(&self) -> RedisResult<Link> {
        match (&self.address, &self.access.tls) {
            (ConnectionAddr::Tcp(host, port), None) => {
                Ok(Link::new(socket::tcp(host, *port).await?))
            }
            (ConnectionAddr::Tcp(host, port), Some(tls)) => {
                Ok(Link::new(tls.secure(host, socket::tcp(host, *port).await?).await?))
            }
            (ConnectionAddr::Unix(path), _) => Ok(Link::new(socket::unix(path)?)),
            _ => Err(io::Error::from(io::ErrorKind::Unsupported).into()),
        }
    }
}

impl Access {
    fn greeting(&self, Credentials { username, password }: &Credentials) -> Vec<Cmd> {
        // An ACL user without a password accepts any, so an empty one is sent.
        let password = password.as_deref().or(username.as_ref().map(|_| &b""[..]));
        [
            password.map(|password| cmd("AUTH").arg(username).arg(password).take()),
            self.protocol.supports_resp3().then(|| cmd("HELLO").arg(3).take()),
            // The name is set through HELLO because an ACL can deny CLIENT SETNAME, but not HELLO.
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
