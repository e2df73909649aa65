//! What a semaphore keeps in its three keys, whatever holds those keys.

use std::sync::Arc;

use crate::{Error, GroupId, Owner, Token, Ttl, UnixMs, Window};

/// A semaphore's three keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    /// Owner to expiry. Other programs may write it, and it alone says who holds.
    Owners,
    /// The [`Summary`], each lease's [`Details`], each [`GroupState`], the [`SlotWord`]s and the [`Window`]s.
    Hash,
    /// The last token.
    Fencing,
}

impl Key {
    pub const ALL: [Self; 3] = [Self::Owners, Self::Hash, Self::Fencing];
}

/// What is known of a lease besides its expiry. The default describes another program's lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Details {
    pub token: Option<Token>,
    pub acquired_at: Option<UnixMs>,
    pub ttl: Option<Ttl>,
    pub permits: i64,
    /// In rising order, one for each permit.
    pub slots: Option<Arc<[i64]>>,
    pub group: Option<GroupId>,
    /// It still counts, but is never extended again, and so has no `ttl`.
    pub is_revoked: bool,
    /// A digest of what its call counted in windows, by which a retry of that call is known.
    pub counted: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub expires_at: UnixMs,
    pub details: Details,
}

impl Lease {
    /// Whether this stored lease is that one, and lacks nothing of it.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        (other.details.token.is_none() || self.details.token == other.details.token)
            && self.expires_at >= other.expires_at
            && self.details.permits >= other.details.permits
            && self.details.is_revoked >= other.details.is_revoked
    }

    /// Whether it is the grant with this token, or an earlier one that older data still shows. One that
    /// has no token may be a later lease.
    pub(crate) fn is_no_later_than(&self, token: Token) -> bool {
        self.details.token.is_some_and(|own| own <= token)
    }
}

impl Default for Details {
    fn default() -> Self {
        Self {
            token: None,
            acquired_at: None,
            ttl: None,
            permits: 1,
            slots: None,
            group: None,
            is_revoked: false,
            counted: None,
        }
    }
}

impl Details {
    pub fn slots(&self) -> &[i64] {
        self.slots.as_deref().unwrap_or_default()
    }
}

/// What the keys say of one group. They say nothing of one in the default state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupState {
    pub used: i64,
    pub set_limit: Option<i64>,
    /// The latest `GROUPLIMIT` that a grant had, while it holds.
    pub latest_limit: Option<i64>,
}

/// Totals over the leases' details. They are chosen so that one-permit leases leave them unchanged, and
/// so most commands needn't write the summary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub set_limit: Option<i64>,
    /// The `LIMIT` of the latest grant.
    pub latest_limit: Option<i64>,
    /// Fields in the hash, less owners. Another program's write to the owners upsets it.
    pub balance: i64,
    /// Permits beyond the first of each lease.
    pub extra_permits: i64,
    pub slots_taken: i64,
    /// The last token, while weights or slots are in use. A Lua client's grant moves past it.
    pub token_seen: Option<Token>,
    /// Permits of the leases that have a group.
    pub grouped_permits: i64,
    /// Groups with a set limit.
    pub limited_groups: i64,
    /// Leases with more than one slot.
    pub wide_leases: i64,
    pub windows: WindowTotals,
    /// Some lease may have [`Details::counted`].
    pub has_counted_leases: bool,
}

/// What the summary says of the windows. Without any, it is the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowTotals {
    /// The name's own, which is there whenever a group's is, and the groups'.
    pub count: i64,
    /// All have run out by then.
    pub until: UnixMs,
    /// How often `SEM.RESET` has voided them where they lie.
    pub resets: i64,
    /// How much is owed to the sweep for those that have run out, and where it goes on.
    pub sweep_debt: i64,
    pub cursor: u64,
}

impl Summary {
    /// Whether the details that a removed owner left behind would keep permits or a slot from being used.
    pub fn has_weights_or_slots(&self) -> bool {
        self.extra_permits > 0 || self.slots_taken > 0 || self.grouped_permits > 0
    }

    pub fn has_groups(&self) -> bool {
        self.grouped_permits > 0 || self.limited_groups > 0
    }

    /// Whether the hash must outlast the leases.
    pub(crate) fn has_set_limits(&self) -> bool {
        self.set_limit.is_some() || self.limited_groups > 0
    }

    pub(crate) fn group_totals(&self) -> (i64, i64, i64) {
        (self.grouped_permits, self.limited_groups, self.windows.count)
    }
}

/// The address of 64 bits in the tree of taken slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlotWord {
    pub level: u32,
    pub index: i64,
}

/// Owners by whether their lease is over at the given time.
#[derive(Clone, Copy, Debug)]
pub enum Owners {
    Lapsed(UnixMs),
    Live(UnixMs),
}

/// The keys of one semaphore. A key exists while it has content, and a new key has no deadline.
///
/// No write can fail, so an operation that has begun to write always completes.
pub trait Store {
    fn owner_count(&self) -> i64;
    fn live_count(&mut self, now: UnixMs) -> i64;
    /// At most `most` owners with their expiries, soonest first.
    fn owners(&mut self, which: Owners, most: usize) -> Vec<(Owner, UnixMs)>;
    fn first_expiry(&mut self) -> Option<UnixMs>;
    fn last_expiry(&mut self) -> Option<UnixMs>;
    fn expiry(&mut self, owner: &[u8]) -> Option<UnixMs>;
    fn put_owner(&mut self, owner: &[u8], expires_at: UnixMs);
    /// Like [`Self::put_owner`], for one that is there already with the expiry `_from`.
    fn move_owner(&mut self, owner: &[u8], _from: UnixMs, expires_at: UnixMs) {
        self.put_owner(owner, expires_at);
    }
    fn remove_owner(&mut self, owner: &[u8]);

    /// The summary, the leases' details, the windows, and the groups and slot words that are not 0, counted together.
    fn field_count(&self) -> i64;
    /// Every operation begins with this, which fails if the keys are not a semaphore's.
    fn summary(&mut self) -> Result<Option<Summary>, Error>;
    fn put_summary(&mut self, summary: &Summary);
    /// Details that can't be read count as the default ones.
    fn details(&mut self, owner: &[u8]) -> Details;
    fn all_details(&mut self) -> Vec<(Owner, Details)>;
    /// About a batch of leases' details from `cursor` on, and the next cursor. A scan begins and ends at 0,
    /// and meets every lease that is there throughout.
    fn scan_details(&mut self, cursor: u64) -> (Vec<(Owner, Details)>, u64);
    fn put_details(&mut self, owner: &[u8], details: &Details);
    fn remove_details(&mut self, owner: &[u8]);
    fn group(&mut self, id: &[u8]) -> GroupState;
    fn put_group(&mut self, id: &[u8], state: GroupState);
    fn slot_word(&mut self, word: SlotWord) -> u64;
    fn put_slot_word(&mut self, word: SlotWord, bits: u64);
    /// The name's own, or a group's. One that can't be read counts as none.
    fn window(&mut self, group: Option<&[u8]>) -> Option<Window>;
    fn put_window(&mut self, group: Option<&[u8]>, window: Option<&Window>);
    /// The groups' windows, as [`Self::scan_details`] gives the leases.
    fn scan_windows(&mut self, cursor: u64) -> (Vec<(GroupId, Option<Window>)>, u64);

    fn last_token(&mut self) -> Result<Option<Token>, Error>;
    /// Keeps the key's deadline.
    fn put_token(&mut self, token: Token);

    /// Whether anything was written since the keys were opened.
    fn is_modified(&self) -> bool;
    fn exists(&self, key: Key) -> bool;
    /// When an existing key expires, if ever.
    fn deadline(&self, key: Key) -> Option<UnixMs>;
    fn set_deadline(&mut self, key: Key, deadline: Option<UnixMs>);
    /// Takes the same time whatever the key holds.
    fn delete(&mut self, key: Key);
}
