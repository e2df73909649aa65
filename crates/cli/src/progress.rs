//! The line on a terminal that shows a waiter's place in the queue.

use std::convert::Infallible;
use std::future::pending;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use nix::unistd::{getpgrp, tcgetpgrp};
use redis_semaphore_client::{Semaphore, Standing};
use tokio::time::sleep;

use crate::show::text::{harmless, shown};
use crate::show::time::{grace_period, rounded};

/// The line appears only after this delay, so that a short wait prints nothing.
const INITIAL_DELAY: Duration = Duration::from_millis(300);
const PERIOD: Duration = Duration::from_secs(1);
const ERASE_LINE: &str = "\r\x1b[K";
/// Wrapping is turned off while the line is drawn, because a wrapped line could not be erased.
const WRAP_OFF: &str = "\x1b[?7l";
const WRAP_ON: &str = "\x1b[?7h";

/// Keeps the line up to date, and erases it when dropped.
pub async fn show(semaphores: &[Semaphore], owner: &[u8]) -> Infallible {
    if !io::stderr().is_terminal() {
        return pending().await;
    }
    let (started, mut line) = (Instant::now(), Line { is_drawn: false });
    sleep(INITIAL_DELAY).await;
    loop {
        let mut parts = Vec::new();
        for semaphore in semaphores {
            let state = match semaphore.standing(owner).await {
                Ok(standing) => describe(&standing),
                Err(error) => harmless(&error.to_string()),
            };
            let name = shown(semaphore.name());
            parts.push(match parts.len() {
                0 => format!("{name} ({}): {state}", rounded(started.elapsed())),
                _ => format!("{name}: {state}"),
            });
        }
        line.draw(&format!("redis-sem: waiting for {}", parts.join("; ")));
        sleep(PERIOD).await;
    }
}

fn describe(Standing { status, position, .. }: &Standing) -> String {
    let place = match position.zip(status.waiters) {
        Some((position, waiters)) => format!("place {position} of {waiters}"),
        None => "joining the queue".into(),
    };
    match status.limit {
        _ if !status.grace.is_zero() => {
            format!("{place}, {}", grace_period(status.grace, status.grace_reason.as_deref()))
        }
        Some(limit) => format!("{place}, {} of {limit} in use", status.used),
        None => place,
    }
}

struct Line {
    is_drawn: bool,
}

impl Line {
    fn draw(&mut self, text: &str) {
        self.is_drawn |= write_in_foreground(&format!("{ERASE_LINE}{WRAP_OFF}{text}{WRAP_ON}"));
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if self.is_drawn {
            write_in_foreground(ERASE_LINE);
        }
    }
}

/// A background job must not draw over the shell's prompt.
fn write_in_foreground(text: &str) -> bool {
    let in_background = tcgetpgrp(io::stderr()).is_ok_and(|group| group != getpgrp());
    !in_background && io::stderr().write_all(text.as_bytes()).is_ok()
}
