//! The one path by which keys are written, and what follows from each write.

use std::mem::take;

use smallvec::{SmallVec, smallvec};

use super::Node;
use crate::semaphore::{self, Context, Semaphore};
use crate::{
    Access, Action, BATCH, Error, Guard, Host, KeyspaceEvent, LeaseId, Name, Pause, Reason, Reply,
    Store, Ttl,
};

/// The most semaphores that one command or wake-up goes on to open for multi-acquires that it let in.
const NAMES_TO_ADVANCE: usize = 96;

impl Node {
    /// Opens these semaphores, runs the operation on them, and sees to all that it brought about.
    pub(super) fn transact<'a, H: Host, T>(
        &mut self,
        host: &'a H,
        names: impl IntoIterator<Item = &'a Name>,
        operation: impl FnOnce(&mut [Semaphore<H::Keys<'a>>]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let tokens = self.tokens.clone();
        let mut semaphores = SmallVec::<[_; 1]>::new();
        for name in names {
            let context = self.context(name);
            semaphores.push(Semaphore::open(
                name,
                host.open(name, Access::Write)?,
                &tokens,
                context,
            )?);
        }
        for semaphore in &mut semaphores {
            if let Some(active) = self.active.get_mut(semaphore.name) {
                semaphore.resume(take(&mut active.queue), active.repair);
            }
        }
        let outcome = operation(&mut semaphores);
        // Every queue goes back first, since a wait that has ended in one must leave the others.
        for semaphore in &mut semaphores {
            semaphore.commit();
            self.keep_active(semaphore);
        }
        for semaphore in &mut semaphores {
            self.carry_out(semaphore);
        }
        self.tokens = tokens.clone();
        outcome
    }

    /// The same for one semaphore.
    pub(super) fn write<'a, H: Host, T>(
        &mut self,
        host: &'a H,
        name: &'a Name,
        operation: impl FnOnce(&mut Semaphore<H::Keys<'a>>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.transact(host, [name], |semaphores| operation(&mut semaphores[0]))
    }

    fn context(&mut self, name: &Name) -> Context {
        let mut pause = self.pause(name);
        if pause.is_none() && self.leases.is_damaged(name) {
            // No waiter may take the permits of a lease that has yet to be restored.
            pause = Some(Pause { left_ms: 1, reason: Reason::Restart });
        }
        Context {
            now: self.now,
            pause,
            default_ttl: Ttl::Millis(self.settings.default_ttl_ms),
            plain_from: self.leadership.plain_from(name),
            term: self.leadership.term(),
            ordinary_ms: self.ordinary_ms(),
        }
    }

    pub(super) fn pause(&mut self, name: &Name) -> Option<Pause> {
        self.leadership.pause(name, self.now).filter(|pause| match pause.reason {
            Reason::RoleInDoubt => self.guards(Guard::PrimaryLease),
            _ => self.guards(Guard::Grace),
        })
    }

    fn keep_active(&mut self, semaphore: &mut Semaphore<impl Store>) {
        let (name, tidy_at_us) = (semaphore.name, semaphore.tidy_at_us());
        if semaphore.queue.is_empty() && tidy_at_us.is_none() && self.active.get(name).is_none() {
            return;
        }
        let serve_at_us = semaphore.serve_at_us();
        let active = self.active.entry(name);
        active.queue = take(&mut semaphore.queue);
        active.repair = semaphore.ledger.repair;
        active.tidy_at_us = tidy_at_us;
        active.has_weighted_backlog = semaphore.ledger.has_weighted_backlog();
        active.retry_us = 0;
        self.active.schedule(name, serve_at_us, self.now);
    }

    fn carry_out(&mut self, semaphore: &mut Semaphore<impl Store>) {
        let (name, ledger, effects) =
            (semaphore.name, &mut semaphore.ledger, &mut semaphore.effects);
        if ledger.summary.has_weights_or_slots() {
            self.leadership.saw_weights_or_slots(name);
        }
        if ledger.store.is_modified() {
            self.run.is_saved = false;
            self.pace.written_us = self.now.steady_us;
        }
        let tally = ledger.tally;
        self.counters.add(tally);
        for (event, count) in [
            (KeyspaceEvent::Expire, tally.expired),
            (KeyspaceEvent::Release, tally.released),
            (KeyspaceEvent::Limit, tally.limit_changed.into()),
            (KeyspaceEvent::Acquire, tally.granted),
        ] {
            if count > 0 {
                // Leases that end wholesale must not cost time one by one.
                let count = count.min(2 * BATCH as i64);
                self.actions.push_back(Action::Publish(name.clone(), event, count));
            }
        }

        // The leases go before the answers, so that the journal has a long grant when its answer is held.
        let ordinary_ms = self.ordinary_ms();
        for (owner, event) in ledger.events.drain(..) {
            let id = LeaseId { name: name.clone(), owner };
            if let Some(notice) = self.leases.follow(&id, event, ordinary_ms, &mut self.journal) {
                self.notify(id, notice);
            }
            // Whatever adds to the index also takes out what has lapsed, so no load outruns that.
            self.leases.expire_one(self.now, &mut self.journal);
        }
        if !ledger.windows.is_empty() {
            self.follow_windows(name, ledger);
        }
        for (wait, answer) in effects.answers.drain(..) {
            let granted = |grant| Reply::Granted(wait.granted(smallvec![grant], self.now));
            self.end_wait(&wait, answer.map(|grant| grant.map_or(Reply::Nil, granted)));
        }
        if !effects.advance.is_empty() {
            for call in effects.advance.drain(..) {
                if !self.to_advance.contains(&call) {
                    self.to_advance.push_back(call);
                }
            }
        }
        if let Some(queue) = effects.reset.take() {
            self.dismiss(*queue, Error::Reset);
            self.leases.reset(name, &mut self.journal);
        }
    }

    /// Tries the multi-acquires that the transactions so far may have let in. They are all in the same
    /// database and slot as those. When there are too many, wake-ups see to the rest.
    pub(super) fn advance_multi_acquires(&mut self, host: &impl Host) {
        let mut opened = 0;
        while let Some(call) = self.to_advance.pop_front() {
            let Some(wait) = self.calls.wait(call).cloned() else { continue };
            if opened >= NAMES_TO_ADVANCE {
                // A wake-up serves the queue, which asks for the advance again.
                wait.names().for_each(|name| {
                    self.active.schedule(name, Some(self.now.steady_us), self.now)
                });
                continue;
            }
            opened += wait.parts.len();
            match self.transact(host, wait.names(), |all| semaphore::advance(all, &wait)) {
                Ok(None) => {}
                Ok(Some(grants)) => self.end_wait(&wait, Ok(Reply::Granted(grants))),
                Err(error) => self.end_wait(&wait, Err(error)),
            }
        }
    }
}
