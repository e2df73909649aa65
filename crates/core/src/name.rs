//! The names of things: semaphores, owners, groups and leases. They may hold any bytes.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

const SLOT_CRC: crc::Crc<u16> = crc::Crc::<u16>::new(&crc::CRC_16_XMODEM);
pub(crate) const SLOTS: usize = 16_384;

pub type Owner = Arc<[u8]>;
pub type GroupId = Arc<[u8]>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaseId {
    pub name: Name,
    pub owner: Owner,
}

impl LeaseId {
    pub fn new(name: &Name, owner: &Owner) -> Self {
        Self { name: name.clone(), owner: Arc::clone(owner) }
    }

    /// An id that sorts before all the leases of this semaphore, since no owner is empty.
    pub(crate) fn before_all_of(name: &Name) -> Self {
        Self { name: name.clone(), owner: Owner::default() }
    }
}

/// One semaphore: its database and its name. It is cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(Arc<(i32, Box<[u8]>)>);

impl Name {
    pub fn new(db: i32, name: &[u8]) -> Self {
        Self(Arc::new((db, name.into())))
    }

    pub fn db(&self) -> i32 {
        self.0.0
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0.1
    }

    /// The cluster slot of all three keys. Without a hash tag they would not share one.
    pub fn slot(&self) -> Option<u16> {
        hash_tag(self.bytes()).map(|_| slot_of(self.bytes()))
    }

    pub(crate) fn digest(&self) -> u64 {
        digest(&*self.0)
    }
}

fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let (_, rest) = key.split_at(key.iter().position(|&c| c == b'{')? + 1);
    Some(&rest[..rest.iter().position(|&c| c == b'}')?]).filter(|tag| !tag.is_empty())
}

/// The cluster slot of any key.
pub fn slot_of(key: &[u8]) -> u16 {
    SLOT_CRC.checksum(hash_tag(key).unwrap_or(key)) % SLOTS as u16
}

pub(crate) fn digest(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// A caller's bytes, cut short and escaped, so that they are safe in a reply or the log.
#[derive(Debug)]
pub struct Shown(Box<str>);

impl Shown {
    pub fn new(bytes: &[u8]) -> Self {
        let (start, rest) = bytes.split_at(bytes.len().min(100));
        Self(format!("{}{}", start.escape_ascii(), if rest.is_empty() { "" } else { "..." }).into())
    }
}

impl fmt::Display for Shown {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}
