//! The *active* semaphores: those that need attention even when no command comes, because somebody waits
//! or their keys need work. Most semaphores are not active, and then live in their keys alone.
//!
//! An active semaphore can have two things scheduled. A *wake-up* is a timer's write. A *recheck* only
//! reads the keys, to see whether something that no write of ours reported calls for a wake-up.

use std::collections::{BTreeMap, BTreeSet, LinkedList, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};

use crate::ledger::Repair;
use crate::queue::{Left, Queue, Wait};
use crate::semaphore::Reclaim;
use crate::{CallId, Name, Now};

/// How soon to try again while the server takes no writes.
const RETRY_US: i64 = 40_000;
const LONGEST_RETRY_US: i64 = 1_280_000;

/// Each queue is rechecked this often, but no more of them in that time than leaves the server at rest.
/// Beyond that, keyspace events tell of what other programs may do: write to the sorted set, or delete a
/// key. Hearing of every `SET` and `HSET` too would tax the server's busiest commands.
const RECHECK_US: i64 = 200_000;
const RECHECKS_AT_ONCE: i64 = 200;

#[derive(Default)]
pub(crate) struct ActiveSemaphore {
    pub queue: Queue,
    pub repair: Option<Repair>,
    /// Grants to release, because nobody is left to use them. A list never moves as it grows.
    pub reclaims: LinkedList<Reclaim>,
    /// Commands that wait for it to catch up.
    pub deferred: VecDeque<CallId>,
    pub has_weighted_backlog: bool,
    /// The server redirects blocked clients by itself when their slot moves, but knows nothing of these.
    pub has_had_inbox_waits: bool,
    /// When its keys need a write even if nobody waits, on the steady clock.
    pub tidy_at_us: Option<i64>,
    pub retry_us: i64,
    wake_at_us: Option<i64>,
    recheck_at_us: Option<i64>,
}

impl ActiveSemaphore {
    fn has_chores(&self) -> bool {
        !(self.reclaims.is_empty() && self.deferred.is_empty())
    }

    fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.tidy_at_us.is_none() && !self.has_chores()
    }

    pub fn wakes_by(&self, at_us: i64) -> bool {
        self.wake_at_us.is_some_and(|scheduled| scheduled <= at_us)
    }
}

#[derive(Default)]
pub(crate) struct ActiveSemaphores {
    by_name: BTreeMap<Name, Box<ActiveSemaphore>>,
    wakeups: BTreeSet<(i64, Name)>,
    /// No wake-up is due before this, since the server takes no writes.
    wakeups_resume_at_us: i64,
    rechecks: BTreeSet<(i64, Name)>,
    /// The rechecks that are scheduled up to this time are due at once.
    recheck_all_up_to_us: i64,
}

impl ActiveSemaphores {
    pub fn get(&self, name: &Name) -> Option<&ActiveSemaphore> {
        self.by_name.get(name).map(|active| &**active)
    }

    pub fn get_mut(&mut self, name: &Name) -> Option<&mut ActiveSemaphore> {
        self.by_name.get_mut(name).map(|active| &mut **active)
    }

    pub fn queue(&self, name: &Name) -> Option<&Queue> {
        self.get(name).map(|active| &active.queue).filter(|queue| !queue.is_empty())
    }

    /// Makes it active. [`Self::schedule`] must follow.
    pub fn entry(&mut self, name: &Name) -> &mut ActiveSemaphore {
        self.by_name.entry(name.clone()).or_default()
    }

    /// The same name, in memory that its other waiters share.
    pub fn shared_name(&self, name: &Name) -> Name {
        self.by_name.get_key_value(name).map_or(name, |(name, _)| name).clone()
    }

    pub fn after(&self, name: &Name) -> impl Iterator<Item = (&Name, &ActiveSemaphore)> + use<'_> {
        self.by_name.range((Excluded(name), Unbounded)).map(|(name, active)| (name, &**active))
    }

    /// Has it woken by `serve_at_us`, or sooner for its chores, or forgets it if it is idle. A wake-up
    /// that is scheduled earlier stays, which under steady hand-offs saves nearly all the work.
    pub fn schedule(&mut self, name: &Name, serve_at_us: Option<i64>, now: Now) {
        let Some(active) = self.by_name.get(name) else { return };
        if active.is_idle() {
            self.remove(name);
            return;
        }
        let chores_us = active.has_chores().then_some(now.steady_us);
        let at_us = [serve_at_us, active.tidy_at_us, chores_us].into_iter().flatten().min();
        let needs_recheck = !active.queue.is_empty() && active.recheck_at_us.is_none();
        if at_us.is_some_and(|at_us| !active.wakes_by(at_us)) {
            self.set_wakeup(name, at_us);
        }
        if needs_recheck {
            let rounds = 1 + self.rechecks.len() as i64 / RECHECKS_AT_ONCE;
            // On a common grid, so that many share one turn of the event loop.
            let at_us = (now.steady_us / RECHECK_US + rounds) * RECHECK_US;
            self.set_recheck(name, Some(at_us.max(self.recheck_all_up_to_us + 1)));
        }
    }

    /// Has its keys written by this time, even if nobody waits.
    pub fn tidy_by(&mut self, name: &Name, at_us: i64, now: Now) {
        let active = self.entry(name);
        active.tidy_at_us = Some(active.tidy_at_us.map_or(at_us, |earlier| earlier.min(at_us)));
        self.schedule(name, None, now);
    }

    /// Has a wake-up release this very grant.
    pub fn reclaim(&mut self, name: &Name, reclaim: Reclaim, now: Now) {
        self.entry(name).reclaims.push_back(reclaim);
        self.schedule(name, None, now);
    }

    /// Takes a wait out of all its queues.
    pub fn leave_queues(&mut self, wait: &Wait, now: Now) {
        for name in wait.names() {
            let Some(active) = self.get_mut(name) else { continue };
            if let Some(left) = active.queue.leave(wait) {
                self.schedule(name, (left == Left::MakingWay).then_some(now.steady_us), now);
            }
        }
    }

    pub fn remove(&mut self, name: &Name) -> Option<Box<ActiveSemaphore>> {
        self.set_wakeup(name, None);
        self.set_recheck(name, None);
        self.by_name.remove(name)
    }

    fn set_wakeup(&mut self, name: &Name, at_us: Option<i64>) {
        if let Some(active) = self.by_name.get_mut(name) {
            reschedule(&mut self.wakeups, &mut active.wake_at_us, name, at_us);
        }
    }

    fn set_recheck(&mut self, name: &Name, at_us: Option<i64>) {
        if let Some(active) = self.by_name.get_mut(name) {
            reschedule(&mut self.rechecks, &mut active.recheck_at_us, name, at_us);
        }
    }

    pub fn next_wakeup_us(&self) -> Option<i64> {
        self.wakeups.first().map(|&(at_us, _)| at_us.max(self.wakeups_resume_at_us))
    }

    pub fn due_wakeups(&self, now: Now) -> impl Iterator<Item = &Name> {
        let is_due = move |at_us: i64| at_us.max(self.wakeups_resume_at_us) <= now.steady_us;
        self.wakeups.iter().take_while(move |it| is_due(it.0)).map(|(_, name)| name)
    }

    /// Its wake-up is being made. [`Self::schedule`] must follow.
    pub fn begin_wakeup(&mut self, name: &Name) {
        self.set_wakeup(name, None);
    }

    /// One try finds out for all whether the server takes writes again.
    pub fn postpone_all(&mut self, now: Now) {
        self.wakeups_resume_at_us = now.steady_us + RETRY_US;
    }

    /// Its own slot takes no writes, so it is tried again later, and later each time.
    pub fn postpone(&mut self, name: &Name, now: Now) {
        let Some(active) = self.get_mut(name) else { return };
        active.retry_us = (2 * active.retry_us).clamp(RETRY_US, LONGEST_RETRY_US);
        let at_us = now.steady_us + active.retry_us;
        if active.is_idle() {
            self.remove(name);
        } else {
            self.set_wakeup(name, Some(at_us));
        }
    }

    /// Whether there are too many queues to recheck each as often as promised.
    pub fn rechecks_are_late(&self) -> bool {
        self.rechecks.len() as i64 >= RECHECKS_AT_ONCE
    }

    pub fn recheck_now(&mut self, name: &Name) {
        self.set_recheck(name, Some(0));
    }

    /// Something may have changed for every waiter: a pause, the clock, the role or the cluster.
    pub fn recheck_all(&mut self) {
        self.recheck_all_up_to_us = self.rechecks.last().map_or(0, |&(at_us, _)| at_us);
    }

    pub fn next_recheck_us(&self) -> Option<i64> {
        let &(at_us, _) = self.rechecks.first()?;
        Some(if at_us <= self.recheck_all_up_to_us { 0 } else { at_us })
    }

    /// The next semaphore to recheck. [`Self::schedule`] must follow.
    pub fn begin_recheck(&mut self, now: Now) -> Option<Name> {
        self.next_recheck_us().filter(|&at_us| at_us <= now.steady_us)?;
        let name = self.rechecks.first()?.1.clone();
        self.set_recheck(&name, None);
        Some(name)
    }

    /// Panics unless each is scheduled as it needs to be. Gives every queue.
    pub fn check_invariants(&self) -> impl Iterator<Item = &Queue> {
        let scheduled = |at_us: fn(&ActiveSemaphore) -> Option<i64>| {
            let all = self.by_name.iter();
            all.filter_map(|(name, active)| Some((at_us(active)?, name.clone()))).collect()
        };
        assert!(self.wakeups == scheduled(|active| active.wake_at_us));
        assert!(self.rechecks == scheduled(|active| active.recheck_at_us));
        self.by_name.values().map(|active| {
            assert!(!active.is_idle(), "an idle semaphore is forgotten");
            assert!(active.queue.is_empty() || active.recheck_at_us.is_some());
            let needs_write = active.has_chores() || active.tidy_at_us.is_some();
            assert!(!needs_write || active.wake_at_us.is_some(), "its chores get a wake-up");
            &active.queue
        })
    }
}

fn reschedule(
    schedule: &mut BTreeSet<(i64, Name)>,
    current_us: &mut Option<i64>,
    name: &Name,
    at_us: Option<i64>,
) {
    if let Some(old_us) = std::mem::replace(current_us, at_us) {
        schedule.remove(&(old_us, name.clone()));
    }
    schedule.extend(at_us.map(|at_us| (at_us, name.clone())));
}
