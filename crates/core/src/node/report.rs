//! What operators see of a node: `INFO semaphore`, and its lines in the server's log.

use std::collections::VecDeque;

use hdrhistogram::Histogram;

use super::Node;
use crate::leadership::{Awaited, LeaseReport};
use crate::ledger::Tally;
use crate::{Action, Caller, LogLevel, MAX_DURATION_MS, Name, Now, Pause, Reason, Shown};

const MINUTE_US: i64 = 60_000_000;
/// The least time between two warnings of evictions.
const EVICTIONS_QUIET_US: i64 = 5_000_000;
/// A program that adapts a limit must not fill the disk.
const CHANGES_PER_SECOND: u32 = 100;

/// How many of the latest waits are kept singly, for [`Node::count_from`].
const LATEST_WAITS: usize = 64;

/// The fields of docs/reference/server.md.
pub struct Info<'a> {
    pub waiters: usize,
    pub bound_leases: usize,
    /// As a crash would find them: a change shows once the journal has it.
    pub long_leases: usize,
    /// Those two kinds, and the leases that an inbox would hear of.
    pub indexed_leases: usize,
    pub inboxes: usize,
    pub inbox_events: usize,
    pub pause: Option<Pause>,
    pub grace_ms: i64,
    pub default_ttl_ms: i64,
    pub primary_lease: LeaseReport,
    pub awaited: Option<Awaited>,
    pub journal_works: bool,
    pub damaged_journals: usize,
    /// It may outlast the setting by a moment.
    pub confirms_all: bool,
    /// A restart after a crash now, or on a replica a promotion, would need no grace period.
    pub has_every_lease: bool,
    pub counters: &'a Counters,
}

/// Counts since the module was loaded, or the server's statistics were reset.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub granted: i64,
    pub handed_off: i64,
    pub released: i64,
    pub expired: i64,
    pub refused: i64,
    pub timed_out: i64,
    pub refresh_lost: i64,
    pub evicted_keys: i64,
}

#[derive(Default)]
pub struct Counters {
    pub totals: Totals,
    /// The newest first.
    latest_waits_ms: VecDeque<u64>,
    this_minute: Waits,
    last_minute: Waits,
    minute: i64,
}

/// How long each hand-off was waited for, in milliseconds.
struct Waits(Histogram<u64>);

impl Default for Waits {
    fn default() -> Self {
        Self(Histogram::new_with_max(MAX_DURATION_MS as u64, 2).expect("the bounds are valid"))
    }
}

impl Counters {
    /// The waits of the last one to two minutes.
    pub fn recent_waits_ms(&self) -> Histogram<u64> {
        self.this_minute.0.clone() + &self.last_minute.0
    }

    pub(super) fn add(&mut self, tally: Tally) {
        self.totals.granted += tally.granted;
        self.totals.released += tally.released;
        self.totals.expired += tally.expired;
    }

    pub(super) fn hand_off(&mut self, waited_ms: i64) {
        self.totals.handed_off += 1;
        self.this_minute.0.saturating_record(waited_ms.unsigned_abs());
        self.latest_waits_ms.truncate(LATEST_WAITS - 1);
        self.latest_waits_ms.push_front(waited_ms.unsigned_abs());
    }

    pub(super) fn tick(&mut self, now: Now) {
        let minute = now.steady_us / MINUTE_US;
        for _ in 0..(minute - std::mem::replace(&mut self.minute, minute)).min(2) {
            std::mem::swap(&mut self.this_minute, &mut self.last_minute);
            self.this_minute.0.reset();
        }
    }
}

/// What was logged last, so that the log isn't told again.
#[derive(Default)]
pub(super) struct Log {
    reason: Option<Reason>,
    awaited: Option<Awaited>,
    eviction_at_us: Option<i64>,
    disk_is_failing: bool,
    /// A second on the steady clock, and the changes that operators made in it.
    second: i64,
    changes: u32,
}

impl Node {
    pub fn info(&mut self, now: Now) -> Info<'_> {
        Info {
            waiters: self.waits(),
            bound_leases: self.leases.bound_leases(),
            long_leases: match self.journal.is_written() {
                true => self.leases.long_leases(),
                false => self.pace.long_leases_written,
            },
            indexed_leases: self.leases.len(),
            inboxes: self.inboxes.count(),
            inbox_events: self.inboxes.events(),
            pause: self.leadership.longest_pause(now),
            grace_ms: self.settings.grace_ms(),
            default_ttl_ms: self.settings.default_ttl_ms,
            primary_lease: self.leadership.report(now),
            awaited: self.leadership.awaited(now),
            journal_works: self.journal.failure().is_none(),
            damaged_journals: self.run.damaged_files,
            confirms_all: self.leadership.confirms_all() || self.journal.may_claim_all_leases(),
            has_every_lease: self.leadership.is_standby() || self.journal.claims_all_leases(),
            counters: &self.counters,
        }
    }

    pub fn totals(&self) -> &Totals {
        &self.counters.totals
    }

    /// Makes the counters what they would be had they been reset a moment ago, when these were the totals.
    pub fn count_from(&mut self, then: Totals) {
        let Counters { totals: now, latest_waits_ms, this_minute, last_minute, .. } =
            &mut self.counters;
        *now = Totals {
            granted: now.granted - then.granted,
            handed_off: now.handed_off - then.handed_off,
            released: now.released - then.released,
            expired: now.expired - then.expired,
            refused: now.refused - then.refused,
            timed_out: now.timed_out - then.timed_out,
            refresh_lost: now.refresh_lost - then.refresh_lost,
            evicted_keys: now.evicted_keys - then.evicted_keys,
        };
        (*this_minute, *last_minute) = Default::default();
        for &waited_ms in latest_waits_ms.iter().take(now.handed_off as usize) {
            this_minute.0.saturating_record(waited_ms);
        }
    }

    pub(super) fn log(&mut self, level: LogLevel, text: String) {
        self.actions.push_back(Action::Log(level, text));
    }

    /// Says whether the reason for a pause has changed, or gone.
    pub(super) fn log_pause(&mut self, pause: Option<Pause>, awaited: Option<Awaited>) -> bool {
        if std::mem::replace(&mut self.log.awaited, awaited) != awaited
            && let Some(awaited) = awaited
        {
            let text = format!("this server has no proof that it is still the primary. {awaited}");
            self.log(LogLevel::Warning, text);
        }
        let reason = pause.map(|pause| pause.reason);
        if std::mem::replace(&mut self.log.reason, reason) == reason {
            return false;
        }
        match pause {
            None => self.log(LogLevel::Notice, "grace period over".into()),
            Some(Pause { reason: Reason::Eviction, .. }) => {}
            Some(Pause { reason, left_ms }) => {
                let effect = match reason {
                    Reason::RoleInDoubt => "no grants and no refreshes".into(),
                    _ => format!("no grants for {left_ms} ms"),
                };
                self.log(LogLevel::Warning, format!("grace period after {reason}: {effect}"));
            }
        }
        true
    }

    pub(super) fn log_change(&mut self, caller: &Caller, name: &Name, change: &str) {
        let second = self.now.steady_us / 1_000_000;
        if std::mem::replace(&mut self.log.second, second) != second {
            self.log.changes = 0;
        }
        self.log.changes += 1;
        if self.log.changes <= CHANGES_PER_SECOND {
            let user = Shown::new(caller.user.as_deref().unwrap_or_default());
            let (shown, db) = (Shown::new(name.bytes()), name.db());
            self.log(
                LogLevel::Notice,
                format!("'{shown}' in database {db}: user '{user}' {change}"),
            );
        } else if self.log.changes == CHANGES_PER_SECOND + 1 {
            self.log(LogLevel::Notice, "further changes in this second are not logged".into());
        }
    }

    pub(super) fn log_eviction(&mut self, name: &Name) {
        let now_us = self.now.steady_us;
        if self.log.eviction_at_us.is_none_or(|at_us| now_us - at_us > EVICTIONS_QUIET_US) {
            self.log.eviction_at_us = Some(now_us);
            let text = format!(
                "grace period for '{}' after {}: no grants for {} ms. Use maxmemory-policy noeviction.",
                Shown::new(name.bytes()),
                Reason::Eviction,
                self.settings.grace_ms()
            );
            self.log(LogLevel::Warning, text);
        }
    }

    pub(super) fn log_disk_failure(&mut self) {
        let failure = self.journal.failure();
        match (std::mem::replace(&mut self.log.disk_is_failing, failure.is_some()), failure) {
            (false, Some(error)) => self.log(
                LogLevel::Warning,
                format!(
                    "can't write to dir, where the module records crashes and long leases: {error}"
                ),
            ),
            (true, None) => self.log(LogLevel::Notice, "dir takes writes again".into()),
            _ => {}
        }
    }
}
