//! Measure the pauses of a primary, and those of the machine.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::client::{Client, SHORT_TIMEOUT};
use crate::context::Context;
use crate::history::{MS, Micros, now, sleep_ms};

/// Asks for a permit that is always free, in the slot of `prefix`. Gives each wait for one.
pub fn probe(context: &Context, prefix: &str, stop: &AtomicBool) -> Vec<Range<Micros>> {
    let line = format!("SEM.ACQUIRE {prefix}:probe LIMIT 1000 TTL 100 BLOCK 1000");
    let mut client = Client::new(context, SHORT_TIMEOUT);
    let (mut pauses, mut since) = (Vec::new(), now());
    while !stop.load(Ordering::Relaxed) {
        if client.call(&line).is_some_and(|answer| !answer.reply.is_nil()) {
            pauses.push(since..now());
            sleep_ms(150);
            since = now();
        } else {
            client.route.hang_up();
            sleep_ms(50);
        }
    }
    pauses.push(since..now());
    pauses.retain(|pause| pause.end - pause.start > 10 * MS);
    pauses
}

/// Notes when this thread wakes late, or the kernel says that a server was kept waiting for a CPU.
/// A server that is busy or blocked in the module is not.
pub fn record_stalls(context: &Context, stop: &AtomicBool) {
    const NAP_MS: i64 = 150;
    const NOTICEABLE: Micros = 100 * MS;
    let (mut woke, mut waits) = (now(), HashMap::new());
    while !stop.load(Ordering::Relaxed) {
        let due = woke + NAP_MS * MS;
        sleep_ms(NAP_MS);
        let pids = context.server_pids().clone();
        let waited_since = |pid| {
            let total = time_waited_for_cpu(pid)?;
            Some(total - waits.insert(pid, total)?)
        };
        let longest_wait = pids.into_iter().filter_map(waited_since).max().unwrap_or(0);
        woke = now();
        let stalled = longest_wait.max(woke - due);
        if stalled > NOTICEABLE {
            context.history().stalls.push(woke - stalled..woke);
        }
    }
}

/// Since it started, unless it is dead.
fn time_waited_for_cpu(pid: u32) -> Option<Micros> {
    let numbers = fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?;
    Some(numbers.split(' ').nth(1)?.parse::<i64>().ok()? / 1000)
}
