//! One pipelined connection. It sends commands in the order in which it is given them, and closes
//! itself when replies are owed and none comes.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use redis::{Cmd, Value};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::endpoint::Endpoint;
use super::link::Link;
use crate::error::{Error, Result};

/// How long a connection may be silent while it owes a reply, unless the caller says otherwise.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// A handle to a connection, which closes when the last clone is dropped and no caller awaits a
/// reply.
#[derive(Clone)]
pub struct Connection {
    requests: UnboundedSender<QueuedCommand>,
    failure: Arc<OnceLock<Error>>,
}

struct QueuedCommand {
    packed: Vec<u8>,
    timeout: Duration,
    caller: ReplySender,
}

type ReplySender = oneshot::Sender<Result<Value>>;

impl Connection {
    /// Connects in the background. Calls queue up meanwhile.
    pub fn open(endpoint: Endpoint) -> Self {
        let ((requests, mut incoming), failure) = (unbounded_channel(), Arc::default());
        let connection = Self { requests, failure: Arc::clone(&failure) };
        tokio::spawn(async move {
            if let Err(error) = relay(&endpoint, &mut incoming).await {
                failure.get_or_init(|| error);
            }
        });
        connection
    }

    /// Sends the command now, even if the future is never polled.
    ///
    /// `timeout` bounds the connection's silence and not this call, so a long pipeline that keeps
    /// moving never times out.
    pub fn call(
        &self,
        command: &Cmd,
        timeout: Duration,
    ) -> impl Future<Output = Result<Value>> + use<> {
        let (caller, reply) = oneshot::channel();
        drop(self.requests.send(QueuedCommand {
            packed: command.get_packed_command(),
            timeout,
            caller,
        }));
        let kept_open = self.clone();
        async move { reply.await.unwrap_or_else(|_| Err(kept_open.why_closed())) }
    }

    fn why_closed(&self) -> Error {
        self.failure.get().expect("the connection panicked").clone()
    }
}

/// Passes commands and replies until the connection fails, or nobody needs it any more.
async fn relay(endpoint: &Endpoint, requests: &mut UnboundedReceiver<QueuedCommand>) -> Result<()> {
    let (mut connecting, mut link) = (pin!(endpoint.connect()), None::<Link>);
    let (mut batch, mut unsent, mut callers) =
        (Vec::new(), Vec::new(), VecDeque::<ReplySender>::new());
    let (mut silence, mut shortest_timeout) = (pin!(sleep(REPLY_TIMEOUT)), REPLY_TIMEOUT);
    loop {
        // Requests come first, so that all that are ready go out in one write.
        tokio::select! {
            biased;
            count = requests.recv_many(&mut batch, usize::MAX) => {
                if count == 0 {
                    return Ok(());
                }
                let now = Instant::now();
                for QueuedCommand { packed, timeout, caller } in batch.drain(..) {
                    if callers.is_empty() || now + timeout < silence.deadline() {
                        silence.as_mut().reset(now + timeout);
                    }
                    if callers.is_empty() || timeout < shortest_timeout {
                        shortest_timeout = timeout;
                    }
                    callers.push_back(caller);
                    unsent.extend(packed);
                }
            }
            connected = &mut connecting, if link.is_none() => {
                link = Some(connected?);
                silence.as_mut().reset(Instant::now() + shortest_timeout);
            }
            // A server at `maxclients` sends its error unasked, so that becomes the first caller's
            // reply.
            Some(reply) = async { Some(link.as_mut()?.exchange(&mut unsent).await) },
                if !callers.is_empty() =>
            {
                let reply = match reply.map_err(|error| Error::from_redis(error, &endpoint.address)) {
                    Err(error) if error.breaks_the_connection() => return Err(error),
                    reply => reply,
                };
                drop(callers.pop_front().expect("each reply has its caller").send(reply));
                silence.as_mut().reset(Instant::now() + shortest_timeout);
            }
            () = &mut silence, if !callers.is_empty() => {
                return Err(Error::unreachable(&endpoint.address, "no reply in time"));
            }
        }
    }
}

/// A connection that is opened when it is needed, and again after it has failed.
#[derive(Clone)]
pub struct Reconnecting {
    endpoint: Arc<Endpoint>,
    current: Arc<Mutex<Option<Connection>>>,
}

impl Reconnecting {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint: Arc::new(endpoint), current: Arc::default() }
    }

    /// Has the next call open a new connection. Calls under way finish on the old one.
    pub fn retire(&self) {
        self.current.lock().unwrap().take();
    }

    /// See [`Connection::call`].
    pub fn call(
        &self,
        command: &Cmd,
        timeout: Duration,
    ) -> impl Future<Output = Result<Value>> + use<> {
        let mut current = self.current.lock().unwrap();
        current.take_if(|connection| connection.requests.is_closed());
        let used =
            current.get_or_insert_with(|| Connection::open((*self.endpoint).clone())).clone();
        let (reply, current) = (used.call(command, timeout), Arc::clone(&self.current));
        async move {
            let reply = reply.await;
            // A new connection may reach the primary through the same host name.
            if reply.as_ref().is_err_and(|error| error.code() == Some("READONLY")) {
                current
                    .lock()
                    .unwrap()
                    .take_if(|connection| connection.requests.same_channel(&used.requests));
            }
            reply
        }
    }
}
