//! Real servers, broken in many ways. `doctor`, `ready` and the exporter must notice each.

use std::fs;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use testbed::{Cluster, Disk, Launch, Port, Sentinels, Server, wait_until};

use crate::exporter::{Exporter, value};
use crate::support::*;

/// Breaks what was healthy. What `harm` returns lives until the checks are over.
#[track_caller]
fn is_noticed<T>(url: &str, severity: &str, cause: &str, harm: impl FnOnce() -> T) {
    let (exporter, count) =
        (Exporter::start(url, ""), format!("findings{{severity=\"{severity}\"}}"));
    assert!(Process::start(&mut sem(url, "ready")).wait().success());
    assert_eq!(value(&exporter.scrape(), &count), Some(0.0));
    let _harm = harm();
    wait_until(cause, || {
        let metrics = exporter.scrape();
        value(&metrics, &count) > Some(0.0) && metrics.contains(cause)
    });
    let [mut doctor, mut ready] =
        ["doctor", "ready --degraded --timeout 0s"].map(|line| Process::start(&mut sem(url, line)));
    assert!(!doctor.wait().success(), "{}", doctor.stdout());
    assert!(
        (doctor.stdout() + &doctor.stderr()).contains(cause),
        "{}{}",
        doctor.stdout(),
        doctor.stderr()
    );
    assert_eq!(ready.wait().success(), severity != "broken", "{}", ready.stderr());
}

#[test]
fn by_a_command() {
    let nobody = Port::reserve();
    for (command, cause) in [
        ("CONFIG SET maxmemory 1", "OOM"),
        ("CONFIG SET min-replicas-to-write 1", "NOREPLICAS"),
        ("CONFIG SET maxclients 1", "max number of clients"),
        ("CONFIG SET requirepass changed", "NOAUTH"),
        (&format!("REPLICAOF 127.0.0.1 {}", nobody.number()), "no primary"),
        ("MODULE UNLOAD semaphore", "module is not loaded"),
        ("SET sem:probe:{0}:owners text", "WRONGTYPE"),
    ] {
        let server = Server::with(&["enable-module-command yes"]);
        let mut admin = server.connect();
        is_noticed(&server.url(), "broken", cause, || admin.ok(command));
    }
}

#[test]
fn by_a_full_disk_under_the_log() {
    let wrapper = ["env", "--ignore-signal=XFSZ"].map(Into::into).into();
    let server = Launch { wrapper, ..Launch::with_module(&["appendonly yes"]) }.start();
    is_noticed(&server.url(), "broken", "MISCONF", || {
        let none = Rlimit { current: Some(1), maximum: None };
        prlimit(Pid::from_raw(server.pid() as i32), Resource::Fsize, none).unwrap();
    });
}

#[test]
fn by_a_snapshot_that_fails() {
    let server = Server::with(&["save 3600 1", "enable-protected-configs yes"]);
    let (gone, mut admin) = (server.dir().join("gone"), server.connect());
    is_noticed(&server.url(), "broken", "MISCONF", || {
        fs::create_dir(&gone).unwrap();
        admin.ok(format!("CONFIG SET dir {}", gone.display()));
        fs::remove_dir_all(&gone).unwrap();
        admin.ok("BGSAVE")
    });
}

#[test]
fn by_a_disk_that_hangs_under_long_leases() {
    let server = Launch::shimmed(&[]).start();
    server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER a PERSIST"));
    is_noticed(&server.url(), "broken", "a trial lease failed", || server.set_disk(Disk::Hung));
    server.set_disk(Disk::Healthy);
}

#[test]
fn by_a_pause_of_writes() {
    let server = Server::start();
    is_noticed(&server.url(), "broken", "a trial lease failed", || {
        server.connect().ok("CLIENT PAUSE 600000 WRITE")
    });
}

#[test]
fn by_a_script_that_never_ends() {
    let server = Server::with(&["busy-reply-threshold 10"]);
    is_noticed(&server.url(), "broken", "BUSY", || {
        Process::start(server.cli().args(["EVAL", "while true do end", "0"]))
    });
}

#[test]
fn by_a_frozen_server() {
    let server = Server::start();
    is_noticed(&server.url(), "broken", "no reply in time", || server.freeze());
    server.thaw();
}

#[test]
fn by_a_slot_move_that_is_stuck_and_by_a_shard_that_is_gone() {
    let mut cluster = Cluster::start(&["cluster-require-full-coverage no"]);
    let (url, mut first) = (cluster.nodes[0].url(), cluster.nodes[0].connect());
    let migrate = format!("CLUSTER SETSLOT 7 MIGRATING {}", cluster.id(1));
    is_noticed(&url, "broken", "slot 7 is being moved", || first.ok(migrate));
    first.ok("CLUSTER SETSLOT 7 STABLE");
    is_noticed(&url, "broken", "slots have no primary", || {
        [5, 2].map(|node| cluster.nodes[node].kill())
    });
}

#[test]
fn by_sentinels_that_are_too_slow_and_by_a_primary_that_they_cant_replace() {
    let mut group = Sentinels::start(&["replica-priority 0"]);
    let url = format!("{}?sentinel={}", group.sentinels[0].url(), Sentinels::SERVICE);
    let slow = format!("SENTINEL SET {} down-after-milliseconds 30000", Sentinels::SERVICE);
    is_noticed(&url, "unsafe", "a failover ends the jobs", || {
        group.sentinels[0].connect().ok(slow)
    });
    is_noticed(&url, "broken", "no primary answers", || group.nodes[0].kill());
}

#[test]
fn by_the_loss_of_most_sentinels() {
    let mut group = Sentinels::start(&[]);
    let url = group.nodes[0].url();
    is_noticed(&url, "unsafe", "no majority", || {
        group.sentinels[1..].iter_mut().for_each(Server::kill)
    });
}

#[test]
fn by_a_switch_that_the_clients_address_has_not_followed() {
    let (old, new) = (Server::start(), Server::start());
    new.follow(&old);
    is_noticed(&old.url(), "broken", "leads to a replica", || old.connect().ok("FAILOVER"));
}

#[test]
fn a_replica_that_only_its_primary_knew_of_is_reported_as_down() {
    let (primary, mut replica) = (Server::start(), Server::start());
    replica.follow(&primary);
    let (exporter, up) =
        (Exporter::start(&primary.url(), ""), format!("node_up{{node=\"{}\"}}", address(&replica)));
    assert_eq!(value(&exporter.scrape(), &up), Some(1.0));
    replica.kill();
    wait_until("the primary forgets it", || primary.connect().info_int("connected_slaves") == 0);
    assert_eq!(value(&exporter.scrape(), &up), Some(0.0));
}
