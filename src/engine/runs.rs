//! This run of the server, between the one before and the next: what its start may have lost, and what
//! its stop will.

use std::net::IpAddr;

use redis_semaphore_core::authority::{LastRun, Watchers};
use redis_semaphore_core::{Authority, Now, Scheduler};

use super::guards;
use super::search::any_lease_may_be_live;
use crate::journal::{Findings, Journal, Loaded, ServerId, Stop, stamp};
use crate::server::Context;
use crate::settings;

/// The start of a grace period that begins only when loading ends.
const AFTER_LOADING: i64 = i64::MAX / 2;
/// How long a stop searches for a live lease: if nothing was saved, and otherwise.
const THOROUGH_SEARCH_MS: i64 = 500;
const BRIEF_SEARCH_MS: i64 = 20;

pub struct Run {
    last_run: LastRun,
    watchers: Option<Watchers>,
    /// The last run's grace period, which `CONFIG SET` may have made longer than ours.
    last_grace_ms: i64,
    /// On the steady clock.
    process_began_us: i64,
    was_loaded_at_start: bool,
    pub has_begun: bool,
    /// The snapshot holds every lease.
    pub is_saved: bool,
    is_saving: bool,
    /// An AOF that was turned on later may be unfinished.
    log_was_always_on: bool,
}

impl Run {
    /// Reads what earlier runs left, and hands it to the machines. The server's data may not be loaded yet.
    pub fn at_load(
        context: &Context,
        scheduler: &mut Scheduler,
        authority: &mut Authority,
        now: Now,
    ) -> (Self, Journal) {
        let server = context.server_info(c"server");
        let run_id = server.text("run_id").unwrap_or_default();
        let id = ServerId {
            port: server.number("tcp_port").unwrap_or(0),
            snapshot_name: snapshot_name(context),
        };
        let has_log = log_is_on(context);
        let loaded = if has_log {
            // Without its folder, the server adopts a single file, such as a backup.
            let single_file = || stamp(&context.config("appendfilename")?);
            Loaded::Log(stamp(&log_folder(context)).or_else(single_file))
        } else {
            Loaded::Snapshot(stamp(&id.snapshot_name))
        };
        let mut findings = Findings::gather(run_id, &id, loaded);
        let journal = Journal::new(run_id, id, settings::grace_ms(), &mut findings);

        let last_run = match findings.last_run {
            LastRun::Unknown if !guards::is_on("first-start") => LastRun::Clean,
            LastRun::SavedElsewhere if !guards::is_on("saved-data") => LastRun::Clean,
            last_run => last_run,
        };
        if !context.is_replica() {
            authority.started(last_run.reason_for_grace(false), AFTER_LOADING, None, now);
            if guards::is_on("journal") {
                scheduler.recover(findings.recovery, last_run != LastRun::Clean, now);
            }
        }
        let up_us = (server.number("uptime_in_seconds").unwrap_or(0) - 1).max(0) * 1_000_000;
        // Only a client can send MODULE LOAD.
        let was_loaded_at_start =
            context.server_info(c"clients").number("connected_clients") == Some(0);
        let run = Self {
            last_run,
            watchers: findings.watchers,
            last_grace_ms: findings.grace_ms,
            process_began_us: now.steady_us - up_us,
            was_loaded_at_start,
            has_begun: false,
            is_saved: was_loaded_at_start && !has_log && last_run == LastRun::Clean,
            is_saving: false,
            log_was_always_on: has_log,
        };
        (run, journal)
    }

    /// The server has its data and its users, and is about to serve.
    pub fn begin(&mut self, context: &Context, authority: &mut Authority, now: Now) {
        self.has_begun = true;
        if self.was_loaded_at_start {
            self.process_began_us = now.steady_us;
        }
        if !context.is_replica() {
            let reason = self.last_run.reason_for_grace(others_can_connect(context));
            let extra_us = (self.last_grace_ms - settings::grace_ms()).max(0) * 1000;
            authority.started(reason, self.process_began_us + extra_us, self.watchers.take(), now);
        }
    }

    /// Whether earlier runs' files have had their effect. A replica has no grace period but waits as
    /// long, since a file may be a neighbour's.
    pub fn has_served_the_past(&self, journal: &Journal, authority: &Authority, now: Now) -> bool {
        match self.last_run {
            LastRun::Clean | LastRun::Unknown if !journal.is_placed() => false,
            LastRun::Clean => true,
            _ => {
                now.ms_since(self.process_began_us) >= settings::grace_ms()
                    && authority.longest_grace(now).is_none()
            }
        }
    }

    /// An operator has ended the grace period.
    pub fn forgive_the_past(&mut self) {
        self.process_began_us = i64::MIN / 4;
    }

    pub fn follow_config(&mut self, context: &Context) {
        self.log_was_always_on = self.log_was_always_on && log_is_on(context);
    }

    pub fn save_started(&mut self) {
        self.is_saving = true;
    }

    pub fn save_ended(&mut self, succeeded: bool) {
        self.is_saved |= std::mem::take(&mut self.is_saving) && succeeded;
    }

    /// How a stop at this moment keeps the leases, if it does. A replica's may be behind, and if it
    /// restarts as a primary, that is a promotion.
    pub fn stop(&self, context: &Context, authority: &Authority, now: Now) -> Option<Stop> {
        if context.is_replica() || authority.longest_grace(now).is_some() {
            return None;
        }
        let info = context.server_info(c"persistence");
        let log_is_whole =
            self.log_was_always_on && info.text("aof_last_write_status") == Some("ok");
        let log = log_is_whole.then(|| stamp(&log_folder(context))).flatten();
        let snapshot = (self.is_saved && info.number("rdb_changes_since_last_save") == Some(0))
            .then(|| stamp(&snapshot_name(context)))
            .flatten();
        let saved = snapshot.or(log).map(|_| Stop::Saved { snapshot, log });
        let budget_ms = if saved.is_some() { BRIEF_SEARCH_MS } else { THOROUGH_SEARCH_MS };
        if any_lease_may_be_live(context, budget_ms, now) {
            saved
        } else {
            Some(idle_stop(context))
        }
    }

    /// The same for an unload, after which the server saves nothing on our account.
    pub fn stop_for_unload(context: &Context, now: Now) -> Option<Stop> {
        (!context.is_replica() && !any_lease_may_be_live(context, BRIEF_SEARCH_MS, now))
            .then(|| idle_stop(context))
    }
}

fn idle_stop(context: &Context) -> Stop {
    Stop::NoLiveLease { snapshot: stamp(&snapshot_name(context)), log: stamp(&log_folder(context)) }
}

fn log_is_on(context: &Context) -> bool {
    context.server_info(c"persistence").number("aof_enabled") == Some(1)
}

fn snapshot_name(context: &Context) -> String {
    context.config("dbfilename").unwrap_or_else(|| "dump.rdb".into())
}

fn log_folder(context: &Context) -> String {
    context.config("appenddirname").unwrap_or_else(|| "appendonlydir".into())
}

/// What can't be read counts as open to all.
fn others_can_connect(context: &Context) -> bool {
    let is_set_to = |name, value| context.config(name).is_some_and(|set| set == value);
    let is_loopback = |address: &str| {
        let address = address.trim_start_matches('-');
        address == "localhost" || address.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    };
    let is_local =
        context.config("bind").is_some_and(|bind| bind.split_whitespace().all(is_loopback));
    let has_no_port =
        is_set_to("port", "0") && context.config("tls-port").is_none_or(|port| port == "0");
    let is_protected = is_set_to("protected-mode", "yes") && context.default_user_is_open();
    !(is_local || has_no_port || is_protected)
}
