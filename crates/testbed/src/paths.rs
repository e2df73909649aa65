//! Where the programs and libraries under test are.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use serde_json::Value;

/// The root of the checkout. The current folder comes first, since cargo doesn't recompile a
/// checkout that was copied with its `target`, and the path compiled in is then the original's.
pub fn root() -> PathBuf {
    let current = env::current_dir().unwrap();
    let mut folders = current.ancestors().chain(Path::new(env!("CARGO_MANIFEST_DIR")).ancestors());
    folders.find(|folder| folder.join("crates/testbed").is_dir()).unwrap().to_owned()
}

pub fn server() -> PathBuf {
    existing(
        env::var_os("REDIS_SERVER")
            .map_or(root().join(".tools/redis/bin/redis-server"), PathBuf::from),
    )
}

/// The `redis-cli` that came with the server.
pub fn cli() -> PathBuf {
    existing(server().with_file_name("redis-cli"))
}

/// The library that `SEMAPHORE_MODULE` names, or else a release build of the sources as they are.
pub fn module() -> PathBuf {
    static BUILD: OnceLock<Build> = OnceLock::new();
    match env::var_os("SEMAPHORE_MODULE") {
        Some(path) => existing(path.into()),
        None => library(BUILD.get_or_init(|| build("release"))),
    }
}

/// The unoptimised build, which checks for overflow and has `SEM.PANIC`.
pub fn debug_module() -> PathBuf {
    static BUILD: OnceLock<Build> = OnceLock::new();
    library(BUILD.get_or_init(|| build("dev")))
}

/// The library, or the compiler's complaints. A failure is kept too, so that it is compiled once.
type Build = Result<PathBuf, String>;

/// `cargo test` builds no library that is only loaded at run time, and pytest builds nothing.
fn build(profile: &str) -> Build {
    // This runs the `cargo` on the PATH, which is rustup's, and not the toolchain's own. Without
    // rustup in front, a dependency's folder could select another rustc.
    let output = Command::new("cargo")
        .args(["build", "--locked", "--package", "redis-semaphore", "--profile", profile])
        .arg("--message-format=json-render-diagnostics")
        .current_dir(root())
        .output()
        .unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    let built = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .map(Result::unwrap)
        .find(|message| message["target"]["name"] == "redis_semaphore");
    Ok(built.expect("cargo names the library")["filenames"][0].as_str().unwrap().into())
}

fn library(build: &Build) -> PathBuf {
    build.clone().unwrap_or_else(|errors| panic!("the module does not build:\n{errors}"))
}

fn existing(path: PathBuf) -> PathBuf {
    assert!(path.exists(), "{} is missing: `make test` sets it up", path.display());
    path
}
