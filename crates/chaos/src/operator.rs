//! Looks after one semaphore: checks its counts against its leases, revokes a holder now and then,
//! and clears away long leases that nobody uses, as when a failover lost their release.

use std::sync::atomic::{AtomicBool, Ordering};

use rand::Rng;
use rand::rngs::StdRng;
use testbed::Reply;

use crate::client::Client;
use crate::history::{FinalState, MS, Ttl, now, sleep_ms};
use crate::workload::GROUPS;

pub struct Operator<'a> {
    pub name: &'a str,
    pub client: Client<'a>,
    pub random: StdRng,
}

impl Operator<'_> {
    pub fn run(&mut self, stop: &AtomicBool) {
        while !stop.load(Ordering::Relaxed) {
            sleep_ms(500);
            self.inspect();
        }
    }

    /// Gives what it found, if it reached a primary.
    pub fn inspect(&mut self) -> Option<FinalState> {
        let group = self.random.random_range(0..GROUPS).to_string();
        let status = self.client.call(&format!("SEM.STATUS {} FULL GROUP {group}", self.name));
        // A replica can't count waiters.
        let Some(status) = status.filter(|status| !status.reply["waiters"].is_nil()) else {
            self.client.route.hang_up();
            return None;
        };
        self.check_counts(&status.reply, &group);
        status.reply["leases"].list().iter().for_each(|lease| self.consider(lease));
        let [used, holders, waiters] =
            ["used", "holders", "waiters"].map(|field| status.reply[field].int());
        Some(FinalState { used, holders, waiters })
    }

    fn check_counts(&self, status: &Reply, group: &str) {
        let leases = status["leases"].list();
        let permits = |lease: &Reply| lease["permits"].int();
        let in_group = leases.iter().filter(|lease| lease["group"] == group);
        if status["used"] != leases.iter().map(permits).sum::<i64>()
            || status["group_used"] != in_group.map(permits).sum::<i64>()
        {
            let name = self.name;
            self.client
                .context
                .note_unexpected(format!("{name}, group {group}, miscounts: {status:?}"));
        }
    }

    fn consider(&mut self, lease: &Reply) {
        let (context, owner) = (self.client.context, lease["owner"].text());
        let ttl_ms = context.settings.ttl_ms();
        let lapses_soon = (0..now() / MS + ttl_ms).contains(&lease["expires_at"].int());
        let is_in_use = context.owners().is_in_use(&owner);
        if !is_in_use && !lapses_soon {
            self.apply("SEM.RELEASE", &owner, "abandoned leases cleared");
        } else if is_in_use && self.random.random_ratio(1, 10) {
            // A revoked lease that was persistent gets the default TTL.
            context.owners().set_deadline(&owner, Ttl::Ms(ttl_ms).end(now()));
            self.apply("SEM.REVOKE", &owner, "leases revoked");
        }
    }

    fn apply(&mut self, command: &str, owner: &str, tally: &str) {
        let answer = self.client.call(&format!("{command} {} {owner}", self.name));
        if answer.is_some_and(|answer| answer.reply == 1) {
            self.client.context.tally(tally);
        }
    }
}
