//! Tells a crash from a first start, whatever the persistence settings.
//!
//! While a process may have leases to lose, it keeps a locked, empty file in the server's `dir`.
//! A marker that nobody has locked was left by a process that lost them. The lock lets servers
//! share a folder, and is of the kind that a forked child doesn't inherit.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

const PREFIX: &str = "semaphore-";
const SUFFIX: &str = ".marker";

pub struct Marker {
    file_name: String,
    placed: Option<(PathBuf, File)>,
    /// Other processes' markers, which stay until their grace period has been served.
    abandoned: Vec<PathBuf>,
}

impl Marker {
    pub fn new(run_id: &str) -> Self {
        let file_name = format!("{PREFIX}{run_id}{SUFFIX}");
        let entries =
            std::env::current_dir().and_then(fs::read_dir).into_iter().flatten().flatten();
        let abandoned = entries
            .filter(|entry| {
                let name = entry.file_name();
                name.to_str().is_some_and(|name| {
                    name.starts_with(PREFIX) && name.ends_with(SUFFIX) && name != file_name
                })
            })
            .map(|entry| entry.path())
            .filter(|path| is_abandoned(path))
            .collect();
        Self { file_name, placed: None, abandoned }
    }

    pub fn found_abandoned(&self) -> bool {
        !self.abandoned.is_empty()
    }

    pub fn remove_abandoned(&mut self) {
        for path in self.abandoned.drain(..).filter(|path| is_abandoned(path)) {
            // One that stays costs the next start a grace period, and nothing worse.
            _ = fs::remove_file(path);
        }
    }

    pub fn is_placed(&self) -> bool {
        self.placed.is_some()
    }

    /// Whether this process placed it before the module was last unloaded.
    pub fn is_left_from_earlier_load(&self) -> bool {
        Path::new(&self.file_name).exists()
    }

    /// Puts the marker in the current folder, moving it if `dir` has changed.
    pub fn place(&mut self) -> io::Result<()> {
        let folder = std::env::current_dir()?;
        let path = folder.join(&self.file_name);
        if self.placed.as_ref().is_some_and(|(placed, _)| *placed == path) {
            return Ok(());
        }
        let file = File::create(&path)?;
        // Without locks, a neighbour in the same folder takes the marker for a crash, which is safe.
        _ = fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive);
        self.remove();
        self.placed = Some((path, file));
        File::open(folder)?.sync_all()
    }

    pub fn remove(&mut self) {
        if let Some((path, _)) = self.placed.take() {
            _ = fs::remove_file(path);
        }
    }
}

fn is_abandoned(path: &Path) -> bool {
    let locked = |file| {
        matches!(
            fcntl_lock(&file, FlockOperation::NonBlockingLockShared),
            Err(Errno::AGAIN | Errno::ACCESS)
        )
    };
    !File::open(path).is_ok_and(locked)
}

/// Whether a marker could be placed.
pub fn folder_is_writable() -> io::Result<()> {
    Ok(rustix::fs::access(".", rustix::fs::Access::WRITE_OK)?)
}
