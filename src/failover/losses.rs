//! Looks in the keyspace for leases that an eviction has taken, or a stop would take.

use redis_semaphore_core::{Now, View};

use crate::clock;
use crate::server::{Context, Key, KeyKind, Mode, Str};
use crate::store::{FENCING_SUFFIX, Keys, Name, OWNERS_SUFFIX, expiry_of, has_hash_tag};

/// The semaphore that this key was part of, if it had holders. The server tells of an eviction only
/// afterwards, so the answer comes from the keys that remain.
pub fn semaphore_hit_by_eviction(
    context: &Context,
    key: &[u8],
    is_cluster: bool,
    now: Now,
) -> Option<Name> {
    if is_cluster && !has_hash_tag(key) {
        return None;
    }
    let name = |text| Name::new(context.db(), text);
    let lost_its_owners = key.strip_suffix(OWNERS_SUFFIX).map(name).filter(|name| {
        let keys = Keys::open(context, name, None, Mode::Peek);
        keys.and_then(|mut keys| Ok(View::open(&mut keys, now)?.remembers_holders()))
            .unwrap_or(false)
    });
    lost_its_owners.or_else(|| {
        let mut candidates = key.strip_suffix(FENCING_SUFFIX).into_iter().chain([key]);
        candidates
            .find(|text| has_live_owner(context, &Str::joined(text, OWNERS_SUFFIX), now))
            .map(name)
    })
}

/// Scans every database for a live lease. When the time is up, it assumes that there is one.
pub fn any_lease_may_be_live(context: &Context, budget_ms: i64) -> bool {
    let began = clock::now();
    let has_time = || clock::steady_us() - began.steady_us < budget_ms * 1000;
    (0..).take_while(|&db| context.select_db(db)).any(|_| {
        let names = context.names_ending_in(OWNERS_SUFFIX, has_time);
        names.is_none_or(|names| {
            names.iter().any(|name| !has_time() || has_live_owner(context, name, began))
        })
    })
}

fn has_live_owner(context: &Context, owners: &Str, now: Now) -> bool {
    let key = Key::open(context, owners, Mode::Peek);
    key.kind() == KeyKind::SortedSet
        && key.highest_score().is_some_and(|score| expiry_of(score) > now.unix_ms())
}
