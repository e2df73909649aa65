//! The beginning and the end of a term: a start, a promotion, a demotion, a stop, and an operator's word.

use super::grace::Grace;
use super::handover::Handover;
use super::primary_lease::Successors;
use super::sentinels::Sentinels;
use super::standby::Standby;
use super::timing::{LEASE_US, MARGIN_MS, NEWS_US};
use super::{KnownServers, Leadership, Message, Outgoing, Position, Predecessor, Promotion};
use crate::{Now, Reason, Term};

impl Leadership {
    pub fn new(grace_ms: i64, is_primary: bool, is_cluster: bool, now: Now) -> Self {
        let mut leadership =
            Self { grace_ms, is_primary, is_cluster, first_token: now.unix_us, ..Self::default() };
        leadership.term = Term { id: now.unix_us, since: 0 };
        leadership.clock.take_step(now);
        leadership.standby.doubt(now);
        leadership
    }

    /// The server has come up. A primary that had voters has no proof until it hears from them.
    pub fn started(&mut self, known: KnownServers, now: Now) {
        self.lease.sentinels = Sentinels::after_restart(known.sentinels, now.steady_us);
        if !self.is_primary {
            return self.lease.sentinels.change_role(false, now.steady_us);
        }
        self.lease.replicas.expect(known.replicas, now.steady_us);
        if let Some((addresses, until)) = known.successors {
            // A wall clock that was set back must not make the wait endless.
            let left_ms = (until - now.unix_ms()).min(self.grace_ms.max(MARGIN_MS) * 2);
            self.lease.successors =
                Some(Successors { addresses, until_us: now.steady_us + left_ms * 1000 });
            self.successors_until = until;
        }
        self.recompute(now);
    }

    /// A replica has none.
    pub fn term(&self) -> Option<Term> {
        self.is_primary.then_some(self.term)
    }

    /// Nothing was lost since the term with this id began.
    pub fn continue_term(&mut self, id: i64) {
        self.term.id = id;
        self.must_tell_again();
    }

    /// For a start that may have lost leases.
    pub fn begin_grace(&mut self, reason: Reason, end_us: i64) {
        self.grace.begin(reason, end_us);
    }

    /// `inherited` is how much of its old primary's stream it has.
    pub fn promoted(&mut self, inherited: Position, is_by_sentinel: bool, now: Now) {
        self.change_role(true, is_by_sentinel, now);
        let notice = self.handover.on_promotion(inherited, now);
        let grace_ms = self.grace_ms.max(notice.map_or(0, |notice| notice.grace_ms));
        self.grace.begin_for_promotion(now.steady_us + grace_ms * 1000);
        self.predecessor = Some(Predecessor { replaced_at_us: now.steady_us, grace_ms });
        self.lease.knows_its_replicas = notice.is_some();
        self.standby.promoted_at_us = Some(now.steady_us);
        if notice.is_none() || !self.lease.has_voters() {
            self.standby.doubt(now);
        }
        if self.lease.has_voters() {
            let siblings = notice.map_or(0, |notice| notice.replicas.saturating_sub(1));
            self.lease.replicas.expect_after_promotion(siblings, now.steady_us);
        }
        self.lease.vouch(now.steady_us);
        self.promotion = Some(Promotion { is_by_failover: false, lease_has_held: true });
        // Under Sentinel the proof of a stop waits for the news, which voids it on the other replicas.
        if !self.has_sentinels() {
            self.accept(self.handover.proof_of_stop());
        }
        self.accept(self.handover.proof_of_cluster_failover());
        self.recompute(now);
    }

    /// The command that promoted this server came from the old primary, which now follows it. One that the
    /// Sentinels had replaced already has nothing to hand over.
    pub fn on_predecessor_joined(&mut self) {
        if let Some(promotion) = &mut self.promotion
            && !self.handover.was_superseded_by(self.lease.sentinels.epoch())
        {
            promotion.is_by_failover = true;
            self.predecessor = None;
            self.lease.sentinels.inherit_config();
            self.accept(self.handover.proof_of_failover());
        }
    }

    /// For a proof that this server has all that its predecessor wrote.
    pub(super) fn accept(&mut self, proof: Option<i64>) {
        if let Some(id) = proof.and(self.handover.term()) {
            self.continue_term(id);
        }
        self.take_over(proof);
    }

    /// The promotion needs no grace period of its own.
    pub(super) fn take_over(&mut self, proof: Option<i64>) {
        if let Some(end_us) = proof {
            self.predecessor = None;
            self.standby.in_sync = None;
            self.grace.shorten_for_handover(end_us);
        }
    }

    /// The predecessor's last proof can be for a moment just before now, so its last ordinary lease may end
    /// almost a grace period from now.
    pub(super) fn outwait_predecessor(&mut self, now: Now) {
        let Some(Predecessor { replaced_at_us, grace_ms }) = self.predecessor else { return };
        let last_lease_us = LEASE_US - NEWS_US + (grace_ms - MARGIN_MS) * 1000;
        self.grace.begin_for_promotion(now.steady_us + last_lease_us);
        if self.lease.has_displaced_predecessor(replaced_at_us, now.steady_us) {
            self.predecessor = None;
        }
    }

    /// It has become a replica, or been given another primary. `at` is the end of its own stream.
    pub fn demoted(&mut self, at: Position, now: Now) {
        if self.is_primary && self.is_cluster {
            let left_ms = self.left_ms(now).try_into().unwrap_or(u32::MAX);
            self.outgoing.push(Outgoing::Send(None, Message::StoodDown { at, left_ms }));
        }
        self.change_role(false, false, now);
        self.grace = Grace::default();
        self.handover = Handover::default();
        self.standby = Standby::default();
        self.standby.doubt(now);
        self.update_confirm_all();
    }

    fn change_role(&mut self, is_primary: bool, is_by_sentinel: bool, now: Now) {
        self.is_primary = is_primary;
        self.first_token = now.unix_us;
        self.term = Term { id: now.unix_us, since: now.unix_ms() + MARGIN_MS };
        self.told = None;
        self.predecessor = None;
        self.served_with_proof = false;
        self.promotion = None;
        self.lease.change_role();
        self.lease.sentinels.change_role(is_by_sentinel, now.steady_us);
    }

    /// The server is stopping, and writes nothing more. Says whether its replicas may be told so, once the
    /// journal has [`Self::known_servers`]. A primary that may have been replaced has nothing to hand over.
    pub fn hand_over(&mut self, now: Now) -> bool {
        let addresses = self.lease.replicas.connected();
        let has_proof = self.served_with_proof || self.lease.is_proven(now.steady_us);
        let has_rival = self.predecessor.is_some() || self.lease.sentinels.have_chosen_another();
        if addresses.is_empty() || self.grace_ms == 0 || !has_proof || has_rival {
            return false;
        }
        self.lease.successors = Some(Successors { addresses, until_us: self.grace_end_us(now) });
        self.successors_until = now.unix_ms() + self.grace_ms;
        true
    }

    /// `SEM.ENDGRACE`. Says whether there was anything to end.
    pub fn end_grace(&mut self, now: Now) -> bool {
        let was_paused = self.longest_pause(now).is_some();
        self.grace = Grace::default();
        self.predecessor = None;
        if self.is_primary {
            self.lease.drop_the_silent(now.steady_us);
            self.must_tell_again();
            self.recompute(now);
        }
        was_paused
    }
}
