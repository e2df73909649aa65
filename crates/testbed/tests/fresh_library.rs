//! No test gets a stale library. These ask the harness as Python does, in a stand-in checkout whose
//! module is one line, and it answers from `paths::module`, as the Rust tests are answered.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

const MANIFEST: &str = r#"
package = { name = "redis-semaphore", edition = "2024" }
lib = { crate-type = ["cdylib"], path = "lib.rs" }
workspace = {}
"#;
const LOCK: &str = r#"version = 4
[[package]]
name = "redis-semaphore"
version = "0.0.0"
"#;

struct Checkout(TempDir);

impl Checkout {
    fn new() -> Self {
        let checkout = Self(TempDir::new().unwrap());
        fs::create_dir_all(checkout.0.path().join("crates/testbed")).unwrap();
        checkout.write("Cargo.toml", MANIFEST);
        checkout.write("Cargo.lock", LOCK);
        checkout.write("request", "path\tmodule\n");
        checkout
    }

    fn write(&self, file: &str, text: &str) {
        fs::write(self.0.path().join(file), text).unwrap();
    }

    fn set_source(&self, mark: &str) {
        self.write("lib.rs", &format!("#[unsafe(no_mangle)] pub static MARK: &str = {mark:?};"));
    }

    /// The contents of the library that a test would load, or why it gets none.
    fn library(&self, named: Option<&Path>) -> Result<String, String> {
        let output = Command::new(env!("CARGO_BIN_EXE_testbed"))
            .current_dir(&self.0)
            .env("CARGO_TARGET_DIR", self.0.path().join("elsewhere"))
            .env_remove("SEMAPHORE_MODULE")
            .envs(named.map(|path| ("SEMAPHORE_MODULE", path)))
            .stdin(File::open(self.0.path().join("request")).unwrap())
            .output()
            .unwrap();
        match String::from_utf8(output.stdout).unwrap().trim_end().strip_prefix("ok\t") {
            Some(path) => Ok(String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()),
            None => Err(String::from_utf8(output.stderr).unwrap()),
        }
    }
}

#[test]
fn the_library_follows_the_sources_and_there_is_none_while_they_are_broken() {
    let checkout = Checkout::new();
    for mark in ["before the edit", "after the edit"] {
        checkout.set_source(mark);
        assert!(checkout.library(None).unwrap().contains(mark), "not built {mark}");
    }
    checkout.write("lib.rs", "compile_error!(\"half an edit\");");
    let Err(errors) = checkout.library(None) else { panic!("the last good build was handed out") };
    assert!(errors.contains("half an edit"), "{errors}");
}

#[test]
fn a_library_that_is_named_is_taken_as_it_is() {
    let checkout = Checkout::new();
    checkout.write("released.so", "an older release");
    let library = checkout.library(Some(&checkout.0.path().join("released.so")));
    assert_eq!(library.unwrap(), "an older release");
}
