//! Notices other programs' writes to watched semaphores, by comparing keys with their fingerprints.
//!
//! Keyspace events would tell at once, but a subscription to them can't be ended, and would tax
//! every write to the server from then on.

use std::collections::BTreeMap;

use redis_semaphore_core::Now;

use super::{Watch, WatchId};
use crate::server::{Context, Timer, TimerTag};

/// Leaves a margin within the promised 250 ms.
const EVERY_MS: i64 = 200;
const BATCH: usize = 1000;
/// Looking at this many is quicker than asking the server whether any key has changed.
const FEW_WATCHES: usize = 200;

#[derive(Default)]
pub(super) struct Patrol {
    timer: Option<Timer>,
    /// Where an unfinished round goes on, and when it began on the steady clock.
    round: Option<(WatchId, i64)>,
    /// The state of the whole keyspace when the last round began.
    version: Option<[Option<i64>; 4]>,
}

impl Patrol {
    pub fn start(&mut self, context: &Context) {
        self.timer.get_or_insert_with(|| Timer::start(context, EVERY_MS));
    }

    pub fn stop(&mut self, context: &Context) {
        if let Some(timer) = std::mem::take(self).timer {
            timer.stop(context);
        }
    }

    pub fn has_fired(&self, fired: TimerTag) -> bool {
        self.timer.as_ref().is_some_and(|timer| timer.tag == fired)
    }

    /// Looks at the next batch of watches, and gives those whose keys have changed.
    pub fn walk(
        &mut self,
        context: &Context,
        watches: &BTreeMap<WatchId, Watch>,
        now: Now,
    ) -> Vec<WatchId> {
        let mut changed = Vec::new();
        let mut delay_ms = EVERY_MS;
        if let Some((from, began_us)) =
            self.round.take().or_else(|| self.begin_round(context, watches.len(), now))
        {
            let mut rest = watches.range(from..);
            for (&id, watch) in rest.by_ref().take(BATCH) {
                context.select_db(watch.name.db());
                changed.extend(
                    watch.seen.filter(|seen| !seen.still_matches(context, &watch.name)).map(|_| id),
                );
            }
            self.round = rest.next().map(|(&id, _)| (id, began_us));
            delay_ms = if self.round.is_some() { 0 } else { EVERY_MS - now.ms_since(began_us) };
        }
        self.timer = Some(Timer::start(context, delay_ms.max(1)));
        changed
    }

    /// On a server where no key has changed, there is nothing to look for.
    fn begin_round(
        &mut self,
        context: &Context,
        watches: usize,
        now: Now,
    ) -> Option<(WatchId, i64)> {
        let version = (watches > FEW_WATCHES).then(|| context.keyspace_version());
        let is_unchanged =
            std::mem::replace(&mut self.version, version) == version && version.is_some();
        (!is_unchanged).then_some((WatchId(0), now.steady_us))
    }
}
