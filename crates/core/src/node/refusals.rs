//! Why a wait has not been granted, for `EXPLAIN` and `SEM.STATUS`. Nothing here writes.

use std::cmp::Reverse;

use super::Node;
use crate::queue::{Queue, Wait};
use crate::{Access, Command, Hindrance, Host, Name, Refusal, Reply};

impl Node {
    /// What is likely to hold the wait up longest. It opens each of the wait's names.
    pub(super) fn explain(&mut self, host: &impl Host, wait: &Wait) -> Option<Refusal> {
        let at_each_name = wait.names().enumerate().filter_map(|(index, name)| {
            let pause = self.pause(name);
            let queue = self.active.queue(name)?;
            let mut view = self.view(host, name, Access::Peek).ok()?;
            let hold_up = view.hold_up(queue, queue.get(wait)?, pause)?;
            Some((
                (hold_up.weight(), Reverse(index)),
                hold_up.refusal(name, queue.len() - 1, self.now),
            ))
        });
        at_each_name.max_by(|one, other| one.0.cmp(&other.0)).map(|(_, refusal)| refusal)
    }

    /// The reply to an acquire that somebody has ended.
    pub(super) fn cancelled(&self, name: &Name, explains: bool) -> Reply {
        if !explains {
            return Reply::Nil;
        }
        Reply::Refused(Box::new(Refusal {
            reason: Hindrance::Cancelled,
            name: name.clone(),
            retry_after_ms: None,
            used: None,
            limit: None,
            waiters: self.active.queue(name).map_or(0, Queue::len) as i64,
        }))
    }

    /// The same for a command that has not run yet, if it is an acquire.
    pub(super) fn cancel_deferred(&self, command: &Command) -> Option<Reply> {
        let Command::Acquire(acquire) = command else { return None };
        Some(self.cancelled(&acquire.parts[0].name, acquire.explains))
    }
}
