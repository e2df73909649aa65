//! The module's files in the server's `dir`, and what earlier runs left in them.
//!
//! A file is locked while its server runs, so only an unlocked one is an earlier run's. The lock lets
//! servers share a folder, and is of the kind that a forked child doesn't inherit.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use redis_semaphore_core::authority::{LastRun, Watchers};
use redis_semaphore_core::scheduler::Recovery;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use super::format::{Header, Record, ServerId, Stamp, Stop};

const PREFIX: &str = "semaphore-";
const SUFFIX: &str = ".marker";

/// The data that this run starts from.
#[derive(Clone, Copy)]
pub enum Loaded {
    Snapshot(Option<Stamp>),
    Log(Option<Stamp>),
}

/// What the files of earlier runs say, taken together.
pub struct Findings {
    pub last_run: LastRun,
    pub recovery: Recovery,
    pub watchers: Option<Watchers>,
    pub grace_ms: i64,
    pub(super) paths: Vec<PathBuf>,
    pub(super) generation: u64,
}

struct Found {
    path: PathBuf,
    run_id: String,
    header: Option<Header>,
    bytes: Vec<u8>,
}

impl Findings {
    /// Files of `run_id` itself are from before the module was last unloaded.
    pub fn gather(run_id: &str, server: &ServerId, loaded: Loaded) -> Self {
        let entries =
            std::env::current_dir().and_then(fs::read_dir).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries.filter_map(|entry| Found::read(entry.path())).collect();
        files.retain(|file| {
            file.header.as_ref().is_none_or(|header| {
                header.server.port == server.port
                    || header.server.snapshot_name == server.snapshot_name
            })
        });
        files.sort_by_key(Found::generation);

        let (mut recovery, mut watchers, mut verdicts) =
            (Recovery::default(), None, BTreeMap::new());
        let mut grace_ms = 0;
        for file in &files {
            let mut verdict = LastRun::Crashed;
            for record in Record::read_all(&file.bytes) {
                verdict = LastRun::Crashed;
                match record {
                    Record::Stopped(stop) => verdict = file.judge(stop, loaded),
                    Record::Grace { length_ms } => grace_ms = length_ms,
                    Record::Watchers(noted) => watchers = noted.map(Record::watchers),
                    record => record.into_note().into_iter().for_each(|note| recovery.add(note)),
                }
            }
            let is_own = file.run_id == run_id;
            watchers.take_if(|_| is_own);
            verdicts.insert(&file.run_id, if is_own { LastRun::Clean } else { verdict });
        }
        let newest = files.last().map_or(LastRun::Unknown, |file| verdicts[&file.run_id]);
        let has_crash = verdicts.values().any(|&verdict| verdict == LastRun::Crashed);
        Self {
            last_run: if has_crash { LastRun::Crashed } else { newest },
            recovery,
            watchers,
            grace_ms,
            generation: files.last().map_or(0, Found::generation),
            paths: files.into_iter().map(|file| file.path).collect(),
        }
    }
}

impl Found {
    /// A file that is empty, torn or unreadable still stands for a crash.
    fn read(path: PathBuf) -> Option<Self> {
        let stem = path.file_name()?.to_str()?.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?;
        let run_id = stem.split('-').next()?.into();
        let bytes = is_abandoned(&path).then(|| fs::read(&path).unwrap_or_default())?;
        let header = match Record::read_all(&bytes).next() {
            Some(Record::Header(header)) => Some(header),
            _ => None,
        };
        Some(Self { path, run_id, header, bytes })
    }

    fn generation(&self) -> u64 {
        self.header.as_ref().map_or(0, |header| header.generation)
    }

    fn judge(&self, stop: Stop, loaded: Loaded) -> LastRun {
        let file = fs::metadata(&self.path).ok().map(|metadata| identity(&metadata));
        let is_there = |saved: Option<Stamp>, loaded| saved.is_some() && saved == loaded;
        match (stop, loaded) {
            // The server may well have run since a backup of the folder was made.
            _ if file != self.header.as_ref().map(|header| header.file) => LastRun::Unknown,
            (Stop::NoLiveLease { snapshot: left, .. }, Loaded::Snapshot(loaded))
            | (Stop::NoLiveLease { log: left, .. }, Loaded::Log(loaded)) => {
                // Other data is another server's, whose holders may still be at work.
                if loaded.is_none() || loaded == left { LastRun::Clean } else { LastRun::Unknown }
            }
            (Stop::Saved { snapshot, .. }, Loaded::Snapshot(loaded))
                if is_there(snapshot, loaded) =>
            {
                LastRun::Clean
            }
            (Stop::Saved { log, .. }, Loaded::Log(loaded)) if is_there(log, loaded) => {
                LastRun::Clean
            }
            (Stop::Saved { .. }, _) => LastRun::SavedElsewhere,
        }
    }
}

pub(super) fn is_abandoned(path: &Path) -> bool {
    let locked = |file| {
        let outcome = fcntl_lock(&file, FlockOperation::NonBlockingLockShared);
        matches!(outcome, Err(Errno::AGAIN | Errno::ACCESS))
    };
    !File::open(path).is_ok_and(locked)
}

/// Makes a locked, empty file in the current folder.
pub(super) fn create(run_id: &str, generation: u64) -> io::Result<(PathBuf, File)> {
    let path = std::env::current_dir()?.join(format!("{PREFIX}{run_id}-{generation}{SUFFIX}"));
    let file = File::create(&path)?;
    // Without locks, a neighbour in the same folder takes the file for a crash, which is safe.
    _ = fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive);
    Ok((path, file))
}

pub(super) fn check_writable() -> io::Result<()> {
    Ok(rustix::fs::access(".", rustix::fs::Access::WRITE_OK)?)
}

pub(super) fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.ino(), nanoseconds(metadata.created()))
}

/// Tells one state of a data file, or of a folder of them, from another.
pub fn stamp(path: &str) -> Option<Stamp> {
    let of = |metadata: Metadata| (metadata.len(), nanoseconds(metadata.modified()));
    let Ok(entries) = fs::read_dir(path) else { return fs::metadata(path).ok().map(of) };
    let kept =
        entries.flatten().filter(|entry| !entry.file_name().to_string_lossy().starts_with("temp-"));
    let stamps = kept.filter_map(|entry| entry.metadata().ok().map(of));
    stamps.reduce(|sum, (length, changed)| (sum.0 + length, sum.1.max(changed)))
}

fn nanoseconds(time: io::Result<SystemTime>) -> u64 {
    let since = time.ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    since.map_or(0, |since| since.as_nanos() as u64)
}
