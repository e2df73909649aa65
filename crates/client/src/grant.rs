//! A granted lease, timed on this machine's clock.

use std::sync::OnceLock;
use std::time::Duration;

use redis::Value;
use tokio::time::Instant;

use crate::claim::{Claim, Pace, Part, trusted};
use crate::error::Result;
use crate::reply::{Fields, grants};
use crate::share::Share;

/// How often a lease without a TTL is checked, in case no notice tells of its end.
const PERSISTENT_CHECK: Duration = Duration::from_secs(10);
/// Refreshes are due on a beat, so that many leases share one wake-up and one write.
const BEATS_PER_PERIOD: u32 = 16;

#[derive(Clone)]
pub struct Grant {
    pub share: Share,
    pace: Pace,
    /// The server started the lease's current term no earlier than this.
    pub since: Instant,
}

impl Grant {
    /// One for each of the claim's names.
    pub fn read_all(reply: Value, claim: &Claim, sent: Instant) -> Result<Vec<Self>> {
        let read = |(mut grant, part): (Fields, &Part)| {
            // The server's clock may have jumped ahead during the wait.
            let waited = grant.duration("waited")?.unwrap_or_default().min(sent.elapsed());
            let share = Share::read(&mut grant, part, &claim.owner)?;
            Ok(Self { share, pace: part.pace, since: sent + waited })
        };
        grants(reply, claim.parts.len())?.into_iter().zip(&claim.parts).map(read).collect()
    }

    /// When to refresh: on the last beat before the period is over.
    pub fn due(&self) -> Instant {
        static FIRST_BEAT: OnceLock<Instant> = OnceLock::new();
        last_beat(*FIRST_BEAT.get_or_init(Instant::now), self.since, self.period())
    }

    /// The time between refreshes.
    fn period(&self) -> Duration {
        let is_in_time = |&period: &_| self.share.ttl().is_none_or(|ttl| period < trusted(ttl));
        self.pace.period.filter(is_in_time).unwrap_or(self.usual_period())
    }

    fn usual_period(&self) -> Duration {
        self.share.ttl().map_or(PERSISTENT_CHECK, |ttl| ttl / 3)
    }

    /// After a refresh that failed.
    pub fn longest_pause(&self) -> Duration {
        self.pace.longest_pause.unwrap_or(self.period() / 4)
    }

    /// How long a refresh may hang, if that is to leave time for another on a new connection.
    pub fn patience(&self) -> Duration {
        self.usual_period() * 2 / 3
    }

    /// Whether it needs a refresh before a holder can rely on it.
    pub fn is_stale(&self) -> bool {
        !self.share.is_rate() && self.since.elapsed() >= self.patience()
    }

    pub fn deadline(&self) -> Option<std::time::Instant> {
        self.share.ttl().map(|ttl| (self.since + trusted(ttl)).into_std())
    }

    /// Tries once, and says whether the lease is still live.
    pub async fn refresh(&mut self, patience: Duration) -> Result<bool> {
        let sent = Instant::now();
        let is_live = self.share.refresh(patience).await?;
        self.since = sent;
        Ok(is_live)
    }
}

fn last_beat(first_beat: Instant, since: Instant, period: Duration) -> Instant {
    let (end, beat) = (since + period, period / BEATS_PER_PERIOD);
    let early_ns = (end - first_beat).as_nanos().checked_rem(beat.as_nanos()).unwrap_or(0);
    end - Duration::from_nanos(early_ns as u64)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn leases_share_a_few_beats_and_none_is_refreshed_late() {
        let (start, period) = (Instant::now(), Duration::from_secs(10));
        let mut beats = HashSet::new();
        for since in (0..10_000).map(|ms| start + Duration::from_millis(ms)) {
            let due = last_beat(start, since, period);
            assert!((period - period / BEATS_PER_PERIOD..=period).contains(&(due - since)));
            assert_eq!(last_beat(start, due + Duration::from_millis(2), period), due + period);
            beats.insert(due);
        }
        assert_eq!(beats.len(), BEATS_PER_PERIOD as usize);
    }
}
