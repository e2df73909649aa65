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

/// How often `PUBLISH` has run without an error, and how often it was refused.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Publishes {
    succeeded: i64,
    rejected: i64,
}

impl Publishes {
    fn read() -> Self {
        let [calls, failed, rejected] =
            server::command_counts("publish", ["calls=", "failed_calls=", "rejected_calls="]);
        Self { succeeded: calls - failed, rejected }
    }
}

#[derive(Default)]
pub struct Hellos {
    /// The command that is about to run, or has just run, with the time and the statistics before it.
    candidate: Option<(Hello, i64, Publishes)>,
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
            self.candidate = Hello::parse(words.get(2)).map(|it| (it, now_us, Publishes::read()));
            HAS_CANDIDATE.store(true, Relaxed);
        }
    }

    fn judge_candidate(&mut self) {
        HAS_CANDIDATE.store(false, Relaxed);
        if let Some((hello, at_us, before)) = self.candidate.take()
            && Publishes::read() == (Publishes { succeeded: before.succeeded + 1, ..before })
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
