//! A granted lease, timed on this machine's clock.

use std::time::Duration;

use redis::Value;
use tokio::time::Instant;

use crate::claim::{Claim, Pace, Part, trusted};
use crate::error::Result;
use crate::reply::{Fields, grants};
use crate::share::Share;

/// How often a lease without a TTL is checked, in case no notice tells of its end.
const PERSISTENT_CHECK: Duration = Duration::from_secs(10);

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

    /// The time between refreshes.
    pub fn period(&self) -> Duration {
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
