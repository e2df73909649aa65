//! `semaphore.confirm all`: the primary confirms every lease, so a replica that was in sync needs no grace
//! period when it is promoted. `standby` is that replica's side.

use super::replicas::AddressDigest;
use super::standby::Link;
use super::timing::{LATE_NEWS_US, OVERDUE_US, REPLICA_TIMEOUT_US};
use super::{Leadership, Message, NodeId, Outgoing};
use crate::Now;

/// The primary's side.
#[derive(Debug, Default)]
pub(super) struct ConfirmAll {
    /// The setting.
    is_wanted: bool,
    /// It outlasts the setting for as long as a replica may count on it.
    is_in_force: bool,
    /// The keys have every lease, and a restart would know that replicas may count on that.
    pub may_name_replicas: bool,
    /// When the first notice went out that named no replica, after some that did. `i64::MAX` is "not yet".
    named_until_us: Option<i64>,
}

impl ConfirmAll {
    pub fn on_notice_sent(&mut self, names_replicas: bool, now_us: i64) {
        self.named_until_us = match names_replicas {
            true => Some(i64::MAX),
            false => self.named_until_us.map(|until_us| until_us.min(now_us)),
        };
    }
}

/// On a primary.
impl Leadership {
    pub fn confirms_all(&self) -> bool {
        self.confirm_all.is_in_force
    }

    pub fn set_confirms_all(&mut self, is_wanted: bool) {
        self.confirm_all.is_wanted = is_wanted;
        self.update_confirm_all();
    }

    /// The last run confirmed every lease, so its replicas may still count on that.
    pub fn resume_confirming_all(&mut self, now: Now) {
        self.confirm_all.named_until_us = Some(now.steady_us);
        self.update_confirm_all();
    }

    /// Whether no other server may have answered a live lease that this one lacks.
    pub fn knows_every_lease(&self, now: Now) -> bool {
        self.is_primary
            && self.longest_grace(now).is_none()
            && !self.lease.sentinels.have_chosen_another()
    }

    pub fn allow_naming_replicas(&mut self, is_allowed: bool) {
        self.confirm_all.may_name_replicas = is_allowed;
    }

    pub(super) fn update_confirm_all(&mut self) {
        let ConfirmAll { is_wanted, is_in_force, named_until_us, .. } = &mut self.confirm_all;
        named_until_us.take_if(|&mut until_us| {
            !self.is_primary || self.lease.replicas.have_until_us() > until_us
        });
        *is_in_force = *is_wanted || named_until_us.is_some();
        self.lease.replicas_may_inherit = *is_in_force;
    }

    /// Whether replicas should get a notice three times a second.
    pub(super) fn keeps_standbys(&self) -> bool {
        self.confirm_all.is_wanted && self.has_voters() && self.has_replicas()
    }

    /// The replicas that may take over without a grace period. A silent one is left out well before it is
    /// dropped, so that a cluster's primaries have heard of that when their word drops it.
    pub(super) fn standbys(&self, now: Now) -> Vec<AddressDigest> {
        let may_name = self.keeps_standbys()
            && self.confirm_all.may_name_replicas
            && self.predecessor.is_none()
            && self.lease.is_proven(now.steady_us);
        match may_name {
            true => self.lease.replicas.answering_since(now.steady_us - REPLICA_TIMEOUT_US),
            false => Vec::new(),
        }
    }

    /// What goes to another primary of the cluster together with each question.
    pub(super) fn send_with_question(&mut self, node: &NodeId, now: Now) {
        if self.confirms_all() {
            let message = Message::Standbys { replicas: self.standbys(now) };
            self.outgoing.push(Outgoing::Send(Some(node.clone()), message));
        }
        if self.standby.in_sync.is_some()
            && let Some(replica) = self.standby.own_address
            && let Some(primary) = self.lease.peers.last_primary.clone()
        {
            let message = Message::WasStandby { primary, replica };
            self.outgoing.push(Outgoing::Send(Some(node.clone()), message));
        }
    }
}

/// On a replica, and just after its promotion.
impl Leadership {
    /// At every tick.
    pub fn on_link(&mut self, link: Link, now: Now) {
        self.standby.on_joining(matches!(link, Link::Joining), now);
        if let Link::Up { notice, own_address } = link {
            self.standby.own_address = Some(AddressDigest::of(&own_address));
            if let Some(notice) = notice {
                self.on_notice(notice, now);
            }
        }
    }

    /// Whether a promotion would need no grace period, as far as this replica can tell.
    pub fn is_standby(&self) -> bool {
        !self.is_primary && self.standby.in_sync.is_some()
    }

    /// Ends the grace period of a promotion once the voters show that the old primary had not dropped this
    /// server, and now can't.
    pub(super) fn update_standby(&mut self, now: Now) {
        // The old primary needs a majority's word to drop a replica. A cluster's primaries remember that.
        // Sentinels don't, so there this server must never have been cut off from their majority.
        let (sentinels, peers) = (&self.lease.sentinels, &self.lease.peers);
        if !self.is_cluster
            && let heard_at_us = sentinels.majority_heard_at_us()
            && now.steady_us - heard_at_us > OVERDUE_US
        {
            match self.standby.promoted_at_us {
                Some(_) => self.standby.end_by(heard_at_us + LATE_NEWS_US),
                None => self.standby.doubt(now),
            }
        }
        self.standby.expire(now);
        let Some(promoted_at_us) = self.standby.promoted_at_us else { return };
        let inherited = self.standby.in_sync.take_if(|in_sync| match self.is_cluster {
            true => peers.meet_every_majority(in_sync.confirmed_by.len()),
            false => sentinels.majority_names_us(promoted_at_us),
        });
        if let Some(in_sync) = inherited {
            self.clock.add_lag(in_sync.clock_lead_ms, now);
            // The other replicas have heard of this promotion, or missed hellos, and are no standbys now.
            self.lease.replicas.stop_expecting();
            self.take_over(self.handover.proof_of_failover());
        }
    }
}
