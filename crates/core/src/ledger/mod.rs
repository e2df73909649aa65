//! Who holds what: the leases in one semaphore's keys, and the totals that must move with them.

mod deadlines;
mod purge;
mod room;
mod slots;
mod windows;

use std::collections::BTreeMap;
use std::sync::Arc;

use deadlines::Deadlines;
pub(crate) use deadlines::LEAST_SLACK_MS;
pub(crate) use purge::Repair;
pub(crate) use room::{GroupUse, HoldUp};
use smallvec::SmallVec;
use windows::OpenWindows;
pub(crate) use windows::{LostWindow, WindowEvent};

use crate::command::Attachments;
use crate::tokens::TokenFloor;
use crate::{
    Details, Error, FOREVER, GroupId, GroupState, Key, Lease, Now, Owner, Owners, Request, Store,
    Summary, Term, Token, Ttl, UnixMs,
};

/// A lease that lapsed longer ago than this is no evidence that a sorted set is a semaphore's.
const PLAUSIBLE_LAPSE_MS: i64 = 3_600_000;

/// What an operation did to one lease, with the lease as it is afterwards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum LeaseEvent {
    Granted(Lease, Attachments),
    Refreshed(Lease),
    Revoked(Lease),
    Grown(Lease),
    Shrunk(Lease),
    Ended(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// As a holder's own release is.
    ReleasedByToken,
    /// This may be somebody else's doing, so the holder's inbox hears of it.
    ReleasedByOwner,
    Lapsed,
    RemovedByAnotherProgram,
}

/// What one operation did, for the counters and the keyspace events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub granted: i64,
    pub released: i64,
    pub expired: i64,
    pub limit_changed: bool,
}

pub(crate) struct Ledger<S> {
    pub store: S,
    pub now: Now,
    pub summary: Summary,
    pub tally: Tally,
    /// In order. Leases that end wholesale, by a reset or by a rebuild, are not named.
    pub events: SmallVec<[(Owner, LeaseEvent); 1]>,
    /// The groups whose new state the queue has yet to hear. After a rebuild any group may have changed.
    pub changed_groups: Vec<GroupId>,
    pub was_rebuilt: bool,
    pub repair: Option<Repair>,
    pub windows: OpenWindows,
    pub windows_last_longer: bool,
    /// What a window's allowance depends on: the primary's term, and the longest window that needs none.
    pub term: Option<Term>,
    pub ordinary_ms: i64,
    stored_summary: Option<Summary>,
    /// Lapsed leases that are still stored, because there were too many to purge at once.
    pub backlog: i64,
    /// Every write begins with a tidy or a rebuild. Without one there is nothing to commit.
    is_tidy: bool,
    deadlines: Deadlines,
}

impl<S: Store> Ledger<S> {
    #[inline(always)]
    pub fn open(mut store: S, now: Now) -> Result<Self, Error> {
        let stored_summary = store.summary()?;
        if stored_summary.is_none() && is_anothers_sorted_set(&mut store, now) {
            return Err(Error::WrongType);
        }
        let summary = stored_summary
            .unwrap_or_else(|| Summary { balance: 1 - store.owner_count(), ..Summary::default() });
        Ok(Self {
            store,
            now,
            summary,
            tally: Tally::default(),
            events: SmallVec::new(),
            changed_groups: Vec::new(),
            was_rebuilt: false,
            repair: None,
            windows: OpenWindows::new(),
            windows_last_longer: false,
            term: None,
            ordinary_ms: i64::MAX,
            stored_summary,
            backlog: 0,
            is_tidy: false,
            deadlines: Deadlines::default(),
        })
    }

    fn live_expiry(&mut self, owner: &[u8]) -> Option<UnixMs> {
        self.store.expiry(owner).filter(|&expires_at| expires_at > self.now.lapsed_until())
    }

    /// The owner's live lease; with `token`, only that very grant.
    pub fn lease(&mut self, owner: &[u8], token: Option<Token>) -> Option<Lease> {
        let lease =
            Lease { expires_at: self.live_expiry(owner)?, details: self.store.details(owner) };
        (token.is_none() || token == lease.details.token).then_some(lease)
    }

    /// Permits in use after [`Self::tidy`]. It errs high while [`Self::has_weighted_backlog`].
    pub fn used(&self) -> i64 {
        (self.store.owner_count() - self.backlog).saturating_add(self.summary.extra_permits)
    }

    /// Permits in use by callers without a group.
    pub fn ungrouped_used(&self) -> i64 {
        (self.used() - self.summary.grouped_permits).max(0)
    }

    pub fn group(&mut self, id: Option<&GroupId>) -> GroupState {
        match id {
            Some(id) if self.summary.has_groups() => self.store.group(id),
            _ => GroupState::default(),
        }
    }

    /// When the first lease lapses. That is in the past while some await purging.
    pub fn next_lapse(&mut self) -> Option<UnixMs> {
        let first = self.store.first_expiry().filter(|&expires_at| expires_at < FOREVER);
        first.map(|expires_at| expires_at + self.now.lag_ms)
    }

    pub fn issue_token(&mut self, tokens: &TokenFloor) -> Result<Token, Error> {
        let stored_token = self.store.last_token()?;
        let token = tokens.issue(stored_token, self.now)?;
        self.store.put_token(token);
        self.deadlines.token_issued(token, stored_token.is_none());
        Ok(token)
    }

    /// Starts a lease, or gives the `held` one a new token and expiry.
    pub fn grant(
        &mut self,
        owner: &Owner,
        request: &Request,
        held: Option<&Lease>,
        attachments: Attachments,
        counted: Option<u32>,
        token: Token,
    ) -> Lease {
        let mut details = match held {
            Some(lease) => lease.details.clone(),
            None => self.count_in_new(owner, request),
        };
        details.token = Some(token);
        details.acquired_at = Some(self.now.unix_ms());
        details.ttl = Some(request.ttl);
        details.counted = counted;
        self.summary.has_counted_leases |= counted.is_some();
        self.store.put_details(owner, &details);
        if held.is_none() || request.limit.is_some() {
            self.summary.latest_limit = request.limit;
        }
        if let Some(member) = request.group.as_ref().filter(|member| member.limit.is_some()) {
            self.change_group(&member.id, |state| state.latest_limit = member.limit);
        }
        self.tally.granted += 1;
        let expires_at = self.set_expiry(owner, request.ttl, held.map(|lease| lease.expires_at));
        let lease = Lease { expires_at, details };
        self.report(owner, LeaseEvent::Granted(lease.clone(), attachments));
        lease
    }

    /// Picks a new lease's slots, and adds it to the totals.
    fn count_in_new(&mut self, owner: &Owner, request: &Request) -> Details {
        // An earlier lease of this owner that still counts would be overwritten, and so count for ever.
        if self.backlog > 0 && self.store.expiry(owner).is_some() {
            self.expire(owner);
            self.backlog -= 1;
        }
        if self.repair.is_some() {
            self.drop_orphan(owner);
        }
        let permits = request.permits();
        let slots = request.slot.then(|| self.take_lowest_slots(permits as usize).into());
        let details =
            Details { permits, slots, group: request.group_id().cloned(), ..Details::default() };
        self.count_permits(&details, 1);
        details
    }

    pub fn refresh(&mut self, owner: &Owner, mut lease: Lease, ttl: Ttl) -> UnixMs {
        if lease.details.ttl.replace(ttl) != Some(ttl) {
            self.store.put_details(owner, &lease.details);
        }
        let expires_at = self.set_expiry(owner, ttl, Some(lease.expires_at));
        self.report(owner, LeaseEvent::Refreshed(Lease { expires_at, ..lease }));
        expires_at
    }

    /// A lease that would never lapse gets `ttl`.
    pub fn revoke(&mut self, owner: &Owner, mut lease: Lease, ttl: Ttl) {
        lease.details.is_revoked = true;
        lease.details.ttl = None;
        self.store.put_details(owner, &lease.details);
        // For another program's lease, that write may have made the hash, which then needs a deadline.
        self.deadlines.refit();
        if lease.expires_at == FOREVER {
            lease.expires_at = self.set_expiry(owner, ttl, Some(FOREVER));
        }
        self.report(owner, LeaseEvent::Revoked(lease));
    }

    pub fn resize(&mut self, owner: &Owner, mut lease: Lease, permits: i64) {
        let more = permits - std::mem::replace(&mut lease.details.permits, permits);
        self.add_permits(lease.details.group.as_ref(), more, more);
        self.store.put_details(owner, &lease.details);
        self.deadlines.extend_to(lease.expires_at);
        let event = if more > 0 { LeaseEvent::Grown(lease) } else { LeaseEvent::Shrunk(lease) };
        self.report(owner, event);
    }

    fn report(&mut self, owner: &Owner, event: LeaseEvent) {
        self.events.push((Arc::clone(owner), event));
    }

    fn set_expiry(&mut self, owner: &[u8], ttl: Ttl, old_expiry: Option<UnixMs>) -> UnixMs {
        let expires_at = ttl.expiry_from(self.now.unix_ms());
        match old_expiry {
            Some(from) => self.store.move_owner(owner, from, expires_at),
            None => self.store.put_owner(owner, expires_at),
        }
        self.deadlines.extend_to(expires_at);
        if old_expiry > Some(expires_at) {
            self.deadlines.refit();
        }
        expires_at
    }

    /// Ends the owner's live lease, if it has one; with `token`, only that very grant.
    pub fn release(&mut self, owner: &Owner, token: Option<Token>) -> bool {
        let (expires_at, ending) = match token {
            None => (self.live_expiry(owner), Ending::ReleasedByOwner),
            Some(_) => {
                (self.lease(owner, token).map(|lease| lease.expires_at), Ending::ReleasedByToken)
            }
        };
        let Some(expires_at) = expires_at else { return false };
        self.remove(owner, ending);
        self.deadlines.lease_ended(expires_at - self.now.unix_ms());
        self.tally.released += 1;
        true
    }

    /// Gives the number of leases that were live.
    pub fn release_all(&mut self) -> i64 {
        let live = self.store.live_count(self.now.lapsed_until());
        self.tally.released += live;
        self.tally.expired += self.store.owner_count() - live;
        self.void_windows();
        if self.summary.limited_groups == 0 {
            self.rebuild(&[]);
        } else {
            // The hash must keep the groups' limits, so its other fields go as they would after a `DEL`.
            self.store.delete(Key::Owners);
            self.follow_other_programs();
            self.events.clear();
        }
        live
    }

    fn expire(&mut self, owner: &Owner) {
        self.remove(owner, Ending::Lapsed);
        self.tally.expired += 1;
    }

    fn remove(&mut self, owner: &Owner, ending: Ending) {
        if self.summary.has_weights_or_slots() {
            let details = self.store.details(owner);
            self.count_out(&details);
        }
        self.store.remove_owner(owner);
        self.store.remove_details(owner);
        self.report(owner, LeaseEvent::Ended(ending));
    }

    pub fn change_limit(&mut self, limit: Option<i64>) {
        if self.summary.set_limit != limit {
            self.summary.set_limit = limit;
            self.tally.limit_changed = true;
            self.deadlines.refit();
        }
    }

    pub fn change_group_limit(&mut self, id: &GroupId, limit: Option<i64>) {
        if self.store.group(id).set_limit != limit {
            self.change_group(id, |state| state.set_limit = limit);
            self.tally.limit_changed = true;
            self.deadlines.refit();
        }
    }

    /// Writes the summary and the keys' deadlines, where they changed.
    pub fn commit(&mut self) {
        if !self.is_tidy {
            return;
        }
        let has_set_limit = self.summary.has_set_limits();
        if self.has_windows() {
            self.commit_windows();
        } else if self.tally.limit_changed && !has_set_limit && self.store.owner_count() == 0 {
            self.store.delete(Key::Hash);
        }
        // A hash that never expires goes back to an older format here.
        self.summary.has_counted_leases &= !has_set_limit || self.store.owner_count() > 0;
        let watches_token = self.summary.has_weights_or_slots();
        self.summary.token_seen = if watches_token { self.readable_token() } else { None };
        if self.stored_summary != Some(self.summary)
            && (has_set_limit || self.store.exists(Key::Hash))
        {
            self.store.put_summary(&self.summary);
        }
        self.deadlines.cover_windows(self.summary.windows.until, self.windows_last_longer);
        self.deadlines.apply(&mut self.store, self.now.unix_ms(), has_set_limit);
    }

    fn readable_token(&mut self) -> Option<Token> {
        self.store.last_token().unwrap_or(None)
    }
}

/// The totals that move with every lease: extra permits, slots, and each group's use.
impl<S: Store> Ledger<S> {
    /// For a lease whose slots are not marked yet.
    fn count_in(&mut self, details: &Details) {
        self.summary.has_counted_leases |= details.counted.is_some();
        self.take_slots(details.slots());
        self.count_permits(details, 1);
    }

    fn count_out(&mut self, details: &Details) {
        self.free_slots(details.slots());
        self.count_permits(details, -1);
    }

    fn count_permits(&mut self, details: &Details, sign: i64) {
        add(&mut self.summary.wide_leases, sign * i64::from(details.slots().len() > 1));
        let permits = sign * details.permits;
        self.add_permits(details.group.as_ref(), permits, permits - sign);
    }

    fn add_permits(&mut self, group: Option<&GroupId>, permits: i64, extra_permits: i64) {
        add(&mut self.summary.extra_permits, extra_permits);
        if let Some(id) = group {
            add(&mut self.summary.grouped_permits, permits);
            self.change_group(id, |state| add(&mut state.used, permits));
        }
    }

    fn change_group(&mut self, id: &GroupId, change: impl FnOnce(&mut GroupState)) {
        let before = self.store.group(id);
        let mut after = before;
        change(&mut after);
        if after.used == 0 {
            after.latest_limit = None;
        }
        if after != before {
            let is_stored = |state: GroupState| i64::from(state != GroupState::default());
            let is_limited = |state: GroupState| i64::from(state.set_limit.is_some());
            self.store.put_group(id, after);
            self.summary.balance += is_stored(after) - is_stored(before);
            add(&mut self.summary.limited_groups, is_limited(after) - is_limited(before));
            self.changed_groups.push(Arc::clone(id));
        }
    }
}

/// Who has each slot, once a restore has needed to know. Finding out reads every lease, so it is kept from
/// one batch to the next.
pub(crate) type SlotOwners = Option<BTreeMap<i64, Owner>>;

/// Putting back leases that the keys lost in a crash, an eviction or a step of the clock.
impl<S: Store> Ledger<S> {
    /// Their holders are at work, so the leases go back whatever the limit.
    pub fn restore(&mut self, leases: &[(Owner, Lease)], slot_owners: &mut SlotOwners) {
        for (owner, lease) in leases {
            let stored = self.store.details(owner);
            let is_there = self.lease(owner, None).is_some_and(|there| there.covers(lease));
            let is_over =
                stored.token > lease.details.token || lease.expires_at <= self.now.lapsed_until();
            if is_there || is_over {
                continue;
            }
            self.count_out(&stored);
            for &slot in lease.details.slots() {
                // Older data may still show the slot's previous holder, who must have ended since.
                if self.slot_is_taken(slot)
                    && let Some(previous) =
                        slot_owners.get_or_insert_with(|| self.slot_owners()).remove(&slot)
                    && previous != *owner
                    && self.store.details(&previous).slots().contains(&slot)
                {
                    self.remove(&previous, Ending::RemovedByAnotherProgram);
                }
            }
            self.store.put_owner(owner, lease.expires_at);
            self.store.put_details(owner, &lease.details);
            self.count_in(&lease.details);
            self.raise_token_to(lease);
            self.deadlines.refit();
            self.is_tidy = true;
        }
    }

    fn slot_owners(&mut self) -> BTreeMap<i64, Owner> {
        let mut owners = BTreeMap::new();
        for (owner, details) in self.store.all_details() {
            owners.extend(details.slots().iter().map(|&slot| (slot, Arc::clone(&owner))));
        }
        owners
    }

    fn raise_token_to(&mut self, lease: &Lease) {
        if let (Some(token), Ok(stored)) = (lease.details.token, self.store.last_token())
            && stored < Some(token)
        {
            self.store.put_token(token);
            self.deadlines.token_issued(token, stored.is_none());
        }
    }
}

/// Another program's writes can make a total wrong, but never negative.
fn add(total: &mut i64, amount: i64) {
    *total = total.saturating_add(amount).max(0);
}

/// Whether `name:owners` is an application's own, whose members a purge would erase: nothing else
/// of a semaphore is there, and its lowest score is no time at which a lease lapsed lately.
fn is_anothers_sorted_set(store: &mut impl Store, now: Now) -> bool {
    if store.owner_count() == 0
        || store.deadline(Key::Owners).is_some()
        || store.last_token().is_ok_and(|token| token.is_some())
    {
        return false;
    }
    // Beside real expiries, a score of minus infinity is a way to write "lapsed".
    let lowest = store.owners(Owners::Live(UnixMs::MIN), 1);
    lowest.first().is_none_or(|&(_, score)| score < now.unix_ms() - PLAUSIBLE_LAPSE_MS)
}
