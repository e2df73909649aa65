//! What a run writes down. All times are on the clock of [`now`].

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::{Instant, UNIX_EPOCH};

use serde::Serialize;

use crate::Fault;

pub type Micros = i64;

/// Unix time that never steps: it lines up with the servers' replies and logs, yet orders events.
pub fn now() -> Micros {
    static START: LazyLock<(Instant, Micros)> =
        LazyLock::new(|| (Instant::now(), UNIX_EPOCH.elapsed().unwrap().as_micros() as Micros));
    START.1 + START.0.elapsed().as_micros() as Micros
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Semaphore {
    pub name: String,
    pub limit: i64,
}

/// A grant whose reply reached its client.
#[derive(Clone, Debug, Serialize)]
pub struct Grant {
    pub semaphore: Arc<Semaphore>,
    pub owner: String,
    pub permits: i64,
    pub slot: Option<i64>,
    pub token: i64,
    /// `sent + waited`: the server can't have granted it earlier.
    pub not_before: Micros,
    /// The client believes that it holds from `received` up to, but not at, `until`.
    pub received: Micros,
    pub until: Micros,
    pub granted: Stamp,
    pub refreshed: Vec<Stamp>,
}

/// Which server vouched for a lease, and when by its own account.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Stamp {
    pub port: u16,
    pub at: Micros,
}

/// One fault, up to the start of the next.
#[derive(Clone, Debug, Serialize)]
pub struct Episode {
    pub fault: Fault,
    /// The port of the primary at which it was aimed.
    pub primary: u16,
    pub began: Micros,
    /// When a replica took over, if one did.
    pub promoted: Option<Micros>,
    /// When the nemesis took its hands off.
    pub healed: Micros,
    pub ended: Micros,
    /// After a cut: the last token of each of the primary's semaphores that any replica has.
    pub surviving_tokens: BTreeMap<String, i64>,
    /// The witness still held when a primary that had forgotten its lease took office.
    pub left_an_orphan: bool,
    /// How the woken primary answered the requests that the nemesis had left in its buffers.
    pub answers_on_waking: Vec<String>,
}

impl Episode {
    pub fn begin(fault: Fault, primary: u16, at: Micros) -> Self {
        Self {
            fault,
            primary,
            began: at,
            promoted: None,
            healed: at,
            ended: at,
            surviving_tokens: BTreeMap::new(),
            left_an_orphan: false,
            answers_on_waking: Vec::new(),
        }
    }
}

/// A semaphore's state once its clients have stopped and their leases have had time to lapse.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Remains {
    pub used: i64,
    pub holders: i64,
    pub waiters: i64,
}

#[derive(Debug, Default, Serialize)]
pub struct History {
    /// The semaphores that clients use from start to end.
    pub busy: Vec<Arc<Semaphore>>,
    pub episodes: Vec<Episode>,
    pub remains: BTreeMap<String, Remains>,
    /// How often each error code was the reply.
    pub errors: BTreeMap<String, usize>,
    /// Error replies that no fault explains.
    pub surprises: Vec<String>,
    pub grants: Vec<Grant>,
}

impl History {
    /// For each episode, when each busy semaphore first granted after the healing, if it did in time.
    pub fn resumptions(&self) -> Vec<(&Episode, &Semaphore, Option<Micros>)> {
        let mut resumptions = Vec::new();
        for semaphore in &self.busy {
            let own = self.grants.iter().filter(|grant| grant.semaphore == *semaphore);
            let mut times: Vec<_> = own.map(|grant| grant.not_before).collect();
            times.sort_unstable();
            for episode in &self.episodes {
                let first = times.get(times.partition_point(|&time| time < episode.healed));
                let in_time = first.copied().filter(|&time| time <= episode.ended);
                resumptions.push((episode, &**semaphore, in_time));
            }
        }
        resumptions
    }
}
