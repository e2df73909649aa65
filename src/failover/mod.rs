//! Notices when the server may have lost leases, or its role, and holds back grants for that long.

mod losses;
mod marker;
mod sieve;

use redis_semaphore_core::{Grace, Now, Pause, Reason, Vigil};

use crate::commands::Shown;
use crate::server::{Context, InfoSection};
use crate::store::Name;
use crate::{clock, settings};
use marker::Marker;
use sieve::Sieve;

/// The start of a grace period that begins only when loading ends.
const AFTER_LOADING: i64 = i64::MAX / 2;
const SHUTDOWN_SCAN_MS: i64 = 500;
const UNLOAD_SCAN_MS: i64 = 20;
/// The least time between two tries to place the marker, and between two warnings of evictions.
const QUIET_US: i64 = 5_000_000;

pub struct Failover {
    grace: Grace,
    vigil: Vigil,
    marker: Marker,
    /// On the steady clock. Every abandoned marker is older.
    process_began_us: i64,
    /// The restart's grace period has yet to begin.
    awaits_loading: bool,
    marker_failed_at_us: Option<i64>,
    eviction_logged_at_us: Option<i64>,
    evictions: i64,
    /// The semaphores that have had weights or slots.
    weighted: Sieve,
    has_unsaved_writes: bool,
    is_saving: bool,
    /// An AOF that was turned on later may be unfinished, and the next start may not read it.
    aof_was_always_on: bool,
    is_cluster: bool,
    /// Replicas came or went since they were last counted.
    must_count_replicas: bool,
}

impl Failover {
    pub fn at_load(context: &Context) -> Self {
        let server = context.server_info(c"server");
        let up_us = (server.number("uptime_in_seconds").unwrap_or(0) - 1).max(0) * 1_000_000;
        let mut failover = Self {
            grace: Grace::default(),
            vigil: Vigil::default(),
            marker: Marker::new(server.text("run_id").unwrap_or_default()),
            process_began_us: clock::steady_us() - up_us,
            awaits_loading: false,
            marker_failed_at_us: None,
            eviction_logged_at_us: None,
            evictions: 0,
            weighted: Sieve::new(),
            has_unsaved_writes: false,
            is_saving: false,
            aof_was_always_on: aof_is_on(context),
            is_cluster: context.is_cluster(),
            must_count_replicas: true,
        };
        if let Err(error) = marker::folder_is_writable() {
            failover.marker_failed(context, &error);
        }
        if context.is_replica() || failover.marker.is_left_from_earlier_load() {
            failover.note_write(context);
        }
        if failover.marker.found_abandoned() && !context.is_replica() {
            // Only a client can send MODULE LOAD. The restart's grace has been running since the start.
            failover.awaits_loading =
                context.server_info(c"clients").number("connected_clients") == Some(0);
            let since_us =
                if failover.awaits_loading { AFTER_LOADING } else { failover.process_began_us };
            failover.begin(context, Reason::Restart, since_us);
        }
        failover
    }

    /// Why this semaphore may grant nothing just now.
    pub fn pause_for(&mut self, name: &Name, now: Now) -> Option<Pause> {
        let doubt = self.doubt(now);
        if self.grace.is_idle() {
            return doubt;
        }
        Pause::longest([doubt, self.grace.for_semaphore(name.digest(), settings::grace_ms(), now)])
    }

    /// Set while the server may have been replaced as primary, and so can vouch for no lease.
    pub fn doubt(&mut self, now: Now) -> Option<Pause> {
        self.vigil.observe(now);
        self.vigil.pause(settings::grace_ms(), now)
    }

    fn longest_pause(&mut self, now: Now) -> Option<Pause> {
        Pause::longest([self.doubt(now), self.grace.longest(settings::grace_ms(), now)])
    }

    /// Ends every pause, and says whether there was one.
    pub fn end_grace(&mut self, context: &Context) -> bool {
        let now = clock::now();
        let was_paused = self.longest_pause(now).is_some();
        if was_paused {
            context.log_notice("grace period ended by SEM.ENDGRACE");
        }
        self.clear(now);
        self.marker.remove_abandoned();
        was_paused
    }

    fn clear(&mut self, now: Now) {
        self.grace = Grace::default();
        self.awaits_loading = false;
        self.vigil.dismiss(now);
    }

    fn begin(&mut self, context: &Context, reason: Reason, since_us: i64) {
        self.grace.begin(reason, since_us);
        if let Some(pause) = self.grace.for_server(settings::grace_ms(), clock::now()) {
            context.log_warning(&format!(
                "grace period after {reason}: no grants for {} ms",
                pause.left_ms
            ));
        }
    }

    pub fn promoted(&mut self, context: &Context) {
        self.clear(clock::now());
        self.note_write(context);
        self.begin(context, Reason::Promotion, clock::steady_us());
    }

    /// A replica keeps a marker too: if it restarts as a primary, that is a promotion.
    pub fn demoted(&mut self, context: &Context) {
        let now = clock::now();
        self.vigil.set_replicas(0, now);
        self.must_count_replicas = true;
        self.clear(now);
        self.note_write(context);
    }

    pub fn replicas_changed(&mut self, change: isize) {
        self.vigil.set_replicas(self.vigil.replicas().saturating_add_signed(change), clock::now());
        self.must_count_replicas = true;
    }

    pub fn key_evicted(&mut self, context: &Context, key: &[u8], is_cluster: bool) {
        let now = clock::now();
        let Some(name) = losses::semaphore_hit_by_eviction(context, key, is_cluster, now) else {
            return;
        };
        self.grace.begin_for(name.digest(), now);
        self.note_write(context);
        self.evictions += 1;
        if self.eviction_logged_at_us.is_none_or(|logged_at| now.steady_us - logged_at > QUIET_US) {
            self.eviction_logged_at_us = Some(now.steady_us);
            context.log_warning(&format!(
                "grace period for '{}' after {}: no grants for {} ms. Use maxmemory-policy noeviction.",
                Shown::new(name.bytes()),
                Reason::Eviction,
                settings::grace_ms()
            ));
        }
    }

    pub fn note_weights_or_slots(&mut self, name: &Name) {
        self.weighted.add(name.digest());
    }

    /// Whether a lease that has no record may have had a weight or a slot, until an eviction.
    pub fn may_have_lost_weights(&self, name: &Name) -> bool {
        !self.grace.is_idle()
            && self.grace.covers_eviction(name.digest())
            && self.weighted.may_contain(name.digest())
    }

    /// Housekeeping. Says whether a pause has ended ahead of its time.
    pub fn tick(&mut self, context: &Context, hz: i64, now: Now) -> bool {
        if std::mem::take(&mut self.awaits_loading) {
            self.grace.begin(Reason::Restart, now.steady_us);
        }
        if self.grace.forget_ended(settings::grace_ms(), now) {
            context.log_notice("grace period over");
        }
        self.remove_served_markers(now);
        if self.is_cluster {
            // Leases also arrive with a slot, unseen by the module.
            self.note_write(context);
        }

        self.vigil.tick(now, 1000 / hz.max(1), settings::grace_ms());
        if self.vigil.is_idle() && !self.must_count_replicas {
            return false;
        }
        if context.is_replica() {
            self.vigil.set_replicas(0, now);
            self.vigil.dismiss(now);
            self.must_count_replicas = false;
            return false;
        }
        self.hear_replicas(context, now)
    }

    /// A replica has no grace period but waits as long, since the marker may be a neighbour's.
    fn remove_served_markers(&mut self, now: Now) {
        if self.marker.found_abandoned()
            && now.ms_since(self.process_began_us) >= settings::grace_ms()
            && self.grace.for_server(settings::grace_ms(), now).is_none()
        {
            self.marker.remove_abandoned();
        }
    }

    fn hear_replicas(&mut self, context: &Context, now: Now) -> bool {
        let info = context.server_info(c"replication");
        let replicas = (0..).map_while(|index| info.text(&format!("slave{index}")));
        let offsets: Vec<i64> = replicas
            .filter(|replica| replica.contains("state=online"))
            .filter_map(|replica| {
                replica.split(',').find_map(|part| part.strip_prefix("offset="))?.parse().ok()
            })
            .collect();
        self.vigil.set_replicas(offsets.len(), now);
        self.must_count_replicas = false;
        if self.vigil.is_idle() {
            return false;
        }
        if self.vigil.hear(info.number("master_repl_offset").unwrap_or(i64::MAX), &offsets) {
            context.log_warning(&format!(
                "grace period after {}: no grants until the replicas answer",
                Reason::Stall
            ));
        }
        if self.vigil.is_idle() {
            context.log_notice("the replicas answered: this server is still their primary");
        } else {
            context.ask_replicas_for_offsets();
        }
        self.vigil.is_idle()
    }

    /// Follows a change of `dir`. Says whether a pause runs, whose length may have changed.
    pub fn follow_config(&mut self, context: &Context) -> bool {
        if self.marker.is_placed() || self.marker_failed_at_us.is_some() {
            self.place_marker(context);
        }
        self.aof_was_always_on = self.aof_was_always_on && aof_is_on(context);
        !self.grace.is_idle() || !self.vigil.is_idle()
    }

    /// From here on a crash may lose leases. The marker is on disk before any reply leaves.
    pub fn note_write(&mut self, context: &Context) {
        self.has_unsaved_writes = true;
        if !self.marker.is_placed()
            && self.marker_failed_at_us.is_none_or(|at| clock::steady_us() - at > QUIET_US)
        {
            self.place_marker(context);
        }
    }

    fn place_marker(&mut self, context: &Context) {
        match self.marker.place() {
            Ok(()) => self.marker_failed_at_us = None,
            Err(error) => self.marker_failed(context, &error),
        }
    }

    fn marker_failed(&mut self, context: &Context, error: &std::io::Error) {
        if self.marker_failed_at_us.replace(clock::steady_us()).is_none() {
            context.log_warning(&format!(
                "can't write to dir, so no grace period would follow a crash: {error}"
            ));
        }
    }

    pub fn save_started(&mut self) {
        self.is_saving = true;
    }

    pub fn save_ended(&mut self, succeeded: bool) {
        if std::mem::take(&mut self.is_saving) && succeeded {
            self.has_unsaved_writes = false;
        }
    }

    pub fn before_shutdown(&mut self, context: &Context) {
        let now = clock::now();
        self.remove_served_markers(now);
        if !self.marker.is_placed()
            || context.is_replica()
            || self.grace.longest(settings::grace_ms(), now).is_some()
        {
            return;
        }
        let info = context.server_info(c"persistence");
        let aof_is_whole =
            self.aof_was_always_on && info.text("aof_last_write_status") == Some("ok");
        if aof_is_whole
            || !self.has_unsaved_writes
            || !losses::any_lease_may_be_live(context, SHUTDOWN_SCAN_MS)
        {
            self.marker.remove();
        }
    }

    /// Under live leases the marker stays, since a crash before the next load would lose them.
    pub fn before_unload(&mut self, context: &Context) -> Result<(), &'static str> {
        let now = clock::now();
        if self.longest_pause(now).is_some() {
            return Err("a grace period is running; wait for it, or call SEM.ENDGRACE");
        }
        self.remove_served_markers(now);
        if self.marker.is_placed()
            && !context.is_replica()
            && !losses::any_lease_may_be_live(context, UNLOAD_SCAN_MS)
        {
            self.marker.remove();
        }
        Ok(())
    }

    pub fn report(&mut self, section: &InfoSection) {
        section.add(c"grace_ms", self.longest_pause(clock::now()).map_or(0, |pause| pause.left_ms));
        section.add(c"failover_grace_ms", settings::grace_ms());
        section.add(c"crash_detection", self.marker_failed_at_us.is_none().into());
        section.add(c"evicted_keys", self.evictions);
    }
}

fn aof_is_on(context: &Context) -> bool {
    context.server_info(c"persistence").number("aof_enabled") == Some(1)
}
