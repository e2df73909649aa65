use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use redis_semaphore_core::{
    BATCH, Error, GroupState, Key, Owners, Record, SlotWord, Store, Summary, Token, UnixMs,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    pub owners: BTreeMap<Vec<u8>, UnixMs>,
    pub summary: Option<Summary>,
    pub records: BTreeMap<Vec<u8>, Record>,
    pub groups: BTreeMap<Vec<u8>, GroupState>,
    pub slot_words: BTreeMap<SlotWord, u64>,
    pub token: Option<Token>,
    pub deadlines: [Option<UnixMs>; 3],
}

/// The three keys, behaving as in Redis.
#[derive(Default)]
pub struct Memory {
    pub keys: Contents,
    /// Elements read or written, which stands in for time.
    pub work: usize,
}

impl Memory {
    pub fn expire_keys(&mut self, now: UnixMs) {
        for key in Key::ALL {
            if self.deadline(key).is_some_and(|deadline| deadline < now) {
                self.delete(key);
            }
        }
    }

    fn wrote(&mut self, key: Key) {
        self.work += 1;
        if !self.exists(key) {
            self.keys.deadlines[key as usize] = None;
        }
    }
}

impl Store for Memory {
    fn owner_count(&self) -> i64 {
        self.keys.owners.len() as i64
    }

    fn live_count(&mut self, now: UnixMs) -> i64 {
        self.keys.owners.values().filter(|&&expiry| expiry > now).count() as i64
    }

    fn owners(&mut self, which: Owners, most: usize) -> Vec<(Vec<u8>, UnixMs)> {
        let wanted = |expiry: UnixMs| match which {
            Owners::Lapsed(now) => expiry <= now,
            Owners::Live(now) => expiry > now,
        };
        let found = self.keys.owners.iter().filter(|&(_, &expiry)| wanted(expiry));
        let mut found: Vec<_> = found.map(|(owner, &expiry)| (owner.clone(), expiry)).collect();
        found.sort_by_key(|&(_, expiry)| expiry);
        found.truncate(most);
        self.work += found.len();
        found
    }

    fn first_expiry(&mut self) -> Option<UnixMs> {
        self.keys.owners.values().min().copied()
    }

    fn last_expiry(&mut self) -> Option<UnixMs> {
        self.keys.owners.values().max().copied()
    }

    fn expiry(&mut self, owner: &[u8]) -> Option<UnixMs> {
        self.work += 1;
        self.keys.owners.get(owner).copied()
    }

    fn put_owner(&mut self, owner: &[u8], expires_at: UnixMs) {
        self.keys.owners.insert(owner.to_vec(), expires_at);
        self.wrote(Key::Owners);
    }

    fn remove_owner(&mut self, owner: &[u8]) {
        self.keys.owners.remove(owner);
        self.wrote(Key::Owners);
    }

    fn field_count(&self) -> i64 {
        (usize::from(self.keys.summary.is_some())
            + self.keys.records.len()
            + self.keys.groups.len()
            + self.keys.slot_words.len()) as i64
    }

    fn summary(&mut self) -> Result<Option<Summary>, Error> {
        if self.exists(Key::Details) {
            self.keys.summary.map(Some).ok_or(Error::WrongType)
        } else {
            Ok(None)
        }
    }

    fn put_summary(&mut self, summary: &Summary) {
        self.keys.summary = Some(*summary);
        self.wrote(Key::Details);
    }

    fn record(&mut self, owner: &[u8]) -> Record {
        self.work += 1;
        self.keys.records.get(owner).cloned().unwrap_or_default()
    }

    fn records(&mut self) -> Vec<(Vec<u8>, Record)> {
        self.work += self.keys.records.len();
        self.keys.records.clone().into_iter().collect()
    }

    /// The cursor is the digest of the next owner, since removals shift positions.
    fn scan_records(&mut self, cursor: u64) -> (Vec<(Vec<u8>, Record)>, u64) {
        let digest = |owner: &[u8]| BuildHasherDefault::<DefaultHasher>::new().hash_one(owner);
        let all = self.keys.records.iter().map(|(owner, record)| (owner.clone(), record.clone()));
        let mut rest: Vec<_> = all.filter(|(owner, _)| digest(owner) >= cursor).collect();
        rest.sort_by_cached_key(|(owner, _)| digest(owner));
        let next = rest.get(BATCH).map_or(0, |(owner, _)| digest(owner));
        rest.truncate(BATCH);
        self.work += rest.len();
        (rest, next)
    }

    fn put_record(&mut self, owner: &[u8], record: &Record) {
        self.keys.records.insert(owner.to_vec(), record.clone());
        self.wrote(Key::Details);
    }

    fn remove_record(&mut self, owner: &[u8]) {
        self.keys.records.remove(owner);
        self.wrote(Key::Details);
    }

    fn group(&mut self, id: &[u8]) -> GroupState {
        self.work += 1;
        self.keys.groups.get(id).copied().unwrap_or_default()
    }

    fn put_group(&mut self, id: &[u8], state: GroupState) {
        self.keys.groups.insert(id.to_vec(), state);
        self.keys.groups.retain(|_, state| *state != GroupState::default());
        self.wrote(Key::Details);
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
        self.wrote(Key::Details);
    }

    fn last_token(&mut self) -> Result<Option<Token>, Error> {
        Ok(self.keys.token)
    }

    fn put_token(&mut self, token: Token) {
        self.keys.token = Some(token);
        self.wrote(Key::Fencing);
    }

    fn exists(&self, key: Key) -> bool {
        match key {
            Key::Owners => self.owner_count() > 0,
            Key::Details => self.field_count() > 0,
            Key::Fencing => self.keys.token.is_some(),
        }
    }

    fn deadline(&self, key: Key) -> Option<UnixMs> {
        self.keys.deadlines[key as usize]
    }

    fn set_deadline(&mut self, key: Key, deadline: Option<UnixMs>) {
        assert!(self.exists(key), "a deadline for the missing {key:?}");
        self.keys.deadlines[key as usize] = deadline;
    }

    fn delete(&mut self, key: Key) {
        let keys = &mut self.keys;
        match key {
            Key::Owners => keys.owners.clear(),
            Key::Details => {
                (keys.summary, keys.records, keys.groups, keys.slot_words) = Default::default()
            }
            Key::Fencing => keys.token = None,
        }
        self.wrote(key);
    }
}
