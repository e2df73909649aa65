//! The journal's work on the disk, in jobs that another thread can run.

use std::io;
use std::path::{Path, PathBuf};

use super::format::{FIRST_LINE, FileId, Header, Record, Stamp};

/// The files in the server's `dir`. Any of these calls may take long.
pub trait Disk {
    fn list(&self, folder: &Path) -> Vec<PathBuf>;
    /// Gives `None` for a file that a running server has locked.
    fn read(&self, path: &Path) -> Option<io::Result<(FileId, Vec<u8>)>>;
    fn stamp(&self, path: &Path) -> Option<Stamp>;

    /// Makes an empty file, in place of any of that name, and locks it until it is removed.
    fn create(&self, path: &Path) -> io::Result<FileId>;
    /// Appends all the bytes or none. From then on they survive a crash of the process.
    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    /// From then on the file survives a crash of the machine. It fails if somebody has deleted it.
    fn sync(&self, path: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
}

/// A file that has done its duty.
#[derive(Clone, Debug)]
pub(super) struct Retired {
    pub path: PathBuf,
    /// It is kept under another name, for an operator to look at.
    pub is_damaged: bool,
}

/// One append to the current file, and perhaps a sync after it.
#[derive(Debug)]
pub struct DiskJob {
    pub(super) file: PathBuf,
    /// The file is to be made first. Only then is its id known, which the header has yet to get.
    pub(super) header: Option<Header>,
    /// Whether the file stays if it takes not even its header. An empty one is still the sign of a crash.
    pub(super) keeps_empty_file: bool,
    pub(super) bytes: Vec<u8>,
    /// This turn's replies should leave after the write, if that takes no more than a moment.
    pub is_awaited: bool,
    /// Whether the report of the write is worth waking the server for, though a sync follows it.
    pub is_write_needed: bool,
    pub(super) sync: Option<SyncJob>,
}

#[derive(Debug)]
pub(super) struct SyncJob {
    pub files: Vec<PathBuf>,
    /// They go once the sync has succeeded, oldest first, so that no record outlasts one that ends it.
    pub retired: Vec<Retired>,
}

/// Every job reports that it has written, and one that syncs then reports that too.
#[derive(Debug)]
pub enum DiskReport {
    Written(io::Result<()>),
    Synced(io::Result<()>),
}

impl DiskJob {
    pub fn syncs(&self) -> bool {
        self.sync.is_some()
    }

    pub fn run(self, disk: &dyn Disk, mut report: impl FnMut(DiskReport)) {
        let written = self.write(disk);
        let failure = written.as_ref().err().map(io::Error::kind);
        report(DiskReport::Written(written));
        if let Some(sync) = self.sync {
            report(DiskReport::Synced(
                failure.map_or_else(|| sync.run(disk), |kind| Err(kind.into())),
            ));
        }
    }

    /// The reports of a job that could not be run at all.
    pub fn fail(self, error: io::Error) -> impl Iterator<Item = DiskReport> {
        let synced = self.sync.map(|_| DiskReport::Synced(Err(error.kind().into())));
        [DiskReport::Written(Err(error))].into_iter().chain(synced)
    }

    fn write(&self, disk: &dyn Disk) -> io::Result<()> {
        if let Some(header) = &self.header {
            let header =
                Record::Header(Header { file: disk.create(&self.file)?, ..header.clone() });
            let begun = disk.append(&self.file, &[FIRST_LINE, &header.encode()].concat());
            if begun.is_err() && !self.keeps_empty_file {
                _ = disk.remove(&self.file);
            }
            begun?;
        }
        if self.bytes.is_empty() { Ok(()) } else { disk.append(&self.file, &self.bytes) }
    }
}

impl SyncJob {
    fn run(&self, disk: &dyn Disk) -> io::Result<()> {
        self.files.iter().try_for_each(|file| disk.sync(file))?;
        for Retired { path, is_damaged } in &self.retired {
            // A file that stays errs on the safe side: a grace period, or a lease that comes back.
            _ = match is_damaged {
                true => disk.rename(path, &path.with_extension("damaged")),
                false => disk.remove(path),
            };
        }
        Ok(())
    }
}
