//! Opens a connection to one server, and logs in.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::hooks::{Credentials, Provider};
use super::tls::Tls;
use super::{fork, socket};
use crate::error::{Error, Result};
use crate::layout::{Address, Peer};
use crate::resp::{Command, Frames, Reply, command};

/// How long a connection waits for a credential provider that has answered before. One written in
/// an interpreted language may be held up for longer than a lease lasts.
const PROVIDER_WAIT: Duration = Duration::from_millis(100);

pub type Stream = Pin<Box<dyn Duplex>>;

pub trait Duplex: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Duplex for T {}

/// How to get into the servers of one kind: those that hold data, or the Sentinels.
#[derive(Default)]
pub struct Access {
    pub tls: Option<Arc<Tls>>,
    pub credentials: Credentials,
    /// The URL has one word before its `@`. redis-cli takes that for a password, and redis-py for a user.
    pub user_may_be_password: bool,
    pub provider: Option<Arc<Provider>>,
    pub database: u32,
    pub wants_resp3: bool,
    pub client_name: Option<String>,
}

/// `on_step` is called whenever the server has answered one of the steps.
pub async fn connect(peer: &Peer, access: &Access, on_step: &(impl Fn() + Sync)) -> Result<Stream> {
    let connect_as = async |credentials: &Credentials| {
        let mut stream =
            dial(&peer.address, access, on_step).await.map_err(|it| failure(it, &peer.address))?;
        on_step();
        greet(&mut stream, peer, access.greeting(credentials)).await.map(|()| stream)
    };
    let Some(provider) = &access.provider else {
        if access.user_may_be_password {
            let password = access.credentials.username.clone().map(String::into_bytes);
            match connect_as(&Credentials { username: None, password }).await {
                Err(Error::Server { .. }) => {}
                outcome => return outcome,
            }
        }
        return connect_as(&access.credentials).await;
    };
    let (last, mut asking) = (provider.last(), pin!(provider.ask()));
    let mut answer = None;
    if let Some(last) = last {
        answer = timeout(PROVIDER_WAIT, &mut asking).await.ok();
        if !matches!(answer, Some(Ok(_))) {
            match connect_as(&last).await {
                Err(error) if !error.is_transient() => {}
                outcome => return outcome,
            }
        }
    }
    let answer = match answer {
        Some(answer) => answer,
        None => asking.await,
    };
    connect_as(&answer.map_err(|cause| Error::unreachable(&peer.address, cause))?).await
}

async fn dial(
    address: &Address,
    access: &Access,
    on_step: &(impl Fn() + Sync),
) -> io::Result<Stream> {
    Ok(match (address, &access.tls) {
        (Address::Tcp(host, port), None) => Box::pin(socket::tcp(host, *port).await?),
        (Address::Tcp(host, port), Some(tls)) => {
            let socket = socket::tcp(host, *port).await?;
            on_step();
            Box::pin(tls.secure(host, socket).await?)
        }
        (Address::Unix(path), _) => Box::pin(socket::unix(path)?),
        (Address::Memory(name), _) => {
            let server =
                fork::process_state().memory_servers.entry(name.clone()).or_default().clone();
            Box::pin(server.connect())
        }
    })
}

/// The first error is returned, since it is the cause of any later ones.
async fn greet(stream: &mut Stream, peer: &Peer, greeting: Vec<Command>) -> Result<()> {
    let broken = |error| failure(error, &peer.address);
    let (mut unsent, mut frames, mut buffer) = (Vec::new(), Frames::default(), [0; 1024]);
    greeting.iter().for_each(|command| command.write_to(&mut unsent));
    stream.write_all(&unsent).await.map_err(broken)?;
    stream.flush().await.map_err(broken)?;
    for _ in greeting {
        let reply = loop {
            if let Some(reply) = frames.next()? {
                break Reply(reply).error().map(|text| Error::from_reply(text, peer));
            }
            match stream.read(&mut buffer).await.map_err(broken)? {
                0 => return Err(broken(io::ErrorKind::UnexpectedEof.into())),
                length => frames.receive(&buffer[..length]),
            }
        };
        reply.map_or(Ok(()), Err)?;
    }
    Ok(())
}

/// What a socket's error means to a caller.
pub fn failure(error: io::Error, address: &Address) -> Error {
    match error.kind() {
        // This is how rustls reports.
        io::ErrorKind::InvalidData => Error::Tls(error.to_string()),
        io::ErrorKind::UnexpectedEof => Error::unreachable(address, "it closed the connection"),
        _ if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
            Error::System(format!("cannot connect to {address}: {error}; raise `ulimit -n`"))
        }
        _ => Error::unreachable(address, error),
    }
}

impl Access {
    fn greeting(&self, Credentials { username, password }: &Credentials) -> Vec<Command> {
        // An ACL user without a password accepts any, so an empty one is sent.
        let password = password.as_deref().or(username.as_ref().map(|_| &b""[..]));
        // The name is set through HELLO because an ACL can deny CLIENT SETNAME, but not HELLO.
        let name = self.client_name.as_deref().map(|name| ("SETNAME", name));
        [
            password.map(|password| command!["AUTH", username.as_deref(), password]),
            (self.wants_resp3 || name.is_some())
                .then(|| command!["HELLO", 2 + u32::from(self.wants_resp3), name]),
            (self.database != 0).then(|| command!["SELECT", self.database]),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}
