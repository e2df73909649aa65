use std::pin::Pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{MaybeDone, maybe_done};
use redis_semaphore_client::{Call, Client, Error, Permit, Result, Semaphore};
use testbed::{Launch, Reply, Server, wait_for, wait_until};

/// It has a hash tag, so it suits a cluster too.
pub const NAME: &str = "{jobs}";
/// A second name, in the same cluster slot.
pub const OTHER: &str = "{jobs}:other";
/// Short enough to outlast in a test, and long enough for a busy machine to refresh.
pub const SHORT_TTL: Duration = Duration::from_secs(3);
/// No test lasts this long, so whatever leaks stays to be seen.
pub const LONG_TTL: Duration = Duration::from_secs(600);

pub fn client(url: &str) -> Client {
    Client::open(url).unwrap()
}

/// A semaphore for one, on a client of its own.
pub fn semaphore(url: &str) -> Semaphore {
    client(url).semaphore(NAME).limit(1).ttl(LONG_TTL)
}

/// A call that is under way. Dropping it cancels it.
pub struct Started<T>(MaybeDone<Call<T>>);

pub fn start<T>(call: Call<T>) -> Started<T> {
    let mut call = maybe_done(call);
    (&mut call).now_or_never();
    Started(call)
}

impl<T> Started<T> {
    pub fn is_done(&mut self) -> bool {
        (&mut self.0).now_or_never().is_some()
    }

    #[track_caller]
    pub fn finish(mut self) -> T {
        wait_until("the call returns", || self.is_done());
        Pin::new(&mut self.0).take_output().unwrap()
    }
}

/// Runs a call, but not forever.
#[track_caller]
pub fn finish<T>(call: Call<T>) -> T {
    start(call).finish()
}

#[track_caller]
pub fn ok<T>(call: Call<Result<T>>) -> T {
    finish(call).unwrap()
}

pub fn failure(url: &str) -> Error {
    finish(semaphore(url).acquire()).unwrap_err()
}

pub fn status(server: &Server) -> Reply {
    server.connect().ok(format!("SEM.STATUS {NAME} FULL"))
}

/// The permits in use of [`NAME`] and of [`OTHER`].
pub fn used(server: &Server) -> [i64; 2] {
    let mut observer = server.connect();
    [NAME, OTHER].map(|name| observer.ok(format!("SEM.STATUS {name}"))["used"].int())
}

#[track_caller]
pub fn wait_for_count(server: &Server, field: &str, count: i64) {
    let mut observer = server.connect();
    wait_until(&format!("{field} is {count}"), || {
        let status = observer.call(format!("SEM.STATUS {NAME}"));
        status.code().is_none() && status[field] == count
    });
}

pub fn expiry(server: &Server, permit: &Permit) -> i64 {
    server.connect().ok(format!("ZSCORE {NAME}:owners {}", permit.owner())).int()
}

/// Waits until the server's clock has passed this time, in Unix ms.
pub fn wait_past(server: &Server, time: i64) {
    let mut clock = server.connect();
    wait_until("the time has passed", || clock.now_ms() > time);
}

#[track_caller]
pub fn wait_for_refresh(permit: &Permit) {
    let before = permit.deadline();
    wait_for("a refresh", || {
        assert_eq!(permit.loss(), None);
        (permit.deadline() > before).then_some(())
    });
}

/// How often the server has given this error.
pub fn errors(server: &Server, code: &str) -> i64 {
    let stats = server.connect().ok("INFO errorstats").text();
    let prefix = format!("errorstat_{code}:count=");
    stats.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok()).unwrap_or(0)
}

/// A Sentinel that knows this server as the primary of the service `main`.
pub fn lone_sentinel(primary: &Server, extra: &str) -> Server {
    let config =
        vec![format!("sentinel monitor main 127.0.0.1 {} 1", primary.port()), extra.into()];
    Launch { config, args: vec!["--sentinel".into()], ..Launch::bare(&[]) }.start()
}

/// The owners that wait, in serving order.
pub fn queue(server: &Server) -> Vec<String> {
    let status = server.connect().ok(format!("SEM.STATUS {NAME} FULL COUNT 10000"));
    status["queue"].list().iter().map(|waiter| waiter["owner"].text()).collect()
}

/// Lets this many ms pass, to put that much seniority between two waiters.
pub fn let_age(server: &Server, ms: i64) {
    wait_past(server, server.connect().now_ms() + ms);
}
