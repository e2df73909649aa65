//! The faults that should cost no lease, and no pause to speak of.

use std::ops::Range;

use rand::Rng;

use super::blow::Blow;
use crate::deployment::node::{self, insist};
use crate::deployment::poll;
use crate::history::{now, sleep_ms};

/// Longer than the pause that is allowed, so that a longer one shows.
const WATCH_MS: i64 = 3000;
/// Longer than a primary serves on its last proof, so that it needs another kind of proof.
const ABSENCE_MS: Range<i64> = 7000..8000;

impl Blow<'_> {
    pub fn free_handover(&mut self) {
        self.hand_over();
        self.watch();
    }

    pub fn free_slot_move(&mut self) {
        self.move_slot();
        self.watch();
    }

    pub fn slow_command(&mut self) {
        self.set_patience(true);
        let (began, seconds) = (now(), self.random.random_range(0.6..6.0));
        insist(self.primary(), &format!("DEBUG SLEEP {seconds}"));
        self.episode.blackout = began..now();
        if self.by_chance("then a replica restarts") {
            let replica = self.any_replica();
            self.restart(replica);
        }
        self.watch();
        self.set_patience(false);
    }

    pub fn replica_restart(&mut self) {
        let replica = self.any_replica();
        self.restart(replica);
        self.watch_it_return(replica);
    }

    pub fn replica_death(&mut self) {
        let replica = self.any_replica();
        self.deployment.node_mut(replica).kill();
        self.wait_ms(ABSENCE_MS);
        self.deployment.node_mut(replica).restart();
        self.watch_it_return(replica);
    }

    pub fn replica_partition(&mut self) {
        let replica = self.any_replica();
        let cut = self.cut_off(&[self.deployment.nodes()[replica].port()]);
        self.wait_ms(ABSENCE_MS);
        cut.heal();
        self.watch_it_return(replica);
    }

    fn watch_it_return(&mut self, replica: usize) {
        let replica = &self.deployment.nodes()[replica];
        poll("the replica is back", || node::is_in_sync(replica));
        self.watch();
    }

    fn watch(&mut self) {
        sleep_ms(WATCH_MS);
        self.episode.is_free = true;
        self.episode.healed = now();
    }
}
