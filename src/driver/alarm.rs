//! The one server timer, behind which is everything that is due at some time.

use crate::server::{Context, Timer, TimerTag};

/// Housekeeping comes at least every second, and sets the alarm for what is further off. So there is
/// no timer to keep the module from unloading while nothing is near.
const HORIZON_US: i64 = 1_100_000;

#[derive(Default)]
pub struct Alarm {
    /// With the time it is set for, on the steady clock.
    timer: Option<(Timer, i64)>,
}

impl Alarm {
    /// Has it ring by this time, or not at all. Gives the delay if that took a new timer. One that is
    /// set too early is left alone: under steady hand-offs that saves most restarts.
    pub fn set(&mut self, context: &Context, at_us: Option<i64>, now_us: i64) -> Option<i64> {
        let Some(at_us) =
            at_us.map(|at_us| at_us.max(now_us)).filter(|at_us| at_us - now_us < HORIZON_US)
        else {
            self.stop(context);
            return None;
        };
        if self.timer.as_ref().is_some_and(|&(_, set_for_us)| set_for_us <= at_us) {
            return None;
        }
        self.stop(context);
        let delay_ms = (at_us - now_us + 999) / 1000;
        self.timer = Some((Timer::start(context, delay_ms), at_us));
        Some(delay_ms)
    }

    pub fn stop(&mut self, context: &Context) {
        if let Some((timer, _)) = self.timer.take() {
            timer.stop(context);
        }
    }

    /// The server's timers follow the wall clock, so a step back would hold one up.
    pub fn stop_if_overdue(&mut self, context: &Context, now_us: i64) {
        if self.timer.as_ref().is_some_and(|&(_, set_for_us)| set_for_us + 10_000 < now_us) {
            self.stop(context);
        }
    }

    /// Whether it is the alarm that has fired.
    pub fn take(&mut self, fired: TimerTag) -> bool {
        self.timer.take_if(|(timer, _)| timer.tag == fired).is_some()
    }
}
