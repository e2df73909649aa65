//! This run of the server, between the one before and the next: what its start may have lost, and what
//! its stop will.

use super::Node;
use crate::journal::{Coverage, Journal, LastRun, Loaded, Record, Recovery, Stop};
use crate::leadership::PrimaryNotice;
use crate::lease_index::Scope;
use crate::semaphore::Reclaim;
use crate::view::View;
use crate::{Access, Action, Guard, Host, Key, LeaseId, LogLevel, Name, Now, Reason, Start};

/// How long a stop searches for a live lease: if nothing was saved, and otherwise.
const THOROUGH_SEARCH_US: i64 = 500_000;
const BRIEF_SEARCH_US: i64 = 20_000;

pub(super) struct Run {
    /// What earlier runs left, until the server has loaded its data.
    recovery: Option<Recovery>,
    uptime_at_load_us: i64,
    /// What is owed to earlier runs, until a grace period has passed.
    past: Option<Past>,
    pub damaged_files: usize,
    /// The snapshot holds every lease.
    pub is_saved: bool,
    pub is_saving: bool,
    /// An append-only file that was turned on later may be unfinished.
    pub aof_was_always_on: bool,
}

#[derive(Clone, Copy)]
struct Past {
    /// When this run began, on the steady clock.
    began_us: i64,
    /// The grace period that the next start must serve if this run crashes first.
    grace_ms: i64,
}

impl Run {
    /// Reads what earlier runs left. The data files must be looked at before the server opens them.
    pub fn recover(host: &impl Host, start: &Start, now: Now) -> (Self, Journal) {
        let (disk, files, settings) = (host.disk(), host.persistence(), &start.settings);
        let loaded = match settings.aof_is_on {
            true => {
                Loaded::Aof(disk.stamp(&files.aof_folder).or_else(|| disk.stamp(&files.aof_file)))
            }
            false => Loaded::Snapshot(disk.stamp(&files.snapshot)),
        };
        // A replica gets its leases from its primary, which may be the neighbour that left the files.
        let may_borrow = !host.is_replica();
        let mut recovery = Recovery::read(
            disk,
            &settings.folder,
            &start.identity,
            loaded,
            may_borrow,
            now.unix_ms(),
        );
        let journal = Journal::new(start.identity.clone(), settings.folder.clone(), &mut recovery);
        let run = Self {
            // A replica's leases, and those that come with a slot, are written unseen by the module.
            is_saved: recovery.last_run == LastRun::Clean
                && start.uptime_us.is_none()
                && !(settings.aof_is_on || start.is_cluster || host.is_replica()),
            damaged_files: recovery.damaged.len(),
            recovery: Some(recovery),
            uptime_at_load_us: start.uptime_us.unwrap_or(0),
            past: None,
            is_saving: false,
            aof_was_always_on: settings.aof_is_on,
        };
        (run, journal)
    }

    pub fn has_begun(&self) -> bool {
        self.recovery.is_none()
    }

    pub fn on_save_ended(&mut self, succeeded: bool) {
        self.is_saved |= std::mem::take(&mut self.is_saving) && succeeded;
    }

    /// An operator has ended the grace period.
    pub fn forgive_the_past(&mut self) {
        self.past = None;
    }
}

impl Node {
    /// The server has its data and its users, and is about to serve. The first call waits for the disk,
    /// since nothing may be granted before a crash is sure to show.
    #[inline(always)]
    pub(super) fn begin_serving(&mut self, host: &impl Host) {
        if let Some(recovery) = self.run.recovery.take() {
            self.begin_with(host, recovery);
        }
    }

    fn begin_with(&mut self, host: &impl Host, recovery: Recovery) {
        for (path, why) in &recovery.damaged {
            let text = format!(
                "the journal {path:?} {why}. The long leases in the rest of it are kept, and others \
                 may be lost. The file stays, with the ending .damaged."
            );
            self.log(LogLevel::Warning, text);
        }
        for path in &recovery.borrowed {
            self.log(LogLevel::Notice, format!("took over {path:?}, which names another address"));
        }
        let last_run = match recovery.last_run {
            LastRun::Unknown if !self.guards(Guard::FirstStart) => LastRun::Clean,
            LastRun::SavedElsewhere if !self.guards(Guard::SavedData) => LastRun::Clean,
            last_run => last_run,
        };
        let grace_ms = self.settings.grace_ms();
        let lost_nothing = matches!(last_run, LastRun::Clean | LastRun::Recorded);
        let owed_ms = if lost_nothing { 0 } else { recovery.grace_ms };
        let began_us = self.now.steady_us - self.run.uptime_at_load_us;
        self.run.past = Some(Past { began_us, grace_ms: owed_ms });
        self.journal.describe_server(recovery.servers.clone(), grace_ms.max(owed_ms));
        let resumes_confirming = recovery.coverage != Coverage::Long && !host.is_replica();
        if resumes_confirming || self.settings.confirms_all {
            self.journal.set_coverage(Coverage::New);
        }
        let crash_will_show = self.journal.start(host.disk(), &recovery.borrowed, self.now);
        self.read_clocks(host);

        self.leadership.started(recovery.servers.clone(), self.now);
        self.look_at_voters(host);
        if resumes_confirming {
            self.leadership.resume_confirming_all(self.now);
        }
        if !host.is_replica() {
            // Where this run leaves no trace, the last one may have left none either.
            let reason = last_run
                .reason_for_grace(host.others_can_connect())
                .or((!crash_will_show).then_some(Reason::UnknownStart));
            if let Some(reason) = reason {
                self.leadership.begin_grace(reason, began_us + grace_ms.max(owed_ms) * 1000);
            }
            if self.guards(Guard::Journal) {
                self.recover_leases(host, recovery, last_run != LastRun::Clean);
            }
            self.on_replicas_changed(host, true);
        }
        self.leases.sweep(Scope::All);
        self.search.is_wanted = true;
        if self.settings.confirms_all {
            // Where the keys are few, even a crash in the first moment then needs no grace period.
            let ends_at_us = host.now().steady_us + BRIEF_SEARCH_US;
            while self.continue_search(host) && host.now().steady_us < ends_at_us {}
            self.describe_server();
        }
        self.log_disk_failure();
    }

    /// Only semaphores whose keys differ from the journal count as damaged. It takes time in proportion
    /// to the journal.
    fn recover_leases(&mut self, host: &impl Host, recovery: Recovery, keys_may_lack_them: bool) {
        let stored = |node: &Self, id: &LeaseId| {
            node.view(host, &id.name, Access::Peek).ok()?.lease(&id.owner, None)
        };
        for (id, token) in recovery.ended {
            if stored(self, &id).is_some_and(|lease| lease.is_no_later_than(token)) {
                // The older data may be loaded again after another crash, so the new file needs this too.
                self.journal.append(&Record::dropped(&id, Some(token)));
                self.leases.mark_damaged(&id.name);
                self.active.reclaim(&id.name, Reclaim::of(id.owner, token), self.now);
            }
        }
        for (id, lease) in recovery.held {
            if keys_may_lack_them && !stored(self, &id).is_some_and(|it| it.covers(&lease)) {
                self.leases.mark_damaged(&id.name);
                self.active.tidy_by(&id.name, self.now.steady_us, self.now);
            }
            self.leases.recover(&id, lease);
        }
        for (name, windows) in &recovery.windows {
            for (group, window) in
                windows.iter().filter(|(_, it)| it.ends_at() > self.now.unix_ms())
            {
                let stored = |mut view: View<_>| view.stored_window(group.as_ref());
                let stored = self.view(host, name, Access::Peek).ok().and_then(stored);
                if keys_may_lack_them && stored.is_none_or(|stored| stored.version < window.version)
                {
                    self.leases.mark_damaged(name);
                    self.active.tidy_by(name, self.now.steady_us, self.now);
                }
                self.leases.recover_window(name, group.as_ref(), window);
            }
        }
        if let Some(id) = recovery.term.filter(|_| !keys_may_lack_them) {
            self.leadership.continue_term(id);
        }
        self.pace.long_leases_written = self.leases.long_leases();
    }

    /// Keeps the journal's word on the other servers and the grace period up to date.
    pub(super) fn describe_server(&mut self) {
        let grace_ms = self.settings.grace_ms();
        // A replica has no grace period but waits as long, since a lingering file may be a neighbour's.
        let is_over = |past: &mut Past| {
            self.now.ms_since(past.began_us) >= grace_ms
                && self.leadership.longest_grace(self.now).is_none()
        };
        self.run.past.take_if(is_over);
        if self.run.past.is_none() && self.run.has_begun() {
            self.journal.retire_lingering();
        }
        if self.run.has_begun() {
            self.journal.set_coverage(self.coverage());
        }
        let owed_ms = self.run.past.map_or(0, |past| past.grace_ms);
        self.journal.describe_server(self.leadership.known_servers(), grace_ms.max(owed_ms));
    }

    /// A cluster's node never claims to have every lease, since some may just be arriving with a slot.
    fn coverage(&self) -> Coverage {
        let has_all = self.settings.confirms_all
            && !self.is_cluster
            && self.leadership.knows_every_lease(self.now)
            && self.search.is_done()
            && self.journal.is_sound();
        match (has_all, self.leadership.confirms_all()) {
            (true, _) => Coverage::All,
            (false, true) => Coverage::New,
            (false, false) => Coverage::Long,
        }
    }

    /// Why the module can't be unloaded now, if it can't. The next load would know of none of these.
    pub fn objection_to_unload(&mut self, host: &impl Host) -> Option<&'static str> {
        self.read_clocks(host);
        self.begin_serving(host);
        if self.leadership.longest_pause(self.now).is_some() {
            Some("a grace period is running; wait for it, or call SEM.ENDGRACE")
        } else if self.waits() > 0 || self.leases.has_damage() {
            Some("calls are waiting, or leases have yet to be restored")
        } else {
            None
        }
    }

    /// Completes the journal, and waits for the disk. After an unload the server saves nothing on our
    /// account, so `data_is_final` is false then.
    pub(super) fn stop(&mut self, host: &impl Host, data_is_final: bool) {
        // A stop during loading leaves things as the last run left them.
        if !self.run.has_begun() {
            return;
        }
        let mut last_notice = None;
        if data_is_final && !host.is_replica() && !self.leases.has_damage() {
            self.look_at_replicas(host);
            let notice = self.leadership.notice(host.replication().position.stream, self.now);
            last_notice = self.leadership.hand_over(self.now).then_some(notice);
        }
        self.describe_server();
        self.journal.move_to(&self.settings.folder);
        if self.journal.renew_file(self.leases.recorded(), self.now) {
            self.leases.sweep(Scope::All);
        }
        while self.sweep_one(host) {}
        let stop = self.clean_stop(host, data_is_final);
        // Valkey unloads the module after its stop, and a record without a stop of its own would spoil that one.
        if let Some(term) = stop.and(self.leadership.term()).filter(|_| self.leases.has_windows()) {
            self.journal.append(&Record::Term(term.id));
        }
        self.journal.close(host.disk(), stop, self.now);
        // The next start must know that a replica may have taken over.
        if let Some(notice) = last_notice.filter(|_| self.journal.failure().is_none()) {
            let last = PrimaryNotice { is_stopping: true, ..notice };
            self.actions.push_back(Action::TellReplicas(last));
        }
    }

    /// How a stop at this moment keeps every lease, if it does. A replica's may be behind, and if it
    /// restarts as a primary, that is a promotion.
    fn clean_stop(&self, host: &impl Host, data_is_final: bool) -> Option<Stop> {
        if host.is_replica()
            || self.leadership.longest_grace(self.now).is_some()
            || self.leases.has_damage()
        {
            return None;
        }
        let (disk, files) = (host.disk(), host.persistence());
        let (snapshot, aof) = (disk.stamp(&files.snapshot), disk.stamp(&files.aof_folder));
        let whole_snapshot =
            snapshot.filter(|_| self.run.is_saved && !files.has_changes_since_save);
        let whole_aof =
            aof.filter(|_| self.run.aof_was_always_on && files.last_aof_write_succeeded);
        let is_saved = data_is_final && (whole_snapshot.is_some() || whole_aof.is_some());
        let search_us =
            if is_saved || !data_is_final { BRIEF_SEARCH_US } else { THOROUGH_SEARCH_US };
        if self.any_lease_may_be_live(host, search_us) {
            is_saved.then_some(Stop::Saved { snapshot: whole_snapshot, aof: whole_aof })
        } else {
            Some(Stop::NoLiveLease { snapshot, aof })
        }
    }

    /// A window counts as one. When the time is up, it assumes that there is one.
    fn any_lease_may_be_live(&self, host: &impl Host, search_us: i64) -> bool {
        let ends_at_us = host.now().steady_us + search_us;
        let mut found = host.scan(true);
        while let Some(names) = found {
            let is_live = |(name, key): &(Name, Key)| match key {
                Key::Owners => host.last_expiry(name) > Some(self.now.lapsed_until()),
                _ if self.is_cluster && name.slot().is_none() => false,
                _ => self.view(host, name, Access::Peek).is_ok_and(|view| view.has_live_windows()),
            };
            if names.iter().any(is_live) || host.now().steady_us > ends_at_us {
                return true;
            }
            found = host.scan(false);
        }
        false
    }
}
