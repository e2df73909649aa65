//! A granted lease, timed on this machine's clock.

use std::time::Duration;

use redis::Value;
use tokio::time::Instant;

use crate::claim::Claim;
use crate::error::Result;
use crate::reply::Fields;

/// How often a lease without a TTL is checked, in case no notice tells of its end.
const PERSISTENT_CHECK: Duration = Duration::from_secs(10);
/// By default the server holds a connection for a longer lease's refresh or release, until its
/// replicas have it. Shorter leases must be able to get past those, and only they.
const LONGEST_URGENT_TTL: Duration = Duration::from_secs(30);

pub struct Grant {
    pub token: u64,
    pub slot: Option<u64>,
    pub limit: Option<u64>,
    pub used: u64,
    pub ttl: Option<Duration>,
    /// The server started the lease's current term no earlier than this.
    pub since: Instant,
}

impl Grant {
    pub fn read(reply: Value, sent: Instant) -> Result<Self> {
        let mut fields = Fields::of(reply)?;
        // The server's clock may have jumped ahead during the wait.
        let waited = fields.duration("waited")?.unwrap_or_default().min(sent.elapsed());
        Ok(Self {
            token: fields.take("token")?,
            slot: fields.take("slot")?,
            limit: fields.take("limit")?,
            used: fields.take("used")?,
            ttl: fields.duration("ttl")?,
            since: sent + waited,
        })
    }

    /// The time between refreshes.
    pub fn period(&self) -> Duration {
        self.ttl.map_or(PERSISTENT_CHECK, |ttl| ttl / 3)
    }

    /// How long a refresh may hang, if that is to leave time for another on a new connection.
    pub fn patience(&self) -> Duration {
        self.period() * 2 / 3
    }

    /// The last tenth of the TTL is left for clock drift, and for the holder to stop.
    pub fn deadline(&self) -> Option<std::time::Instant> {
        self.ttl.map(|ttl| (self.since + ttl - ttl / 10).into_std())
    }

    /// Tries once, and says whether the lease is still live.
    pub async fn refresh(&mut self, claim: &Claim, patience: Duration) -> Result<bool> {
        let (command, sent) = (claim.refresh_command(self.token, self.ttl), Instant::now());
        let reply = if self.ttl.is_some_and(|ttl| ttl <= LONGEST_URGENT_TTL) {
            claim.target.call_urgently(&command, patience).await?
        } else {
            claim.target.call_for_upkeep(&command, patience).await?
        };
        self.since = sent;
        Ok(reply != Value::Nil)
    }
}
