//! Keeps the leadership and the journal up to date with the clocks, the settings and the other servers.

use super::Node;
use crate::calls::Stage;
use crate::command::Recipient;
use crate::journal::DiskReport;
use crate::leadership::{Hello, Message, Outgoing};
use crate::lease_index::Scope;
use crate::{Action, Clock, Error, Guard, Host, LogLevel, Name, Now, Settings};

/// However often the server ticks.
const HOUSEKEEPING_EVERY_US: i64 = 50_000;
/// How old the cluster's layout may be: when another node's message is judged by it, while waiters or a
/// grace period depend on it, and otherwise.
const MESSAGE_LAYOUT_US: i64 = 90_000;
const FRESH_LAYOUT_US: i64 = 190_000;
const LAYOUT_US: i64 = 990_000;
/// The least time between two looks at the subscribers' connections, which take time in proportion to them.
const CONNECTIONS_US: i64 = 990_000;

/// When things last happened, on the steady clock.
#[derive(Default)]
pub(super) struct Pace {
    /// The leadership has news to act on, which it can't do within a command.
    pub housekeeping_is_due: bool,
    housekeeping_us: i64,
    layout_us: Option<i64>,
    connections_us: Option<i64>,
    pub cluster_is_down: bool,
    /// The end of the server's last stall or pause, for which no caller is to be blamed.
    pub serving_since_us: i64,
    pub demoted_at_us: Option<i64>,
    /// The latest write to any keys.
    pub written_us: i64,
    /// The latest write that a reply waits to be on the replicas, and when they were last asked.
    pub replicas_needed_us: i64,
    pub replicas_asked_us: i64,
    /// A window has a new allowance, for which the replicas are asked though no reply waits.
    pub has_new_checkpoint: bool,
    /// The replies that have been held for confirmation since the last turn ended.
    pub held_this_turn: usize,
    /// How many long leases there were at the last write to the journal that ended, and that began.
    pub long_leases_written: usize,
    pub long_leases_writing: usize,
}

/// A reading of the clocks that the machine's scheduler did not interrupt, which would look like a step.
pub(super) fn exact_now(clock: &impl Clock) -> Now {
    let readings = [clock.now(), clock.now(), clock.now()].into_iter();
    readings.max_by_key(|now| now.unix_us - now.steady_us).unwrap_or_default()
}

impl Node {
    /// Comes before all else, so that a stall or a step of the wall clock is dealt with first.
    pub(super) fn read_clocks(&mut self, clock: &impl Clock) {
        let mut now = clock.now();
        if self.leadership.clock_has_stepped(now) && self.guards(Guard::Clock) {
            now = exact_now(clock);
            if let Some(step_ms) = self.leadership.follow_clock(now) {
                if step_ms > 0 {
                    self.leases.clock_stepped(step_ms);
                }
                self.active.recheck_all();
                self.pace.housekeeping_is_due = true;
            }
        }
        if self.leadership.wake(now) {
            self.pace.serving_since_us = now.steady_us;
            self.pace.housekeeping_is_due |= self.leadership.has_replicas();
        }
        self.now = if self.guards(Guard::ClockLag) { self.leadership.with_lag(now) } else { now };
    }

    pub(super) fn on_tick(&mut self, host: &impl Host, every_us: i64) {
        self.begin_serving(host);
        self.leadership.set_tick_us(every_us);
        let is_early = self.now.steady_us - self.pace.housekeeping_us < HOUSEKEEPING_EVERY_US;
        if is_early && !self.pace.housekeeping_is_due {
            return;
        }
        self.pace.housekeeping_us = self.now.steady_us;
        self.keep_house(host);
        if host.writes_are_paused() {
            self.pace.serving_since_us = self.now.steady_us;
        } else {
            self.leadership.on_serving(self.now);
        }
        self.counters.tick(self.now);
        self.windowed.forget_old(self.settings.grace_ms(), self.now);
        // A semaphore that is due a wake-up may be waiting for us, and not for an unread grant.
        let has_waiters = |name: &Name| {
            let active = self.active.get(name);
            active.is_some_and(|it| !it.queue.is_empty() && !it.wakes_by(self.now.steady_us))
        };
        for inbox in self.inboxes.close_neglected(self.pace.serving_since_us, self.now, has_waiters)
        {
            self.close(Recipient::Inbox(inbox));
        }
        self.begin_periodic_work(host);
    }

    /// Lets the leadership look, decide and speak, and keeps the journal.
    pub(super) fn keep_house(&mut self, host: &impl Host) {
        self.pace.housekeeping_is_due = false;
        self.look_at_voters(host);
        // A replica that is still waiting for its first snapshot comes with no event.
        if host.is_replica() {
            self.leadership.on_link(host.link(), self.now);
        } else if self.leadership.has_replicas() || self.leadership.has_voters() {
            self.look_at_replicas(host);
        }
        let may_name = self.journal.tells_of_confirming_all() && !self.leases.has_damage();
        self.leadership.allow_naming_replicas(may_name);
        self.leadership.tick(self.now);
        self.send_to_peers(host);
        self.follow_pause();
        self.describe_server();
        self.write_journal();
    }

    /// Gives the disk its next job, if there is one, in a new file if that is due.
    pub(super) fn write_journal(&mut self) {
        if self.journal.renew_file(self.leases.recorded(), self.now) {
            self.leases.sweep(Scope::All);
        }
        if let Some(mut job) = self.journal.next_job(self.now) {
            job.is_write_needed = !job.syncs() || self.calls.first_at(Stage::Written).is_some();
            self.pace.long_leases_writing = self.leases.long_leases();
            self.actions.push_back(Action::Disk(job));
        }
        self.log_disk_failure();
    }

    pub(super) fn on_disk_report(&mut self, report: DiskReport) {
        if let DiskReport::Written(_) = report {
            self.pace.long_leases_written = self.pace.long_leases_writing;
        }
        self.journal.on_report(report, self.now);
    }

    /// Logs a pause that has begun or ended, and lets the waiters know.
    pub(super) fn follow_pause(&mut self) {
        let pause = self.leadership.longest_pause(self.now);
        if self.log_pause(pause, self.leadership.awaited(self.now)) {
            self.active.recheck_all();
        }
    }

    pub(super) fn on_leadership_changed(&mut self) {
        self.follow_pause();
        self.pace.housekeeping_is_due = true;
    }

    pub(super) fn change_settings(&mut self, settings: Settings) {
        let ordinary_ms = self.leadership.ordinary_ms();
        self.leadership.set_grace_ms(settings.grace_ms());
        self.leadership.set_confirms_all(settings.confirms_all);
        // Leases that were ordinary may be long now.
        self.search.is_wanted |= self.leadership.ordinary_ms() < ordinary_ms;
        self.run.aof_was_always_on &= settings.aof_is_on;
        self.journal.move_to(&settings.folder);
        self.settings = settings;
        self.evictions.may_restore = true;
        self.active.recheck_all();
        self.describe_server();
        self.on_leadership_changed();
    }

    /// `SEM.ENDGRACE`. Says whether there was a pause.
    pub(super) fn end_grace(&mut self) -> bool {
        let was_paused = self.leadership.end_grace(self.now);
        if was_paused {
            self.log(LogLevel::Notice, "grace period ended by SEM.ENDGRACE".into());
            self.active.recheck_all();
        }
        self.run.forgive_the_past();
        self.pace.housekeeping_is_due = true;
        was_paused
    }
}

/// The other servers.
impl Node {
    pub(super) fn on_promotion(&mut self, host: &impl Host, is_by_sentinel: bool) {
        self.begin_serving(host);
        self.leadership.promoted(host.replication().inherited, is_by_sentinel, self.now);
        self.search.is_wanted = true;
        self.run.is_saved = false;
        // The server takes over its slots only after this event.
        self.pace.layout_us = None;
        // The grace period is logged only then, since the same command may yet prove a handover.
        self.pace.housekeeping_is_due = true;
    }

    /// A replica serves no queue, which the rechecks find, and keeps no lease, which the sweep finds.
    pub(super) fn on_demotion(&mut self, host: &impl Host) {
        self.leadership.demoted(host.replication().position, self.now);
        self.send_to_peers(host);
        self.pace.demoted_at_us = Some(self.now.steady_us);
        self.describe_server();
        self.run.is_saved = false;
        self.fail_listeners(Error::Demoted);
        self.leases.keys_are_gone(None);
        self.active.recheck_all();
        self.on_leadership_changed();
    }

    pub(super) fn on_replicas_changed(&mut self, host: &impl Host, has_joined: bool) {
        self.look_at_replicas(host);
        if has_joined {
            self.leadership.must_tell_again();
        }
        self.on_leadership_changed();
    }

    pub(super) fn look_at_replicas(&mut self, host: &impl Host) {
        let replication = host.replication();
        self.leadership.on_replicas(replication.position.offset, &replication.connected, self.now);
    }

    pub(super) fn look_at_voters(&mut self, host: &impl Host) {
        let ordinary_ms = self.leadership.ordinary_ms();
        if self.is_cluster {
            let is_watched = self.waits() > 0
                || self.leadership.awaits_slots()
                || self.leadership.longest_grace(self.now).is_some();
            self.refresh_layout(host, if is_watched { FRESH_LAYOUT_US } else { LAYOUT_US });
        } else if self.must_look_for_sentinels(host) {
            self.pace.connections_us = Some(self.now.steady_us);
            self.leadership.on_sentinel_connections(host.sentinel_connections(), self.now);
        }
        // Under voters, leases that were ordinary may be long.
        self.search.is_wanted |= self.leadership.ordinary_ms() < ordinary_ms;
    }

    fn must_look_for_sentinels(&self, host: &impl Host) -> bool {
        self.pace.connections_us.is_none_or(|at_us| {
            self.now.steady_us - at_us >= CONNECTIONS_US
                && match self.leadership.has_sentinels() {
                    true => self.leadership.needs_sentinel_connections(),
                    false => self.leadership.expects_hellos() || host.has_pubsub_channels(),
                }
        })
    }

    fn refresh_layout(&mut self, host: &impl Host, oldest_us: i64) {
        let now_us = self.now.steady_us;
        if self.pace.layout_us.is_some_and(|read_at_us| now_us - read_at_us < oldest_us) {
            return;
        }
        self.pace.layout_us = Some(now_us);
        let (layout, is_down) = (host.cluster_layout(), host.cluster_is_down());
        if layout.own_slots() != self.leadership.layout().own_slots() {
            self.recheck_everything();
        } else if is_down != self.pace.cluster_is_down || layout != *self.leadership.layout() {
            self.active.recheck_all();
        }
        self.pace.cluster_is_down = is_down;
        self.search.is_wanted |= self.leadership.on_layout(layout, self.now);
    }

    pub(super) fn on_hello(&mut self, host: &impl Host, hello: Hello, at_us: i64) {
        self.begin_serving(host);
        self.leadership.on_hello(hello, at_us, self.now);
        self.follow_pause();
    }

    pub(super) fn on_message(&mut self, host: &impl Host, sender: &str, mut message: Message) {
        match &mut message {
            Message::Grace { .. }
                if !self.guards(Guard::SlotGrace) || !self.guards(Guard::Handover) =>
            {
                return;
            }
            Message::Question { .. }
            | Message::Grace { .. }
            | Message::Standbys { .. }
            | Message::WasStandby { .. } => {
                let is_known = self.leadership.layout().owner(sender).is_some();
                self.refresh_layout(host, if is_known { MESSAGE_LAYOUT_US } else { 0 });
            }
            Message::StoodDown { left_ms, .. } => {
                self.pace.housekeeping_is_due = true;
                if !self.guards(Guard::Handover) {
                    *left_ms = 0;
                }
            }
            Message::Answer { .. } | Message::StandbyAnswer { .. } => {}
        }
        self.leadership.receive(sender, message, self.now);
        self.follow_pause();
        self.send_to_peers(host);
    }

    /// Not within a command, or after a write in the same event: its transaction would take these in.
    pub(super) fn send_to_peers(&mut self, host: &impl Host) {
        let mut outgoing = self.leadership.take_outgoing();
        outgoing.dedup();
        for outgoing in outgoing {
            let may_replicate = !host.is_replica() && !host.writes_are_paused();
            match outgoing {
                Outgoing::AskReplicas if may_replicate => {
                    self.actions.push_back(Action::AskReplicas)
                }
                Outgoing::AskReplicas => {}
                Outgoing::TellReplicas if may_replicate => {
                    let notice =
                        self.leadership.notice(host.replication().position.stream, self.now);
                    self.actions.push_back(Action::TellReplicas(notice));
                }
                Outgoing::TellReplicas => self.leadership.must_tell_again(),
                Outgoing::Send(node, message) => {
                    self.actions.push_back(Action::Send(node, message))
                }
            }
        }
    }
}
