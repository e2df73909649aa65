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
use crate::history::{FinalState, Grant, Group, History, Micros, Semaphore};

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
        let final_state = history.final_states.get(&semaphore.name).cloned();
        if final_state != Some(FinalState::default()) {
            violations.push(Violation::NotFree { name: semaphore.name.clone(), final_state });
        }
    }
    violations.extend(history.unexpected.iter().unique().cloned().map(Violation::Unexpected));
    violations
}

fn excesses(semaphore: &Semaphore, grants: &[&Grant]) -> Vec<Violation> {
    let Semaphore { name, limit } = semaphore;
    let describe = |OverLimit { held, at, owners }| Violation::Excess {
        name: name.clone(),
        limit: *limit,
        held,
        at,
        owners,
    };
    over_limit(grants, *limit, |permits| permits).into_iter().map(describe).collect()
}

fn group_excesses(semaphore: &Semaphore, grants: &[&Grant]) -> Vec<Violation> {
    let by_group = grants.iter().filter_map(|&grant| Some((grant.group?, grant))).into_group_map();
    let mut violations = Vec::new();
    for (Group { id: group, limit }, grants) in by_group {
        for OverLimit { held, at, owners } in over_limit(&grants, limit, |permits| permits) {
            let name = semaphore.name.clone();
            violations.push(Violation::GroupExcess { name, group, limit, held, at, owners });
        }
    }
    violations
}

fn shared_slots(semaphore: &Semaphore, grants: &[&Grant]) -> Vec<Violation> {
    let held_slots =
        grants.iter().flat_map(|&grant| grant.slots.iter().map(move |&slot| (slot, grant)));
    let by_slot = held_slots.into_group_map();
    let mut violations = Vec::new();
    for (slot, grants) in by_slot {
        for OverLimit { at, owners, .. } in over_limit(&grants, 1, |_| 1) {
            let name = semaphore.name.clone();
            violations.push(Violation::SharedSlot { name, slot, at, owners });
        }
    }
    violations
}

/// A moment at which a grant or a growth took the permits held above the limit.
struct OverLimit {
    held: i64,
    at: Micros,
    owners: Vec<String>,
}

fn over_limit(grants: &[&Grant], limit: i64, weigh: fn(i64) -> i64) -> Vec<OverLimit> {
    let mut changes = Vec::new();
    for (index, grant) in grants.iter().enumerate() {
        // A grant or a resize whose reply came after the lease's end was never counted on.
        let steps = [(grant.received, grant.permits)].into_iter().chain(grant.resized.clone());
        let counted = steps.filter(|&(at, _)| at < grant.until);
        let weights = counted.map(|(at, permits)| (at, weigh(permits))).chain([(grant.until, 0)]);
        let mut before = 0;
        for (at, weight) in weights {
            changes.push((at, weight - mem::replace(&mut before, weight), index));
        }
    }
    // At a tie, leaving sorts first.
    changes.sort_unstable();
    let (mut held, mut holders, mut over_limit) = (0, BTreeMap::new(), Vec::new());
    for (at, change, index) in changes {
        held += change;
        let weight = holders.remove(&index).unwrap_or(0) + change;
        holders.extend((weight != 0).then_some((index, weight)));
        if change > 0 && held > limit {
            let owners = holders.keys().map(|&index| grants[index].owner.clone()).collect();
            over_limit.push(OverLimit { held, at, owners });
        }
    }
    over_limit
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
