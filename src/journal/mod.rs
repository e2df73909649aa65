//! The module's file in `dir`, whatever the persistence settings. It tells a crash from a clean stop,
//! and holds the long leases.
//!
//! Records are appended before any reply leaves, which is enough for a crash of the process. A thread
//! syncs them, for a crash of the machine. When most records are outdated, or one could not be written,
//! every long lease is noted again in a new file, and the older files go once that is synced.

mod folder;
mod format;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

pub use folder::{Findings, Loaded, stamp};
use format::{FIRST_LINE, Header, Record};
pub use format::{ServerId, Stop};
use redis_semaphore_core::authority::Watchers;
use redis_semaphore_core::scheduler::Note;

use crate::server::Worker;

/// A file may hold this many records beyond twice the long leases.
const SPARE_RECORDS: usize = 10_000;

#[derive(Clone)]
struct Volume {
    path: PathBuf,
    file: Arc<File>,
}

/// A sync that the thread has been given.
struct Sync {
    /// It covers what was written before this time, unless records were missing then.
    as_of_us: Option<i64>,
    /// How many of the oldest volumes are of no use once it has succeeded.
    outdated: usize,
    outcome: Arc<OnceLock<io::Result<()>>>,
}

#[derive(Default)]
pub struct Journal {
    run_id: String,
    server: ServerId,
    generation: u64,
    /// Oldest first. Records go to the last.
    volumes: Vec<Volume>,
    length: u64,
    records: usize,
    /// Earlier runs' files.
    inherited: Vec<PathBuf>,
    watchers: Option<Watchers>,
    grace_ms: i64,
    /// Why the last write failed, until one succeeds.
    failure: Option<io::Error>,
    /// Notes were lost to a failure, and have not all been made again.
    has_gaps: bool,
    /// The last volume doesn't name every long lease yet.
    is_copying: bool,
    is_dirty: bool,
    has_new_file: bool,
    sync: Option<Sync>,
    synced_us: i64,
    worker: Option<Worker>,
}

impl Journal {
    pub fn new(run_id: &str, server: ServerId, grace_ms: i64, findings: &mut Findings) -> Self {
        Self {
            run_id: run_id.into(),
            server,
            grace_ms,
            generation: findings.generation,
            inherited: std::mem::take(&mut findings.paths),
            failure: folder::check_writable().err(),
            ..Self::default()
        }
    }

    pub fn failure(&self) -> Option<&io::Error> {
        self.failure.as_ref()
    }

    /// Whether long leases must be refused, as on a full disk. A folder that takes no file at all is
    /// how the server was set up, and long leases go unprotected there.
    pub fn refuses_leases(&self) -> bool {
        self.failure.as_ref().is_some_and(|error| {
            !matches!(
                error.kind(),
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem | ErrorKind::NotFound
            )
        })
    }

    /// What was noted before this time is on the disk.
    pub fn confirmed_us(&self) -> i64 {
        let is_behind = self.is_dirty || self.has_gaps || self.sync.is_some();
        if is_behind && (self.failure.is_none() || self.refuses_leases()) {
            self.synced_us
        } else {
            i64::MAX
        }
    }

    pub fn is_placed(&self) -> bool {
        !self.volumes.is_empty()
    }

    /// From here on a crash shows. It waits for the disk, but only the first time.
    pub fn place(&mut self) {
        if !self.is_placed() && self.failure.is_none() {
            let placed = self.add_volume().and_then(|()| File::open(".")?.sync_all());
            self.failure = placed.err();
        }
    }

    pub fn write(&mut self, notes: &[Note]) {
        self.place();
        self.append(notes.iter().filter_map(Record::of_note));
        if notes.contains(&Note::Complete) && self.failure.is_none() {
            (self.is_copying, self.has_gaps, self.is_dirty) = (false, false, true);
        }
    }

    pub fn note_watchers(&mut self, watchers: Option<Watchers>) {
        if self.watchers != watchers {
            self.place();
            self.append([Record::of_watchers(watchers.as_ref())]);
            self.watchers = watchers;
        }
    }

    pub fn note_grace(&mut self, length_ms: i64) {
        if std::mem::replace(&mut self.grace_ms, length_ms) != length_ms && self.is_placed() {
            self.append([Record::Grace { length_ms }]);
        }
    }

    /// Whether the notes should be made again, since most are outdated.
    pub fn is_due_for_copy(&self, long_leases: usize) -> bool {
        self.volumes.len() == 1 && self.records > 2 * long_leases + SPARE_RECORDS
    }

    pub fn is_in_another_folder(&self) -> bool {
        let folder = std::env::current_dir().ok();
        self.volumes.last().is_some_and(|volume| volume.path.parent() != folder.as_deref())
    }

    /// Starts afresh, and says whether that worked. Every long lease must then be noted again.
    pub fn begin_copy(&mut self) -> bool {
        // Copies that fail must not leave a file each.
        let keeps_volume = self.volumes.len() > 1 && !self.is_in_another_folder();
        let watchers = self.watchers.clone();
        self.failure = None;
        match keeps_volume {
            true => self.append([
                Record::of_watchers(watchers.as_ref()),
                Record::Grace { length_ms: self.grace_ms },
            ]),
            false => self.failure = self.add_volume().err(),
        }
        self.is_copying = true;
        self.failure.is_none()
    }

    fn add_volume(&mut self) -> io::Result<()> {
        let (path, file) = folder::create(&self.run_id, self.generation + 1)?;
        let header = Header {
            generation: self.generation + 1,
            server: self.server.clone(),
            file: folder::identity(&file.metadata()?),
        };
        let mut bytes = FIRST_LINE.to_vec();
        Record::Header(header).append_to(&mut bytes);
        Record::of_watchers(self.watchers.as_ref()).append_to(&mut bytes);
        Record::Grace { length_ms: self.grace_ms }.append_to(&mut bytes);
        let written = file.write_all_at(&bytes, 0);
        if written.is_err() && self.is_placed() {
            _ = fs::remove_file(path);
        } else if written.is_ok() {
            self.volumes.push(Volume { path, file: Arc::new(file) });
            (self.generation, self.length, self.records) =
                (self.generation + 1, bytes.len() as u64, 0);
            (self.is_dirty, self.has_new_file) = (true, true);
        }
        // A first file stays even if it is empty, as the sign of a crash. The next try reuses its name.
        written
    }

    fn append<'a>(&mut self, records: impl IntoIterator<Item = Record<'a>>) {
        let (mut bytes, mut count) = (Vec::new(), 0);
        for record in records {
            record.append_to(&mut bytes);
            count += 1;
        }
        let Some(volume) = self.volumes.last().filter(|_| self.failure.is_none()) else {
            self.has_gaps = true;
            return;
        };
        match volume.file.write_all_at(&bytes, self.length) {
            Ok(()) => {
                (self.length, self.records) =
                    (self.length + bytes.len() as u64, self.records + count);
                self.is_dirty = true;
            }
            Err(error) => {
                _ = volume.file.set_len(self.length);
                (self.failure, self.has_gaps) = (Some(error), true);
            }
        }
    }

    /// Takes the thread's result if it has one, and gives it what has been written since.
    pub fn sync(&mut self, now_us: i64) {
        if let Some(done) = self.sync.take_if(|sync| sync.outcome.get().is_some()) {
            match done.outcome.get() {
                Some(Err(error)) => {
                    (self.failure, self.has_gaps) = (Some(error.kind().into()), true)
                }
                _ => {
                    self.synced_us = done.as_of_us.unwrap_or(self.synced_us);
                    let outdated: Vec<_> = self.volumes.drain(..done.outdated).collect();
                    self.remove_in_background(outdated);
                }
            }
        }
        if self.sync.is_some() || !self.is_dirty {
            return;
        }
        let (volumes, has_new_file) = (self.volumes.clone(), self.has_new_file);
        let (outcome, is_whole) = (Arc::<OnceLock<_>>::default(), !self.has_gaps);
        let result = Arc::clone(&outcome);
        if self.in_background(move || _ = result.set(sync_volumes(&volumes, has_new_file))) {
            let outdated =
                if is_whole && !self.is_copying { self.volumes.len().saturating_sub(1) } else { 0 };
            self.sync = Some(Sync { as_of_us: is_whole.then_some(now_us), outdated, outcome });
            (self.is_dirty, self.has_new_file) = (false, false);
        }
    }

    /// Deleting a large file takes long, and so does closing it afterwards.
    fn remove_in_background(&mut self, volumes: Vec<Volume>) {
        if !volumes.is_empty() {
            self.in_background(move || {
                volumes.iter().for_each(|volume| _ = fs::remove_file(&volume.path))
            });
        }
    }

    fn in_background(&mut self, job: impl FnOnce() + Send + 'static) -> bool {
        if self.worker.is_none() {
            self.worker = Worker::start().map_err(|error| self.failure = Some(error)).ok();
        }
        self.worker.as_ref().map(|worker| worker.run(job)).is_some()
    }

    pub fn has_inherited(&self) -> bool {
        !self.inherited.is_empty()
    }

    /// Removes earlier runs' files, once the leases from them are safe in this run's.
    pub fn remove_inherited(&mut self) {
        if self.confirmed_us() == i64::MAX || self.synced_us > 0 && !self.has_gaps {
            for path in self.inherited.drain(..).filter(|path| folder::is_abandoned(path)) {
                // One that stays costs the next start a grace period, and nothing worse.
                _ = fs::remove_file(path);
            }
        }
    }

    /// Waits for the thread to end. It starts again when there is work.
    pub fn finish_work(&mut self) {
        self.worker = None;
    }

    /// Ends this run's record, with `stop` if it loses nothing. It waits for the disk.
    pub fn close(&mut self, stop: Option<Stop>) {
        self.finish_work();
        self.place();
        if let Some(stop) = stop.filter(|_| !self.has_gaps) {
            self.append([Record::Stopped(stop)]);
        }
        if self.is_placed() && sync_volumes(&self.volumes, true).is_ok() {
            (self.sync, self.is_dirty) = (None, false);
        }
    }
}

fn sync_volumes(volumes: &[Volume], has_new_file: bool) -> io::Result<()> {
    volumes.iter().try_for_each(|volume| volume.file.sync_data())?;
    let folder = volumes.last().and_then(|volume| volume.path.parent()).filter(|_| has_new_file);
    folder.map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}
