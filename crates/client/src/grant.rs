//! A granted lease, timed on this machine's clock.

use std::sync::OnceLock;
use std::time::Duration;

use redis::Value;
use tokio::time::Instant;

use crate::error::Result;
use crate::reply::{Fields, grants};
use crate::share::Share;
use crate::spec::{AcquireSpec, Part, RefreshTiming, usable_ttl};

/// How often a lease without a TTL is checked, in case no notice tells of its end.
const PERSISTENT_CHECK: Duration = Duration::from_secs(10);
/// Refresh times are rounded down to a grid with this many ticks in a period, so that many leases
/// share one wake-up and one write.
const TICKS_PER_PERIOD: u32 = 16;

#[derive(Clone)]
pub struct Grant {
    pub share: Share,
    timing: RefreshTiming,
    /// The server began counting the lease's TTL, at the grant or the latest refresh, no earlier
    /// than this.
    pub since: Instant,
}

impl Grant {
    /// Reads an acquire's reply, which has one grant for each name.
    pub fn read_all(reply: Value, spec: &AcquireSpec, sent: Instant) -> Result<Vec<Self>> {
        let read = |(mut grant, part): (Fields, &Part)| {
            // `waited` is on the server's clock, which may have jumped ahead during the wait, so it
            // is capped at the time that has passed here.
            let waited = grant.duration("waited")?.unwrap_or_default().min(sent.elapsed());
            let share = Share::read(&mut grant, part, &spec.owner)?;
            Ok(Self { share, timing: part.timing, since: sent + waited })
        };
        grants(reply, spec.parts.len())?.into_iter().zip(&spec.parts).map(read).collect()
    }

    /// Returns when to refresh, which is at the last tick before the period is over.
    pub fn due(&self) -> Instant {
        static FIRST_TICK: OnceLock<Instant> = OnceLock::new();
        last_tick(*FIRST_TICK.get_or_init(Instant::now), self.since, self.period())
    }

    /// The time between refreshes.
    fn period(&self) -> Duration {
        let is_in_time = |&period: &_| self.share.ttl().is_none_or(|ttl| period < usable_ttl(ttl));
        self.timing.period.filter(is_in_time).unwrap_or(self.usual_period())
    }

    fn usual_period(&self) -> Duration {
        self.share.ttl().map_or(PERSISTENT_CHECK, |ttl| ttl / 3)
    }

    /// The longest pause between the retries of a failed refresh.
    pub fn longest_pause(&self) -> Duration {
        self.timing.longest_pause.unwrap_or(self.period() / 4)
    }

    /// How long a refresh may hang, if that is to leave time for another on a new connection.
    pub fn refresh_timeout(&self) -> Duration {
        self.usual_period() * 2 / 3
    }

    /// Whether so much of the TTL has passed that the lease needs a refresh before a holder can
    /// rely on it.
    pub fn is_stale(&self) -> bool {
        !self.share.is_rate() && self.since.elapsed() >= self.refresh_timeout()
    }

    pub fn deadline(&self) -> Option<std::time::Instant> {
        self.share.ttl().map(|ttl| (self.since + usable_ttl(ttl)).into_std())
    }

    /// Tries once, and says whether the lease is still live.
    pub async fn refresh(&mut self, timeout: Duration) -> Result<bool> {
        let sent = Instant::now();
        let is_live = self.share.refresh(timeout).await?;
        self.since = sent;
        Ok(is_live)
    }
}

fn last_tick(first_tick: Instant, since: Instant, period: Duration) -> Instant {
    let (end, tick) = (since + period, period / TICKS_PER_PERIOD);
    let early_ns = (end - first_tick).as_nanos().checked_rem(tick.as_nanos()).unwrap_or(0);
    end - Duration::from_nanos(early_ns as u64)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn leases_share_a_few_ticks_and_none_is_refreshed_late() {
        let (start, period) = (Instant::now(), Duration::from_secs(10));
        let mut ticks = HashSet::new();
        for since in (0..10_000).map(|ms| start + Duration::from_millis(ms)) {
            let due = last_tick(start, since, period);
            assert!((period - period / TICKS_PER_PERIOD..=period).contains(&(due - since)));
            assert_eq!(last_tick(start, due + Duration::from_millis(2), period), due + period);
            ticks.insert(due);
        }
        assert_eq!(ticks.len(), TICKS_PER_PERIOD as usize);
    }
}
