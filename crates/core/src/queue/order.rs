//! The order in which the groups' turns would come if no lease ended.

use std::collections::BTreeMap;
use std::iter::{self, Peekable};

use super::groups::{Groups, Rank, Since};
use super::waiter::Waiter;

type Members<'a> = Peekable<Box<dyn Iterator<Item = &'a Waiter> + 'a>>;

/// It takes time in proportion to what is read. `ungrouped` hold `ungrouped_held` permits.
pub(super) fn by_turns<'a>(
    groups: &'a Groups,
    ungrouped: impl Iterator<Item = &'a Waiter> + 'a,
    ungrouped_held: i64,
    ungrouped_last_turn: Option<Since>,
) -> impl Iterator<Item = &'a Waiter> {
    let members = |waiters: Box<dyn Iterator<Item = &'a Waiter> + 'a>| waiters.peekable();
    let mut untouched = groups.turns.iter();
    let mut begun: BTreeMap<Rank, Members> = BTreeMap::new();
    let mut ungrouped = members(Box::new(ungrouped));
    if let Some(head) = ungrouped.peek() {
        begun.insert(Rank::of(head, ungrouped_held, ungrouped_last_turn), ungrouped);
    }
    let mut turns = 0;
    iter::from_fn(move || {
        if let Some((rank, id)) = untouched.next() {
            begun.insert(
                *rank,
                members(Box::new(groups.by_id[id].waiters.values().map(|waiter| &**waiter))),
            );
        }
        let (rank, mut rest) = begun.pop_first()?;
        let waiter = rest.next()?;
        turns += 1;
        if let Some(head) = rest.peek() {
            begun.insert(
                Rank::of(head, rank.held.saturating_add(waiter.need()), Some((i64::MAX, turns))),
                rest,
            );
        }
        Some(waiter)
    })
}
