//! One semaphore's three keys in memory, behaving as in Redis.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use redis_semaphore_core::{
    BATCH, Details, Error, GroupId, GroupState, Key, Name, Owner, Owners, SlotWord, Store, Summary,
    Token, UnixMs, Window,
};

pub type Keyspace = BTreeMap<Name, Contents>;

/// What lends the keys out, and takes them back.
pub trait Keeper {
    fn on_close(&self, name: &Name, keys: Contents, work: usize, is_modified: bool);
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    pub owners: BTreeMap<Owner, UnixMs>,
    by_expiry: BTreeSet<(UnixMs, Owner)>,
    pub summary: Option<Summary>,
    pub details: BTreeMap<Owner, Details>,
    pub groups: BTreeMap<Vec<u8>, GroupState>,
    pub slot_words: BTreeMap<SlotWord, u64>,
    pub windows: BTreeMap<Option<GroupId>, Vec<u8>>,
    pub token: Option<Token>,
    pub deadlines: [Option<UnixMs>; 3],
}

impl Contents {
    /// The last time at which any of the keys is there, if all of them expire.
    pub fn lasts_until(&self) -> Option<UnixMs> {
        let exists = [!self.owners.is_empty(), self.summary.is_some(), self.token.is_some()];
        let mut deadlines = self.deadlines.iter().zip(exists).filter(|&(_, exists)| exists);
        deadlines.try_fold(0, |latest, (&deadline, _)| Some(deadline?.max(latest)))
    }
}

/// Open keys, which go back to their host when they are dropped.
pub struct Memory<'a> {
    pub keys: Contents,
    host: &'a dyn Keeper,
    name: Name,
    /// Elements read or written, which stands in for time.
    work: usize,
    is_modified: bool,
}

impl<'a> Memory<'a> {
    pub fn new(host: &'a dyn Keeper, name: &Name, keys: Contents, now: UnixMs) -> Self {
        let mut memory = Self { keys, host, name: name.clone(), work: 0, is_modified: false };
        for key in Key::ALL {
            if memory.deadline(key).is_some_and(|deadline| deadline < now) {
                memory.delete(key);
            }
        }
        memory.is_modified = false;
        memory
    }

    fn wrote(&mut self, key: Key) {
        self.work += 1;
        self.is_modified = true;
        if !self.exists(key) {
            self.keys.deadlines[key as usize] = None;
        }
    }
}

/// Sorts before every owner whose lease is live at this time, and after all the others.
fn first_live(now: UnixMs) -> (UnixMs, Owner) {
    (now.saturating_add(1), Owner::default())
}

/// The cursor is the digest of the next field, since removals shift positions.
fn scan<T>(fields: impl Iterator<Item = (Owner, T)>, cursor: u64) -> (Vec<(Owner, T)>, u64) {
    let digest = |field: &[u8]| BuildHasherDefault::<DefaultHasher>::new().hash_one(field);
    let mut rest: Vec<_> = fields.filter(|(field, _)| digest(field) >= cursor).collect();
    rest.sort_by_cached_key(|(field, _)| digest(field));
    let next = rest.get(BATCH).map_or(0, |(field, _)| digest(field));
    rest.truncate(BATCH);
    (rest, next)
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        self.host.on_close(&self.name, std::mem::take(&mut self.keys), self.work, self.is_modified);
    }
}

impl Store for Memory<'_> {
    fn owner_count(&self) -> i64 {
        self.keys.owners.len() as i64
    }

    fn live_count(&mut self, now: UnixMs) -> i64 {
        self.owner_count() - self.keys.by_expiry.range(..first_live(now)).count() as i64
    }

    fn owners(&mut self, which: Owners, most: usize) -> Vec<(Owner, UnixMs)> {
        let range = match which {
            Owners::Lapsed(now) => self.keys.by_expiry.range(..first_live(now)),
            Owners::Live(now) => self.keys.by_expiry.range(first_live(now)..),
        };
        let found =
            Vec::from_iter(range.take(most).map(|(expiry, owner)| (owner.clone(), *expiry)));
        self.work += found.len();
        found
    }

    fn first_expiry(&mut self) -> Option<UnixMs> {
        self.keys.by_expiry.first().map(|&(expiry, _)| expiry)
    }

    fn last_expiry(&mut self) -> Option<UnixMs> {
        self.keys.by_expiry.last().map(|&(expiry, _)| expiry)
    }

    fn expiry(&mut self, owner: &[u8]) -> Option<UnixMs> {
        self.work += 1;
        self.keys.owners.get(owner).copied()
    }

    fn put_owner(&mut self, owner: &[u8], expires_at: UnixMs) {
        let owner = Owner::from(owner);
        if let Some(earlier) = self.keys.owners.insert(owner.clone(), expires_at) {
            self.keys.by_expiry.remove(&(earlier, owner.clone()));
        }
        self.keys.by_expiry.insert((expires_at, owner));
        self.wrote(Key::Owners);
    }

    fn remove_owner(&mut self, owner: &[u8]) {
        if let Some((owner, expiry)) = self.keys.owners.remove_entry(owner) {
            self.keys.by_expiry.remove(&(expiry, owner));
        }
        self.wrote(Key::Owners);
    }

    fn field_count(&self) -> i64 {
        (usize::from(self.keys.summary.is_some())
            + self.keys.details.len()
            + self.keys.groups.len()
            + self.keys.windows.len()
            + self.keys.slot_words.len()) as i64
    }

    fn summary(&mut self) -> Result<Option<Summary>, Error> {
        if self.exists(Key::Hash) {
            self.keys.summary.map(Some).ok_or(Error::WrongType)
        } else {
            Ok(None)
        }
    }

    fn put_summary(&mut self, summary: &Summary) {
        self.keys.summary = Some(*summary);
        self.wrote(Key::Hash);
    }

    fn details(&mut self, owner: &[u8]) -> Details {
        self.work += 1;
        self.keys.details.get(owner).cloned().unwrap_or_default()
    }

    fn all_details(&mut self) -> Vec<(Owner, Details)> {
        self.work += self.keys.details.len();
        self.keys.details.clone().into_iter().collect()
    }

    fn scan_details(&mut self, cursor: u64) -> (Vec<(Owner, Details)>, u64) {
        let batch = scan(self.keys.details.clone().into_iter(), cursor);
        self.work += batch.0.len();
        batch
    }

    fn put_details(&mut self, owner: &[u8], details: &Details) {
        self.keys.details.insert(owner.into(), details.clone());
        self.wrote(Key::Hash);
    }

    fn remove_details(&mut self, owner: &[u8]) {
        self.keys.details.remove(owner);
        self.wrote(Key::Hash);
    }

    fn group(&mut self, id: &[u8]) -> GroupState {
        self.work += 1;
        self.keys.groups.get(id).copied().unwrap_or_default()
    }

    fn put_group(&mut self, id: &[u8], state: GroupState) {
        match state == GroupState::default() {
            true => self.keys.groups.remove(id),
            false => self.keys.groups.insert(id.to_vec(), state),
        };
        self.wrote(Key::Hash);
    }

    fn slot_word(&mut self, word: SlotWord) -> u64 {
        self.work += 1;
        self.keys.slot_words.get(&word).copied().unwrap_or(0)
    }

    fn put_slot_word(&mut self, word: SlotWord, bits: u64) {
        match bits {
            0 => self.keys.slot_words.remove(&word),
            _ => self.keys.slot_words.insert(word, bits),
        };
        self.wrote(Key::Hash);
    }

    fn window(&mut self, group: Option<&[u8]>) -> Option<Window> {
        self.work += 1;
        self.keys.windows.get(&group.map(Into::into)).map(|bytes| Window::decode(bytes).unwrap())
    }

    fn put_window(&mut self, group: Option<&[u8]>, window: Option<&Window>) {
        match window {
            Some(window) => self.keys.windows.insert(group.map(Into::into), window.encode()),
            None => self.keys.windows.remove(&group.map(Into::into)),
        };
        self.wrote(Key::Hash);
    }

    fn scan_windows(&mut self, cursor: u64) -> (Vec<(GroupId, Option<Window>)>, u64) {
        let all =
            self.keys.windows.iter().filter_map(|(id, it)| Some((id.clone()?, Window::decode(it))));
        let batch = scan(all, cursor);
        self.work += batch.0.len();
        batch
    }

    fn last_token(&mut self) -> Result<Option<Token>, Error> {
        Ok(self.keys.token)
    }

    fn put_token(&mut self, token: Token) {
        self.keys.token = Some(token);
        self.wrote(Key::Fencing);
    }

    fn is_modified(&self) -> bool {
        self.is_modified
    }

    fn exists(&self, key: Key) -> bool {
        match key {
            Key::Owners => self.owner_count() > 0,
            Key::Hash => self.field_count() > 0,
            Key::Fencing => self.keys.token.is_some(),
        }
    }

    fn deadline(&self, key: Key) -> Option<UnixMs> {
        self.keys.deadlines[key as usize]
    }

    fn set_deadline(&mut self, key: Key, deadline: Option<UnixMs>) {
        assert!(self.exists(key), "a deadline for the missing {key:?}");
        self.keys.deadlines[key as usize] = deadline;
        self.is_modified = true;
    }

    fn delete(&mut self, key: Key) {
        let keys = &mut self.keys;
        match key {
            Key::Owners => (keys.owners, keys.by_expiry) = Default::default(),
            Key::Hash => {
                (keys.summary, keys.details, keys.groups, keys.slot_words, keys.windows) =
                    Default::default()
            }
            Key::Fencing => keys.token = None,
        }
        self.wrote(key);
    }
}
