//! Where the programs and libraries under test are.

use std::env;
use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().to_owned()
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

pub fn module() -> PathBuf {
    existing(env::var_os("SEMAPHORE_MODULE").map_or_else(|| built_module("release"), PathBuf::from))
}

/// The unoptimised build, which checks for overflow and has `SEM.PANIC`.
pub fn debug_module() -> PathBuf {
    existing(built_module("debug"))
}

fn built_module(profile: &str) -> PathBuf {
    let file = format!("libredis_semaphore{}", env::consts::DLL_SUFFIX);
    root().join("target").join(profile).join(file)
}

fn existing(path: PathBuf) -> PathBuf {
    assert!(path.exists(), "{} is missing: `make test` sets it up", path.display());
    path
}
