//! Asks the server under test for its version, again whenever it is another server.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    let server = env::var("REDIS_SERVER").unwrap_or(".tools/redis/bin/redis-server".into());
    let server = Path::new("../..").join(server);
    println!("cargo::rerun-if-env-changed=REDIS_SERVER");
    println!("cargo::rerun-if-changed={}", server.display());
    // The tests must compile without a server, for the linters.
    let banner = Command::new(server).arg("--version").output().map(|output| output.stdout);
    let banner = String::from_utf8(banner.unwrap_or_default()).unwrap();
    println!("cargo::rustc-env=SERVER_BANNER={}", banner.trim());
}
