//! The module's memory.

use std::sync::atomic::Ordering::Relaxed;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use redis_semaphore_core::scheduler::Letter;
use redis_semaphore_core::{Authority, Name, Now, Reason, Scheduler, Terms, Ticket};
use uuid::Uuid;

use super::alarm::Alarm;
use super::log::Log;
use super::lookout::Keyspace;
use super::parked::Parked;
use super::runs::Run;
use super::search::Adoption;
use super::{ABANDONED, guards, neighbours};
use crate::journal::Journal;
use crate::server::{self, Context, Topic};
use crate::store::{KeyNames, Namer};
use crate::{clock, settings};

/// A search of the keyspace takes about a tenth of the server's time.
const SEARCH_EVERY_US: i64 = 10_000;

pub struct Engine {
    pub scheduler: Scheduler,
    pub authority: Authority,
    pub namer: Namer,
    pub(super) journal: Journal,
    pub(super) run: Run,
    pub(super) parked: Parked,
    pub(super) alarm: Alarm,
    pub(super) adoption: Adoption,
    pub log: Log,
    pub(super) pace: Pace,
    pub(super) is_cluster: bool,
    pub(super) cluster_is_down: bool,
    pub(super) evictions: i64,
    /// A client has sent `CONFIG RESETSTAT`, which the server may have refused.
    pub(super) has_heard_resetstat: bool,
    /// Not the thread's own generator, whose destructor would keep an unloaded library mapped.
    random: StdRng,
}

/// When things were last done, on the steady clock.
#[derive(Default)]
pub(super) struct Pace {
    /// The end of this turn of the event loop is known to be still ahead.
    pub turn_is_open: bool,
    /// The authority has news to act on, which can't be done within a command.
    pub housekeeping_is_due: bool,
    pub housekeeping_us: i64,
    pub layout_us: Option<i64>,
    pub journal_retry_us: i64,
    /// The replicas have been asked for the writes before this.
    pub confirmation_us: i64,
    /// The present batch of timers began.
    pub batch_us: Option<i64>,
}

impl Engine {
    pub fn new(context: &Context) -> Self {
        let (now, is_valkey, mut random) =
            (clock::exact_now(), context.is_valkey(), StdRng::from_os_rng());
        let mut authority =
            Authority::new(settings::grace_ms(), !context.is_replica(), context.is_cluster(), now);
        let mut scheduler = Scheduler::default();
        if is_valkey {
            scheduler.trust_server_to_defer();
        }
        let (run, journal) = Run::at_load(context, &mut scheduler, &mut authority, now);
        Self {
            scheduler,
            authority,
            namer: Namer::new(Uuid::from_bytes(random.random())),
            journal,
            run,
            parked: Parked::new(is_valkey),
            alarm: Alarm::default(),
            adoption: Adoption::default(),
            log: Log::default(),
            pace: Pace::default(),
            is_cluster: context.is_cluster(),
            cluster_is_down: false,
            evictions: 0,
            has_heard_resetstat: false,
            random,
        }
    }

    pub fn new_owner(&mut self) -> Uuid {
        uuid::Builder::from_random_bytes(self.random.random()).into_uuid()
    }

    /// The server has no event for it, but its own counts show whether the command has run.
    #[inline(always)]
    pub(super) fn follow_resetstat(&mut self) {
        if std::mem::take(&mut self.has_heard_resetstat) && server::resetstat_has_run() {
            self.scheduler.reset_counters();
            self.evictions = 0;
            ABANDONED.store(0, Relaxed);
        }
    }

    /// Reads the clocks, and first deals with a stall or a step of the wall clock.
    pub fn now(&mut self) -> Now {
        self.follow_resetstat();
        let mut now = clock::now();
        if self.authority.clock_has_stepped(now) && guards::is_on("clock") {
            now = clock::exact_now();
            if let Some(step_ms) = self.authority.follow_clock(now) {
                self.scheduler.clock_stepped(step_ms, now);
                self.pace.housekeeping_is_due = true;
            }
        }
        if self.authority.wake(now) {
            self.scheduler.excuse_listeners(now);
            self.pace.housekeeping_is_due |= self.authority.has_replicas();
        }
        self.authority.with_lag(now)
    }

    /// The same, for anything that comes only once the server has loaded its data.
    pub fn now_serving(&mut self, context: &Context) -> Now {
        let now = self.now();
        if !self.run.has_begun {
            self.run.begin(context, &mut self.authority, now);
            self.parked.follow_config(context);
            self.adoption.request();
            self.follow_pause(context, now);
            // A replica's leases, and those that come with a slot, are written unseen by the module.
            if context.is_replica() || context.is_cluster() {
                self.note_write(context);
            }
            if !context.is_replica() {
                neighbours::look_at_replicas(context, &mut self.authority, now);
                self.authority.must_tell_replicas();
            }
        }
        now
    }

    pub fn terms(&mut self, name: &Name, now: Now) -> Terms {
        let mut terms = self.authority.terms(name, settings::default_ttl(), now);
        terms.pause.take_if(|pause| pause.reason == Reason::Doubt && !guards::is_on("mandate"));
        terms
    }

    pub fn is_in_doubt(&mut self, now: Now) -> bool {
        self.authority.doubt(now).is_some() && guards::is_on("mandate")
    }

    pub fn refuses_long_leases(&self) -> bool {
        self.journal.refuses_leases()
    }

    /// From here on a crash may lose leases. The file is on disk before any reply leaves.
    pub(super) fn note_write(&mut self, context: &Context) {
        self.run.is_saved = false;
        if !self.journal.is_placed() {
            self.journal.place();
            self.log.follow_disk(context, self.journal.failure());
        }
    }

    /// Logs a pause that has begun or ended, and lets the waiters know.
    pub(super) fn follow_pause(&mut self, context: &Context, now: Now) {
        if self.log.follow_pause(context, self.authority.longest_pause(now)) {
            self.scheduler.review_all();
        }
    }

    /// Blocks the calling client: on a key in its semaphore's slot, if it has one.
    pub fn park(&mut self, context: &Context, names: Option<&KeyNames>, ticket: Ticket) {
        self.parked.block(context, names.map(|names| &names.phantoms()[0]), ticket);
    }

    pub fn send_events(&mut self, context: &Context, events: Vec<Letter>, now: Now) {
        self.parked.send_events(context, events, &mut self.scheduler, &mut self.namer, now);
    }

    pub fn reply_is_dropped(&self, context: &Context) -> bool {
        self.parked.reply_is_dropped(context)
    }

    /// `SEM.ENDGRACE`. Says whether there was a pause.
    pub fn end_grace(&mut self, context: &Context, now: Now) -> bool {
        let was_paused = self.authority.end_grace(now);
        if was_paused {
            context.log_notice("grace period ended by SEM.ENDGRACE");
            self.scheduler.review_all();
        }
        self.run.forgive_the_past();
        self.remove_served_files(now);
        self.pace.housekeeping_is_due = true;
        was_paused
    }

    pub(super) fn remove_served_files(&mut self, now: Now) {
        if self.journal.has_inherited()
            && self.run.has_served_the_past(&self.journal, &self.authority, now)
        {
            self.journal.remove_inherited();
        }
    }

    pub(super) fn keyspace<'a>(
        &'a mut self,
        context: &'a Context,
        now: Now,
    ) -> (Keyspace<'a>, &'a mut Scheduler, &'a mut Adoption) {
        let (namer, authority, cluster_is_down) =
            (&mut self.namer, &mut self.authority, self.cluster_is_down);
        (
            Keyspace { context, namer, authority, cluster_is_down, now },
            &mut self.scheduler,
            &mut self.adoption,
        )
    }

    #[inline(always)]
    pub(super) fn write_notes(&mut self) {
        if self.scheduler.has_notes() {
            self.journal.write(&self.scheduler.take_notes());
            self.copy_if_due();
        }
    }

    /// One copy must be on the disk before the next begins, so this can come due with no new note.
    pub(super) fn copy_if_due(&mut self) {
        if self.journal.is_due_for_copy(self.scheduler.gauges().long_leases) {
            self.begin_copy();
        }
    }

    pub(super) fn begin_copy(&mut self) {
        if self.journal.begin_copy() {
            self.scheduler.note_all_again();
        }
    }

    pub(super) fn follows_turns(&self) -> bool {
        self.scheduler.follows_turns() || self.parked.has_unchecked()
    }

    /// Ends every command and every event: sees to it that the server calls again when there is more to do.
    pub fn settle(&mut self, context: &Context, now: Now) {
        self.write_notes();
        let mut needs_turn = false;
        if self.follows_turns() {
            context.subscribe(Topic::EventLoop);
            let awaits_question =
                self.scheduler.latest_held_us() >= Some(self.pace.confirmation_us);
            needs_turn = self.scheduler.needs_turn() || awaits_question;
        }
        let times_us = [
            self.scheduler.next_us(),
            self.pace.housekeeping_is_due.then_some(0),
            self.adoption.is_at_work().then_some(now.steady_us + SEARCH_EVERY_US),
        ];
        let delay_ms = self.alarm.set(context, times_us.into_iter().flatten().min(), now.steady_us);
        // Redis 7.0 may have settled already how long to sleep.
        needs_turn |= delay_ms.is_some_and(|delay_ms| delay_ms < 100);
        if needs_turn && !self.pace.turn_is_open {
            server::wake_event_loop();
        }
    }

    pub fn prepare_unload(&mut self, context: &Context) -> Result<(), &'static str> {
        let now = self.now_serving(context);
        if self.authority.longest_pause(now).is_some() {
            return Err("a grace period is running; wait for it, or call SEM.ENDGRACE");
        }
        if self.scheduler.gauges().waits > 0 || self.scheduler.awaits_restore() {
            return Err("calls are waiting, or leases have yet to be restored");
        }
        self.journal.finish_work();
        Ok(())
    }

    /// Under live leases the file stays as it is, since a crash before the next load would lose them.
    pub fn stop_for_unload(&mut self, context: &Context) {
        let now = self.now();
        self.write_notes();
        self.journal.close(Run::stop_for_unload(context, now));
        self.remove_served_files(now);
    }
}
