//! What the scheduler does as time passes, and when the server's state changes.

use super::{Lookout, Obstacle, Scheduler, Site};
use crate::{BATCH, Error, Name, Now, Store};

impl Scheduler {
    /// When there is next something to do, on the steady clock. An idle scheduler gives `None`.
    pub fn next_us(&self) -> Option<i64> {
        if self.books.lines.has_dismissed() || self.books.roster.has_work() {
            return Some(0);
        }
        let review = (self.books.delivery.queued > 0).then(|| self.books.review.next_us());
        [self.books.lines.next_visit_us(), self.books.delivery.next_us(), review]
            .into_iter()
            .flatten()
            .min()
    }

    /// Does one small piece of the work that is due and writes no key. Says whether there was any.
    pub fn step(&mut self, lookout: &mut impl Lookout, now: Now) -> bool {
        // A reset goes before the audit, which would drop its entries without a word.
        if let Some(event) = self.books.roster.follow_reset(now) {
            if let Some((inbox, letter)) = event {
                self.books.delivery.notify(inbox, letter, &mut self.books.lines, now);
            }
        } else if let Some(was_queued) =
            self.books.delivery.time_out_one(&mut self.books.lines, now)
        {
            self.books.counters.timed_out += i64::from(was_queued);
        } else if let Some((waiter, error)) = self.books.lines.next_dismissed() {
            if waiter.call.joint.is_none() || self.books.lines.leave(&waiter, now) {
                self.books.delivery.turn_away(&waiter, Some(error), &mut self.books.lines, now);
            }
        } else {
            return self.books.delivery.release_one(&mut self.books.lines, now)
                || self.books.delivery.undo_one(&mut self.books.lines, now)
                || self.books.roster.unbind_one(&mut self.books.lines, now)
                || self.books.delivery.queued > 0
                    && self.books.review.step(&mut self.books.lines, lookout, now)
                || self.books.roster.audit_one(&self.books.lines, lookout, now);
        }
        true
    }

    /// The server's housekeeping ran. It takes time in proportion to the open inboxes.
    pub fn tick(&mut self, now: Now) {
        self.books.roster.tick();
        self.books.counters.tick(now);
        let lines = &self.books.lines;
        let is_awaited = |name: &Name| {
            lines.get(name).is_some_and(|line| !line.queue.is_empty())
                && !lines.is_overdue(name, now)
        };
        for inbox in self.books.delivery.inboxes.close_neglected(now, is_awaited) {
            self.books.roster.close(inbox);
        }
    }

    /// The server has been stalled or paused until now, which is no fault of a listener's.
    pub fn excuse_listeners(&mut self, now: Now) {
        self.books.delivery.inboxes.served_since_us = now.steady_us;
    }

    /// The semaphores to [`Self::visit`] now, or to tell of an [`Obstacle`].
    pub fn due_visits(&self, now: Now) -> impl Iterator<Item = &Name> {
        self.books.lines.due(now)
    }

    /// Releases the grants that were taken back, and serves the queue.
    pub fn visit<S: Store>(&mut self, site: &mut Site<S>) -> Result<(), Error> {
        self.books.lines.unplan(site.name);
        let mut line = self.books.lines.get_mut(site.name);
        let put_off = std::iter::from_fn(|| line.as_mut()?.put_off.pop_front());
        self.books.set_aside.extend(put_off.take(BATCH));
        let reclaims = std::iter::from_fn(|| line.as_mut()?.reclaims.pop_front());
        let reclaims: Vec<_> = reclaims.take(BATCH).collect();
        self.operate(site, |semaphore| {
            semaphore.reclaim(reclaims.iter().map(|(owner, token)| (&**owner, *token)));
            Ok(())
        })
    }

    /// Whether this semaphore's keys lack long leases, which any operation puts back.
    pub fn must_restore(&self, name: &Name) -> bool {
        self.books.lines.get(name).is_some_and(|line| line.has_lost_leases)
    }

    /// A due visit could not be made.
    pub fn obstructed(&mut self, name: &Name, obstacle: Obstacle, now: Now) {
        let Some(line) = self.books.lines.get_mut(name) else { return };
        match obstacle {
            Obstacle::NoWrites => self.books.lines.postpone_all(now),
            Obstacle::Final(error) => self.books.lines.abandon(name, error),
            Obstacle::SlotOnTheMove => self.books.lines.postpone(name, now),
            Obstacle::Redirected(error) => {
                if error != Error::ClusterDown {
                    (line.reclaims, line.repair, line.has_lost_leases) = Default::default();
                }
                if line.has_had_inbox_waits {
                    let queue = std::mem::take(&mut line.queue);
                    self.books.lines.dismiss(queue, error);
                }
                self.books.lines.postpone(name, now);
            }
        }
    }

    /// Has one semaphore visited soon.
    pub fn plan_visit(&mut self, name: &Name, now: Now) {
        self.books.lines.entry(name).clear_at_us = Some(now.steady_us);
        self.books.lines.plan(name, None);
    }

    /// Something may have changed for every waiter: a pause, the clock, the role or the cluster.
    pub fn review_all(&mut self) {
        self.books.review.begin_now();
    }

    /// Many leases may be gone from the keys.
    pub fn audit_all(&mut self) {
        self.books.roster.audit_all();
    }

    /// A replica serves no queue, which the review finds, and remembers no lease, which the audit finds.
    /// It takes time in proportion to the held answers and the parked calls.
    pub fn demoted(&mut self, now: Now) {
        self.books.delivery.stand_down(now);
        self.review_all();
        self.audit_all();
    }
}
