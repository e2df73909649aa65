//! A backup, and its restore on a server that has lost its data.

use std::fs;
use std::path::Path;

use tempfile::NamedTempFile;
use testbed::{Launch, Server};

use crate::load::{Load, TAGS};
use crate::manual::Step;
use crate::support::*;

/// The example config, with leases short enough to wait a grace period out.
fn launch(appendonly: &str) -> Launch {
    let example = fs::read_to_string(testbed::paths::root().join("redis.conf.example")).unwrap();
    let lines = example.lines().filter(|line| !line.starts_with("loadmodule"));
    production(&Vec::from_iter(lines.chain([appendonly, "semaphore.default-ttl 15000"])))
}

fn restore(primary: &mut Server, sentinels: &mut [Server], backup: &Path, file: &str) {
    let [before, step, after] = Step::all("Restore", "");
    sentinels.iter_mut().for_each(|sentinel| before.clone().run_at(sentinel));
    step.set("BACKUP", backup.display())
        .set("FILE", file)
        .set("DIR", primary.dir().display())
        .run_at(primary);
    sentinels.iter_mut().for_each(|sentinel| after.clone().run_at(sentinel));
    let status = primary.connect().ok("SEM.STATUS lasting");
    assert!(status["limit"] == 7 && status["grace"].int() > 0, "{status:?}");
}

fn restore_under_load(
    primary: &mut Server,
    sentinels: &mut [Server],
    url: &str,
    file: &str,
) -> NamedTempFile {
    let (mut load, backup) =
        (Load::start(&program(), url, &TAGS[..1]), NamedTempFile::new().unwrap());
    primary
        .connect()
        .pipeline(["SEM.SETLIMIT lasting 7", "SEM.ACQUIRE lasting OWNER seat PERSIST"]);
    Step::new("Back up", url).set("BACKUP", backup.path().display()).run_at(primary);

    // No restore can keep a lease that is younger than its backup.
    load.finish_short_jobs();
    primary.connect().pipeline(["SEM.SETLIMIT lasting 1", "SEM.RESET lasting"]);
    restore(primary, sentinels, backup.path(), file);
    sem(url, "ready");
    assert!(sem(url, "status lasting").contains("seat"));
    load.start_short_jobs();
    load.finish();
    backup
}

fn restore_alone(appendonly: &str, file: &str) {
    let [mut server, mut successor] = [(); 2].map(|()| launch(appendonly).start());
    open([&server, &successor]);
    let url = server.url();
    let backup = restore_under_load(&mut server, &mut [], &url, file);
    restore(&mut successor, &mut [], backup.path(), file);
    successor.kill();
    successor.restart();
    assert_eq!(successor.connect().ok("SEM.STATUS lasting")["limit"], 7);
}

#[test]
fn under_sentinel_which_takes_the_backup_for_a_replica() {
    let (mut group, url) = sentinels(&launch("appendonly yes"));
    // The tool is there for too short a time to be sure of being seen, so this stands in for a large backup.
    let mut tool = group.nodes[0].connect();
    tool.ok("REPLCONF rdb-only 0");
    tool.send("SYNC");
    testbed::wait_until("a Sentinel lists it", || {
        let replicas = group.sentinels[0].connect().ok("SENTINEL REPLICAS semaphores");
        replicas.list().iter().any(|replica| replica["port"] == "0")
    });
    drop(tool);
    restore_under_load(&mut group.nodes[0], &mut group.sentinels, &url, "appendonly.aof");
    assert!(!sem(&url, "doctor").contains(":0"));
    assert_eq!(group.primary(), 0);
}

#[test]
fn with_a_log() {
    restore_alone("appendonly yes", "appendonly.aof");
}

#[test]
fn with_snapshots_alone() {
    restore_alone("appendonly no", "dump.rdb");
}
