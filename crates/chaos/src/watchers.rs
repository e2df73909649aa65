//! Measure the pauses of a primary, and those of the machine.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::client::{Client, IMPATIENT};
use crate::history::{MS, Micros, now, sleep_ms};
use crate::stage::Stage;

/// Asks for a permit that is always free, in the slot of `prefix`. Gives each wait for one.
pub fn probe(stage: &Stage, prefix: &str, stop: &AtomicBool) -> Vec<Range<Micros>> {
    let line = format!("SEM.ACQUIRE {prefix}:probe LIMIT 1000 TTL 100 BLOCK 1000");
    let mut client = Client::new(stage, IMPATIENT);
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

/// A thread that only sleeps wakes late only if the machine keeps it from running.
pub fn record_stalls(stage: &Stage, stop: &AtomicBool) {
    const NAP_MS: i64 = 50;
    let mut woke = now();
    while !stop.load(Ordering::Relaxed) {
        let due = woke + NAP_MS * MS;
        sleep_ms(NAP_MS);
        woke = now();
        if woke - due > NAP_MS * MS {
            stage.history().stalls.push(due..woke);
        }
    }
}
