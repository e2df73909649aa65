//! Says in the server's log when grants are held back, and what operators change.

use std::io;

use redis_semaphore_core::{Name, Pause, Reason};

use crate::server::{Context, Str};
use crate::settings;
use crate::text::Shown;

/// The least time between two warnings of evictions.
const QUIET_US: i64 = 5_000_000;
/// A program that adapts a limit must not fill the disk.
const CHANGES_PER_SECOND: u32 = 100;

#[derive(Default)]
pub struct Log {
    reason: Option<Reason>,
    eviction_logged_at_us: Option<i64>,
    disk_is_failing: bool,
    /// A second on the steady clock, and the changes in it.
    changes: (i64, u32),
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

    pub fn change(&mut self, context: &Context, name: &Name, change: &str, now_us: i64) {
        let second = now_us / 1_000_000;
        self.changes = (second, if self.changes.0 == second { self.changes.1 + 1 } else { 1 });
        if self.changes.1 <= CHANGES_PER_SECOND {
            let (user, shown) = (context.user_name(), Shown::new(name.bytes()));
            let user = Shown::new(user.as_ref().map_or(b"", Str::bytes));
            context.log_notice(&format!(
                "'{shown}' in database {}: user '{user}' {change}",
                name.db()
            ));
        } else if self.changes.1 == CHANGES_PER_SECOND + 1 {
            context.log_notice("further changes in this second are not logged");
        }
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
