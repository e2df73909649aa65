//! A server's inbox, through which every acquire gets its answer, and every holder its notices and the
//! replies that the server had to confirm. So no call ever blocks a connection.
//!
//! One task sends the acquires and listens for the events. Whenever it can't be sure what the
//! server has received or sent, it closes the inbox. The server then cancels the waits, takes back
//! the grants that it has not delivered, and refuses any acquire that is still on its way. The
//! waits start again in a new inbox, with their seniority.

use std::cmp::Reverse;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use redis::{Cmd, Value, cmd, from_redis_value};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::confirmations::Confirmations;
use super::connection::{Connection, REPLY_TIMEOUT, Reconnecting};
use super::endpoint::Endpoint;
use super::mailboxes::{LeaseKey, Mailboxes, Notice, Outcome, Subscriber, Update, is_waiting};
use crate::error::{Error, Loss, Result};
use crate::reply::module_number;

/// How long one `SEM.LISTEN` blocks. Its empty reply shows that the connection lives.
const LISTEN_FOR: Duration = Duration::from_secs(2);
/// The longest safe time between two listens. The server closes an inbox that nobody has listened
/// to for 10 s, and the next `SEM.LISTEN` would silently open an empty one.
const LONGEST_GAP: Duration = Duration::from_millis(9500);
/// How long an inbox without waits and leases stays open.
const LINGER: Duration = Duration::from_secs(30);
/// The first module whose refreshes, resizes and releases take `INBOX`: 0.3.0.
const OLDEST_MODULE: u64 = 300;
/// The server gives up on a confirmation after 3 s.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(4);
/// The most that `SENIORITY` takes.
const MOST_SENIORITY: Duration = Duration::from_secs(3650 * 24 * 3600);

#[derive(Clone)]
pub struct Inbox {
    name: Arc<str>,
    confirmations: Confirmations,
    messages: UnboundedSender<Message>,
    state: watch::Receiver<State>,
}

enum State {
    Opening,
    Open,
    Closed { error: Error, by_demotion: bool },
}

pub struct Acquire {
    /// One for each name.
    pub keys: Arc<[LeaseKey]>,
    /// The start of the command. `INBOX` and `SENIORITY` are added after it, and then
    /// `last_options`.
    pub command: Cmd,
    pub last_options: Vec<Vec<u8>>,
    pub started: Instant,
    /// The seniority that it had when it started.
    pub initial_seniority: Duration,
    /// Only a retry adds the time since `started` to its seniority. If first tries did, rounding to
    /// milliseconds could reorder a burst of them.
    pub is_retry: bool,
}

enum Message {
    Send(Acquire, Subscriber),
    Unsubscribe(Arc<[LeaseKey]>),
}

impl Inbox {
    pub fn open(endpoint: Endpoint, general: Reconnecting, keep_alive: Reconnecting) -> Self {
        let ((messages, mut incoming), state) =
            (unbounded_channel(), watch::Sender::new(State::Opening));
        let name: Arc<str> = format!("{:032x}", rand::random::<u128>()).into();
        let (confirmations, address) = (Confirmations::default(), endpoint.address.clone());
        let inbox = Self {
            name: name.clone(),
            confirmations: confirmations.clone(),
            messages,
            state: state.subscribe(),
        };
        let listener = Connection::open(endpoint);
        let task = Task { name, confirmations, listener, general, keep_alive };
        tokio::spawn(async move {
            let began = Instant::now();
            if let Err(error) = task.connect().await {
                return drop(state.send_replace(State::Closed { error, by_demotion: false }));
            }
            state.send_replace(State::Open);
            let outcome = task.serve(&mut incoming, began).await;
            if outcome.is_err() {
                // What broke one connection has most likely broken the others, perhaps silently.
                task.general.retire();
                task.keep_alive.retire();
            }
            let by_demotion = outcome.as_ref().is_err_and(Error::is_demotion);
            // Whatever the cause, nobody knows what became of the acquires in flight.
            let error = match outcome {
                Err(error @ Error::Unreachable { .. }) => error,
                Err(error) => Error::unreachable(address, format!("its inbox closed: {error}")),
                Ok(()) => Error::unreachable(address, "its inbox closed"),
            };
            debug!(%error, "inbox closed");
            state.send_replace(State::Closed { error, by_demotion });
        });
        inbox
    }

    pub fn is_closed(&self) -> bool {
        self.messages.is_closed()
    }

    pub async fn when_open(mut self) -> Result<Self> {
        let has_opened = |state: &State| !matches!(state, State::Opening);
        drop(self.state.wait_for(has_opened).await.expect("the inbox panicked"));
        self.why_closed().map_or(Ok(self), Err)
    }

    fn why_closed(&self) -> Option<Error> {
        match &*self.state.borrow() {
            State::Closed { error, .. } => Some(error.clone()),
            _ => None,
        }
    }

    /// Runs a refresh, a resize or a release once. Only one that must be confirmed needs the inbox to be
    /// open. It gives `None` if the confirmation never came.
    pub async fn update(
        &self,
        connection: &Reconnecting,
        command: &Cmd,
        timeout: Duration,
    ) -> Result<Option<Value>> {
        let mut ticket = self.confirmations.expect();
        let mut command = command.clone();
        command.arg(("INBOX", &*self.name, "TAG", ticket.tag));
        let reply = connection.call(&command, timeout).await?;
        if !is_waiting(&reply) {
            return Ok(Some(reply));
        }
        tokio::select! {
            biased;
            Ok(outcome) = &mut ticket.outcome => outcome.map(Some),
            () = self.messages.closed() => Ok(None),
            () = sleep(CONFIRMATION_TIMEOUT) => Ok(None),
        }
    }

    pub fn send(self, acquire: Acquire) -> Subscription {
        let ((sender, updates), keys) = (unbounded_channel(), acquire.keys.clone());
        let subscriber = Subscriber { keys: keys.clone(), updates: sender };
        drop(self.messages.send(Message::Send(acquire, subscriber)));
        Subscription { inbox: self, keys, updates, was_queued: false, notices: Vec::new() }
    }
}

/// One acquire's subscription to the inbox. It receives the acquire's outcome, and then the notices
/// for its leases.
pub struct Subscription {
    inbox: Inbox,
    keys: Arc<[LeaseKey]>,
    updates: UnboundedReceiver<Update>,
    pub was_queued: bool,
    notices: Vec<Notice>,
}

impl Subscription {
    pub async fn outcome(&mut self) -> Outcome {
        loop {
            if let Some(outcome) = self.read().await {
                return outcome;
            }
        }
    }

    /// Waits only until the acquire has reached the server. None means that it is in the queue.
    pub async fn outcome_unless_queued(&mut self) -> Option<Outcome> {
        while !self.was_queued {
            if let Some(outcome) = self.read().await {
                return Some(outcome);
            }
        }
        None
    }

    /// After the grant, waits for a notice that one of our leases, by name and token, is lost. None
    /// means that the inbox has closed.
    pub async fn notice(&mut self, is_ours: impl Fn(&[u8], Option<u64>) -> bool) -> Option<Loss> {
        loop {
            let ours = self.notices.drain(..).find(|notice| is_ours(&notice.name, notice.token));
            if let Some(notice) = ours {
                return Some(notice.loss);
            }
            if self.read().await.is_some() {
                return None;
            }
        }
    }

    /// A server that has become a replica can't end the leases that were bound to the inbox.
    pub fn closed_by_demotion(&self) -> bool {
        matches!(*self.inbox.state.borrow(), State::Closed { by_demotion: true, .. })
    }

    /// Reads one update, and returns it if it is the outcome. A closed inbox counts as a failed
    /// outcome.
    async fn read(&mut self) -> Option<Outcome> {
        match self.updates.recv().await {
            Some(Update::Queued) => self.was_queued = true,
            Some(Update::Notice(notice)) => self.notices.push(notice),
            Some(Update::Outcome(outcome)) => return Some(*outcome),
            None => return Some(Err(self.inbox.why_closed().expect("the inbox panicked"))),
        }
        None
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.updates.close();
        drop(self.inbox.messages.send(Message::Unsubscribe(self.keys.clone())));
    }
}

struct Task {
    name: Arc<str>,
    confirmations: Confirmations,
    listener: Connection,
    general: Reconnecting,
    keep_alive: Reconnecting,
}

impl Task {
    /// Tries all three connections, so that no lease is taken that couldn't be refreshed.
    async fn connect(&self) -> Result<()> {
        let (hello, keep_alive, opened) = tokio::join!(
            self.general.call(&cmd("HELLO"), REPLY_TIMEOUT),
            self.keep_alive.call(&cmd("HELLO"), REPLY_TIMEOUT),
            self.listener.call(cmd("SEM.LISTEN").arg(&*self.name), REPLY_TIMEOUT),
        );
        if module_number(hello?)?.ok_or(Error::NoModule)? < OLDEST_MODULE {
            return Err(Error::OldModule);
        }
        opened.and(keep_alive).map(drop)
    }

    fn listen(&self) -> impl Future<Output = Result<Value>> + use<> {
        let command = cmd("SEM.LISTEN").arg((&*self.name, "BLOCK", LISTEN_FOR.as_millis())).take();
        self.listener.call(&command, LISTEN_FOR + REPLY_TIMEOUT)
    }

    async fn serve(&self, incoming: &mut UnboundedReceiver<Message>, began: Instant) -> Result<()> {
        let (mut mailboxes, mut messages) = (Mailboxes::default(), Vec::new());
        let (mut replies, mut events) = (FuturesOrdered::new(), pin!(self.listen()));
        let now = Instant::now();
        // When the last two SEM.LISTENs were sent.
        let (mut earlier_listen, mut listen) = (began, now);
        let (mut last_used, mut last_ping) = (now, now);
        loop {
            tokio::select! {
                biased;
                Some((subscriber, reply)) = replies.next() => {
                    let failure = Outcome::as_ref(&reply).err().filter(|e| ends_inbox(e)).cloned();
                    mailboxes.on_reply(subscriber, reply);
                    failure.map_or(Ok(()), Err)?;
                }
                reply = &mut events => {
                    let reply = reply?;
                    if earlier_listen.elapsed() > LONGEST_GAP {
                        return Ok(());
                    }
                    (earlier_listen, listen) = (listen, Instant::now());
                    events.set(self.listen());
                    for event in from_redis_value::<Vec<Value>>(reply)? {
                        mailboxes.on_event(event)?;
                    }
                    for (tag, outcome) in mailboxes.confirmed.drain(..) {
                        self.confirmations.deliver(tag, outcome);
                    }
                    if self.confirmations.take_use() {
                        last_used = listen;
                    }
                    if mailboxes.is_empty() && last_used.elapsed() > LINGER {
                        return Ok(());
                    }
                    // This keeps the general connection from being closed as idle. An acquire that
                    // found it closed would end the inbox.
                    if last_ping.elapsed() >= LISTEN_FOR / 2 {
                        last_ping = listen;
                        drop(self.general.call(&cmd("HELLO"), REPLY_TIMEOUT));
                    }
                }
                count = incoming.recv_many(&mut messages, usize::MAX) => {
                    if count == 0 {
                        return Ok(());
                    }
                    last_used = Instant::now();
                    replies.extend(self.send_in_order(&mut messages, &mut mailboxes));
                }
            }
            for (LeaseKey { name, owner }, token) in mailboxes.unwanted.drain(..) {
                let mut release = cmd("SEM.RELEASE");
                release.arg((&name[..], &owner[..], "TOKEN", token, "INBOX", &*self.name));
                drop(self.keep_alive.call(&release, REPLY_TIMEOUT));
            }
        }
    }

    /// Waits that come back together go out by seniority, all measured at one instant. So they keep
    /// their order exactly, and a permit that came free meanwhile goes to the first of them.
    fn send_in_order(
        &self,
        messages: &mut Vec<Message>,
        mailboxes: &mut Mailboxes,
    ) -> Vec<impl Future<Output = (Subscriber, Outcome)> + use<>> {
        let mut acquires = Vec::new();
        for message in messages.drain(..) {
            match message {
                Message::Send(acquire, subscriber) => acquires.push((acquire, subscriber)),
                Message::Unsubscribe(keys) => keys.iter().for_each(|key| mailboxes.tidy(key)),
            }
        }
        let now = Instant::now();
        let total_seniority =
            |acquire: &Acquire| acquire.initial_seniority.saturating_add(now - acquire.started);
        acquires.sort_by_key(|(acquire, _)| Reverse(total_seniority(acquire)));
        let send = |(acquire, subscriber): (Acquire, Subscriber)| {
            let seniority = if acquire.is_retry {
                total_seniority(&acquire)
            } else {
                acquire.initial_seniority
            };
            let ms = seniority.min(MOST_SENIORITY).as_millis();
            let Acquire { mut command, last_options, .. } = acquire;
            command.arg(("INBOX", &*self.name)).arg((ms > 0).then_some(("SENIORITY", ms)));
            command.arg(last_options);
            mailboxes.subscribe(&subscriber);
            self.general.call(&command, REPLY_TIMEOUT).map(|reply| (subscriber, reply))
        };
        acquires
            .into_iter()
            .filter(|(_, subscriber)| !subscriber.updates.is_closed())
            .map(send)
            .collect()
    }
}

/// Whether an acquire's error requires a new inbox. It does if the acquire may have been queued
/// without our knowing, or if the host name may now lead to another server.
fn ends_inbox(error: &Error) -> bool {
    error.breaks_the_connection() || matches!(error.code(), Some("READONLY" | "SEMNOINBOX"))
}
