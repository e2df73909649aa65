//! The test's end of `shim.c`, which steps a server's clock, partitions it and breaks its disk. It
//! needs Linux.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

/// The fields of the control file, in its order.
#[derive(Clone, Copy)]
pub enum Field {
    ClockOffsetMs,
    Side,
    SideInForce,
    Disk,
    HungCalls,
}

/// How the disk treats the module's journal. File permissions would not stop a test that runs as root.
#[derive(Clone, Copy, Debug)]
pub enum Disk {
    Healthy,
    /// No file can be made, removed or renamed, but those that exist take writes.
    FolderReadOnly,
    /// Nothing can be changed.
    ReadOnly,
    /// Every change and every sync blocks its thread until the disk is given another state.
    Hung,
    /// Every sync takes 2 ms longer.
    Slow,
    /// Files can be made, but take no bytes.
    Full,
}

const FIELDS: u64 = Field::HungCalls as u64 + 1;
const FIELD_BYTES: u64 = 8;

/// The compiled shim. Its bytes are kept in memory, because a temporary folder in a static would
/// never be removed.
static LIBRARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("shim.c"), include_str!("shim.c")).unwrap();
    let compiler = Command::new("cc")
        .args(["-shared", "-fPIC", "-Wall", "-Werror", "-o", "shim.so", "shim.c", "-ldl"])
        .current_dir(&folder)
        .status();
    assert!(compiler.unwrap().success(), "the shim does not compile");
    fs::read(folder.path().join("shim.so")).unwrap()
});

pub struct Shim {
    control: File,
    folder: TempDir,
}

impl Shim {
    pub fn install() -> Self {
        let folder = TempDir::with_prefix("semaphore-shim-").unwrap();
        fs::write(folder.path().join("shim.so"), &*LIBRARY).unwrap();
        let control = File::create_new(folder.path().join("control")).unwrap();
        control.set_len(FIELDS * FIELD_BYTES).unwrap();
        Self { control, folder }
    }

    pub fn env(&self) -> [(&str, OsString); 2] {
        [("LD_PRELOAD", "shim.so"), ("TESTBED_CONTROL", "control")]
            .map(|(name, file)| (name, self.folder.path().join(file).into()))
    }

    pub fn get(&self, field: Field) -> i64 {
        let mut bytes = [0; FIELD_BYTES as usize];
        self.control.read_exact_at(&mut bytes, field as u64 * FIELD_BYTES).unwrap();
        i64::from_ne_bytes(bytes)
    }

    pub fn set(&self, field: Field, value: i64) {
        self.control.write_all_at(&value.to_ne_bytes(), field as u64 * FIELD_BYTES).unwrap();
    }
}
