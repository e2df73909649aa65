//! Runs the [`Rules`] over real sockets and the real clock.
//!
//! The rules lie behind one lock. A caller's thread takes it to start or to finish a call, and writes the command
//! itself if the link is idle, which spares the background thread a wake-up. That thread reads every reply and
//! keeps every timer, so no lease depends on the application's threads. Nobody holds the lock during a system call.

use std::future::poll_fn;
use std::io;
use std::mem::take;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tokio::io::ReadBuf;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::{AbortHandle, yield_now};
use tokio::time::{sleep, timeout_at};

use crate::error::{Loss, Result};
use crate::layout::{Layout, Peer};
use crate::net::{self, Settings, Stream, background};
use crate::refusal::Refusal;
use crate::resp::{Frames, Reply};
use crate::rules::{Action, Answer, ClaimId, Grants, LinkId, Question, Rules, Ticket, Warning};

/// One read takes at most this much, which bounds how long the background thread keeps the lock.
const READ_BYTES: usize = 32 * 1024;

/// Finds out who the primaries are, given the last layout. It asks its questions through the driver.
pub type LookUp = fn(Arc<Driver>, Option<Arc<Layout>>) -> BoxFuture<'static, Result<Layout>>;

pub struct Driver {
    pub settings: Settings,
    look_up: LookUp,
    runtime: OnceLock<Handle>,
    state: Mutex<State>,
    /// Tells the task that keeps time of an earlier timer.
    alarm_moved: Notify,
}

struct State {
    rules: Rules,
    wires: FxHashMap<LinkId, Wire>,
    callers: FxHashMap<Ticket, Caller>,
    loss_watchers: FxHashMap<ClaimId, SmallVec<[Waker; 1]>>,
    idle_watchers: SmallVec<[Waker; 1]>,
    /// When the task that keeps time will wake, if there is one.
    alarm_at: Option<Instant>,
}

/// The socket of one link.
struct Wire {
    task: AbortHandle,
    open: Option<Arc<OpenWire>>,
}

struct OpenWire {
    link: LinkId,
    /// The waker of the link's task.
    waker: Waker,
    /// With the bytes that it has not taken yet. Whoever needs both locks takes this one first.
    stream: Mutex<(Stream, Vec<u8>)>,
}

/// Whoever waits for a ticket's answer.
#[derive(Default)]
struct Caller {
    answer: Option<Result<Answer>>,
    waker: Option<Waker>,
    /// It wants to be woken when its acquire joins the queue, too.
    watches_queue: bool,
    is_queued: bool,
}

/// What must wait until the lock is free, because it is slow or runs the application's code.
#[derive(Default)]
struct Deferred {
    flushes: SmallVec<[Arc<OpenWire>; 2]>,
    wakers: SmallVec<[Waker; 2]>,
    warnings: Vec<Warning>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Thread {
    Callers,
    Background,
}

impl Driver {
    pub fn new(settings: Settings, look_up: LookUp) -> Arc<Self> {
        let state = Mutex::new(State {
            rules: Rules::new(settings.timeouts, rand::random(), Instant::now()),
            wires: FxHashMap::default(),
            callers: FxHashMap::default(),
            loss_watchers: FxHashMap::default(),
            idle_watchers: SmallVec::new(),
            alarm_at: None,
        });
        Arc::new(Self {
            settings,
            look_up,
            runtime: OnceLock::new(),
            state,
            alarm_moved: Notify::new(),
        })
    }

    /// Must have succeeded before the first input that makes a connection or sets a timer.
    pub fn runtime(&self) -> Result<&Handle> {
        if let Some(runtime) = self.runtime.get() {
            return Ok(runtime);
        }
        let runtime = background::runtime()?;
        Ok(self.runtime.get_or_init(|| runtime))
    }

    /// For what neither depends on the time nor changes anything.
    pub fn read<T>(&self, read: impl FnOnce(&Rules) -> T) -> T {
        read(&self.lock().rules)
    }

    pub fn tell<T>(self: &Arc<Self>, input: impl FnOnce(&mut Rules) -> T) -> T {
        self.run(Thread::Callers, |state| input(&mut state.rules))
    }

    /// Starts something that will have an answer.
    pub fn start(self: &Arc<Self>, input: impl FnOnce(&mut Rules) -> Ticket) -> Pending {
        let ticket = self.run(Thread::Callers, |state| {
            let ticket = input(&mut state.rules);
            state.callers.insert(ticket, Caller::default());
            ticket
        });
        Pending { driver: Arc::clone(self), ticket, is_new: true, is_over: false }
    }

    pub async fn ask(self: &Arc<Self>, question: Question) -> Result<Vec<u8>> {
        self.runtime()?;
        match self.start(|rules| rules.ask(question)).await? {
            Answer::Reply(reply) => Ok(reply),
            other => unreachable!("a question was answered with {other:?}"),
        }
    }

    /// For a caller that has no runtime of its own.
    pub async fn sleep(&self, length: Duration) -> Result<()> {
        let timer = {
            let _inside = self.runtime()?.enter();
            sleep(length)
        };
        timer.await;
        Ok(())
    }

    /// Who the primaries are just now.
    pub async fn layout(self: &Arc<Self>) -> Result<Arc<Layout>> {
        self.runtime()?;
        match self.start(Rules::ask_for_layout).await? {
            Answer::Layout(layout) => Ok(layout),
            other => unreachable!("a lookup was answered with {other:?}"),
        }
    }

    pub fn poll_loss(self: &Arc<Self>, claim: ClaimId, waker: &Waker) -> Poll<Loss> {
        self.run(Thread::Callers, |state| match state.rules.loss(claim) {
            Some(loss) => Poll::Ready(loss),
            None => watch(state.loss_watchers.entry(claim).or_default(), waker),
        })
    }

    pub fn poll_idle(&self, waker: &Waker) -> Poll<()> {
        let mut state = self.lock();
        if state.rules.is_idle() { Poll::Ready(()) } else { watch(&mut state.idle_watchers, waker) }
    }

    pub fn forget(&self, claim: ClaimId) {
        let mut state = self.lock();
        state.rules.forget(claim);
        let watchers = state.loss_watchers.remove(&claim);
        drop((state, watchers));
    }

    /// A panic in the rules is a bug, and must not take every other lease of the process with it.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the rules one input, and carries out all that they want done.
    fn run<T>(self: &Arc<Self>, thread: Thread, input: impl FnOnce(&mut State) -> T) -> T {
        let (mut state, mut deferred) = (self.lock(), Deferred::default());
        state.rules.at(Instant::now());
        let outcome = input(&mut state);
        while let Some(action) = state.rules.next_action() {
            self.carry_out(action, thread, &mut state, &mut deferred);
        }
        if state.rules.is_idle() && !state.idle_watchers.is_empty() {
            deferred.wakers.extend(take(&mut state.idle_watchers));
        }
        if let Some(at) =
            state.rules.next_timer().filter(|&at| state.alarm_at.is_none_or(|set| at < set))
        {
            match state.alarm_at.replace(at) {
                Some(_) => self.alarm_moved.notify_one(),
                None => _ = self.spawn(Arc::clone(self).keep_time()),
            }
        }
        drop(state);
        // The link's task deals with a write that fails.
        deferred
            .flushes
            .iter()
            .filter(|wire| self.flush(wire).is_err())
            .for_each(|wire| wire.waker.wake_by_ref());
        for warning in deferred.warnings {
            tracing::warn!(name = ?warning.name, owner = ?warning.owner, "{}", warning.text);
            self.settings.on_warning.iter().for_each(|hook| hook(&warning));
        }
        deferred.wakers.into_iter().for_each(Waker::wake);
        outcome
    }

    fn carry_out(
        self: &Arc<Self>,
        action: Action,
        thread: Thread,
        state: &mut State,
        deferred: &mut Deferred,
    ) {
        match action {
            Action::Connect(link, peer) => {
                let task = self.spawn(Arc::clone(self).serve(link, peer));
                state.wires.insert(link, Wire { task, open: None });
            }
            Action::Send { link, was_idle } => {
                let Some(wire) = state.wires.get(&link).and_then(|wire| wire.open.as_ref()) else {
                    return;
                };
                // On a busy link more commands are likely to follow, and the link's task sends them all at once.
                if was_idle || thread == Thread::Background {
                    deferred.flushes.push(Arc::clone(wire));
                } else {
                    deferred.wakers.push(wire.waker.clone());
                }
            }
            Action::Disconnect(link) => {
                state.wires.remove(&link).into_iter().for_each(|wire| wire.task.abort())
            }
            Action::LookUp(known) => {
                let (driver, lookup) = (Arc::clone(self), (self.look_up)(Arc::clone(self), known));
                self.spawn(async move {
                    let layout = lookup.await;
                    driver.run(Thread::Background, |state| state.rules.on_layout(layout));
                });
            }
            Action::Queued(ticket) => {
                if let Some(caller) = state.callers.get_mut(&ticket) {
                    caller.is_queued = true;
                    deferred.wakers.extend(caller.waker.take_if(|_| caller.watches_queue));
                }
            }
            Action::Answer(ticket, answer) => {
                if let Some(caller) = state.callers.get_mut(&ticket) {
                    caller.answer = Some(answer);
                    deferred.wakers.extend(caller.waker.take());
                }
            }
            Action::Lost(claim) => {
                deferred.wakers.extend(state.loss_watchers.remove(&claim).unwrap_or_default())
            }
            Action::Warn(warning) => deferred.warnings.push(*warning),
        }
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        self.runtime.get().expect("every call starts the runtime first").spawn(task).abort_handle()
    }

    /// Runs for as long as the rules have a timer.
    async fn keep_time(self: Arc<Self>) {
        loop {
            let next = {
                let mut state = self.lock();
                state.alarm_at = state.rules.next_timer();
                state.alarm_at
            };
            let Some(at) = next else { return };
            if timeout_at(at.into(), self.alarm_moved.notified()).await.is_err() {
                // After a pause of the process, the replies that came meanwhile go before any timeout.
                yield_now().await;
                self.run(Thread::Background, |state| state.rules.on_timer());
            }
        }
    }

    /// Connects, and then passes commands and replies until the link fails or the rules close it.
    async fn serve(self: Arc<Self>, link: LinkId, peer: Peer) {
        let on_step = || self.run(Thread::Background, |state| state.rules.on_progress(link));
        let error = match net::connect(&peer, self.settings.access_to(&peer), &on_step).await {
            Err(error) => error,
            Ok(stream) => {
                let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
                let wire =
                    Arc::new(OpenWire { link, waker, stream: Mutex::new((stream, Vec::new())) });
                self.run(Thread::Background, |state| {
                    state.wires.entry(link).and_modify(|it| it.open = Some(Arc::clone(&wire)));
                    state.rules.on_connected(link);
                });
                let (mut frames, mut buffer) = (Frames::default(), vec![0; READ_BYTES]);
                poll_fn(|_| {
                    loop {
                        if let Err(error) =
                            ready!(self.exchange(&wire, &peer, &mut frames, &mut buffer))
                        {
                            return Poll::Ready(error);
                        }
                    }
                })
                .await
            }
        };
        self.run(Thread::Background, |state| state.rules.on_closed(link, error));
    }

    /// Gives the rules the replies that one read completes, or else sends what is unsent.
    fn exchange(
        self: &Arc<Self>,
        wire: &OpenWire,
        peer: &Peer,
        frames: &mut Frames,
        buffer: &mut [u8],
    ) -> Poll<Result<()>> {
        let broken = |error| net::failure(error, &peer.address);
        // A server that turns a connection away says why before it closes it, so the read goes first.
        let (mut buffer, context) = (ReadBuf::new(buffer), &mut Context::from_waker(&wire.waker));
        let read = wire.lock().0.as_mut().poll_read(context, &mut buffer);
        if read.map_err(broken)?.is_pending() {
            self.flush(wire).map_err(broken)?;
            return Poll::Pending;
        } else if buffer.filled().is_empty() {
            return Poll::Ready(Err(broken(io::ErrorKind::UnexpectedEof.into())));
        }
        frames.receive(buffer.filled());
        Poll::Ready(self.run(Thread::Background, |state| {
            while let Some(reply) = frames.next()? {
                state.rules.on_reply(wire.link, Reply(reply));
            }
            Ok(())
        }))
    }

    /// Writes as much as the socket takes. When it can take more, it wakes the link's task.
    fn flush(&self, wire: &OpenWire) -> io::Result<()> {
        let ((stream, unsent), context) =
            (&mut *wire.lock(), &mut Context::from_waker(&wire.waker));
        if let Some(more) = self.lock().rules.unsent(wire.link) {
            unsent.append(more);
        }
        while !unsent.is_empty() {
            match stream.as_mut().poll_write(context, unsent)? {
                Poll::Ready(0) => return Err(io::ErrorKind::WriteZero.into()),
                Poll::Ready(sent) => drop(unsent.drain(..sent)),
                Poll::Pending => return Ok(()),
            }
        }
        _ = stream.as_mut().poll_flush(context)?;
        Ok(())
    }
}

impl OpenWire {
    fn lock(&self) -> MutexGuard<'_, (Stream, Vec<u8>)> {
        self.stream.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn watch<T>(watchers: &mut SmallVec<[Waker; 1]>, waker: &Waker) -> Poll<T> {
    if !watchers.iter().any(|known| known.will_wake(waker)) {
        watchers.push(waker.clone());
    }
    Poll::Pending
}

/// The answer to come for one ticket. Dropping it cancels an acquire; anything else goes on.
pub struct Pending {
    pub driver: Arc<Driver>,
    pub ticket: Ticket,
    is_new: bool,
    is_over: bool,
}

/// How an acquire stands.
pub enum Acquired {
    Queued,
    Granted(Grants),
    Refused(Box<Refusal>),
}

impl Pending {
    /// For an acquire. With `watches_queue` it also returns when that has to wait.
    pub fn poll_acquire(&mut self, waker: &Waker, watches_queue: bool) -> Poll<Result<Acquired>> {
        let (ticket, mut is_early) = (self.ticket, false);
        let poll = self.driver.run(Thread::Callers, |State { callers, rules, .. }| {
            let caller = callers.get_mut(&ticket).expect("it is polled until it is over");
            // A binding polls once only to send the command, and its application may stall before it looks.
            if take(&mut self.is_new) && caller.answer.is_some() {
                is_early = true;
                return Poll::Pending;
            }
            let outcome = match caller.answer.take() {
                Some(Ok(Answer::Refused(refusal))) => Some(Ok(Acquired::Refused(refusal))),
                Some(Ok(_)) => rules.take_grant(ticket).map(|grants| grants.map(Acquired::Granted)),
                Some(Err(error)) => Some(Err(error)),
                None if watches_queue && caller.is_queued => {
                    return Poll::Ready(Ok(Acquired::Queued));
                }
                None => None,
            };
            let Some(outcome) = outcome else {
                (caller.waker, caller.watches_queue) = (Some(waker.clone()), watches_queue);
                return Poll::Pending;
            };
            callers.remove(&ticket);
            self.is_over = true;
            Poll::Ready(outcome)
        });
        if is_early {
            waker.wake_by_ref();
        }
        poll
    }
}

impl Future for Pending {
    type Output = Result<Answer>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { driver, ticket, is_over, .. } = self.get_mut();
        let callers = &mut driver.lock().callers;
        let caller = callers.get_mut(ticket).expect("it is polled until it is over");
        let Some(answer) = caller.answer.take() else {
            caller.waker = Some(context.waker().clone());
            return Poll::Pending;
        };
        callers.remove(ticket);
        *is_over = true;
        Poll::Ready(answer)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.is_over {
            self.driver.run(Thread::Callers, |state| {
                state.rules.cancel(self.ticket);
                state.callers.remove(&self.ticket)
            });
        }
    }
}
