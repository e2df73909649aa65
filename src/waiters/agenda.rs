//! What is due when, behind a single server timer.

use std::collections::BTreeSet;

use redis_semaphore_core::{Now, Ticket, UnixMs};

use super::WatchId;
use crate::server::{Context, Timer, TimerTag};

#[derive(Default)]
pub(super) struct Agenda {
    wakes: BTreeSet<(UnixMs, WatchId)>,
    /// On the steady clock. We time calls out ourselves: the server would be up to `1/hz` late, and
    /// its timeout could deliver a grant that `WAIT` then doesn't cover.
    timeouts: BTreeSet<(i64, Ticket)>,
    /// With the time it is set for.
    alarm: Option<(Timer, UnixMs)>,
    /// When the present batch of wakes began, on the steady clock.
    pub batch_began_us: Option<i64>,
    /// Wall clock less steady clock, at the last two housekeeping ticks.
    clock_offsets_us: Option<[i64; 2]>,
}

impl Agenda {
    pub fn move_wake(&mut self, id: WatchId, from: Option<UnixMs>, to: Option<UnixMs>) {
        if from != to {
            from.map(|from| self.wakes.remove(&(from, id)));
            self.wakes.extend(to.map(|to| (to, id)));
        }
    }

    pub fn add_timeout(&mut self, at_us: i64, ticket: Ticket) {
        self.timeouts.insert((at_us, ticket));
    }

    pub fn remove_timeout(&mut self, at_us: i64, ticket: Ticket) {
        self.timeouts.remove(&(at_us, ticket));
    }

    pub fn due_wakes(&self, now: Now) -> impl Iterator<Item = WatchId> {
        self.wakes.iter().take_while(move |&&(at, _)| at <= now.unix_ms()).map(|&(_, id)| id)
    }

    pub fn due_timeouts(&self, now: Now) -> impl Iterator<Item = Ticket> {
        self.timeouts
            .iter()
            .take_while(move |&&(at_us, _)| at_us <= now.steady_us)
            .map(|&(_, ticket)| ticket)
    }

    /// An alarm that is set too early is left alone: under steady hand-offs that saves most restarts.
    pub fn set_alarm(&mut self, context: &Context, now: Now) {
        let first_wake = self.wakes.first().map(|&(at, _)| at);
        let first_timeout = self
            .timeouts
            .first()
            .map(|&(at_us, _)| now.unix_ms() + (at_us - now.steady_us + 999) / 1000);
        let Some(at) =
            first_wake.into_iter().chain(first_timeout).min().map(|at| at.max(now.unix_ms()))
        else {
            return;
        };
        if self.alarm.as_ref().is_none_or(|&(_, set_for)| set_for > at) {
            self.stop_alarm(context);
            self.alarm = Some((Timer::start(context, at - now.unix_ms()), at));
        }
    }

    pub fn stop_alarm(&mut self, context: &Context) {
        if let Some((timer, _)) = self.alarm.take() {
            timer.stop(context);
        }
    }

    /// Whether it is the alarm that has fired.
    pub fn take_alarm(&mut self, fired: TimerTag) -> bool {
        self.alarm.take_if(|(timer, _)| timer.tag == fired).is_some()
    }

    /// The server's timers follow the wall clock, so a step back would hold them all up. A step shows
    /// for two ticks, since Valkey may still go by a cached time during the first.
    pub fn clock_stepped(&mut self, now: Now) -> bool {
        let offset_us = now.unix_us - now.steady_us;
        let [older_us, last_us] = self.clock_offsets_us.unwrap_or([offset_us; 2]);
        self.clock_offsets_us = Some([last_us, offset_us]);
        (offset_us - last_us).abs().max((last_us - older_us).abs()) > 20_000
    }
}
