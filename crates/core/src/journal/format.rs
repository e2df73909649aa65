//! Format 1 of the journal: a line that names the format, then records.
//!
//! A record is a [`Record`] in the postcard encoding, followed by its CRC-32. The order of variants and
//! fields is the format, so add variants only at the end.

use std::borrow::Cow;
use std::path::Path;

use crc::{CRC_32_ISCSI, Crc, Table};
use serde::{Deserialize, Serialize, Serializer};

use crate::leadership::{KnownSentinels, KnownServers, SentinelConfig};
use crate::{Details, GroupId, Lease, LeaseId, Name, Token, Ttl};

pub(super) const FIRST_LINE: &[u8] = b"redis-semaphore journal 1\n";
const PREFIX: &str = "semaphore-";
const SUFFIX: &str = ".marker";
static CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
/// The same sum, 16 bytes at a time.
static FAST_CRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISCSI);

#[derive(Serialize, Deserialize)]
pub(crate) enum Record<'a> {
    /// A file's first record. A later one means that the server which it names has taken the file over.
    Header(Header),
    Held(Held<'a>),
    /// The lease is no longer long. With a token, that grant and the owner's earlier ones have ended.
    Dropped {
        db: i32,
        #[serde(serialize_with = "as_bytes")]
        name: Cow<'a, [u8]>,
        #[serde(serialize_with = "as_bytes")]
        owner: Cow<'a, [u8]>,
        token: Option<Token>,
    },
    Reset {
        db: i32,
        #[serde(serialize_with = "as_bytes")]
        name: Cow<'a, [u8]>,
    },
    /// What release 0.2.0 wrote in place of `Servers`.
    Sentinels(Option<Sentinels<'a>>),
    /// The last record of a run that lost nothing.
    Stopped(Stop),
    /// The length of the grace period from here on, and so of the longest lease that is not recorded.
    Grace {
        length_ms: i64,
    },
    Servers(KnownServers),
    /// From here on. A file begins with the default.
    Coverage(Coverage),
    /// A long window with a new allowance, as its field has it. Without bytes it is no longer kept.
    Window {
        db: i32,
        #[serde(serialize_with = "as_bytes")]
        name: Cow<'a, [u8]>,
        group: Option<Cow<'a, [u8]>>,
        #[serde(serialize_with = "as_bytes")]
        encoded: Cow<'a, [u8]>,
    },
    /// The term that the windows' allowances belong to. It comes just before a stop.
    Term(i64),
}

/// Which leases the server confirms, and which of them the journal has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Coverage {
    #[default]
    Long,
    /// It confirms every lease, and its replicas may count on that. There may be others that it doesn't have.
    New,
    /// That, and every live lease that any server has answered is here. A crash needs no grace period.
    All,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    /// Higher than that of any file that was in the folder before.
    pub generation: u64,
    pub port: i64,
    pub snapshot_name: String,
    pub file: FileId,
}

/// A long lease, as it now is.
#[derive(Serialize, Deserialize)]
pub(crate) struct Held<'a> {
    db: i32,
    #[serde(serialize_with = "as_bytes")]
    name: Cow<'a, [u8]>,
    #[serde(serialize_with = "as_bytes")]
    owner: Cow<'a, [u8]>,
    expires_at: i64,
    token: Option<Token>,
    acquired_at: Option<i64>,
    /// -1 is for ever, and none is a lease that was revoked.
    ttl_ms: Option<i64>,
    permits: i64,
    slots: Cow<'a, [i64]>,
    group: Option<Cow<'a, [u8]>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Sentinels<'a> {
    primary_address: Cow<'a, str>,
    epoch: u64,
    count: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stop {
    /// These files were there, whatever they held.
    NoLiveLease { snapshot: Option<Stamp>, aof: Option<Stamp> },
    /// The leases are in the snapshot, the append-only files or both, as these were then.
    Saved { snapshot: Option<Stamp>, aof: Option<Stamp> },
}

/// Tells one state of a data file, or of a folder of them, from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub bytes: u64,
    pub changed_ns: u64,
}

/// Tells a file from a copy of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileId {
    pub inode: u64,
    pub born_ns: u64,
}

/// Who writes a journal. Servers that share a folder differ in their addresses.
#[derive(Clone, Debug)]
pub struct Identity {
    /// It is new at every start of the server.
    pub run_id: String,
    pub port: i64,
    pub snapshot_name: String,
    /// The rest of where it listens: its `bind` addresses and its Unix socket.
    pub listens_at: String,
}

impl Identity {
    pub(super) fn digest(&self) -> u32 {
        let Self { port, snapshot_name, listens_at, .. } = self;
        CRC.checksum(format!("{port} {snapshot_name} {listens_at}").as_bytes())
    }

    pub(super) fn header(&self, generation: u64, file: FileId) -> Header {
        Header { generation, port: self.port, snapshot_name: self.snapshot_name.clone(), file }
    }

    pub(super) fn file_name(&self, generation: u64) -> String {
        format!("{PREFIX}{}-{generation}-{:08x}{SUFFIX}", self.run_id, self.digest())
    }
}

/// What a file's name says. It does so even when the contents are damaged.
pub(super) struct FileName {
    pub run_id: String,
    pub generation: u64,
    /// Of the writer's [`Identity`]. Releases before 0.3.0 left it out.
    pub digest: Option<u32>,
}

impl FileName {
    pub fn parse(path: &Path) -> Option<Self> {
        let stem = path.file_name()?.to_str()?.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?;
        let mut parts = stem.split('-');
        Some(Self {
            run_id: parts.next()?.into(),
            generation: parts.next().and_then(|part| part.parse().ok()).unwrap_or(0),
            digest: parts.next().and_then(|part| u32::from_str_radix(part, 16).ok()),
        })
    }
}

/// Gives the same encoding as a sequence of bytes would, in one copy.
fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

impl<'a> Record<'a> {
    pub(super) fn encode(&self) -> Vec<u8> {
        self.append_to(Vec::new())
    }

    pub(super) fn append_to(&self, bytes: Vec<u8>) -> Vec<u8> {
        let start = bytes.len();
        let mut bytes = postcard::to_extend(self, bytes).expect("a vector takes any record");
        bytes.extend(FAST_CRC.checksum(&bytes[start..]).to_le_bytes());
        bytes
    }

    /// Visits every record that can be read, and gives the number of bytes that could not. After such
    /// bytes it looks for the next place at which a record's checksum holds.
    pub(super) fn read_all(file: &'a [u8], mut visit: impl FnMut(Self)) -> usize {
        let (mut rest, mut unread) = (file.strip_prefix(FIRST_LINE).unwrap_or(file), 0);
        while !rest.is_empty() {
            // No record is longer, and a damaged length must not have the whole file copied.
            let start = &rest[..rest.len().min(16 * 1024)];
            if let Ok((record, after)) = postcard::take_from_bytes_crc32(start, CRC.digest()) {
                visit(record);
                rest = &rest[start.len() - after.len()..];
            } else {
                unread += 1;
                rest = &rest[1..];
            }
        }
        unread
    }

    pub fn held(id: &'a LeaseId, Lease { expires_at, details }: &'a Lease) -> Self {
        Self::Held(Held {
            db: id.name.db(),
            name: id.name.bytes().into(),
            owner: Cow::Borrowed(&id.owner),
            expires_at: *expires_at,
            token: details.token,
            acquired_at: details.acquired_at,
            ttl_ms: details.ttl.map(Ttl::ms_or_minus_one),
            permits: details.permits,
            slots: details.slots().into(),
            group: details.group.as_deref().map(Into::into),
        })
    }

    pub fn dropped(LeaseId { name, owner }: &'a LeaseId, token: Option<Token>) -> Self {
        Self::Dropped {
            db: name.db(),
            name: name.bytes().into(),
            owner: Cow::Borrowed(owner),
            token,
        }
    }

    pub fn window(name: &'a Name, group: Option<&'a GroupId>, encoded: &'a [u8]) -> Self {
        let group = group.map(|id| Cow::Borrowed(&**id));
        Self::Window { db: name.db(), name: name.bytes().into(), group, encoded: encoded.into() }
    }

    pub fn reset(name: &'a Name) -> Self {
        Self::Reset { db: name.db(), name: name.bytes().into() }
    }
}

impl Held<'_> {
    pub(super) fn into_lease(self) -> (LeaseId, Lease) {
        let details = Details {
            token: self.token,
            acquired_at: self.acquired_at,
            ttl: self.ttl_ms.map(Ttl::from_ms_or_minus_one),
            permits: self.permits,
            slots: (!self.slots.is_empty()).then(|| self.slots.into()),
            group: self.group.map(Into::into),
            is_revoked: self.ttl_ms.is_none(),
            counted: None,
        };
        let id = LeaseId { name: Name::new(self.db, &self.name), owner: self.owner.into() };
        (id, Lease { expires_at: self.expires_at, details })
    }
}

impl From<Sentinels<'_>> for KnownServers {
    fn from(Sentinels { primary_address, epoch, count }: Sentinels) -> Self {
        let config = SentinelConfig { address: primary_address.into(), epoch };
        let (ids, count) = (Vec::new(), count as usize);
        let sentinels = KnownSentinels { ids, count, config: Some(config), config_is_ours: true };
        Self { sentinels, ..Self::default() }
    }
}
