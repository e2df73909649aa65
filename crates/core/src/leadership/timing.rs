//! The times on which the primary's lease rests, and how they must relate. docs/internals/safety.md explains each.
//!
//! The first group describes the servers, the second is our choice, and the rest follow from those.

/// A moment before all others, from which a duration can still be taken.
pub(super) const NEVER: i64 = i64::MIN / 4;

/// A Sentinel greets a server this long after its last hello was answered.
pub(super) const HELLO_PERIOD_US: i64 = 2_000_000;
/// A server's or a Sentinel's timer and a healthy network delay a message by less than this together.
pub(super) const JITTER_US: i64 = 300_000;
/// The voters who allowed a promotion know of it within this time. Sentinel looks once a second.
pub(super) const NEWS_US: i64 = 1_500_000;
/// Sentinel demotes a second primary within this time: it looks every 10 s, and first waits for 8 s.
pub(super) const DEMOTION_US: i64 = 30_000_000;

/// How much longer than an ordinary lease the grace period is.
pub const MARGIN_MS: i64 = 5_000;
/// How long a primary serves after the moment for which it has proof.
pub(super) const LEASE_US: i64 = 4_000_000;
/// How long to wait for a silent replica where there are no voters, and after a stall.
pub(super) const REPLICA_TIMEOUT_US: i64 = 1_000_000;
/// How long a silent Sentinel still counts as a voter, while a majority backs the primary without it.
pub(super) const VOTER_TIMEOUT_US: i64 = 600_000_000;

/// How old a notice may seem when a replica reads it, by a delay or by a difference of the clocks.
pub(super) const FRESH_NOTICE_MS: i64 = 1_000;
/// How long a replica stays a standby while its primary is silent.
pub(super) const LONGEST_FAILOVER_US: i64 = 120_000_000;

/// A Sentinel that has not greeted for this long is absent.
pub(super) const OVERDUE_US: i64 = HELLO_PERIOD_US + JITTER_US;
/// A promotion closes the Sentinels' connections, which delays their next hellos. A majority that names the
/// standby within this time of its last hellos has not backed the old primary for long enough to drop it.
pub(super) const LATE_NEWS_US: i64 = OVERDUE_US + NEWS_US - JITTER_US;
/// Proof that is this old is renewed by asking.
pub(super) const RENEW_US: i64 = LEASE_US / 2;
/// The least time between two questions to the same server. It is just under the usual tick.
pub(super) const ASK_EVERY_US: i64 = 90_000;

// A replaced primary's last ordinary lease ends before its successor's grace period does, with a second
// to spare for news that is late and clocks that run at different speeds.
const _: () = assert!(LEASE_US + 1_000_000 <= MARGIN_MS * 1000);
// The Sentinels alone can keep the lease alive: each hello comes before the last one's proof runs out.
const _: () = assert!(NEWS_US + HELLO_PERIOD_US + JITTER_US <= LEASE_US);
// So can the replicas, which take two questions, and a cluster's primaries, which are asked after them.
const _: () = assert!(RENEW_US + 2 * (ASK_EVERY_US + JITTER_US) <= LEASE_US);
const _: () = assert!(NEWS_US <= RENEW_US && RENEW_US + 3 * JITTER_US <= LEASE_US);
// Hellos that were held up arrive closer together than two regular ones.
const _: () = assert!(2 * JITTER_US < HELLO_PERIOD_US);
// A silent replica is no longer named as a standby by the time that the voters' word can drop it.
const _: () = assert!(REPLICA_TIMEOUT_US + JITTER_US <= NEWS_US);
// A semaphore's keys outlive its leases by enough to make up for a successor's clock that is ahead.
const _: () = assert!(FRESH_NOTICE_MS <= crate::ledger::LEAST_SLACK_MS);
