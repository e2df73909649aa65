//! Format 1 of the module's file: a line that names the format, then records.
//!
//! A record is a [`Record`] in the postcard encoding, followed by its CRC-32. Reading stops at the first
//! that is torn. The order of variants and fields is the format, so add variants only at the end.

use std::borrow::Cow;

use crc::{CRC_32_ISCSI, Crc};
use redis_semaphore_core::authority::{Choice, Watchers};
use redis_semaphore_core::scheduler::Note;
use redis_semaphore_core::{self as core, Lease, Name, Ttl};
use serde::{Deserialize, Serialize};

pub const FIRST_LINE: &[u8] = b"redis-semaphore journal 1\n";
static CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

#[derive(Serialize, Deserialize)]
pub enum Record<'a> {
    Header(Header),
    Held {
        db: i32,
        name: Cow<'a, [u8]>,
        owner: Cow<'a, [u8]>,
        expires_at: i64,
        token: Option<i64>,
        acquired_at: Option<i64>,
        /// -1 is for ever, and none is a lease that was revoked.
        ttl_ms: Option<i64>,
        permits: i64,
        slots: Cow<'a, [i64]>,
        group: Option<Cow<'a, [u8]>>,
    },
    Dropped {
        db: i32,
        name: Cow<'a, [u8]>,
        owner: Cow<'a, [u8]>,
        token: Option<i64>,
    },
    Reset {
        db: i32,
        name: Cow<'a, [u8]>,
    },
    /// The address that the Sentinels name, its epoch, and how many they are.
    Watchers(Option<(Cow<'a, str>, u64, u32)>),
    /// The last record of a run that lost nothing.
    Stopped(Stop),
    /// The length of the grace period from here on, and so of the longest lease that is not noted.
    Grace {
        length_ms: i64,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    /// Higher than that of any file that was in the folder before.
    pub generation: u64,
    pub server: ServerId,
    /// The file's inode and time of birth, which a copy of it lacks.
    pub file: (u64, u64),
}

/// Servers that share a folder differ in both, while one server seldom changes both at once.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ServerId {
    pub port: i64,
    pub snapshot_name: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    /// These files were there, whatever they held.
    NoLiveLease { snapshot: Option<Stamp>, log: Option<Stamp> },
    /// The leases are in the snapshot, the append-only files or both, as these were then.
    Saved { snapshot: Option<Stamp>, log: Option<Stamp> },
}

/// A size in bytes, and a time of last change in nanoseconds.
pub type Stamp = (u64, u64);

impl<'a> Record<'a> {
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.extend(
            postcard::to_stdvec_crc32(self, CRC.digest()).expect("a vector takes any record"),
        );
    }

    /// The records of a file. One of another format has none.
    pub fn read_all(file: &'a [u8]) -> impl Iterator<Item = Self> {
        let mut rest = file.strip_prefix(FIRST_LINE).unwrap_or_default();
        std::iter::from_fn(move || {
            let record;
            (record, rest) = postcard::take_from_bytes_crc32(rest, CRC.digest()).ok()?;
            Some(record)
        })
    }

    pub fn of_note(note: &'a Note) -> Option<Self> {
        Some(match note {
            Note::Held(name, owner, Lease { expires_at, record }) => Self::Held {
                db: name.db(),
                name: name.bytes().into(),
                owner: Cow::Borrowed(owner),
                expires_at: *expires_at,
                token: record.token,
                acquired_at: record.acquired_at,
                ttl_ms: record.ttl.map(Ttl::ms_or_minus_one),
                permits: record.permits,
                slots: record.slots().into(),
                group: record.group.as_deref().map(Into::into),
            },
            Note::Dropped(name, owner, token) => Self::Dropped {
                db: name.db(),
                name: name.bytes().into(),
                owner: Cow::Borrowed(owner),
                token: *token,
            },
            Note::Reset(name) => Self::Reset { db: name.db(), name: name.bytes().into() },
            Note::Complete => return None,
        })
    }

    pub fn into_note(self) -> Option<Note> {
        Some(match self {
            Self::Held {
                db,
                name,
                owner,
                expires_at,
                token,
                acquired_at,
                ttl_ms,
                permits,
                slots,
                group,
            } => {
                let (slots, group) =
                    ((!slots.is_empty()).then(|| slots.into()), group.map(Into::into));
                let (ttl, is_revoked) = (ttl_ms.map(Ttl::from_ms_or_minus_one), ttl_ms.is_none());
                let record =
                    core::Record { token, acquired_at, ttl, permits, slots, group, is_revoked };
                Note::Held(Name::new(db, &name), owner.into(), Lease { expires_at, record })
            }
            Self::Dropped { db, name, owner, token } => {
                Note::Dropped(Name::new(db, &name), owner.into(), token)
            }
            Self::Reset { db, name } => Note::Reset(Name::new(db, &name)),
            _ => return None,
        })
    }

    pub fn of_watchers(watchers: Option<&'a Watchers>) -> Self {
        Self::Watchers(watchers.map(|Watchers { choice, count }| {
            (Cow::Borrowed(&*choice.address), choice.epoch, *count as u32)
        }))
    }

    pub fn watchers((address, epoch, count): (Cow<str>, u64, u32)) -> Watchers {
        Watchers { choice: Choice { address: address.into(), epoch }, count: count as usize }
    }
}
