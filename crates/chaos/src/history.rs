//! What a trial writes down. All times are on the clock of [`now`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use serde::Serialize;

use crate::fault::Fault;

pub type Micros = i64;

pub const MS: Micros = 1000;

/// Unix time that never steps: it lines up with the servers' replies and logs, yet orders events.
pub fn now() -> Micros {
    static START: LazyLock<(Instant, Micros)> =
        LazyLock::new(|| (Instant::now(), UNIX_EPOCH.elapsed().unwrap().as_micros() as Micros));
    START.1 + START.0.elapsed().as_micros() as Micros
}

pub fn sleep_until(time: Micros) {
    thread::sleep(Duration::from_micros((time - now()).max(0) as u64));
}

pub fn sleep_ms(ms: i64) {
    sleep_until(now() + ms * MS);
}

/// How long two spans have in common.
pub fn overlap(one: &Range<Micros>, other: &Range<Micros>) -> Micros {
    (one.end.min(other.end) - one.start.max(other.start)).max(0)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Semaphore {
    pub name: String,
    pub limit: i64,
}

/// A tenant of a semaphore. All its callers give the same limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Group {
    pub id: u8,
    pub limit: i64,
}

/// The length of a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Ttl {
    Ms(i64),
    Persist,
}

impl Ttl {
    pub fn option(self) -> String {
        match self {
            Self::Ms(ttl_ms) => format!("TTL {ttl_ms}"),
            Self::Persist => "PERSIST".into(),
        }
    }

    /// The earliest end of a lease that was granted at `not_before` or later. It is 1 ms short,
    /// because the server rounds its clock down to the millisecond.
    pub fn end(self, not_before: Micros) -> Micros {
        match self {
            Self::Ms(ttl_ms) => not_before + (ttl_ms - 1) * MS,
            Self::Persist => Micros::MAX,
        }
    }
}

/// A grant whose reply reached its client.
#[derive(Clone, Debug, Serialize)]
pub struct Grant {
    pub semaphore: Arc<Semaphore>,
    pub owner: String,
    pub permits: i64,
    /// From each of these times on, the holder counts on that many permits instead.
    pub resized: Vec<(Micros, i64)>,
    pub ttl: Ttl,
    pub group: Option<Group>,
    pub slots: Vec<i64>,
    pub token: i64,
    /// The server that granted it, or 0 if the client doesn't tell.
    pub port: u16,
    /// `sent + waited`: the server can't have granted it earlier.
    pub not_before: Micros,
    /// The client counts on the lease from `received` up to, but not at, `until`.
    pub received: Micros,
    pub until: Micros,
    pub refreshed: Vec<Stamp>,
    /// When a refresh got nil. The holder still counts until its lease would have ended, because a
    /// real one takes time to stop.
    pub refused_at: Option<Micros>,
}

impl Grant {
    pub fn latest_permits(&self) -> i64 {
        self.resized.last().map_or(self.permits, |&(_, permits)| permits)
    }
}

/// Which server vouched for a lease, and the earliest time at which it can have.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Stamp {
    pub port: u16,
    pub at: Micros,
}

/// One fault, up to the start of the next.
#[derive(Clone, Debug, Serialize)]
pub struct Episode {
    pub fault: Fault,
    /// Which random variant of the fault was chosen, if it has any.
    pub variant: Option<&'static str>,
    /// The semaphore at which it was aimed, and the port of its primary.
    pub target: String,
    pub primary: u16,
    pub began: Micros,
    /// When a replica was first seen to have taken over, if one did.
    pub promoted: Option<Micros>,
    /// The primary may confirm every lease, and the fault makes a replica silent to it.
    pub all_wait_for_a_replica: bool,
    /// Where all did: how long after that promotion the successor answered a grant.
    pub resumed_after: Option<Micros>,
    /// That took the next hellos of a majority of the Sentinels.
    pub awaits_hellos: bool,
    /// When the nemesis stopped interfering.
    pub healed: Micros,
    pub ended: Micros,
    /// After a cut: the last token of the target that any replica has.
    pub surviving_token: Option<i64>,
    /// Whether the fault should cost nothing, from `began` to `healed`.
    pub is_free: bool,
    /// When the fault itself kept the primary from serving, as a slow command does.
    pub blackout: Range<Micros>,
    /// Each wait of the probe, which asks for a permit that is always free.
    pub pauses: Vec<Range<Micros>>,
    /// The leases that were refreshed throughout.
    pub refreshed_canaries: Vec<Grant>,
}

impl Episode {
    pub fn begin(fault: Fault, target: &str, primary: u16, at: Micros) -> Self {
        Self {
            fault,
            variant: None,
            target: target.into(),
            primary,
            began: at,
            promoted: None,
            all_wait_for_a_replica: false,
            resumed_after: None,
            awaits_hellos: false,
            healed: at,
            ended: at,
            surviving_token: None,
            is_free: false,
            blackout: at..at,
            pauses: Vec::new(),
            refreshed_canaries: Vec::new(),
        }
    }

    /// The longest pause that the fault itself doesn't account for. A free fault ends at its healing.
    pub fn longest_pause(&self) -> Micros {
        let span = self.began..if self.is_free { self.healed } else { self.ended };
        let net = |pause| overlap(pause, &span) - overlap(pause, &self.blackout);
        self.pauses.iter().map(net).max().unwrap_or(0)
    }
}

/// A semaphore's state once its clients have stopped and their leases have had time to lapse.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct FinalState {
    pub used: i64,
    pub holders: i64,
    pub waiters: i64,
}

#[derive(Debug, Default, Serialize)]
pub struct History {
    /// The semaphores that clients use from start to end.
    pub busy: Vec<Arc<Semaphore>>,
    pub episodes: Vec<Episode>,
    /// When the machine kept the clients or a server from running.
    pub stalls: Vec<Range<Micros>>,
    pub final_states: BTreeMap<String, FinalState>,
    /// How often each error code was the reply.
    pub errors: BTreeMap<String, usize>,
    /// How often other things of note happened.
    pub tallies: BTreeMap<String, usize>,
    /// Replies that no fault explains.
    pub unexpected: Vec<String>,
    pub grants: Vec<Grant>,
}

impl History {
    /// Stalls that add up to no more than this can neither set off a failover nor explain a pause
    /// of seconds.
    const HARMLESS_STALLS: Micros = 300 * MS;

    /// Whether the machine stalled too much to tell what the fault cost. A stall just before it
    /// counts too, since a failover may follow one.
    pub fn is_disturbed(&self, episode: &Episode) -> bool {
        let span = episode.began - 1000 * MS..episode.healed;
        let stalled: Micros = self.stalls.iter().map(|stall| overlap(stall, &span)).sum();
        stalled > Self::HARMLESS_STALLS
    }
}
