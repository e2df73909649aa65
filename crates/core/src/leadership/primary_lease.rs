//! Being the primary is itself a lease: the *primary lease*. It runs for a few seconds from the last proof
//! that no replica had been promoted.
//!
//! The replicas give that proof by acknowledging. For one that is silent, *voters* stand in: the
//! Sentinels, or the cluster's primaries, half of whom no failover can do without. Once they have
//! backed this server past the start of a replica's silence, the replica is excused: nothing waits
//! for it, but from then on the primary lease rests on the voters. Where there are
//! no voters nothing promotes a replica by itself, so only a stall ends the primary lease, and briefly.

use super::cluster::Peers;
use super::replicas::{NEVER, Replicas};
use super::sentinels::{Hello, Sentinels};
use crate::Now;

const PRIMARY_LEASE_US: i64 = 4_000_000;
/// A healthy replica's own acknowledgements keep the proof younger than this.
const ASK_AFTER_US: i64 = 2_500_000;
const ASK_EVERY_US: i64 = 90_000;
/// Voters learn of a promotion that was forced within this time: Sentinel looks once a second.
const NEWS_US: i64 = 1_700_000;
/// How long to wait for a silent replica where there are no voters.
const WITHOUT_VOTERS_US: i64 = 1_000_000;
/// Sentinel demotes a server that it has replaced within about 20 s, so one that is left alone for this
/// long was not replaced.
const SUSPICION_US: i64 = 60_000_000;
/// Sentinel takes a replaced server's replicas away from it sooner than this.
const REPLICAS_STAY_US: i64 = 5_000_000;
/// After `FAILOVER`, Sentinel makes a failover of its own within `down-after-milliseconds` and 30 s.
const SECOND_FAILOVER_US: i64 = 120_000_000;

#[derive(Debug)]
pub(super) struct PrimaryLease {
    pub replicas: Replicas,
    pub sentinels: Sentinels,
    pub peers: Peers,
    /// The voters' proof, which never goes back.
    backed_at_us: i64,
    /// Since when this server may have been replaced by a replica that it doesn't know.
    suspect_since_us: Option<i64>,
    /// Until then, Sentinel may promote a replica's replica, whose leaving this server would not see.
    wary_until_us: i64,
    asked_at_us: i64,
    /// When the primary lease runs out.
    ends_at_us: i64,
}

impl Default for PrimaryLease {
    fn default() -> Self {
        Self {
            replicas: Replicas::default(),
            sentinels: Sentinels::default(),
            peers: Peers::default(),
            backed_at_us: NEVER,
            suspect_since_us: None,
            wary_until_us: NEVER,
            asked_at_us: NEVER,
            ends_at_us: i64::MAX,
        }
    }
}

impl PrimaryLease {
    pub fn has_voters(&self) -> bool {
        self.sentinels.count() > 0 || !self.peers.layout.0.is_empty()
    }

    pub fn has_expired(&self, now: Now) -> bool {
        now.steady_us >= self.ends_at_us
    }

    /// What was written before this time is on every replica that could be promoted.
    pub fn confirmed_us(&self, now: Now) -> i64 {
        if self.suspect_since_us.is_some() {
            return NEVER;
        }
        let is_wary = now.steady_us < self.wary_until_us;
        let settled_us = if is_wary { now.steady_us - NEWS_US } else { i64::MAX };
        self.replicas.have_until_us().unwrap_or(i64::MAX).min(settled_us)
    }

    /// A new term begins or ends. Only what is known of the voters carries over.
    pub fn change_role(&mut self, is_primary: bool, now: Now) {
        let (sentinels, peers) =
            (std::mem::take(&mut self.sentinels), std::mem::take(&mut self.peers));
        *self = Self { sentinels, peers, ..Self::default() };
        self.sentinels.trust_pending();
        self.sentinels.chosen_at_us = is_primary.then_some(now.steady_us);
    }

    /// An operator vouches for this server, and for nobody else.
    pub fn settle(&mut self, now: Now) {
        self.replicas.remove_from_sync(i64::MAX);
        self.replicas.write_off_out_of_sync();
        self.sentinels.trust_pending();
        self.suspect_since_us = None;
        self.recompute(now);
    }

    pub fn suspect(&mut self, now: Now) {
        self.suspect_since_us = Some(now.steady_us);
        self.backed_at_us = NEVER;
        self.recompute(now);
    }

    pub fn expect_second_failover(&mut self, now: Now) {
        self.sentinels.chosen_at_us = None;
        if self.sentinels.count() > 0 {
            self.wary_until_us = now.steady_us + SECOND_FAILOVER_US;
        }
    }

    pub fn on_hello(&mut self, hello: Hello, is_primary: bool, now: Now) {
        if self.sentinels.hear(hello, is_primary, now) {
            let is_wary = now.steady_us < self.wary_until_us;
            self.wary_until_us = self.wary_until_us.min(now.steady_us + NEWS_US);
            let replicas_would_tell = !is_wary && self.replicas.followed_at_us().is_some();
            if self.sentinels.have_failed_over() && !replicas_would_tell {
                self.suspect(now);
            }
        }
    }

    /// After a stall the server has requests in its buffers, and has yet to hear what happened meanwhile.
    pub fn discard_proof(&mut self, now: Now) {
        self.replicas.discard_proof(now);
        self.sentinels.discard_buffered(now);
        self.peers.discard_backing();
        self.backed_at_us = NEVER;
        self.recompute(now);
    }

    /// Draws the conclusions from what has been heard.
    pub fn recompute(&mut self, now: Now) {
        let now_us = now.steady_us;
        self.backed_at_us = self.backed_at_us.max(self.voters_proof_us(false, now));
        // A grace period covers the last seconds of a primary lease, but no long lease that the next primary lacks.
        self.replicas.remove_from_sync(self.voters_proof_us(true, now));
        if !self.has_voters() {
            self.replicas.write_off_out_of_sync();
        }
        self.recompute_suspicion(now);

        // The time by which the replicas alone show that none had been promoted.
        let followed_at_us = self.replicas.followed_at_us();
        let is_unseen = self.suspect_since_us.is_some() || self.replicas.any_is_out_of_sync();
        let proven_us = if is_unseen { NEVER } else { followed_at_us.unwrap_or(now_us) };
        let vouched_us = if self.sentinels.have_failed_over() {
            proven_us
        } else {
            followed_at_us.unwrap_or(now_us)
        };
        if self.sentinels.pending.as_ref().is_some_and(|&(_, heard_at_us)| vouched_us > heard_at_us)
        {
            self.sentinels.trust_pending();
        }
        if now_us - proven_us < PRIMARY_LEASE_US {
            self.sentinels.forget_silent(now);
        }
        self.ends_at_us = if self.has_voters() && (is_unseen || followed_at_us.is_some()) {
            proven_us.max(self.backed_at_us) + PRIMARY_LEASE_US
        } else if proven_us == NEVER {
            NEVER
        } else {
            i64::MAX
        };
    }

    /// The time by which half of the voters show that no replica had been promoted.
    fn voters_proof_us(&self, must_be_calm: bool, now: Now) -> i64 {
        let half = |mut times_us: Vec<i64>| {
            times_us.sort_unstable();
            times_us.get(times_us.len() / 2).copied()
        };
        // Sentinels can't be asked, but one that has heard the news would have connected anew by now.
        let by_sentinels = half(self.sentinels.backing_us(now.steady_us - NEWS_US, must_be_calm));
        let by_cluster = half(self.peers.backing_us(now)).map(|at_us| at_us - NEWS_US);
        by_sentinels.or(by_cluster).unwrap_or(now.steady_us - WITHOUT_VOTERS_US)
    }

    fn recompute_suspicion(&mut self, now: Now) {
        let Some(since_us) = self.suspect_since_us else { return };
        let replicas_stay =
            self.replicas.followed_at_us().is_some_and(|at_us| at_us - since_us > REPLICAS_STAY_US);
        if replicas_stay || now.steady_us - since_us > SUSPICION_US {
            self.sentinels.trust_pending();
        } else if self.backed_at_us <= since_us {
            return;
        }
        self.suspect_since_us = None;
    }

    /// Whether to ask the replicas now for the sake of the primary lease. It is then taken as done.
    pub fn must_ask_replicas(&mut self, now: Now) -> bool {
        let pending_us =
            self.sentinels.pending.as_ref().map_or(NEVER, |&(_, heard_at_us)| heard_at_us);
        let stale_us =
            if self.has_voters() { (now.steady_us - ASK_AFTER_US).max(pending_us) } else { NEVER };
        let is_due = now.steady_us - self.asked_at_us >= ASK_EVERY_US
            && self.replicas.is_worth_asking(stale_us);
        if is_due {
            self.asked_at_us = now.steady_us;
            self.replicas.ask(now);
        }
        is_due
    }
}
