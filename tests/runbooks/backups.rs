//! A backup, and its restore on a server that has lost its data.

use std::fs;

use tempfile::TempDir;
use testbed::Launch;

use crate::load::{Load, TAGS};
use crate::manual::Step;
use crate::support::*;

/// The example config, with leases short enough to wait a grace period out.
fn launch(appendonly: &str) -> Launch {
    let example = fs::read_to_string(testbed::paths::root().join("redis.conf.example")).unwrap();
    let lines = example.lines().filter(|line| !line.starts_with("loadmodule"));
    production(&Vec::from_iter(lines.chain([appendonly, "semaphore.default-ttl 15000"])))
}

fn restore_under_load(appendonly: &str, file: &str) {
    let mut server = launch(appendonly).start();
    open([&server]);
    let url = server.url();
    let mut load = Load::start(&program(), &url, &TAGS[..1]);
    server.connect().ok("SEM.SETLIMIT lasting 7");
    let folder = TempDir::new().unwrap();
    let backup = folder.path().join("backup.rdb");
    Step::new("Back up").node("PRIMARY", &server).set("BACKUP", backup.display()).run();

    // No restore can keep a lease that is younger than its backup.
    load.finish_short_jobs();
    server.connect().ok("SEM.SETLIMIT lasting 1");
    let restore = |server: &mut testbed::Server| {
        let step = Step::new("Restore").set("BACKUP", backup.display()).set("FILE", file);
        step.set("DIR", server.dir().display()).node("PRIMARY", server).run_at(server);
        let status = server.connect().ok("SEM.STATUS lasting");
        assert!(status["limit"] == 7 && status["grace"].int() > 0, "{status:?}");
    };
    restore(&mut server);
    load.start_short_jobs();
    load.finish();

    let mut successor = launch(appendonly).start();
    open([&successor]);
    restore(&mut successor);
    successor.kill();
    successor.restart();
    assert_eq!(successor.connect().ok("SEM.STATUS lasting")["limit"], 7);
}

#[test]
fn with_a_log() {
    restore_under_load("appendonly yes", "appendonly.aof");
}

#[test]
fn with_snapshots_alone() {
    restore_under_load("appendonly no", "dump.rdb");
}
