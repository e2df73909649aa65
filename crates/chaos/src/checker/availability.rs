//! What a fault may cost.

use super::violation::Violation;
use crate::fault::Fault;
use crate::history::{Episode, Grant, History, MS, Micros, Semaphore};

const LONGEST_PAUSE: Micros = 2000 * MS;
/// A Sentinel hears of a promotion within a second, and greets the successor within its period after that.
const LONGEST_WAIT_FOR_HELLOS: Micros = 3300 * MS;
/// A lease needs this much beyond the fault's own length, for the time between its refreshes.
const REFRESH_MARGIN: Micros = 1000 * MS;
/// Where every lease is confirmed, every call shares the wait for a silent replica, which adds up to this.
const REPLICA_WAIT: Micros = 4000 * MS;

/// The busy semaphores that granted nothing between the healing and the next fault.
pub fn standstills(history: &History, episode: &Episode) -> Vec<Violation> {
    let resumed = |semaphore: &Semaphore| {
        history.grants.iter().any(|grant| {
            (episode.healed..=episode.ended).contains(&grant.not_before)
                && *grant.semaphore == *semaphore
        })
    };
    let Episode { fault, began: at, .. } = *episode;
    let stuck = history.busy.iter().filter(|semaphore| !resumed(semaphore));
    stuck.map(|stuck| Violation::NoProgress { name: stuck.name.clone(), fault, at }).collect()
}

/// What a fault cost that should have cost nothing.
pub fn undue_costs(episode: &Episode) -> Vec<Violation> {
    if !episode.is_free {
        return Vec::from_iter(late_successor(episode));
    }
    long_pause(episode).into_iter().chain(lost_leases(episode)).collect()
}

fn late_successor(episode: &Episode) -> Option<Violation> {
    let Episode { fault, began: at, .. } = *episode;
    // A replica that a frozen primary's kernel lets connect again can't tell that it was not dropped.
    let paused = episode.resumed_after.filter(|_| fault != Fault::CutAndFreeze)?;
    let name = episode.target.clone();
    let longest = if episode.awaits_hellos { LONGEST_WAIT_FOR_HELLOS } else { LONGEST_PAUSE };
    (paused > longest).then_some(Violation::Pause { name, paused_ms: paused / MS, fault, at })
}

fn replica_wait(episode: &Episode) -> Micros {
    if episode.all_wait_for_a_replica { REPLICA_WAIT } else { 0 }
}

fn long_pause(episode: &Episode) -> Option<Violation> {
    let paused = episode.longest_pause();
    (paused > LONGEST_PAUSE + replica_wait(episode)).then(|| Violation::Pause {
        name: episode.target.clone(),
        paused_ms: paused / MS,
        fault: episode.fault,
        at: episode.began,
    })
}

fn lost_leases(episode: &Episode) -> Vec<Violation> {
    let Episode { fault, began: at, healed, ref blackout, .. } = *episode;
    let was_lost = |lease: &&Grant| {
        let could_survive =
            lease.ttl.end(blackout.start) > blackout.end + REFRESH_MARGIN + replica_wait(episode);
        could_survive && lease.until.min(lease.refused_at.unwrap_or(Micros::MAX)) < healed
    };
    let lost = episode.refreshed_canaries.iter().filter(was_lost);
    lost.map(|lost| Violation::LostLease { name: lost.semaphore.name.clone(), fault, at }).collect()
}
