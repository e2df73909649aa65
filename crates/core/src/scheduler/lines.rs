//! The semaphores that need attention even when no command comes, and when each gets its next visit.

use std::collections::{BTreeMap, BTreeSet, LinkedList};
use std::ops::Bound;
use std::sync::Arc;

use super::Letter;
use crate::{Error, Name, Now, Queue, Repair, Token, Waiter};

/// How often to try again while the server takes no writes.
const RETRY_US: i64 = 40_000;
const LONGEST_RETRY_US: i64 = 1_280_000;

#[derive(Default)]
pub(super) struct Line {
    pub queue: Queue,
    pub repair: Option<Repair>,
    /// Grants to release, because nobody is left to use them. A list never moves as it grows.
    pub reclaims: LinkedList<(Box<[u8]>, Token)>,
    /// Waits for several semaphores whose attempts had to be put off.
    pub put_off: LinkedList<Arc<Waiter>>,
    /// Its keys may lack long leases, which the next operation puts back.
    pub has_lost_leases: bool,
    /// The server redirects parked calls by itself, but knows nothing of these.
    pub has_had_inbox_waits: bool,
    /// When to delete a crowd's keys, on the steady clock.
    pub clear_at_us: Option<i64>,
    pub retry_us: i64,
    visit_at_us: Option<i64>,
}

impl Line {
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
            && self.reclaims.is_empty()
            && self.repair.is_none()
            && self.clear_at_us.is_none()
            && !self.has_lost_leases
    }

    pub fn has_visit_by(&self, at_us: i64) -> bool {
        self.visit_at_us.is_some_and(|planned| planned <= at_us)
    }

    /// Makes a line that was never planned as good as new.
    pub fn blank(&mut self) -> &mut Self {
        if !(self.is_idle() && self.queue.is_blank()) {
            *self = Self::default();
        }
        self
    }
}

#[derive(Default)]
pub(super) struct Lines {
    by_name: BTreeMap<Name, Box<Line>>,
    visits: BTreeSet<(i64, Name)>,
    /// No visit is made before this.
    resume_at_us: i64,
    /// Queues that ended at a stroke, whose waiters have yet to be told why.
    dismissed: LinkedList<(Queue, Error)>,
}

impl Lines {
    pub fn get(&self, name: &Name) -> Option<&Line> {
        self.by_name.get(name).map(|line| &**line)
    }

    pub fn get_mut(&mut self, name: &Name) -> Option<&mut Line> {
        self.by_name.get_mut(name).map(|line| &mut **line)
    }

    /// A visit must be planned for it next.
    pub fn entry(&mut self, name: &Name) -> &mut Line {
        self.by_name.entry(name.clone()).or_default()
    }

    /// The same name, in memory that its other waiters share.
    pub fn shared(&self, name: &Name) -> Name {
        self.by_name.get_key_value(name).map_or(name, |(name, _)| name).clone()
    }

    pub fn after(&self, name: Option<&Name>) -> impl Iterator<Item = (&Name, &Line)> + use<'_> {
        let from = name.map_or(Bound::Unbounded, Bound::Excluded);
        self.by_name.range((from, Bound::Unbounded)).map(|(name, line)| (name, &**line))
    }

    /// Plans a visit by this time, or forgets a line that needs none any more. A visit that is
    /// planned earlier stays, which under steady hand-offs saves nearly all the work.
    pub fn plan(&mut self, name: &Name, at_us: Option<i64>) {
        let Some(line) = self.by_name.get_mut(name) else { return };
        if line.is_idle() {
            return drop(self.remove(name));
        }
        let Some(at_us) = at_us.into_iter().chain(line.clear_at_us).min() else { return };
        if !line.has_visit_by(at_us) {
            if let Some(planned) = line.visit_at_us.replace(at_us) {
                self.visits.remove(&(planned, name.clone()));
            }
            self.visits.insert((at_us, name.clone()));
        }
    }

    /// Takes the planned visit off the list.
    pub fn unplan(&mut self, name: &Name) {
        if let Some(planned) = self.get_mut(name).and_then(|line| line.visit_at_us.take()) {
            self.visits.remove(&(planned, name.clone()));
        }
    }

    fn remove(&mut self, name: &Name) -> Option<Box<Line>> {
        self.unplan(name);
        self.by_name.remove(name)
    }

    pub fn any_has_lost_leases(&self) -> bool {
        self.by_name.values().any(|line| line.has_lost_leases)
    }

    pub fn next_visit_us(&self) -> Option<i64> {
        self.visits.first().map(|&(at_us, _)| at_us.max(self.resume_at_us))
    }

    pub fn due(&self, now: Now) -> impl Iterator<Item = &Name> {
        let is_due =
            move |&&(at_us, _): &&(i64, Name)| at_us.max(self.resume_at_us) <= now.steady_us;
        self.visits.iter().take_while(is_due).map(|(_, name)| name)
    }

    pub fn is_overdue(&self, name: &Name, now: Now) -> bool {
        self.get(name).is_some_and(|line| line.has_visit_by(now.steady_us))
    }

    /// One try finds out for all whether the server takes writes again.
    pub fn postpone_all(&mut self, now: Now) {
        self.resume_at_us = now.steady_us + RETRY_US;
    }

    pub fn postpone(&mut self, name: &Name, now: Now) {
        self.unplan(name);
        let Some(line) = self.get_mut(name) else { return };
        line.retry_us = (2 * line.retry_us).clamp(RETRY_US, LONGEST_RETRY_US);
        let at_us = now.steady_us + line.retry_us;
        line.clear_at_us.take_if(|clear_at_us| *clear_at_us < at_us);
        self.plan(name, Some(at_us));
    }

    /// Takes a wait out of its queues, and says whether it was still waiting.
    pub fn leave(&mut self, waiter: &Waiter, now: Now) -> bool {
        let Some(joint) = &waiter.call.joint else {
            return self.take_out(&waiter.call.name, waiter, now);
        };
        let was_waiting = joint.end();
        self.take_out_claims(waiter, now);
        was_waiting
    }

    pub fn take_out_claims(&mut self, waiter: &Waiter, now: Now) {
        for (name, _) in waiter.call.joint.iter().flat_map(|joint| &joint.parts) {
            self.take_out(name, waiter, now);
        }
    }

    fn take_out(&mut self, name: &Name, waiter: &Waiter, now: Now) -> bool {
        let Some(line) = self.get_mut(name) else { return false };
        let held_up_others = line.queue.may_hold_up_others(waiter.call.ticket);
        let was_there = line.queue.leave(&waiter.owner, waiter.call.ticket).is_some();
        if was_there && held_up_others {
            self.plan(name, Some(now.steady_us));
        }
        was_there
    }

    /// The semaphores that have waiters in this database.
    pub fn waited_for(&self, db: i32) -> impl Iterator<Item = (&Name, &Queue)> {
        let lines =
            self.by_name.range(Name::new(db, b"")..).take_while(move |(name, _)| name.db() == db);
        lines.map(|(name, line)| (name, &line.queue)).filter(|(_, queue)| !queue.is_empty())
    }

    /// Has a visit release this very grant.
    pub fn reclaim(&mut self, name: &Name, owner: &[u8], token: Token, now: Now) {
        self.entry(name).reclaims.push_back((owner.into(), token));
        self.plan(name, Some(now.steady_us));
    }

    /// For a letter that nobody will read. A renewed lease stays: its owner knew of it before, and
    /// may be at work.
    pub fn take_back(&mut self, letter: &Letter, now: Now) {
        for (name, grant) in letter.grants().filter(|(_, grant)| !grant.renewed) {
            self.reclaim(name, &letter.owner, grant.token, now);
        }
    }

    /// Gives up on a semaphore: its waits fail, and what was to be written for it is dropped.
    pub fn abandon(&mut self, name: &Name, error: Error) {
        if let Some(line) = self.remove(name) {
            self.dismiss(line.queue, error);
        }
    }

    pub fn dismiss(&mut self, queue: Queue, error: Error) {
        if !queue.is_empty() {
            self.dismissed.push_back((queue, error));
        }
    }

    pub fn has_dismissed(&self) -> bool {
        !self.dismissed.is_empty()
    }

    pub fn next_dismissed(&mut self) -> Option<(Arc<Waiter>, Error)> {
        let (queue, error) = self.dismissed.front_mut()?;
        let next = queue.pop().map(|waiter| (waiter, *error));
        if queue.is_empty() {
            self.dismissed.pop_front();
        }
        next
    }
}
