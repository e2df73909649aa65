use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use redis_semaphore_core::{Name, Summary};
use uuid::Uuid;

use super::format::{SUMMARY_FIELD, Text};
use crate::server::{KeepTtl, Str};

pub const OWNERS_SUFFIX: &[u8] = b":owners";
pub const FENCING_SUFFIX: &[u8] = b":fencing";
const RECENT_NAMES: usize = 8;

/// One semaphore's keys' names, in the server's own form.
pub struct KeyNames {
    pub name: Name,
    pub details: Str,
    pub owners: Str,
    pub fencing: Str,
    pub(super) common: Arc<Common>,
    /// The summary that was read last, by its text. Most commands find it unchanged.
    pub(super) last_summary: Mutex<Option<(Text, Summary)>>,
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
        [&self.details, &self.owners, &self.fencing]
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

/// Makes [`KeyNames`]. Traffic tends to stay with a few semaphores, so it keeps the last few.
pub struct Namer {
    common: Arc<Common>,
    recent: VecDeque<Arc<KeyNames>>,
}

impl Namer {
    pub fn new(phantom_id: Uuid) -> Self {
        let (summary_field, keep_ttl) = (Str::new(SUMMARY_FIELD), KeepTtl::default());
        Self {
            common: Arc::new(Common { summary_field, keep_ttl, phantom_id }),
            recent: VecDeque::new(),
        }
    }

    pub fn get(&mut self, db: i32, text: &[u8]) -> Arc<KeyNames> {
        self.find(db, text).unwrap_or_else(|| self.make(Name::new(db, text)))
    }

    pub fn of(&mut self, name: &Name) -> Arc<KeyNames> {
        self.find(name.db(), name.bytes()).unwrap_or_else(|| self.make(name.clone()))
    }

    fn find(&self, db: i32, text: &[u8]) -> Option<Arc<KeyNames>> {
        self.recent
            .iter()
            .find(|names| names.name.db() == db && names.name.bytes() == text)
            .cloned()
    }

    fn make(&mut self, name: Name) -> Arc<KeyNames> {
        let names = KeyNames {
            details: Str::new(name.bytes()),
            owners: Str::joined(name.bytes(), OWNERS_SUFFIX),
            fencing: Str::joined(name.bytes(), FENCING_SUFFIX),
            common: Arc::clone(&self.common),
            last_summary: Mutex::default(),
            phantoms: OnceLock::new(),
            name,
        };
        let names = Arc::new(names);
        self.recent.truncate(RECENT_NAMES - 1);
        self.recent.push_front(Arc::clone(&names));
        names
    }
}
