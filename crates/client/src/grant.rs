//! A granted lease, timed on this machine's clock.

use std::time::Duration;

use redis::Value;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::claim::Claim;
use crate::error::Result;
use crate::network::{Connection, REPLY_TIMEOUT};
use crate::reply::Fields;

/// How often a lease without a TTL is checked, to learn of an eviction.
const PERSISTENT_CHECK: Duration = Duration::from_secs(10);

pub struct Grant {
    pub token: u64,
    pub slot: Option<u64>,
    pub limit: Option<u64>,
    pub used: u64,
    pub ttl: Option<Duration>,
    /// The server started the lease's current term no earlier than this.
    pub since: Instant,
    pub binding: Option<Binding>,
}

/// The connection whose closing ends a `BIND` lease.
#[derive(Clone)]
pub struct Binding {
    pub connection: Connection,
    pub closed: watch::Receiver<bool>,
}

impl Grant {
    pub fn read(reply: Value, sent: Instant, binding: Option<Binding>) -> Result<Self> {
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
            binding,
        })
    }

    pub fn period(&self) -> Duration {
        self.ttl.map_or(PERSISTENT_CHECK, |ttl| ttl / 3)
    }

    pub fn is_due(&self) -> bool {
        self.since.elapsed() >= self.period()
    }

    /// The last tenth of the TTL is left for clock drift, and for the holder to stop.
    pub fn deadline(&self) -> Option<std::time::Instant> {
        self.ttl.map(|ttl| (self.since + ttl - ttl / 10).into_std())
    }

    /// Tries once, and says whether the lease is still live.
    pub async fn refresh(&mut self, claim: &Claim) -> Result<bool> {
        let (command, sent) = (claim.refresh_command(self.token, self.ttl), Instant::now());
        // A call that hangs must leave time for another, on a new connection.
        let patience = (self.period() * 2 / 3).min(REPLY_TIMEOUT);
        let reply = claim.target.network.call(&claim.target.name, &command, patience).await?;
        self.since = sent;
        Ok(reply != Value::Nil)
    }
}
