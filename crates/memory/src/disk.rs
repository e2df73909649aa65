//! A folder in memory, which can fail, and which loses in a power cut all that was not synced.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use redis_semaphore_core::journal::{Disk, FileId, Stamp};

#[derive(Clone, Default)]
pub struct File {
    pub bytes: Vec<u8>,
    /// A file that was never synced is lost whole.
    synced_length: Option<usize>,
    inode: u64,
    locked_by: Option<u32>,
}

#[derive(Clone, Default)]
pub struct Folder {
    pub files: BTreeMap<PathBuf, File>,
    /// How making, removing and renaming files fails, and how writing to them does.
    pub refuses_files: Option<ErrorKind>,
    pub refuses_writes: Option<ErrorKind>,
    last_inode: u64,
}

/// One process's use of a folder, which others may share.
#[derive(Clone, Default)]
pub struct MemoryDisk {
    folder: Arc<Mutex<Folder>>,
    pub process: u32,
}

impl MemoryDisk {
    pub fn folder(&self) -> MutexGuard<'_, Folder> {
        self.folder.lock().unwrap()
    }

    pub fn copy(&self) -> Self {
        Self { folder: Arc::new(Mutex::new(self.folder().clone())), process: self.process }
    }

    /// Writes a file at one go, as the server does its snapshot.
    pub fn put(&self, path: &str, bytes: &[u8]) {
        let mut folder = self.folder();
        folder.last_inode += 1;
        let (bytes, synced_length) = (bytes.to_vec(), Some(bytes.len()));
        let file = File { bytes, synced_length, inode: folder.last_inode, locked_by: None };
        folder.files.insert(path.into(), file);
    }

    pub fn journals(&self) -> Vec<PathBuf> {
        let is_journal =
            |path: &&PathBuf| path.extension().is_some_and(|ending| ending == "marker");
        self.folder().files.keys().filter(is_journal).cloned().collect()
    }

    pub fn process_ends(&self) {
        for file in self.folder().files.values_mut() {
            file.locked_by.take_if(|process| *process == self.process);
        }
    }

    pub fn power_cut(&self) {
        self.folder().files.retain(|_, file| {
            file.bytes.truncate(file.synced_length.unwrap_or(0));
            file.synced_length.is_some()
        });
    }

    fn change_folder<T>(&self, change: impl FnOnce(&mut Folder) -> Option<T>) -> io::Result<T> {
        let mut folder = self.folder();
        folder.refuses_files.map_or(Ok(()), Err)?;
        Ok(change(&mut folder).ok_or(ErrorKind::NotFound)?)
    }

    fn change_file(&self, path: &Path, change: impl FnOnce(&mut File)) -> io::Result<()> {
        let mut folder = self.folder();
        folder.refuses_writes.map_or(Ok(()), Err)?;
        Ok(folder.files.get_mut(path).map(change).ok_or(ErrorKind::Other)?)
    }
}

impl Disk for MemoryDisk {
    fn list(&self, _: &Path) -> Vec<PathBuf> {
        self.folder().files.keys().cloned().collect()
    }

    fn read(&self, path: &Path) -> Option<io::Result<(FileId, Vec<u8>)>> {
        let file =
            self.folder().files.get(path).cloned().filter(|file| file.locked_by.is_none())?;
        Some(Ok((FileId { inode: file.inode, born_ns: 0 }, file.bytes)))
    }

    fn stamp(&self, path: &Path) -> Option<Stamp> {
        let stamp = |file: &File| Stamp { bytes: file.bytes.len() as u64, changed_ns: file.inode };
        self.folder().files.get(path).map(stamp)
    }

    fn create(&self, path: &Path) -> io::Result<FileId> {
        self.change_folder(|folder| {
            folder.last_inode += 1;
            let (inode, locked_by) = (folder.last_inode, Some(self.process));
            folder.files.insert(path.into(), File { inode, locked_by, ..File::default() });
            Some(FileId { inode, born_ns: 0 })
        })
    }

    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.change_file(path, |file| file.bytes.extend(bytes))
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        self.change_file(path, |file| file.synced_length = Some(file.bytes.len()))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.change_folder(|folder| folder.files.remove(path).map(drop))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change_folder(|folder| {
            let file = folder.files.remove(from)?;
            folder.files.insert(to.into(), file);
            Some(())
        })
    }
}
