//! Overhears the Sentinels' hellos, for which the server gives modules no event.
//!
//! A command filter sees a command before the server has even checked the login. So a hello counts only
//! once the server's own statistics show that it ran, which is looked at before any other command can.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use redis_semaphore_core::leadership::Hello;

use crate::server::{self, Words};

pub const HELLO_CHANNEL: &[u8] = b"__sentinel__:hello";

/// Spares every other command on the server the driver's lock.
static HAS_CANDIDATE: AtomicBool = AtomicBool::new(false);

/// How often `PUBLISH` has run, and any command has got an error. A `PUBLISH` that was postponed runs
/// without passing the filter again, and must not be credited to a command that was refused.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Counts {
    publishes: i64,
    errors: i64,
}

impl Counts {
    fn read() -> Self {
        let [errors] = server::statistics(["total_error_replies"]);
        Self { publishes: server::calls_of(&[c"publish"]), errors }
    }
}

#[derive(Default)]
pub struct Hellos {
    /// The command that is about to run, or has just run, with the time and the statistics before it.
    candidate: Option<(Hello, i64, Counts)>,
    accepted: Vec<(Hello, i64)>,
}

/// The command's own name is not looked at, since `PUBLISH` may have been renamed.
fn is_hello(words: &Words) -> bool {
    words.count() == 3 && words.get(1) == HELLO_CHANNEL
}

pub fn matters(words: &Words) -> bool {
    HAS_CANDIDATE.load(Relaxed) || is_hello(words)
}

impl Hellos {
    pub fn before_command(&mut self, words: &Words, now_us: i64) {
        self.judge_candidate();
        if is_hello(words) {
            self.candidate = Hello::parse(words.get(2)).map(|it| (it, now_us, Counts::read()));
            HAS_CANDIDATE.store(true, Relaxed);
        }
    }

    fn judge_candidate(&mut self) {
        HAS_CANDIDATE.store(false, Relaxed);
        if let Some((hello, at_us, before)) = self.candidate.take()
            && Counts::read() == (Counts { publishes: before.publishes + 1, ..before })
        {
            self.accepted.push((hello, at_us));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.candidate.is_none() && self.accepted.is_empty()
    }

    /// Gives the accepted hellos, with their times. Not for an event that can come in the middle of
    /// another client's command.
    pub fn take(&mut self) -> Vec<(Hello, i64)> {
        self.judge_candidate();
        std::mem::take(&mut self.accepted)
    }
}
