//! The server behind `memory://`: the module's own core, in this process and on this machine's clocks.

mod front;

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant, SystemTime};

use redis_semaphore_core::Now;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep_until};

pub use self::front::Front;

/// It has no thread or task of its own. It runs whenever one of its connections is read or written.
#[derive(Clone, Default)]
pub struct MemoryServer(Arc<Mutex<Option<Running>>>);

struct Running {
    front: Front,
    started: Instant,
    /// The connections that wait for a reply, and when each will look again by itself.
    readers: BTreeMap<u64, (Waker, Instant)>,
}

pub struct Connection {
    server: MemoryServer,
    id: u64,
    alarm: Pin<Box<Sleep>>,
}

impl MemoryServer {
    pub fn connect(self) -> Connection {
        let id = self.run(|running| running.front.connect());
        Connection { server: self, id, alarm: Box::pin(sleep_until(Instant::now().into())) }
    }

    /// Gives the server the time and an input, lets it do all that is due, and wakes whom that concerns.
    fn run<T>(&self, input: impl FnOnce(&mut Running) -> T) -> T {
        let mut running = self.lock();
        let running = running.get_or_insert_with(|| {
            let started = Instant::now();
            Running { front: Front::new(now_since(started)), started, readers: BTreeMap::new() }
        });
        running.front.set_clock(now_since(running.started));
        running.front.run();
        let outcome = input(running);
        running.front.run();
        let wake_at = running.wake_at();
        let Running { front, readers, .. } = running;
        readers.retain(|&id, (waker, looks_at)| {
            let is_concerned =
                wake_at < *looks_at || front.output(id).is_some_and(|output| !output.is_empty());
            if is_concerned {
                waker.wake_by_ref();
            }
            !is_concerned
        });
        outcome
    }

    fn lock(&self) -> MutexGuard<'_, Option<Running>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Running {
    fn wake_at(&mut self) -> Instant {
        self.started + Duration::from_micros(self.front.server.next_wake_us().max(0) as u64)
    }
}

fn now_since(started: Instant) -> Now {
    let unix_us = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
    Now { unix_us, steady_us: started.elapsed().as_micros() as i64, lag_ms: 0 }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { server, id, alarm } = self.get_mut();
        server.run(|running| {
            let output = running.front.output(*id).expect("it is connected");
            if !output.is_empty() {
                buffer.put_slice(output.drain(..output.len().min(buffer.remaining())).as_slice());
                return Poll::Ready(Ok(()));
            }
            let wake_at = running.wake_at();
            running.readers.insert(*id, (context.waker().clone(), wake_at));
            alarm.as_mut().reset(wake_at.into());
            if alarm.as_mut().poll(context).is_ready() {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.server.run(|running| running.front.receive(self.id, bytes));
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.server.run(|running| {
            running.readers.remove(&self.id);
            running.front.disconnect(self.id);
        });
    }
}
