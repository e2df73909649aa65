//! Who holds what: the leases in a store, and the totals that must move with them.

mod deadlines;
mod restore;
mod slots;
mod totals;
mod upkeep;

use deadlines::Deadlines;
pub(crate) use deadlines::LEAST_SLACK_MS;
use smallvec::SmallVec;
pub use upkeep::Repair;

use crate::{
    Error, FOREVER, GroupId, GroupState, Key, Lease, Now, Owners, Record, Request, Store, Summary,
    Token, TokenFloor, Ttl, UnixMs,
};

/// A lease that lapsed longer ago than this is no evidence that a sorted set is a semaphore's.
const PLAUSIBLE_LAPSE_MS: i64 = 3_600_000;

/// What an operation did to one lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub owner: SmallVec<[u8; 64]>,
    pub fate: Fate,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    Granted(Lease),
    Refreshed(Lease),
    Revoked(Lease),
    Grown(Lease),
    Shrunk(Lease),
    Ended(Ending),
}

impl Fate {
    /// Whether no grace period would make up for forgetting it.
    pub(crate) fn is_long(&self, ordinary_ms: i64) -> bool {
        match self {
            Self::Granted(lease) | Self::Refreshed(lease) => {
                lease.record.ttl.is_some_and(|ttl| ttl.exceeds(ordinary_ms))
            }
            Self::Grown(_) => ordinary_ms < i64::MAX,
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// By a release that named its token, as a holder's own does.
    Released,
    /// By a release that named only its owner.
    Evicted,
    Lapsed,
    /// By another program.
    Removed,
}

/// What one operation did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub granted: i64,
    pub released: i64,
    pub expired: i64,
    pub limit_changed: bool,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.granted += other.granted;
        self.released += other.released;
        self.expired += other.expired;
        self.limit_changed |= other.limit_changed;
    }
}

pub(crate) struct Ledger<'a, S> {
    pub store: &'a mut S,
    pub now: Now,
    pub summary: Summary,
    pub tally: Tally,
    /// In order. Leases that end wholesale, by a reset or as a lapsed crowd, are not named.
    pub changes: Vec<Change>,
    /// With this, the changes begin at the first lease that is longer.
    pub unwatched_up_to_ms: Option<i64>,
    /// For the queue to follow. After a rebuild, any other group may have changed too.
    pub changed_groups: Vec<(GroupId, GroupState)>,
    pub was_rebuilt: bool,
    pub repair: Option<Repair>,
    stored_summary: Option<Summary>,
    /// Lapsed leases that are still stored, because there were too many to purge at once.
    backlog: i64,
    /// Every write begins with a tidy or a rebuild. Without one there is nothing to commit.
    is_tidy: bool,
    deadlines: Deadlines,
}

impl<'a, S: Store> Ledger<'a, S> {
    #[inline(always)]
    pub fn open(store: &'a mut S, now: Now) -> Result<Self, Error> {
        let stored_summary = store.summary()?;
        if stored_summary.is_none() && is_anothers_sorted_set(store, now) {
            return Err(Error::WrongType);
        }
        let summary = stored_summary
            .unwrap_or_else(|| Summary { balance: 1 - store.owner_count(), ..Summary::default() });
        let (tally, deadlines) = Default::default();
        Ok(Self {
            store,
            now,
            summary,
            tally,
            changes: Vec::new(),
            unwatched_up_to_ms: None,
            changed_groups: Vec::new(),
            was_rebuilt: false,
            repair: None,
            stored_summary,
            backlog: 0,
            is_tidy: false,
            deadlines,
        })
    }

    fn live_expiry(&mut self, owner: &[u8]) -> Option<UnixMs> {
        self.store.expiry(owner).filter(|&expires_at| expires_at > self.now.lapse_line())
    }

    /// The owner's live lease; with `token`, only that very grant.
    pub fn lease(&mut self, owner: &[u8], token: Option<Token>) -> Option<Lease> {
        let lease =
            Lease { expires_at: self.live_expiry(owner)?, record: self.store.record(owner) };
        (token.is_none() || token == lease.record.token).then_some(lease)
    }

    /// Permits in use after [`Self::tidy`]. It errs high while a backlog has weights.
    pub fn used(&self) -> i64 {
        (self.store.owner_count() - self.backlog).saturating_add(self.summary.extra_permits)
    }

    /// When a permit next comes free by itself, or the backlog next needs work.
    pub fn next_change(&mut self) -> Option<UnixMs> {
        let first = self.store.first_expiry().filter(|&expires_at| expires_at < FOREVER);
        first.map(|expires_at| expires_at + self.now.lag_ms)
    }

    /// Starts a lease, or gives the `held` one a new token and expiry.
    pub fn grant(
        &mut self,
        owner: &[u8],
        request: &Request,
        held: Option<&Lease>,
        tokens: &mut TokenFloor,
    ) -> Result<(Token, Lease), Error> {
        let stored_token = self.store.last_token()?;
        let token = tokens.issue(stored_token, self.now)?;
        self.store.put_token(token);
        self.deadlines.token_issued(token, stored_token.is_none());

        let mut record =
            held.map_or_else(|| self.enrol(owner, request), |lease| lease.record.clone());
        record.token = Some(token);
        record.acquired_at = Some(self.now.unix_ms());
        record.ttl = Some(request.ttl);
        self.store.put_record(owner, &record);
        if held.is_none() || request.limit.is_some() {
            self.summary.latest_limit = request.limit;
        }
        if let Some(member) = request.group.as_ref().filter(|member| member.limit.is_some()) {
            self.change_group(&member.id, |state| state.latest_limit = member.limit);
        }
        self.tally.granted += 1;
        let lease = Lease {
            expires_at: self.set_expiry(owner, request.ttl, held.map(|lease| lease.expires_at)),
            record,
        };
        self.note(owner, Fate::Granted(lease.clone()));
        Ok((token, lease))
    }

    /// Adds a new lease's permits and slot to the totals.
    fn enrol(&mut self, owner: &[u8], request: &Request) -> Record {
        if self.backlog > 0 && self.store.expiry(owner).is_some() {
            self.expire(owner);
            self.backlog -= 1;
        }
        if self.repair.is_some() {
            self.drop_orphan(owner);
        }
        let (permits, group) =
            (request.permits(), request.group.as_ref().map(|member| member.id.clone()));
        let slots = request.slot.then(|| (0..permits).map(|_| self.take_lowest_slot()).collect());
        let record = Record { permits, slots, group, ..Record::default() };
        self.count_permits(&record, 1);
        record
    }

    pub fn refresh(&mut self, owner: &[u8], lease: Lease, ttl: Ttl) -> UnixMs {
        let (is_new_ttl, record) =
            (lease.record.ttl != Some(ttl), Record { ttl: Some(ttl), ..lease.record });
        if is_new_ttl {
            self.store.put_record(owner, &record);
        }
        let expires_at = self.set_expiry(owner, ttl, Some(lease.expires_at));
        self.note(owner, Fate::Refreshed(Lease { expires_at, record }));
        expires_at
    }

    /// A lease that would never lapse gets `ttl`.
    pub fn revoke(&mut self, owner: &[u8], lease: Lease, ttl: Ttl) {
        let record = Record { is_revoked: true, ttl: None, ..lease.record };
        self.store.put_record(owner, &record);
        // The record may be the first thing in its key, which then needs a deadline.
        self.deadlines.refit();
        let expires_at = match lease.expires_at {
            FOREVER => self.set_expiry(owner, ttl, Some(lease.expires_at)),
            expires_at => expires_at,
        };
        self.note(owner, Fate::Revoked(Lease { expires_at, record }));
    }

    pub fn resize(&mut self, owner: &[u8], lease: Lease, permits: i64) {
        let record = Record { permits, ..lease.record.clone() };
        let more = permits - lease.record.permits;
        self.add_permits(record.group.as_ref(), more, more);
        self.store.put_record(owner, &record);
        self.deadlines.extend_to(lease.expires_at);
        let resized = Lease { record, ..lease };
        self.note(
            owner,
            if permits > lease.record.permits {
                Fate::Grown(resized)
            } else {
                Fate::Shrunk(resized)
            },
        );
    }

    #[inline(always)]
    fn note(&mut self, owner: &[u8], fate: Fate) {
        if self.unwatched_up_to_ms.is_none_or(|ordinary_ms| fate.is_long(ordinary_ms)) {
            self.unwatched_up_to_ms = None;
            self.changes.push(Change { owner: SmallVec::from_slice(owner), fate });
        }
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
    pub fn release(&mut self, owner: &[u8], token: Option<Token>) -> bool {
        let expires_at = match token {
            None => self.live_expiry(owner),
            Some(_) => self.lease(owner, token).map(|lease| lease.expires_at),
        };
        let Some(expires_at) = expires_at else { return false };
        self.remove(owner, if token.is_some() { Ending::Released } else { Ending::Evicted });
        self.deadlines.lease_ended(expires_at - self.now.unix_ms());
        self.tally.released += 1;
        true
    }

    pub fn release_all(&mut self) -> i64 {
        let live = self.store.live_count(self.now.lapse_line());
        self.tally.released += live;
        self.tally.expired += self.store.owner_count() - live;
        if self.can_rebuild() {
            self.rebuild(&[]);
        } else {
            self.store.delete(Key::Owners);
            self.follow_other_programs();
            self.changes.clear();
        }
        live
    }

    pub fn change_limit(&mut self, limit: Option<i64>) {
        if self.summary.set_limit != limit {
            self.summary.set_limit = limit;
            self.tally.limit_changed = true;
            self.deadlines.refit();
        }
    }

    fn expire(&mut self, owner: &[u8]) {
        self.remove(owner, Ending::Lapsed);
        self.tally.expired += 1;
    }

    fn remove(&mut self, owner: &[u8], ending: Ending) {
        if self.summary.has_weights_or_slots() {
            let record = self.store.record(owner);
            self.count_out(&record);
        }
        self.store.remove_owner(owner);
        self.store.remove_record(owner);
        self.note(owner, Fate::Ended(ending));
    }

    /// Writes the summary and the keys' deadlines, where they changed.
    pub fn commit(&mut self) {
        if !self.is_tidy {
            return;
        }
        let has_set_limit = self.summary.has_set_limits();
        if self.tally.limit_changed && !has_set_limit && self.store.owner_count() == 0 {
            self.store.delete(Key::Details);
        }
        let watches_token = self.summary.has_weights_or_slots();
        self.summary.token_seen = if watches_token { self.readable_token() } else { None };
        if self.stored_summary != Some(self.summary)
            && (has_set_limit || self.store.exists(Key::Details))
        {
            self.store.put_summary(&self.summary);
        }
        self.deadlines.apply(self.store, self.now.unix_ms(), has_set_limit);
    }

    fn readable_token(&mut self) -> Option<Token> {
        self.store.last_token().unwrap_or(None)
    }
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
