//! What this server hears of the others: its replicas, its primary, the Sentinels and a cluster's nodes.

use super::sentinels::Decision;
use super::{
    Hello, Layout, Leadership, Message, Outgoing, PrimaryNotice, Promotion, Replica,
    SentinelConnections,
};
use crate::{Now, Reason};

impl Leadership {
    /// The replicas that are connected, and how far this server's own stream has come.
    pub fn on_replicas(&mut self, own_offset: i64, connected: &[Replica], now: Now) {
        if self.is_primary {
            self.lease.replicas.update(own_offset, connected, now.steady_us);
            self.recompute(now);
        }
    }

    /// A replica or a slot has come, or a notice could not be sent.
    pub fn must_tell_again(&mut self) {
        if let Some(told) = &mut self.told {
            told.grace_ms = -1;
        }
    }

    /// How far the online replicas have come. It is far cheaper than [`Self::on_replicas`].
    pub fn on_offsets(&mut self, online: &mut [Replica], now: Now) {
        self.lease.replicas.update_offsets(online, now.steady_us);
        if self.lease.has_expired(now.steady_us) {
            self.recompute(now);
        }
    }

    /// Answers wait for writes that have taken the stream as far as `own_offset`.
    pub fn must_confirm(&mut self, own_offset: i64, now: Now) {
        self.lease.replicas.mark_write(own_offset, now.steady_us);
        self.lease.replicas.ask(now.steady_us);
        self.outgoing.push(Outgoing::AskReplicas);
    }

    /// Before there were voters nobody could be promoted. The first look can't tell how long they have
    /// been there.
    fn on_voters_changed(&mut self, had_voters: bool, now: Now) {
        if std::mem::replace(&mut self.has_looked_for_voters, true) && !had_voters {
            self.lease.vouch(now.steady_us);
        }
        self.recompute(now);
    }

    pub fn on_sentinel_connections(&mut self, mut connections: SentinelConnections, now: Now) {
        let had_voters = self.has_voters();
        // Where the server can't tell who is connected, it takes no risk for a promotion that can't happen.
        if self.is_primary && !had_voters && self.lease.replicas.is_empty() {
            connections.unnamed = 0;
        }
        self.lease.sentinels.on_connections(connections, now.steady_us);
        self.on_voters_changed(had_voters, now);
    }

    /// A hello that the server has accepted. It arrived at `at_us`, which may be a moment ago.
    pub fn on_hello(&mut self, hello: Hello, at_us: i64, now: Now) {
        self.recompute(now);
        let epoch = self.lease.sentinels.epoch();
        match self.lease.sentinels.on_hello(hello, self.is_primary, at_us) {
            Some(Decision::ForUs { is_next }) => match self.promotion.take() {
                Some(Promotion { lease_has_held: true, .. }) => {
                    self.accept(self.handover.proof_of_stop())
                }
                Some(_) if is_next => {}
                // They may have taken another server for the primary meanwhile.
                _ => self.grace.begin(Reason::Promotion, self.grace_end_us(now)),
            },
            Some(Decision::ForAnother) => {
                self.handover.forget_stop();
                self.standby.doubt(now);
                self.promotion = None;
            }
            None => {}
        }
        if self.lease.sentinels.epoch() != epoch {
            self.must_tell_again();
        }
        self.recompute(now);
    }

    /// The last that its primary has sent. It is read at every tick, and as their connection ends.
    pub fn on_notice(&mut self, notice: PrimaryNotice, now: Now) {
        if !self.handover.has_read(&notice) {
            self.standby.on_notice(&notice, now);
            self.handover.on_notice(notice, now);
        }
    }

    /// Says whether this node has gained slots.
    pub fn on_layout(&mut self, layout: Layout, now: Now) -> bool {
        let before = self.layout().owners.iter().find(|owner| owner.is_me);
        let is_new = |slot| !before.is_some_and(|before| before.owns(slot));
        let has_gained = layout.own_slots() != self.layout().own_slots()
            && layout.own_slots().iter().cloned().flatten().any(is_new);
        if has_gained {
            self.must_tell_again();
        }
        self.grace.follow_own_slots(layout.own_slots());
        let had_voters = self.has_voters();
        self.lease.peers.on_layout(layout, now.steady_us);
        if self.is_primary && self.has_voters() {
            self.lease.replicas.expect(self.layout().own_replicas, now.steady_us);
        }
        self.on_voters_changed(had_voters, now);
        has_gained
    }

    pub fn receive(&mut self, sender: &str, message: Message, now: Now) {
        match message {
            Message::Question { asked_us } => {
                let agrees = self.layout().owner(sender).is_some_and(|owner| !owner.is_failing);
                let answer = Message::Answer { asked_us, agrees };
                self.outgoing.push(Outgoing::Send(Some(sender.into()), answer));
            }
            Message::Answer { asked_us, agrees } => {
                self.lease.peers.on_answer(sender, asked_us, agrees, now.steady_us);
                self.recompute(now);
            }
            Message::Grace { left_ms, slots } => {
                // A replaced primary that restarts still takes the slots for its own, for a moment.
                if let Some(owner) = self.lease.peers.layout.owner(sender) {
                    let owned = slots.into_iter().flatten().filter(|&slot| owner.owns(slot));
                    self.grace.announce(owned, left_ms.into(), now);
                }
            }
            Message::StoodDown { at, left_ms } => {
                self.handover.on_stood_down(at, left_ms, now);
                self.accept(self.handover.proof_of_cluster_failover());
            }
            Message::Standbys { replicas } => {
                self.lease.peers.on_standbys(sender, replicas, now.steady_us);
            }
            Message::WasStandby { primary, replica } if self.layout().owner(sender).is_some() => {
                let was_standby = self.lease.peers.was_standby(&primary, replica);
                let answer = Message::StandbyAnswer { was_standby };
                self.outgoing.push(Outgoing::Send(Some(sender.into()), answer));
            }
            Message::WasStandby { .. } => {}
            Message::StandbyAnswer { was_standby: false } => self.standby.doubt(now),
            Message::StandbyAnswer { was_standby: true } => {
                if let Some(in_sync) = &mut self.standby.in_sync {
                    in_sync.confirmed_by.insert(sender.into());
                }
                self.recompute(now);
            }
        }
    }
}
