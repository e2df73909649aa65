//! Pieces of history for the unit tests.

use std::ops::Range;
use std::sync::Arc;

use crate::history::{Grant, Micros, Semaphore, Ttl};

pub fn semaphore(name: &str) -> Arc<Semaphore> {
    Arc::new(Semaphore { name: name.into(), limit: 2 })
}

/// A grant on "s", whose limit is 2, that port 1 was asked for just before it arrived.
pub fn grant(token: i64, permits: i64, held: Range<Micros>) -> Grant {
    Grant {
        semaphore: semaphore("s"),
        owner: format!("o{token}"),
        permits,
        ttl: Ttl::Persist,
        resized: Vec::new(),
        group: None,
        slots: Vec::new(),
        token,
        port: 1,
        not_before: held.start - 1,
        received: held.start,
        until: held.end,
        refreshed: Vec::new(),
        refused_at: None,
    }
}
