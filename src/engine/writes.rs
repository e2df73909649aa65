//! The one path by which semaphores are written.

use std::sync::Arc;

use redis_semaphore_core::scheduler::Site;
use redis_semaphore_core::{BATCH, Error, Now, Scheduler, Tally};

use super::state::Engine;
use crate::server::{Context, Mode, Str};
use crate::store::{KeyNames, Keys};

/// The most semaphores that one operation goes on to open for the waits that it may have let in.
const ATTEMPTED_NAMES: usize = 96;

impl Engine {
    /// Runs one operation on a semaphore. `owner` is the caller's own string for the owner that it
    /// concerns, which saves making one.
    pub fn write<T>(
        &mut self,
        context: &Context,
        names: &KeyNames,
        owner: Option<&Str>,
        now: Now,
        operation: impl FnOnce(&mut Scheduler, &mut Site<Keys>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let terms = self.terms(&names.name, now);
        let (outcome, tally) = {
            let mut keys = Keys::open(context, names, owner, Mode::Write);
            let mut site = Site::new(&names.name, &mut keys, &terms);
            (operation(&mut self.scheduler, &mut site), self.follow(context, &site))
        };
        publish(context, names, &tally);
        self.make_attempts(context, now);
        outcome
    }

    /// The same on several semaphores that share no key.
    pub fn write_all<T>(
        &mut self,
        context: &Context,
        all: &[Arc<KeyNames>],
        owner: Option<&Str>,
        now: Now,
        operation: impl FnOnce(&mut Scheduler, &mut [Site<Keys>]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let outcome = self.open_all(context, all, owner, now, operation);
        self.make_attempts(context, now);
        outcome
    }

    fn open_all<T>(
        &mut self,
        context: &Context,
        all: &[Arc<KeyNames>],
        owner: Option<&Str>,
        now: Now,
        operation: impl FnOnce(&mut Scheduler, &mut [Site<Keys>]) -> T,
    ) -> T {
        let mut opened = Vec::with_capacity(all.len());
        for names in all {
            opened.push((
                Keys::open(context, names, owner, Mode::Write),
                self.terms(&names.name, now),
            ));
        }
        let mut sites: Vec<_> = all
            .iter()
            .zip(&mut opened)
            .map(|(names, (keys, terms))| Site::new(&names.name, keys, terms))
            .collect();
        let outcome = operation(&mut self.scheduler, &mut sites);
        let tallies: Vec<_> = sites.into_iter().map(|site| self.follow(context, &site)).collect();
        drop(opened);
        all.iter().zip(&tallies).for_each(|(names, tally)| publish(context, names, tally));
        outcome
    }

    /// Serves the waits for several semaphores that have just come to fit at one of them.
    fn make_attempts(&mut self, context: &Context, now: Now) {
        let mut opened = 0;
        while let Some(wait) = self.scheduler.next_attempt() {
            if opened >= ATTEMPTED_NAMES {
                return self.scheduler.put_off_attempts(wait, now);
            }
            let all: Vec<_> = wait.names().map(|name| self.namer.of(name)).collect();
            opened += all.len();
            self.open_all(context, &all, None, now, |scheduler, sites| {
                scheduler.attempt(sites, &wait)
            });
        }
    }

    fn follow(&mut self, context: &Context, site: &Site<Keys>) -> Tally {
        if site.has_weights_or_slots {
            self.authority.saw_weights_or_slots(site.name);
        }
        if site.store.are_modified() {
            self.note_write(context);
        }
        site.tally
    }
}

fn publish(context: &Context, names: &KeyNames, tally: &Tally) {
    let events = [
        (c"sem.expire", tally.expired),
        (c"sem.release", tally.released),
        (c"sem.limit", tally.limit_changed.into()),
        (c"sem.acquire", tally.granted),
    ];
    for (event, count) in events {
        // Leases that are dropped wholesale must not cost time one by one.
        for _ in 0..count.min(2 * BATCH as i64) {
            context.notify(event, &names.details);
        }
    }
}
