//! The work that no command asked for, in batches of bounded time.
//!
//! The alarm rings when any of it is due. It does a batch of the *steps*, which write no key, taking each
//! kind in turn so that none starves another. A *wake-up* writes a semaphore's keys, and so needs a timer
//! of its own: all that one callback writes is one transaction, which must stay in one cluster slot.

use std::collections::BTreeSet;
use std::iter;
use std::mem::take;

use super::Node;
use crate::calls::State;
use crate::lease_index::{EntryId, Finding, Scope, Subject};
use crate::semaphore::Lost;
use crate::view::View;
use crate::{Access, Action, BATCH, CallId, Command, Error, Host, Key, LeaseId, Name};

/// How long a batch of steps or of wake-ups goes on before the server's clients get a turn.
const BATCH_US: i64 = 1_000;
/// Where the clients' own turns are long, a batch may take this share of one, up to a bound. Otherwise
/// the busier the server, the further its background work would fall behind.
const SHARE_OF_TURN: i64 = 8;
const LONGEST_BATCH_US: i64 = 3_000;
/// A batch gets twice the timers that the last one used, since one that comes too late still costs time.
/// The most is more than the longest batch gets through.
const FEWEST_TIMERS: usize = 16;
const MOST_TIMERS: usize = 256;
/// A search of the keyspace takes about a tenth of the server's time.
const SEARCH_EVERY_US: i64 = 10 * BATCH_US;
/// An eviction means that memory is short, so what it took goes back only after a while.
const RESTORE_AFTER_EVICTION_US: i64 = 1_000_000;
/// Up to this many indexed leases are polled, each taking this much of the time between two polls.
const LEASES_POLLED: i64 = 1_000;
const POLL_PER_LEASE_US: i64 = 1_000;
/// The most deferred commands that one wake-up runs.
const DEFERRED_PER_WAKEUP: usize = 16;

#[derive(Default)]
pub(super) struct Batches {
    length_us: i64,
    /// When the last alarm ended, if it left work undone.
    behind_since_us: Option<i64>,
    /// When the first timer of this batch of wake-ups fired. The timers are started a turn earlier.
    wakeups_began_us: Option<i64>,
    timers_used: usize,
    /// Other programs' writes are noticed by polling the keys, until there are too many for that. From then
    /// on keyspace events tell of them. Those cost every such write on the server, and can't be turned off.
    pub watches_keys: bool,
    polled_at_us: i64,
    /// No event tells of a write from before the events began, so one more poll follows that moment.
    has_made_last_poll: bool,
}

/// Finds the long leases, the long windows and the crowds that came with the data: by replication, from a file, or with
/// a slot. No command has told the node of them.
#[derive(Default)]
pub(super) struct Search {
    /// A search that is under way may have passed the new data, so another follows it.
    pub is_wanted: bool,
    is_walking: bool,
    found: Vec<(Name, Key)>,
    /// A cluster refuses to read these for now, while it is down or their slot moves. A tick tries again.
    postponed: Vec<(Name, Key)>,
    /// Within the last semaphore that was found.
    cursor: u64,
}

impl Search {
    pub fn is_done(&self) -> bool {
        !(self.is_wanted || self.is_walking) && self.found.is_empty() && self.postponed.is_empty()
    }
}

/// Semaphores whose leases an eviction took. A command on one restores it at once. The others are
/// restored in rounds, so that the replicas get them back too.
#[derive(Default)]
pub(super) struct Evictions {
    waiting: BTreeSet<Name>,
    next_round_us: i64,
    round: BTreeSet<Name>,
    /// Something has happened since the last round that was not that round's doing. Where long leases
    /// alone fill the memory, each round evicts others, and an idle server would never come to rest.
    /// So a round needs either this or spare memory.
    pub may_restore: bool,
}

/// Why a timer can't write a semaphore's keys.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    /// For now the server takes no writes at all.
    NoWrites,
    SlotOnTheMove,
    /// Its slot is another node's, or the cluster is down.
    Redirected(Error),
    /// Waiting would not help.
    Final(Error),
}

/// The alarm and the steps.
impl Node {
    /// When there is next something to do, on the steady clock. A lease's expiry sets no alarm, since it
    /// can wait for the next tick.
    pub(super) fn next_work_us(&self) -> Option<i64> {
        let is_due = self.pace.housekeeping_is_due
            || !(self.dismissed.is_empty() && self.closed.is_empty() && self.listings.is_empty())
            || !self.evictions.round.is_empty()
            || self.leases.has_lapsed(self.now);
        if is_due {
            return Some(0);
        }
        let times_us = [
            self.calls.first_deadline().map(|(at_us, _)| at_us),
            self.active.next_wakeup_us(),
            self.active.next_recheck_us(),
            self.leases.next_urgent_sweep_us(),
            self.search.is_walking.then_some(self.now.steady_us + SEARCH_EVERY_US),
        ];
        times_us.into_iter().flatten().min()
    }

    pub(super) fn on_alarm(&mut self, host: &impl Host) {
        // Housekeeping may write to the replicas, which must not follow a wake-up's writes.
        if self.pace.housekeeping_is_due {
            return self.keep_house(host);
        }
        let turn_us =
            self.batches.behind_since_us.map_or(0, |since_us| self.now.steady_us - since_us);
        self.batches.length_us = (turn_us / SHARE_OF_TURN).clamp(BATCH_US, LONGEST_BATCH_US);
        self.take_steps(host, self.batches.length_us);
        self.wake_next(host);
        let most = (2 * take(&mut self.batches.timers_used)).clamp(FEWEST_TIMERS, MOST_TIMERS);
        let due = self.active.due_wakeups(self.now).take(most).count();
        if due > 0 {
            self.actions.push_back(Action::StartTimers(due));
        }
        self.batches.wakeups_began_us = None;
        let is_behind = self.next_work_us().is_some_and(|at_us| at_us <= self.now.steady_us);
        self.batches.behind_since_us = is_behind.then(|| host.now().steady_us);
    }

    pub(super) fn on_timer(&mut self, host: &impl Host) {
        let began_us = *self.batches.wakeups_began_us.get_or_insert(self.now.steady_us);
        if self.now.steady_us - began_us < self.batches.length_us {
            self.batches.timers_used += 1;
            self.wake_next(host);
        }
    }

    /// A tick begins what has no alarm of its own.
    pub(super) fn begin_periodic_work(&mut self, host: &impl Host) {
        let leases = self.leases.len() as i64;
        self.batches.watches_keys |= leases > LEASES_POLLED;
        let polled_since_us = self.now.steady_us - self.batches.polled_at_us;
        let poll_is_due = match self.batches.watches_keys {
            true => !self.batches.has_made_last_poll,
            false => polled_since_us >= leases * POLL_PER_LEASE_US,
        };
        self.batches.has_made_last_poll = self.batches.watches_keys;
        if poll_is_due && leases > 0 {
            self.batches.polled_at_us = self.now.steady_us;
            self.leases.sweep(Scope::All);
        }
        if self.search.found.is_empty() {
            self.search.found = take(&mut self.search.postponed);
        }
        let evictions = &mut self.evictions;
        if !evictions.waiting.is_empty()
            && evictions.round.is_empty()
            && self.now.steady_us >= evictions.next_round_us
            && (take(&mut evictions.may_restore) || host.has_spare_memory())
        {
            evictions.round = take(&mut evictions.waiting);
        }
        self.take_steps(host, BATCH_US);
    }

    fn take_steps(&mut self, host: &impl Host, length_us: i64) {
        let ends_at_us = host.now().steady_us + length_us;
        loop {
            let sweep_is_due =
                self.leases.next_sweep_us().is_some_and(|at| at <= self.now.steady_us);
            let steps = [
                self.time_out_one(host),
                self.fail_dismissed(),
                self.clear_closed(),
                self.leases.expire_one(self.now, &mut self.journal),
                sweep_is_due && self.sweep_one(host),
                self.recheck_one(host),
                self.continue_listing(host),
                self.restore_evicted(),
                self.continue_search(host),
            ];
            if !steps.contains(&true) || host.now().steady_us >= ends_at_us {
                return;
            }
        }
    }

    /// Takes a step of a sweep, due or not, and says whether there was one.
    pub(super) fn sweep_one(&mut self, host: &impl Host) -> bool {
        let (has_sweep, layout, now) =
            (self.leases.next_sweep_us().is_some(), self.leadership.layout(), self.now);
        let look = |EntryId { name, subject }: &EntryId| {
            if host.is_replica() || layout.redirection_of(name).is_some() {
                return Finding::Elsewhere;
            }
            let view = host.open(name, Access::Peek).and_then(|keys| View::open(keys, now, None));
            let Ok(mut view) = view else { return Finding::Elsewhere };
            let found = match subject {
                Subject::Lease { owner, .. } => view.lease(owner, None).map(Finding::Lease),
                Subject::Window(group) => view.stored_window(group.as_ref()).map(Finding::Window),
            };
            found.unwrap_or(Finding::Gone)
        };
        if let Some((lease, notice)) = self.leases.sweep_one(look, now, &mut self.journal) {
            self.notify(lease, notice);
        }
        has_sweep
    }

    /// Asks one waited-for semaphore's keys when its queue could move, and says whether one was due.
    fn recheck_one(&mut self, host: &impl Host) -> bool {
        let Some(name) = self.active.begin_recheck(self.now) else { return false };
        let (now, pause) = (self.now, self.pause(&name));
        let pause_end_us = pause.map(|pause| pause.ends_at_us(now));
        let at_us = if host.is_replica() || self.redirection(&name).is_some() {
            Some(now.steady_us)
        } else if self.leases.is_damaged(&name) {
            pause_end_us.or(Some(now.steady_us))
        } else {
            self.active.queue(&name).and_then(|queue| {
                // Keys that can't be opened get a wake-up, which tells the waiters why.
                let view = self.view(host, &name, Access::Peek);
                let at = view.map_or(Some(0), |mut view| view.next_move(queue, pause.is_none()));
                let at_us = at.map(|at| now.steady_us_at(at).max(now.steady_us));
                at_us.into_iter().chain(pause_end_us).min()
            })
        };
        self.active.schedule(&name, at_us, now);
        true
    }

    pub(super) fn continue_search(&mut self, host: &impl Host) -> bool {
        if !(self.search.is_walking || self.search.is_wanted) && self.search.found.is_empty() {
            return false;
        } else if host.is_replica() {
            self.search = Search::default();
            return false;
        }
        let Some((name, key)) = self.search.found.last().cloned() else {
            let from_the_start = !self.search.is_walking && take(&mut self.search.is_wanted);
            let found = host.scan(from_the_start);
            self.search.is_walking = found.is_some();
            self.search.found = found.unwrap_or_default();
            return true;
        };
        // Older data may still show leases that have ended, which must go before any is taken on.
        if self.active.get(&name).is_some_and(|active| !active.reclaims.is_empty()) {
            return false;
        }
        if self.is_cluster && !host.accepts(&name, Access::Read) {
            self.search.found.pop();
            self.search.cursor = 0;
            if self.leadership.layout().redirection_of(&name).is_none() {
                self.search.postponed.push((name, key));
            }
            return true;
        }
        let (ordinary_ms, from) = (self.leadership.ordinary_ms(), take(&mut self.search.cursor));
        if let Ok(mut view) = self.view(host, &name, Access::Peek) {
            // A semaphore with leases has owners, and one with windows has a fencing key.
            let cursor = if key == Key::Owners {
                let (leases, cursor) =
                    view.scan_leases(self.now.unix_ms().saturating_add(ordinary_ms), from);
                for (owner, lease) in leases {
                    self.leases.adopt(
                        &LeaseId { name: name.clone(), owner },
                        lease,
                        &mut self.journal,
                    );
                }
                cursor
            } else {
                let (windows, cursor) = view.scan_windows(from);
                for (group, window) in
                    windows.iter().filter(|(_, it)| it.longest_ms() > ordinary_ms)
                {
                    self.leases.adopt_window(&name, group.as_ref(), window, &mut self.journal);
                }
                if view.has_live_windows() {
                    self.windowed.add(&name);
                }
                cursor
            };
            self.search.cursor = cursor;
            if cursor == 0 && view.is_crowded() {
                self.active.tidy_by(&name, self.now.steady_us, self.now);
            }
        }
        if self.search.cursor == 0 {
            self.search.found.pop();
        }
        true
    }
}

/// Wake-ups.
impl Node {
    fn wake_next(&mut self, host: &impl Host) {
        let Some(name) = self.active.due_wakeups(self.now).next().cloned() else { return };
        // A restarted server refuses clients' writes for a while, and may lose its role or its slot
        // meanwhile. So a restore doesn't wait for that.
        let is_restore = self.leases.is_damaged(&name) && self.may_restore(host, &name);
        if !is_restore && let Some(obstacle) = self.obstacle(host, &name) {
            return self.on_obstacle(&name, obstacle);
        }
        self.active.begin_wakeup(&name);
        if let Err(error) = self.catch_up(host, &name) {
            return self.on_obstacle(&name, Obstacle::Final(error));
        }
        if !is_restore {
            self.run_deferred(host, &name, |_| true);
        } else if !self.leases.is_damaged(&name) {
            self.run_deferred(host, &name, Command::only_reads);
        }
        self.advance_multi_acquires(host);
    }

    /// One transaction's worth of what this semaphore's keys need: a restore, releases, a purge.
    pub(super) fn catch_up(&mut self, host: &impl Host, name: &Name) -> Result<(), Error> {
        let is_damaged = self.leases.is_damaged(name);
        let (lost, is_restored) = match is_damaged {
            true => self.leases.next_to_restore(name, self.now, &mut self.journal),
            false => (Lost::default(), true),
        };
        // A grant that is taken back may be one of those that have yet to be restored.
        let mut active = self.active.get_mut(name).filter(|_| is_restored);
        let reclaims: Vec<_> =
            iter::from_fn(|| active.as_mut()?.reclaims.pop_front()).take(BATCH).collect();
        let (mut slot_owners, has_more_reclaims) = (None, reclaims.len() == BATCH);
        self.leases.swap_slot_owners(name, &mut slot_owners);
        self.write(host, name, |semaphore| {
            semaphore.catch_up(reclaims, lost, &mut slot_owners);
            Ok(())
        })?;
        self.leases.swap_slot_owners(name, &mut slot_owners);
        if is_damaged && is_restored && !has_more_reclaims {
            self.leases.end_damage(name);
        } else if is_damaged {
            self.active.tidy_by(name, self.now.steady_us, self.now);
        }
        Ok(())
    }

    /// Runs the first few deferred commands, as far as they are ones that `may_run`.
    fn run_deferred(&mut self, host: &impl Host, name: &Name, may_run: fn(&Command) -> bool) {
        let Some(active) = self.active.get_mut(name) else { return };
        let is_ready = |id: &&CallId| match self.calls.state(**id) {
            Some(State::Deferred(deferred)) => {
                let purges = matches!(deferred.1, Command::RestOfCleanup { .. });
                (purges || !active.has_weighted_backlog) && may_run(&deferred.1)
            }
            _ => true,
        };
        let ready = active.deferred.iter().take(DEFERRED_PER_WAKEUP).take_while(is_ready).count();
        let deferred: Vec<_> = active.deferred.drain(..ready).collect();
        self.active.schedule(name, None, self.now);
        for id in deferred {
            if matches!(self.calls.state(id), Some(State::Deferred(_)))
                && let Some(call) = self.calls.remove(id)
                && let State::Deferred(deferred) = call.state
                && let Some(outcome) = self.execute(host, id, &deferred.0, &deferred.1)
            {
                self.answer(id, call.recipient, outcome);
            }
        }
    }

    fn fail_deferred(&mut self, name: &Name, error: Error) {
        let deferred = self.active.get_mut(name).map(|active| take(&mut active.deferred));
        for id in deferred.unwrap_or_default() {
            if matches!(self.calls.state(id), Some(State::Deferred(_)))
                && let Some(call) = self.calls.remove(id)
            {
                self.answer(id, call.recipient, Err(error));
            }
        }
    }

    fn redirection(&self, name: &Name) -> Option<Error> {
        match self.pace.cluster_is_down {
            true => Some(Error::ClusterDown),
            false => self.leadership.layout().redirection_of(name),
        }
    }

    /// Whether it is this server that keeps the semaphore, and a write would not crash it.
    pub(super) fn may_restore(&self, host: &impl Host, name: &Name) -> bool {
        !host.is_replica()
            && !host.writes_are_paused()
            && self.leadership.layout().redirection_of(name).is_none()
    }

    pub(super) fn obstacle(&self, host: &impl Host, name: &Name) -> Option<Obstacle> {
        if host.is_replica() {
            Some(Obstacle::Final(Error::Demoted))
        } else if host.writes_are_paused() {
            Some(Obstacle::NoWrites)
        } else if host.accepts(name, Access::Write) {
            None
        } else if self.pace.cluster_is_down || self.is_cluster && !host.accepts(name, Access::Read)
        {
            Some(self.redirection(name).map_or(Obstacle::SlotOnTheMove, Obstacle::Redirected))
        } else {
            Some(Obstacle::NoWrites)
        }
    }

    fn on_obstacle(&mut self, name: &Name, obstacle: Obstacle) {
        match obstacle {
            // A restore doesn't wait until the server takes writes, so it must not wait behind those that do.
            Obstacle::NoWrites if !self.leases.has_damage() => self.active.postpone_all(self.now),
            Obstacle::NoWrites | Obstacle::SlotOnTheMove => self.active.postpone(name, self.now),
            Obstacle::Redirected(error) => {
                self.fail_deferred(name, error);
                let Some(active) = self.active.get_mut(name) else { return };
                let queue = if active.has_had_inbox_waits {
                    take(&mut active.queue)
                } else {
                    Default::default()
                };
                if error != Error::ClusterDown {
                    active.reclaims.clear();
                    active.repair = None;
                    active.tidy_at_us = None;
                    self.give_up_keys(name);
                }
                self.dismiss(queue, error);
                self.active.postpone(name, self.now);
            }
            Obstacle::Final(error) => {
                self.fail_deferred(name, error);
                self.give_up_keys(name);
                if let Some(active) = self.active.remove(name) {
                    self.dismiss(active.queue, error);
                }
            }
        }
    }

    /// This server won't write the semaphore's keys any more, so it restores nothing there.
    fn give_up_keys(&mut self, name: &Name) {
        self.leases.end_damage(name);
        if self.leases.has_any_of(name) {
            self.leases.sweep(Scope::Semaphore(name.clone()));
        }
    }
}

/// Damaged keys.
impl Node {
    /// The server tells of an eviction only afterwards, so what it took shows in the keys that remain.
    pub(super) fn on_eviction(&mut self, host: &impl Host, candidates: &[(Name, Key)]) {
        let mut is_ours = false;
        for (name, key) in candidates {
            if self.is_cluster && name.slot().is_none() {
                continue;
            }
            if self.leases.has_any_of(name) {
                is_ours = true;
                self.put_off_restore(name);
            }
            let had_holders = match key {
                Key::Owners => {
                    self.view(host, name, Access::Peek).is_ok_and(|it| it.remembers_holders())
                }
                Key::Hash if self.windowed.contains(name) => true,
                _ => host.last_expiry(name) > Some(self.now.lapsed_until()),
            };
            if had_holders {
                self.leadership.key_evicted(name, self.now);
                self.counters.totals.evicted_keys += 1;
                self.run.is_saved = false;
                self.log_eviction(name);
                self.on_leadership_changed();
                break;
            }
        }
        self.evictions.may_restore |= !is_ours;
    }

    /// A restore that is under way stops too, or it could go on evicting its own work for ever.
    fn put_off_restore(&mut self, name: &Name) {
        self.leases.mark_damaged(name);
        if self.evictions.waiting.is_empty() {
            self.evictions.next_round_us = self.now.steady_us + RESTORE_AFTER_EVICTION_US;
        }
        self.evictions.waiting.insert(name.clone());
        self.evictions.round.remove(name);
        self.fail_deferred(name, Error::CatchingUp);
        if let Some(active) = self.active.get_mut(name) {
            active.tidy_at_us = None;
            self.active.begin_wakeup(name);
            self.active.schedule(name, None, self.now);
        }
    }

    fn restore_evicted(&mut self) -> bool {
        let Some(name) = self.evictions.round.pop_first() else { return false };
        if self.leases.is_damaged(&name) {
            self.active.tidy_by(&name, self.now.steady_us, self.now);
        }
        true
    }

    /// Has those restored that a step of the clock was found to have damaged.
    pub(super) fn schedule_restores(&mut self) {
        while let Some(name) = self.leases.newly_damaged.pop() {
            self.active.tidy_by(&name, self.now.steady_us, self.now);
        }
    }
}
