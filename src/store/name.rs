use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use crate::server::Str;

pub const OWNERS_SUFFIX: &[u8] = b":owners";
pub const FENCING_SUFFIX: &[u8] = b":fencing";

/// One semaphore: its database and its keys' names. It is cheap to clone.
#[derive(Clone)]
pub struct Name(Arc<Parts>);

struct Parts {
    db: i32,
    details: Str,
    owners: Str,
    fencing: Str,
    summary_field: Str,
    phantoms: OnceLock<[Str; 2]>,
}

impl Name {
    pub fn new(db: i32, name: &[u8]) -> Self {
        Self(Arc::new(Parts {
            db,
            details: Str::new(name),
            owners: Str::joined(name, OWNERS_SUFFIX),
            fencing: Str::joined(name, FENCING_SUFFIX),
            summary_field: Str::new(super::format::SUMMARY_FIELD),
            phantoms: OnceLock::new(),
        }))
    }

    pub fn db(&self) -> i32 {
        self.0.db
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.details.bytes()
    }

    pub fn details(&self) -> &Str {
        &self.0.details
    }

    pub fn owners(&self) -> &Str {
        &self.0.owners
    }

    pub fn fencing(&self) -> &Str {
        &self.0.fencing
    }

    pub(super) fn summary_field(&self) -> &Str {
        &self.0.summary_field
    }

    /// Two keys in the semaphore's slot that are never created: to block on, and to probe the slot with.
    pub fn phantoms(&self) -> &[Str; 2] {
        self.0.phantoms.get_or_init(|| {
            [b":\0parked", b":\0probed"].map(|suffix| Str::joined(self.bytes(), suffix))
        })
    }

    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.db() == other.db() && self.bytes() == other.bytes()
    }
}

impl Eq for Name {}

impl Hash for Name {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_i32(self.db());
        hasher.write(self.bytes());
    }
}

/// Whether a cluster files the name and its other two keys under one slot.
pub fn has_hash_tag(name: &[u8]) -> bool {
    let mut after_brace = name.iter().skip_while(|&&byte| byte != b'{').skip(1);
    after_brace.position(|&byte| byte == b'}').is_some_and(|length| length > 0)
}
