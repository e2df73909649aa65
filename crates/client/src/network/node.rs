//! The connections to one server.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, ConnectionInfo, ProtocolVersion, PushInfo,
    PushKind, Value,
};
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;

use crate::error::{Error, Result};

/// How long a connection or a reply may take, unless the call is parked.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
const MOST_IDLE_CONNECTIONS: usize = 16;

/// One server. Short calls share a connection, and each acquire has a [`Connection`] to itself, so a
/// parked call never stands in front of a refresh or a release.
pub struct Node {
    info: ConnectionInfo,
    shared: Mutex<Arc<OnceCell<Connection>>>,
    idle: Mutex<Vec<Connection>>,
}

/// One connection. It closes when the last clone is dropped.
#[derive(Clone)]
pub struct Connection {
    connection: MultiplexedConnection,
    address: Arc<str>,
}

impl Node {
    pub fn new(info: ConnectionInfo) -> Self {
        Self { info, shared: Mutex::default(), idle: Mutex::default() }
    }

    pub fn address(&self) -> &ConnectionAddr {
        self.info.addr()
    }

    /// Runs a command once, on the shared connection.
    pub async fn call(&self, command: &Cmd, patience: Duration) -> Result<Value> {
        let cell = Arc::clone(&self.shared.lock().unwrap());
        let call = async { cell.get_or_try_init(|| self.open()).await?.call(command).await };
        let outcome = self.within(patience, call).await;
        // After READONLY, a new connection may reach the primary through the same host name.
        let is_spent = |error: &Error| {
            error.code() == Some("READONLY")
                || matches!(error, Error::Unreachable { .. } | Error::Protocol(_))
        };
        if outcome.as_ref().is_err_and(is_spent) {
            let mut shared = self.shared.lock().unwrap();
            if Arc::ptr_eq(&shared, &cell) {
                *shared = Arc::default();
            }
        }
        outcome
    }

    pub async fn within<T>(
        &self,
        patience: Duration,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        timeout(patience, call).await.unwrap_or_else(|_| Err(self.unreachable("no reply in time")))
    }

    pub fn unreachable(&self, reason: &str) -> Error {
        Error::Unreachable { address: self.address().to_string(), reason: reason.into() }
    }

    /// A connection for one caller alone.
    pub async fn borrow_connection(&self) -> Result<Connection> {
        let idle = self.idle.lock().unwrap().pop();
        match idle {
            Some(connection) => Ok(connection),
            None => self.within(REPLY_TIMEOUT, self.open()).await,
        }
    }

    pub fn return_connection(&self, connection: Connection) {
        let mut idle = self.idle.lock().unwrap();
        if idle.len() < MOST_IDLE_CONNECTIONS {
            idle.push(connection);
        }
    }

    /// When one connection has broken, the idle ones most likely have too.
    pub fn close_idle_connections(&self) {
        self.idle.lock().unwrap().clear();
    }

    /// A new connection, and a flag that is raised when it closes.
    pub async fn watched_connection(&self) -> Result<(Connection, watch::Receiver<bool>)> {
        let (raise, closed) = watch::channel(false);
        let on_push = move |push: PushInfo| raise.send(push.kind == PushKind::Disconnection);
        // The redis crate reports a disconnection only as a RESP3 push.
        let login = self.info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
        let config = AsyncConnectionConfig::new().set_push_sender(on_push);
        let connection = Connection::open(self.info.clone().set_redis_settings(login), config);
        Ok((self.within(REPLY_TIMEOUT, connection).await?, closed))
    }

    async fn open(&self) -> Result<Connection> {
        Connection::open(self.info.clone(), AsyncConnectionConfig::new()).await
    }
}

impl Connection {
    async fn open(info: ConnectionInfo, config: AsyncConnectionConfig) -> Result<Self> {
        let address: Arc<str> = info.addr().to_string().into();
        // Callers set their own timeouts; the crate's would cut a parked call short.
        let config = config.set_connection_timeout(None).set_response_timeout(None);
        let connect = async {
            redis::Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await
        };
        let connection = connect.await.map_err(|error| Error::from_redis(error, &address))?;
        Ok(Self { connection, address })
    }

    pub async fn call(&self, command: &Cmd) -> Result<Value> {
        let reply = command.query_async(&mut self.connection.clone()).await;
        reply.map_err(|error| Error::from_redis(error, &self.address))
    }
}
