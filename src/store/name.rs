//! The names of a semaphore's keys.

use std::sync::{Arc, OnceLock};

use redis_semaphore_core::{Key, Name, quick_hash};
use smallvec::SmallVec;
use uuid::Uuid;

use super::format::SUMMARY_FIELD;
use crate::server::{KeepTtl, Str};

pub const OWNERS_SUFFIX: &[u8] = b":owners";
const FENCING_SUFFIX: &[u8] = b":fencing";
const RECENT_NAMES: usize = 1024;

/// The semaphores that this key could be a part of, and which part.
pub fn semaphores_with_key(db: i32, key: &[u8]) -> SmallVec<[(Name, Key); 2]> {
    semaphore_with_suffixed_key(db, key)
        .into_iter()
        .chain([(Name::new(db, key), Key::Hash)])
        .collect()
}

/// The same, leaving out that any key could be a hash.
pub fn semaphore_with_suffixed_key(db: i32, key: &[u8]) -> Option<(Name, Key)> {
    let suffixes = [(OWNERS_SUFFIX, Key::Owners), (FENCING_SUFFIX, Key::Fencing)];
    suffixes
        .into_iter()
        .find_map(|(suffix, part)| Some((Name::new(db, key.strip_suffix(suffix)?), part)))
}

/// One semaphore's keys' names, in the server's own form.
pub struct KeyNames {
    pub name: Name,
    pub hash: Str,
    pub owners: Str,
    pub fencing: Str,
    pub(super) common: Arc<Common>,
    phantoms: OnceLock<[Str; 2]>,
}

/// What is the same for every semaphore.
pub(super) struct Common {
    pub summary_field: Str,
    pub keep_ttl: KeepTtl,
    phantom_id: Uuid,
}

impl KeyNames {
    pub fn keys(&self) -> [&Str; 3] {
        [&self.hash, &self.owners, &self.fencing]
    }

    /// Two keys in the semaphore's slot that nobody else would name, and that are never created: to
    /// block on, and to probe the slot with.
    pub fn phantoms(&self) -> &[Str; 2] {
        self.phantoms.get_or_init(|| {
            [b":\0parked:", b":\0probed:"].map(|kind| {
                Str::new(&[self.name.bytes(), kind, self.common.phantom_id.as_bytes()].concat())
            })
        })
    }
}

/// Makes [`KeyNames`]. That takes a tenth of a command's time, so it keeps those that were used lately.
pub struct Namer {
    common: Arc<Common>,
    /// A name has one place, by its hash, and pushes out the name that had it before.
    recent: Box<[Option<Arc<KeyNames>>]>,
}

impl Namer {
    pub fn new(phantom_id: Uuid) -> Self {
        let (summary_field, keep_ttl) = (Str::new(SUMMARY_FIELD), KeepTtl::default());
        Self {
            common: Arc::new(Common { summary_field, keep_ttl, phantom_id }),
            recent: vec![None; RECENT_NAMES].into(),
        }
    }

    pub fn get(&mut self, name: &Name) -> Arc<KeyNames> {
        let place = name.quick_hash() as usize % RECENT_NAMES;
        match &self.recent[place] {
            Some(names) if names.name == *name => Arc::clone(names),
            _ => {
                let names = self.make(name.clone());
                Arc::clone(self.recent[place].insert(names))
            }
        }
    }

    /// The name itself, in memory that is shared if it was used lately.
    pub fn name(&self, db: i32, text: &[u8]) -> Name {
        match &self.recent[quick_hash(text) as usize % RECENT_NAMES] {
            Some(names) if names.name.db() == db && names.name.bytes() == text => {
                names.name.clone()
            }
            _ => Name::new(db, text),
        }
    }

    fn make(&self, name: Name) -> Arc<KeyNames> {
        Arc::new(KeyNames {
            hash: Str::new(name.bytes()),
            owners: Str::joined(name.bytes(), OWNERS_SUFFIX),
            fencing: Str::joined(name.bytes(), FENCING_SUFFIX),
            common: Arc::clone(&self.common),
            phantoms: OnceLock::new(),
            name,
        })
    }
}
