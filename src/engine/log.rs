//! Says in the server's log when grants are held back, and why.

use std::io;

use redis_semaphore_core::{Name, Pause, Reason};

use crate::server::Context;
use crate::settings;
use crate::text::Shown;

/// The least time between two warnings of evictions.
const QUIET_US: i64 = 5_000_000;

#[derive(Default)]
pub struct Log {
    reason: Option<Reason>,
    eviction_logged_at_us: Option<i64>,
    disk_is_failing: bool,
}

impl Log {
    /// Says whether the reason for a pause has changed, or gone.
    pub fn follow_pause(&mut self, context: &Context, pause: Option<Pause>) -> bool {
        let reason = pause.map(|pause| pause.reason);
        if std::mem::replace(&mut self.reason, reason) == reason {
            return false;
        }
        match pause {
            None => context.log_notice("grace period over"),
            Some(Pause { reason: Reason::Eviction, .. }) => {}
            Some(Pause { reason: reason @ Reason::Doubt, .. }) => {
                context.log_warning(&format!(
                    "grace period after {reason}: no grants and no refreshes"
                ));
            }
            Some(Pause { reason, left_ms }) => {
                context.log_warning(&format!(
                    "grace period after {reason}: no grants for {left_ms} ms"
                ));
            }
        }
        true
    }

    pub fn eviction(&mut self, context: &Context, name: &Name, now_us: i64) {
        if self.eviction_logged_at_us.is_none_or(|logged_at_us| now_us - logged_at_us > QUIET_US) {
            self.eviction_logged_at_us = Some(now_us);
            context.log_warning(&format!(
                "grace period for '{}' after {}: no grants for {} ms. Use maxmemory-policy noeviction.",
                Shown::new(name.bytes()),
                Reason::Eviction,
                settings::grace_ms()
            ));
        }
    }

    pub fn follow_disk(&mut self, context: &Context, failure: Option<&io::Error>) {
        match (std::mem::replace(&mut self.disk_is_failing, failure.is_some()), failure) {
            (false, Some(error)) => context.log_warning(&format!(
                "can't write to dir, where the module notes crashes and long leases: {error}"
            )),
            (true, None) => context.log_notice("dir takes writes again"),
            _ => {}
        }
    }
}
