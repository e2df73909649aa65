//! What the authority hears of other servers.

use super::{Action, Authority, Bulletin, Hello, Layout, Message, Position, Replica};
use crate::Now;

impl Authority {
    /// The replicas that are online, and how far this server's own stream has come.
    pub fn see_replicas(&mut self, own_offset: i64, online: &[Replica], now: Now) {
        if self.is_primary {
            self.mandate.replicas.look(own_offset, online, now);
            self.mandate.weigh(now);
        }
    }

    /// A replica has connected, or a bulletin could not be sent.
    pub fn must_tell_replicas(&mut self) {
        self.told.take_if(|_| !self.is_cluster);
    }

    /// Answers wait for writes that have taken the stream as far as `own_offset`.
    pub fn must_confirm(&mut self, own_offset: i64, now: Now) {
        self.mandate.replicas.mark_write(own_offset, now);
        self.mandate.replicas.ask(now);
        self.actions.push(Action::AskReplicas);
    }

    pub fn hear_hello(&mut self, hello: Hello, now: Now) {
        if !self.is_cluster {
            self.mandate.hear_hello(hello, self.is_primary, now);
            self.mandate.weigh(now);
        }
    }

    pub fn hear_sentinel_connect(&mut self) {
        self.mandate.sentinels.discard_backing();
    }

    /// `REPLICAOF NO ONE`, which Sentinel sends to its choice even if that is the primary already.
    pub fn hear_appointment(&mut self, now: Now) {
        self.mandate.sentinels.chosen_at_us = Some(now.steady_us);
    }

    pub fn hear_bulletin(&mut self, bulletin: Bulletin, now: Now) {
        self.succession.hear_bulletin(bulletin, now);
    }

    /// `PSYNC ... FAILOVER`, with which a primary that has stopped at this point has us promoted.
    pub fn hear_failover_request(&mut self, at: Position) {
        self.succession.hear_failover_request(at);
    }

    /// Says whether this node has gained slots.
    pub fn see_layout(&mut self, layout: Layout) -> bool {
        let before = self.layout().0.iter().find(|owner| owner.is_me);
        let is_new = |slot| !before.is_some_and(|before| before.owns(slot));
        let has_gained = layout.own_slots() != self.layout().own_slots()
            && layout.own_slots().iter().cloned().flatten().any(is_new);
        if has_gained {
            self.told = self.told.map(|(end_us, _)| (end_us, i64::MIN / 4));
        }
        self.grace.follow_own_slots(layout.own_slots());
        self.mandate.peers.see(layout);
        has_gained
    }

    pub fn receive(&mut self, sender: &str, message: Message, now: Now) {
        match message {
            Message::Question { asked_us } => {
                let agrees = self.layout().owner(sender).is_some_and(|owner| !owner.is_failing);
                self.actions
                    .push(Action::Send(Some(sender.into()), Message::Answer { asked_us, agrees }));
            }
            Message::Answer { asked_us, agrees } => {
                self.mandate
                    .peers
                    .hear(sender, Some(asked_us).filter(|&at_us| agrees && at_us <= now.steady_us));
                self.mandate.weigh(now);
            }
            Message::Grace { left_ms, slots } => {
                // A replaced primary that restarts still takes the slots for its own, for a moment.
                if let Some(owner) = self.mandate.peers.layout.owner(sender) {
                    let owned = slots.into_iter().flatten().filter(|&slot| owner.owns(slot));
                    self.grace.announce(owned, left_ms.into(), now);
                }
            }
            Message::StoodDown { at, left_ms } => {
                self.succession.hear_stood_down(at, left_ms, now);
                self.accept_proof(now);
            }
        }
    }
}
