//! A replica's reasons to believe that it has every lease which its primary has answered.
//!
//! A primary that confirms every lease names the replicas in sync in each notice, three times a second. It
//! answers nothing that one of them lacks, until it drops that one for being silent. A replica can't hear
//! of that, so it gives up its belief on anything that could have made it silent: a stall, a link that
//! lags or is being made anew, a silence of the Sentinels. A later notice restores it.

use std::collections::BTreeSet;

use super::cluster::NodeId;
use super::handover::PrimaryNotice;
use super::replicas::AddressDigest;
use super::timing::{FRESH_NOTICE_MS, JITTER_US, LONGEST_FAILOVER_US};
use crate::{Now, UnixMs};

/// A replica's connection to its primary.
#[derive(Clone, Debug)]
pub enum Link {
    Down,
    /// The primary has taken the connection, and has yet to send the stream.
    Joining,
    Up {
        notice: Option<PrimaryNotice>,
        /// As the primary's `INFO replication` shows this server.
        own_address: Box<str>,
    },
}

/// The last notice named this server.
#[derive(Clone, Debug)]
pub(super) struct InSync {
    /// It is a standby no longer than this.
    until_us: i64,
    /// This server's wall clock is ahead of its primary's by no more than this.
    pub clock_lead_ms: i64,
    /// A cluster's primaries that have no record of its being dropped.
    pub confirmed_by: BTreeSet<NodeId>,
}

#[derive(Debug, Default)]
pub(super) struct Standby {
    pub own_address: Option<AddressDigest>,
    pub in_sync: Option<InSync>,
    pub promoted_at_us: Option<i64>,
    doubted_at: UnixMs,
    joining_since_us: Option<i64>,
}

impl Standby {
    /// For each notice, when it is first read.
    pub fn on_notice(&mut self, notice: &PrimaryNotice, now: Now) {
        let age_ms = now.unix_ms() - notice.sent_at;
        let is_fresh = age_ms.abs() <= FRESH_NOTICE_MS && notice.sent_at >= self.doubted_at;
        let is_named = self.own_address.is_some_and(|own| notice.in_sync.contains(&own));
        self.in_sync = (is_fresh && is_named).then(|| InSync {
            // A primary that has been silent for longer than a failover takes has probably gone on without it.
            until_us: now.steady_us + LONGEST_FAILOVER_US,
            clock_lead_ms: age_ms.max(0),
            confirmed_by: BTreeSet::new(),
        });
    }

    /// A process that is being killed still takes a connection for a moment. That says no more than a link
    /// that is down.
    pub fn on_joining(&mut self, is_joining: bool, now: Now) {
        self.joining_since_us = is_joining.then(|| self.joining_since_us.unwrap_or(now.steady_us));
        if self.joining_since_us.is_some_and(|since_us| now.steady_us - since_us >= JITTER_US) {
            self.doubt(now);
        }
    }

    /// The primary may have dropped this server by now.
    pub fn doubt(&mut self, now: Now) {
        self.in_sync = None;
        self.doubted_at = now.unix_ms();
    }

    pub fn end_by(&mut self, at_us: i64) {
        self.in_sync.iter_mut().for_each(|it| it.until_us = it.until_us.min(at_us));
    }

    pub fn expire(&mut self, now: Now) {
        self.in_sync.take_if(|it| now.steady_us > it.until_us);
    }
}
