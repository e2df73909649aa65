//! Judges a history. It trusts only what the clients saw, on their own clock.

mod availability;
#[cfg(test)]
mod tests;
mod violation;

use std::collections::BTreeMap;
use std::mem;

use itertools::Itertools;

pub use self::availability::undue_costs;
pub use self::violation::Violation;
use crate::history::{Grant, Group, History, Micros, Remains, Semaphore};

pub fn check(history: &History) -> Vec<Violation> {
    let mut violations = Vec::new();
    let by_semaphore = history.grants.iter().into_group_map_by(|grant| &*grant.semaphore);
    for (semaphore, grants) in by_semaphore.iter().sorted_by_key(|(semaphore, _)| *semaphore) {
        violations.extend(excesses(semaphore, grants));
        violations.extend(group_excesses(semaphore, grants));
        violations.extend(shared_slots(semaphore, grants));
        violations.extend(repeated_tokens(semaphore, grants));
        violations.extend(falling_tokens(semaphore, grants));
    }
    for episode in &history.episodes {
        violations.extend(availability::standstills(history, episode));
        if !history.is_disturbed(episode) {
            violations.extend(undue_costs(episode));
        }
    }
    for semaphore in &history.busy {
        let remains = history.remains.get(&semaphore.name).cloned();
        if remains != Some(Remains::default()) {
            violations.push(Violation::NotFree { name: semaphore.name.clone(), remains });
        }
    }
    violations.extend(history.surprises.iter().unique().cloned().map(Violation::Surprise));
    violations
}

fn excesses(semaphore: &Semaphore, grants: &[&Grant]) -> Vec<Violation> {
    let Semaphore { name, limit } = semaphore;
    let describe = |Crowd { held, at, owners }| Violation::Excess {
        name: name.clone(),
        limit: *limit,
        held,
        at,
        owners,
    };
    crowds(grants, *limit, |permits| permits).into_iter().map(describe).collect()
}

fn group_excesses(semaphore: &Semaphore, grants: &[&Grant]) -> Vec<Violation> {
    let by_group = grants.iter().filter_map(|&grant| Some((grant.group?, grant))).into_group_map();
    let mut violations = Vec::new();
    for (Group { id: group, limit }, grants) in by_group {
        for Crowd { held, at, owners } in crowds(&grants, limit, |permits| permits) {
            let name = semaphore.name.clone();
            violations.push(Violation::GroupExcess { name, group, limit, held, at, owners });
        }
    }
    violations
}

fn shared_slots(semaphore: &Semaphore, grants: &[&Grant]) -> Vec<Violation> {
    let claims =
        grants.iter().flat_map(|&grant| grant.slots.iter().map(move |&slot| (slot, grant)));
    let by_slot = claims.into_group_map();
    let mut violations = Vec::new();
    for (slot, grants) in by_slot {
        for Crowd { at, owners, .. } in crowds(&grants, 1, |_| 1) {
            let name = semaphore.name.clone();
            violations.push(Violation::SharedSlot { name, slot, at, owners });
        }
    }
    violations
}

/// A moment at which a grant or a growth took the permits held above the limit.
struct Crowd {
    held: i64,
    at: Micros,
    owners: Vec<String>,
}

fn crowds(grants: &[&Grant], limit: i64, weigh: fn(i64) -> i64) -> Vec<Crowd> {
    let mut changes = Vec::new();
    for (index, grant) in grants.iter().enumerate() {
        // What came after the lease's end was never believed, even if that was the grant itself.
        let steps = [(grant.received, grant.permits)].into_iter().chain(grant.resized.clone());
        let believed = steps.filter(|&(at, _)| at < grant.until);
        let weights = believed.map(|(at, permits)| (at, weigh(permits))).chain([(grant.until, 0)]);
        let mut before = 0;
        for (at, weight) in weights {
            changes.push((at, weight - mem::replace(&mut before, weight), index));
        }
    }
    // At a tie, leaving sorts first.
    changes.sort_unstable();
    let (mut held, mut holders, mut crowds) = (0, BTreeMap::new(), Vec::new());
    for (at, change, index) in changes {
        held += change;
        let weight = holders.remove(&index).unwrap_or(0) + change;
        holders.extend((weight != 0).then_some((index, weight)));
        if change > 0 && held > limit {
            let owners = holders.keys().map(|&index| grants[index].owner.clone()).collect();
            crowds.push(Crowd { held, at, owners });
        }
    }
    crowds
}

fn repeated_tokens(semaphore: &Semaphore, grants: &[&Grant]) -> Vec<Violation> {
    let repeated = grants.iter().map(|grant| grant.token).duplicates();
    repeated.map(|token| Violation::RepeatedToken { name: semaphore.name.clone(), token }).collect()
}

/// Replies overtake each other, so a grant counts as earlier only if it had been received before
/// the other could have been made.
fn falling_tokens(semaphore: &Semaphore, grants: &[&Grant]) -> Vec<Violation> {
    let mut arrivals = grants.iter().sorted_unstable_by_key(|grant| grant.received).peekable();
    let (mut highest, mut violations) = (i64::MIN, Vec::new());
    for grant in grants.iter().sorted_unstable_by_key(|grant| grant.not_before) {
        let earlier = arrivals.peeking_take_while(|other| other.received < grant.not_before);
        highest = earlier.map(|other| other.token).fold(highest, i64::max);
        if grant.token < highest {
            let name = semaphore.name.clone();
            violations.push(Violation::FallingToken { name, earlier: highest, later: grant.token });
        }
    }
    violations
}
