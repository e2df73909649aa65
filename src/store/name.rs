use std::sync::{Arc, OnceLock};

use redis_semaphore_core::Name;
use uuid::Uuid;

use super::format::SUMMARY_FIELD;
use crate::server::Str;

pub const OWNERS_SUFFIX: &[u8] = b":owners";
pub const FENCING_SUFFIX: &[u8] = b":fencing";

/// One semaphore's keys' names, in the server's own form.
pub struct KeyNames {
    pub name: Name,
    pub details: Str,
    pub owners: Str,
    pub fencing: Str,
    pub(super) summary_field: Str,
    phantom_id: Uuid,
    phantoms: OnceLock<[Str; 2]>,
}

impl KeyNames {
    /// Two keys in the semaphore's slot that nobody else would name, and that are never created: to
    /// block on, and to probe the slot with.
    pub fn phantoms(&self) -> &[Str; 2] {
        self.phantoms.get_or_init(|| {
            [b":\0parked:", b":\0probed:"].map(|kind| {
                Str::new(&[self.name.bytes(), kind, self.phantom_id.as_bytes()].concat())
            })
        })
    }
}

/// Makes [`KeyNames`]. Traffic tends to stay with one semaphore, so it keeps the last.
pub struct Namer {
    phantom_id: Uuid,
    last: Option<Arc<KeyNames>>,
}

impl Namer {
    pub fn new(phantom_id: Uuid) -> Self {
        Self { phantom_id, last: None }
    }

    pub fn get(&mut self, db: i32, text: &[u8]) -> Arc<KeyNames> {
        self.find(db, text).unwrap_or_else(|| self.make(Name::new(db, text)))
    }

    pub fn of(&mut self, name: &Name) -> Arc<KeyNames> {
        self.find(name.db(), name.bytes()).unwrap_or_else(|| self.make(name.clone()))
    }

    fn find(&self, db: i32, text: &[u8]) -> Option<Arc<KeyNames>> {
        self.last.as_ref().filter(|last| last.name.db() == db && last.name.bytes() == text).cloned()
    }

    fn make(&mut self, name: Name) -> Arc<KeyNames> {
        let names = KeyNames {
            details: Str::new(name.bytes()),
            owners: Str::joined(name.bytes(), OWNERS_SUFFIX),
            fencing: Str::joined(name.bytes(), FENCING_SUFFIX),
            summary_field: Str::new(SUMMARY_FIELD),
            phantom_id: self.phantom_id,
            phantoms: OnceLock::new(),
            name,
        };
        Arc::clone(self.last.insert(Arc::new(names)))
    }
}
