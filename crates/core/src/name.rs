//! The names of things: semaphores, owners, groups and leases. They may hold any bytes.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use triomphe::ThinArc;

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

/// One semaphore: its database and its name. It is cheap to clone and to compare.
///
/// Names sort by their database, and within it by their [`quick_hash`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(ThinArc<(i32, u32), u8>);

impl Name {
    pub fn new(db: i32, name: &[u8]) -> Self {
        Self(ThinArc::from_header_and_slice((db, quick_hash(name)), name))
    }

    /// A name that sorts before all the semaphores of this database.
    pub(crate) fn before_all_in(db: i32) -> Self {
        Self(ThinArc::from_header_and_slice((db, 0), b""))
    }

    pub fn db(&self) -> i32 {
        self.0.header.header.0
    }

    pub fn quick_hash(&self) -> u32 {
        self.0.header.header.1
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0.slice
    }

    /// The cluster slot of all three keys. Without a hash tag they would not share one.
    pub fn slot(&self) -> Option<u16> {
        hash_tag(self.bytes()).map(|_| slot_of(self.bytes()))
    }

    pub(crate) fn digest(&self) -> u64 {
        digest((self.db(), self.bytes()))
    }
}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        if self.0.ptr() == other.0.ptr() {
            return Ordering::Equal;
        }
        let by_numbers = self.0.header.header.cmp(&other.0.header.header);
        by_numbers.then_with(|| self.bytes().cmp(other.bytes()))
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Tells most texts apart without a look at their bytes. Whoever uses it compares the bytes too where it is
/// equal, so texts that were made to collide cost only that.
pub fn quick_hash(text: &[u8]) -> u32 {
    FxBuildHasher.hash_one(text) as u32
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
