//! A server's inbox, through which every acquire gets its answer and every holder its notices.
//!
//! One task sends the acquires and listens for the events. Whenever it can't be sure what the
//! server has seen or sent, it closes the inbox: the server then cancels the waits, takes back the
//! grants that nobody has heard of, and refuses any acquire that is still on its way. The waits
//! start again in a new inbox, with their seniority.

use std::cmp::Reverse;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use redis::{Cmd, Value, cmd, from_redis_value};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::debug;

use super::connection::{Connection, REPLY_TIMEOUT, Reconnecting};
use super::endpoint::Endpoint;
use super::mailboxes::{Addressee, Answer, Mailboxes, News, Notice, Reader};
use crate::error::{Error, Loss, Result};
use crate::reply::module_version;

/// How long one `SEM.LISTEN` blocks. Its empty reply shows that the connection lives.
const LISTEN_FOR: Duration = Duration::from_secs(2);
/// The server closes an inbox that nobody has listened to for 10 s, and the next `SEM.LISTEN`
/// would open an empty one without a word.
const LONGEST_GAP: Duration = Duration::from_millis(9500);
/// How long an inbox without waits and leases stays open.
const LINGER: Duration = Duration::from_secs(30);
/// The most that `SENIORITY` takes.
const MOST_SENIORITY: Duration = Duration::from_secs(3650 * 24 * 3600);

#[derive(Clone)]
pub struct Inbox {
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
    pub addressees: Arc<[Addressee]>,
    /// Up to where `INBOX` and `SENIORITY` go.
    pub command: Cmd,
    pub last_options: Vec<Vec<u8>>,
    pub started: Instant,
    /// The seniority that it had when it started.
    pub head_start: Duration,
    /// A first try claims no time of its own, so that rounding can't shuffle a burst of them.
    pub is_retry: bool,
}

enum Message {
    Send(Acquire, Reader),
    ReaderLeft(Arc<[Addressee]>),
}

impl Inbox {
    pub fn open(endpoint: Endpoint, general: Reconnecting, upkeep: Reconnecting) -> Self {
        let ((messages, mut incoming), state) =
            (unbounded_channel(), watch::Sender::new(State::Opening));
        let inbox = Self { messages, state: state.subscribe() };
        let (name, address) =
            (format!("{:032x}", rand::random::<u128>()), endpoint.address.clone());
        let task = Task { name, listener: Connection::open(endpoint), general, upkeep };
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
                task.upkeep.retire();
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

    pub fn send(self, acquire: Acquire) -> Ticket {
        let ((sender, news), addressees) = (unbounded_channel(), acquire.addressees.clone());
        let reader = Reader { addressees: addressees.clone(), news: sender };
        drop(self.messages.send(Message::Send(acquire, reader)));
        Ticket { inbox: self, addressees, news, was_queued: false, notices: Vec::new() }
    }
}

/// What one acquire, and then its lease, hears from the inbox.
pub struct Ticket {
    inbox: Inbox,
    addressees: Arc<[Addressee]>,
    news: UnboundedReceiver<News>,
    pub was_queued: bool,
    notices: Vec<Notice>,
}

impl Ticket {
    pub async fn answer(&mut self) -> Answer {
        loop {
            if let Some(answer) = self.read().await {
                return answer;
            }
        }
    }

    /// Waits only until the acquire has reached the server. None means that it is in the queue.
    pub async fn answer_unless_queued(&mut self) -> Option<Answer> {
        while !self.was_queued {
            if let Some(answer) = self.read().await {
                return Some(answer);
            }
        }
        None
    }

    /// After the grant, waits for word that a lease is lost whose name and token are ours. None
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

    /// Takes in one piece of news. The inbox's closing is an answer too.
    async fn read(&mut self) -> Option<Answer> {
        match self.news.recv().await {
            Some(News::Queued) => self.was_queued = true,
            Some(News::Notice(notice)) => self.notices.push(notice),
            Some(News::Answer(answer)) => return Some(*answer),
            None => return Some(Err(self.inbox.why_closed().expect("the inbox panicked"))),
        }
        None
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.news.close();
        drop(self.inbox.messages.send(Message::ReaderLeft(self.addressees.clone())));
    }
}

struct Task {
    name: String,
    listener: Connection,
    general: Reconnecting,
    upkeep: Reconnecting,
}

impl Task {
    /// Tries all three connections, so that no lease is taken that couldn't be refreshed.
    async fn connect(&self) -> Result<()> {
        let (hello, upkeep, opened) = tokio::join!(
            self.general.call(&cmd("HELLO"), REPLY_TIMEOUT),
            self.upkeep.call(&cmd("HELLO"), REPLY_TIMEOUT),
            self.listener.call(cmd("SEM.LISTEN").arg(&self.name), REPLY_TIMEOUT),
        );
        if module_version(hello?)?.is_none() {
            return Err(Error::NoModule);
        }
        opened.and(upkeep).map(drop)
    }

    fn listen(&self) -> impl Future<Output = Result<Value>> + use<> {
        let command = cmd("SEM.LISTEN").arg((&self.name, "BLOCK", LISTEN_FOR.as_millis())).take();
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
                Some((reader, reply)) = replies.next() => {
                    let failure = Answer::as_ref(&reply).err().filter(|e| ends_inbox(e)).cloned();
                    mailboxes.take_reply(reader, reply);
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
                        mailboxes.take_event(event)?;
                    }
                    if mailboxes.is_empty() && last_used.elapsed() > LINGER {
                        return Ok(());
                    }
                    // An acquire that found its connection closed as idle would end the inbox.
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
            for (Addressee { name, owner }, token) in mailboxes.unwanted.drain(..) {
                let release =
                    cmd("SEM.RELEASE").arg((&name[..], &owner[..], "TOKEN", token)).take();
                drop(self.upkeep.call(&release, REPLY_TIMEOUT));
            }
        }
    }

    /// Waits that come back together go out by seniority, all measured at one instant. So they keep
    /// their order exactly, and a permit that came free meanwhile goes to the first of them.
    fn send_in_order(
        &self,
        messages: &mut Vec<Message>,
        mailboxes: &mut Mailboxes,
    ) -> Vec<impl Future<Output = (Reader, Answer)> + use<>> {
        let mut acquires = Vec::new();
        for message in messages.drain(..) {
            match message {
                Message::Send(acquire, reader) => acquires.push((acquire, reader)),
                Message::ReaderLeft(addressees) => {
                    addressees.iter().for_each(|addressee| mailboxes.tidy(addressee))
                }
            }
        }
        let now = Instant::now();
        let in_all = |acquire: &Acquire| acquire.head_start.saturating_add(now - acquire.started);
        acquires.sort_by_key(|(acquire, _)| Reverse(in_all(acquire)));
        let send = |(acquire, reader): (Acquire, Reader)| {
            let seniority = if acquire.is_retry { in_all(&acquire) } else { acquire.head_start };
            let ms = seniority.min(MOST_SENIORITY).as_millis();
            let Acquire { mut command, last_options, .. } = acquire;
            command.arg(("INBOX", &self.name)).arg((ms > 0).then_some(("SENIORITY", ms)));
            command.arg(last_options);
            mailboxes.add_reader(&reader);
            self.general.call(&command, REPLY_TIMEOUT).map(|reply| (reader, reply))
        };
        acquires.into_iter().filter(|(_, reader)| !reader.news.is_closed()).map(send).collect()
    }
}

/// An acquire may have been queued unheard, or the host name may now lead to another server.
fn ends_inbox(error: &Error) -> bool {
    error.breaks_the_connection() || matches!(error.code(), Some("READONLY" | "SEMNOINBOX"))
}
