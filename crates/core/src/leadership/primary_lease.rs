//! Being the primary is itself a lease. It runs for [`LEASE_US`] from the latest moment by which, provably,
//! no other server had been promoted.
//!
//! There are two proofs, and time alone is never one:
//! - A majority of the voters still took this server for the primary, long enough after that moment for
//!   the news of a promotion to have reached them.
//! - Every replica that could be promoted, in sync or not, still followed this server.
//!
//! Where there are no voters nothing promotes a replica by itself, and the lease has no end.

use std::fmt;

use super::cluster::Peers;
use super::replicas::Replicas;
use super::sentinels::Sentinels;
use super::timing::{
    ASK_EVERY_US, JITTER_US, LEASE_US, NEVER, OVERDUE_US, RENEW_US, REPLICA_TIMEOUT_US,
};
use super::voter::{Backing, Majority};

/// What a primary whose lease has run out is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    Voters,
    Demotion,
    ReplicasAfterStop,
    ReplicasAfterStall,
}

impl fmt::Display for Awaited {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Voters => {
                "It waits for a majority of its voters, the Sentinels or the cluster's primaries. If they \
                 are gone for good and no other server is the primary, call SEM.ENDGRACE."
            }
            Self::Demotion => {
                "The Sentinels name another server, so it waits to be made a replica. If that address is \
                 its own, set replica-announce-ip and replica-announce-port to it, or call SEM.ENDGRACE."
            }
            Self::ReplicasAfterStop => {
                "It waits for the replicas that could take over from its last stop, for up to a grace \
                 period. If none has been or will be promoted, call SEM.ENDGRACE."
            }
            Self::ReplicasAfterStall => "It waits for its replicas to answer, for up to 1 s.",
        })
    }
}

/// The lease as operators see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseReport {
    pub voters: usize,
    pub voters_backing: usize,
    pub replicas_in_sync: usize,
    pub replicas_out_of_sync: usize,
    /// `None` if it has no proof, or needs none.
    pub proof_age_ms: Option<i64>,
}

/// The replicas that the last stop allowed to take over without a grace period, and until when.
#[derive(Debug)]
pub(super) struct Successors {
    pub addresses: Vec<Box<str>>,
    pub until_us: i64,
}

#[derive(Debug)]
pub(super) struct PrimaryLease {
    pub replicas: Replicas,
    pub sentinels: Sentinels,
    pub peers: Peers,
    pub successors: Option<Successors>,
    /// Whether it knows how many replicas there are, without which they prove nothing.
    pub knows_its_replicas: bool,
    /// Whether one of them may take over without a grace period.
    pub replicas_may_inherit: bool,
    /// The moment that is proven. A promotion proves its own moment, and so does an operator's word.
    proof_us: i64,
    /// Proof for an earlier moment doesn't count, since the steady clock may have stood still.
    void_before_us: i64,
    stalled_until_us: i64,
    asked_at_us: i64,
    ends_at_us: i64,
    pub awaited: Awaited,
}

impl Default for PrimaryLease {
    fn default() -> Self {
        Self {
            replicas: Replicas::default(),
            sentinels: Sentinels::default(),
            peers: Peers::default(),
            successors: None,
            knows_its_replicas: false,
            replicas_may_inherit: false,
            proof_us: NEVER,
            void_before_us: NEVER,
            stalled_until_us: NEVER,
            asked_at_us: NEVER,
            ends_at_us: i64::MAX,
            awaited: Awaited::Voters,
        }
    }
}

impl PrimaryLease {
    pub fn has_voters(&self) -> bool {
        self.sentinels.count() > 0 || self.peers.are_voters()
    }

    fn backings(&self, now_us: i64) -> Vec<Backing> {
        if self.peers.are_voters() {
            self.peers.backings(now_us)
        } else {
            self.sentinels.backings()
        }
    }

    pub fn has_expired(&self, now_us: i64) -> bool {
        now_us >= self.ends_at_us
    }

    /// Whether the voters or the replicas have shown lately that there is no successor.
    pub fn is_proven(&self, now_us: i64) -> bool {
        let is_fresh = !self.has_voters() || now_us - self.proof_us < LEASE_US;
        is_fresh && self.successors.is_none() && !self.sentinels.have_chosen_another()
    }

    pub fn is_backed(&self, now_us: i64) -> bool {
        now_us - Majority::of(&self.backings(now_us)).proof_us < LEASE_US
    }

    /// Whether the primary that this server replaced at that time can get no more proof: the voters have
    /// turned to this one, or it has come to follow this one with all the other replicas.
    pub fn has_displaced_predecessor(&self, promoted_at_us: i64, now_us: i64) -> bool {
        if self.peers.are_voters() {
            return self.is_backed(now_us);
        }
        let all_follow = self.knows_its_replicas && self.replicas.proof_us() > Some(promoted_at_us);
        !self.has_voters() || all_follow || self.sentinels.majority_names_us(promoted_at_us)
    }

    pub fn report(&self, now_us: i64) -> LeaseReport {
        let backings = self.backings(now_us);
        let replicas_in_sync = self.replicas.count_in_sync();
        let has_proof = self.has_voters() && self.proof_us > NEVER;
        LeaseReport {
            voters: backings.len(),
            voters_backing: match self.peers.are_voters() {
                true => self.peers.count_willing(now_us),
                false => backings.iter().filter(|it| now_us - it.proof_us() < LEASE_US).count(),
            },
            replicas_in_sync,
            replicas_out_of_sync: self.replicas.count() - replicas_in_sync,
            proof_age_ms: has_proof.then(|| (now_us - self.proof_us) / 1000),
        }
    }

    /// A term begins or ends. Only what is known of the voters carries over.
    pub fn change_role(&mut self) {
        let sentinels = std::mem::take(&mut self.sentinels);
        *self = Self { sentinels, peers: std::mem::take(&mut self.peers), ..Self::default() };
        self.peers.discard_backing();
    }

    /// No other server has been promoted by now.
    pub fn vouch(&mut self, now_us: i64) {
        self.proof_us = now_us;
    }

    /// An operator vouches for this server, and says that whoever is silent will not come back.
    pub fn drop_the_silent(&mut self, now_us: i64) {
        self.replicas.drop_from_sync(now_us - REPLICA_TIMEOUT_US);
        self.replicas.forget_missing();
        self.successors = None;
        self.stalled_until_us = NEVER;
        self.knows_its_replicas = true;
        self.sentinels.trust_those_heard(now_us);
        self.peers.drop_the_silent(now_us);
        self.vouch(now_us);
    }

    /// The calls in the server's buffers are about to be served. Safety doesn't need it, but an operator
    /// may have replaced a server that hung, so it first gives its replicas a moment to answer.
    pub fn on_stall(&mut self, now_us: i64) {
        self.stalled_until_us = now_us;
        if !self.has_voters() {
            self.replicas.forgive_silence();
        }
        self.replicas.ask(now_us);
    }

    /// The machine may have been suspended, which the steady clock doesn't count.
    pub fn on_clock_step(&mut self, now_us: i64) {
        self.void_before_us = now_us;
    }

    /// Draws the conclusions from what has been heard.
    pub fn recompute(&mut self, now_us: i64) {
        let end_us = if self.has_voters() {
            self.renew(now_us)
        } else {
            self.replicas.drop_from_sync(now_us - REPLICA_TIMEOUT_US);
            self.replicas.forget_missing();
            i64::MAX
        };
        let proof_us = if self.has_voters() { self.proof_us } else { now_us };
        self.successors.take_if(|them| {
            proof_us >= them.until_us || self.replicas.have_followed(&them.addresses)
        });
        let awaits_answers = self.replicas.have_until_us() < self.stalled_until_us
            && now_us - self.stalled_until_us <= REPLICA_TIMEOUT_US;
        (self.ends_at_us, self.awaited) = if self.sentinels.have_chosen_another() {
            (NEVER, Awaited::Demotion)
        } else if self.successors.is_some() {
            (NEVER, Awaited::ReplicasAfterStop)
        } else if awaits_answers && now_us < end_us {
            (NEVER, Awaited::ReplicasAfterStall)
        } else {
            (end_us, Awaited::Voters)
        };
    }

    /// Takes the two proofs, and gives the lease's end.
    fn renew(&mut self, now_us: i64) -> i64 {
        if self.sentinels.have_chosen_another() {
            return NEVER;
        }
        let voters = Majority::of(&self.backings(now_us));
        if now_us - voters.proof_us < LEASE_US {
            self.knows_its_replicas = true;
            self.sentinels.admit_newcomers(voters.proof_us, now_us);
        }
        // A grace period covers the lease's last seconds, but no long lease that the next primary lacks.
        // So a replica is waited for until its silence is known to be no part of a failover.
        let mut silent_before_us = voters.calm_proof_us;
        if self.replicas_may_inherit && !self.peers.are_voters() {
            // A Sentinel that is silent too may be cut off together with the replica, and promote it. So
            // the replica gets the time to miss the other Sentinels.
            silent_before_us = voters.unanimous_calm_proof_us.max(silent_before_us - OVERDUE_US);
        }
        self.replicas.drop_from_sync(silent_before_us);

        let by_replicas_us = match self.replicas.proof_us() {
            // A cluster lists every replica. A Sentinel may know of one that this server never saw.
            listed_us if self.peers.are_voters() => listed_us.unwrap_or(now_us),
            Some(proof_us) if self.knows_its_replicas => proof_us,
            _ => NEVER,
        };
        self.proof_us = self.proof_us.max(voters.proof_us).max(by_replicas_us);
        if self.proof_us < self.void_before_us { NEVER } else { self.proof_us + LEASE_US }
    }

    /// Whether the voters' word is needed, to keep the lease or to drop a replica.
    pub fn needs_voters(&self, now_us: i64) -> bool {
        self.replicas.any_is_silent_since(now_us - JITTER_US)
            || self.has_expired(now_us)
            || now_us - self.proof_us > RENEW_US + 2 * JITTER_US
    }

    /// Whether to ask the replicas now. It is then taken as done.
    pub fn must_ask_replicas(&mut self, now_us: i64) -> bool {
        let is_due = |is_in_sync, every_us| {
            now_us - self.asked_at_us >= every_us
                && self.replicas.are_worth_asking(is_in_sync, self.has_voters(), now_us)
        };
        let is_due = is_due(true, ASK_EVERY_US) || is_due(false, REPLICA_TIMEOUT_US / 2);
        if is_due {
            self.asked_at_us = now_us;
            self.replicas.ask(now_us);
        }
        is_due
    }
}
