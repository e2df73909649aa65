//! The journal's files, and the two threads that work on them so that a slow disk holds up no client.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use redis_semaphore_core::journal::{Disk, DiskJob, DiskReport, FileId, Stamp};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use crate::server::{Worker, wake_event_loop};

/// A write goes to the kernel's cache, which takes microseconds unless the disk is in trouble.
const MOMENT: Duration = Duration::from_millis(3);

#[derive(Default)]
pub struct DiskThreads {
    reports: Arc<Mutex<Vec<DiskReport>>>,
    has_reported: Arc<Condvar>,
    /// A write needn't wait for a sync, which takes far longer. Each starts with its first job.
    writer: Option<Worker>,
    syncer: Option<Worker>,
}

impl DiskThreads {
    pub fn run(&mut self, job: DiskJob, files: &Arc<Files>) {
        let thread = if job.syncs() { &mut self.syncer } else { &mut self.writer };
        if thread.is_none() {
            match Worker::start() {
                Ok(worker) => *thread = Some(worker),
                Err(error) => return lock(&self.reports).extend(job.fail(error)),
            }
        }
        let (files, reports) = (Arc::clone(files), Arc::clone(&self.reports));
        let (has_reported, is_awaited) = (Arc::clone(&self.has_reported), job.is_awaited);
        let is_write_needed = job.is_write_needed;
        let report = move |report| {
            let is_needed = is_write_needed || matches!(report, DiskReport::Synced(_));
            lock(&reports).push(report);
            if is_awaited {
                has_reported.notify_one();
            }
            if is_needed {
                wake_event_loop();
            }
        };
        if let Some(thread) = thread {
            thread.run(move || job.run(&*files, report));
        }
        if is_awaited {
            let is_written = |report: &DiskReport| matches!(report, DiskReport::Written(_));
            let is_pending = |reports: &mut Vec<DiskReport>| !reports.iter().any(is_written);
            drop(self.has_reported.wait_timeout_while(lock(&self.reports), MOMENT, is_pending));
        }
    }

    pub fn take_reports(&self) -> Vec<DiskReport> {
        std::mem::take(&mut lock(&self.reports))
    }

    /// Waits for the jobs that are under way, and ends the threads.
    pub fn finish(&mut self) {
        self.writer = None;
        self.syncer = None;
    }
}

/// A file stays open while it is ours, since closing it would give up its lock. The lock is of the kind
/// that a forked child doesn't inherit.
#[derive(Default)]
pub struct Files(Mutex<BTreeMap<PathBuf, Arc<OpenFile>>>);

struct OpenFile {
    file: File,
    length: AtomicU64,
    folder_is_synced: AtomicBool,
}

impl Files {
    fn get(&self, path: &Path) -> io::Result<Arc<OpenFile>> {
        let open = lock(&self.0).get(path).cloned();
        open.map_or_else(|| self.keep(path, File::options().append(true).open(path)?), Ok)
    }

    fn keep(&self, path: &Path, file: File) -> io::Result<Arc<OpenFile>> {
        let length = AtomicU64::new(file.metadata()?.len());
        let open = Arc::new(OpenFile { file, length, folder_is_synced: AtomicBool::new(false) });
        lock(&self.0).insert(path.into(), Arc::clone(&open));
        Ok(open)
    }

    /// Closing a large, deleted file takes long, so it is not done under the lock.
    fn close(&self, path: &Path) {
        let open = lock(&self.0).remove(path);
        drop(open);
    }
}

impl Disk for Files {
    fn list(&self, folder: &Path) -> Vec<PathBuf> {
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    }

    fn read(&self, path: &Path) -> Option<io::Result<(FileId, Vec<u8>)>> {
        let read = |mut file: File| {
            let locking = fcntl_lock(&file, FlockOperation::NonBlockingLockShared);
            if matches!(locking, Err(Errno::AGAIN | Errno::ACCESS)) {
                return Ok(None);
            }
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            Ok(Some((id_of(&file.metadata()?), bytes)))
        };
        File::open(path).and_then(read).transpose()
    }

    fn stamp(&self, path: &Path) -> Option<Stamp> {
        let of = |it: Metadata| Stamp { bytes: it.len(), changed_ns: nanoseconds(it.modified()) };
        let Ok(entries) = fs::read_dir(path) else { return fs::metadata(path).ok().map(of) };
        let kept =
            entries.flatten().filter(|it| !it.file_name().to_string_lossy().starts_with("temp-"));
        kept.filter_map(|entry| entry.metadata().ok().map(of)).reduce(|sum, next| Stamp {
            bytes: sum.bytes + next.bytes,
            changed_ns: sum.changed_ns.max(next.changed_ns),
        })
    }

    fn create(&self, path: &Path) -> io::Result<FileId> {
        self.close(path);
        let open = self.keep(path, File::options().append(true).create(true).open(path)?)?;
        // Without locks, a neighbour in the same folder takes the file for a crash, which is safe.
        _ = fcntl_lock(&open.file, FlockOperation::NonBlockingLockExclusive);
        if open.length.swap(0, Relaxed) > 0 {
            open.file.set_len(0)?;
        }
        Ok(id_of(&open.file.metadata()?))
    }

    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let open = self.get(path)?;
        (&open.file)
            .write_all(bytes)
            .inspect_err(|_| _ = open.file.set_len(open.length.load(Relaxed)))?;
        open.length.fetch_add(bytes.len() as u64, Relaxed);
        Ok(())
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        let open = self.get(path)?;
        if open.file.metadata()?.nlink() == 0 {
            return Err(io::Error::other("the journal was deleted"));
        }
        open.file.sync_data()?;
        if let Some(folder) = path.parent().filter(|_| !open.folder_is_synced.load(Relaxed)) {
            File::open(folder)?.sync_all()?;
            open.folder_is_synced.store(true, Relaxed);
        }
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let outcome = fs::remove_file(path);
        self.close(path);
        outcome
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.close(from);
        fs::rename(from, to)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn id_of(metadata: &Metadata) -> FileId {
    FileId { inode: metadata.ino(), born_ns: nanoseconds(metadata.created()) }
}

fn nanoseconds(time: io::Result<SystemTime>) -> u64 {
    let since = time.ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    since.map_or(0, |since| since.as_nanos() as u64)
}
