//! `doctor`.

use std::fs;

use serde_json::Value;
use testbed::{Cluster, Launch, Sentinels, Server, wait_until};

use crate::support::*;

/// The exit status and the report.
fn doctor(url: &str, options: &str) -> (i32, String) {
    let mut doctor = Process::start(&mut sem(url, &format!("doctor {options}")));
    (doctor.wait().code().unwrap(), doctor.stdout() + &doctor.stderr())
}

#[track_caller]
fn finds(url: &str, options: &str, texts: &[&str]) {
    let (status, report) = doctor(url, options);
    assert!(status == 1 && texts.iter().all(|text| report.contains(text)), "{status}: {report}");
}

/// Returns how many nodes it saw.
#[track_caller]
fn passes(url: &str, options: &str) -> usize {
    let (status, report) = doctor(url, &format!("{options} --json"));
    assert_eq!(status, 0, "{report}");
    serde_json::from_str::<Value>(&report).unwrap()["nodes"].as_array().unwrap().len()
}

#[test]
fn each_unsafe_setting_is_found_and_its_fix_works() {
    let server = Server::start();
    let (url, mut admin) = (server.url(), server.connect());
    assert!(output(&url, "doctor").ends_with("Nothing unsafe was found.\n"));
    for (setting, problem) in [
        ("maxmemory-policy volatile-lru", "can evict"),
        ("semaphore.failover-grace 0", "grace periods are off"),
    ] {
        admin.ok(format!("CONFIG SET {setting}"));
        finds(&url, "", &[&format!("unsafe on {}", address(&server)), problem]);
        admin.ok(doctor(&url, "").1.split('`').nth(1).unwrap());
        passes(&url, "");
    }
    admin.ok("CONFIG SET min-replicas-to-write 1");
    finds(&url, "", &["no replica to spare", "NOREPLICAS"]);
    assert_eq!(admin.info_int("semaphore_granted"), admin.info_int("semaphore_released"));
}

#[test]
fn a_folder_that_takes_no_writes_is_unsafe() {
    let server = Server::with(&["enable-protected-configs yes"]);
    // Permissions would not stop root.
    let gone = server.dir().join("gone");
    fs::create_dir(&gone).unwrap();
    server.connect().ok(format!("CONFIG SET dir {}", gone.display()));
    fs::remove_dir_all(&gone).unwrap();
    server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1"));
    wait_until("the module notices", || server.connect().info("semaphore_crash_detection") == "0");
    finds(&server.url(), "", &["can't write to `dir`", "fix: make the folder"]);
}

#[test]
fn a_damaged_journal_is_unsafe_until_the_next_restart() {
    let mut server = Server::with(&["semaphore.failover-grace 1"]);
    server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER a PERSIST"));
    server.kill();
    let mut files = fs::read_dir(server.dir()).unwrap().map(|entry| entry.unwrap().path());
    let journal = files.find(|path| path.extension().is_some_and(|it| it == "marker")).unwrap();
    let mut bytes = fs::read(&journal).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&journal, bytes).unwrap();
    server.restart();
    let problem = format!("unsafe on {}: the module found a journal", address(&server));
    finds(&server.url(), "", &[&problem, "with the ending .damaged"]);

    wait_until("the file is renamed", || journal.with_extension("damaged").exists());
    server.shut_down("SAVE");
    server.restart();
    passes(&server.url(), "");
}

#[test]
fn replicas_are_checked_from_any_member() {
    let (primary, bare) = (Server::start(), Launch::bare(&[]).start());
    let other = Server::with(&["semaphore.default-ttl 5000"]);
    bare.follow(&primary);
    other.follow(&primary);
    for entry in [&primary, &bare] {
        let missing = format!("unsafe on {}: the semaphore module is not loaded", address(&bare));
        let differing = format!("5000 on {}", address(&other));
        finds(&entry.url(), "", &[&missing, "semaphore.default-ttl differs", &differing]);
    }
}

#[test]
fn missing_permissions_are_named_for_the_own_user_or_another() {
    let server = Server::start();
    let mut admin = server.connect();
    admin.ok("ACL SETUSER app on >pw ~job +info +sem.acquire +sem.refresh +sem.release");
    let own = server.url().replace("//", "//app:pw@");
    let ways = [(own.as_str(), "job"), (&server.url(), "job --user app")];
    for (url, options) in ways {
        finds(url, options, &["+sem.listen +sem.status`", "write job:owners, job:fencing\n"]);
    }
    admin.ok("ACL SETUSER app +sem.listen +sem.status ~job* ~sem:probe:*");
    for (url, options) in ways {
        passes(url, options);
    }
    assert!(output(&own, "doctor").contains("+config|get"));
    finds(&server.url(), "--user nobody", &["can't be checked", "nobody"]);
    finds(&own, "--user default", &["+acl|dryrun"]);
    admin.ok("SET job text");
    finds(&own, "job", &["job can't be used: WRONGTYPE"]);
    admin.ok("DEL job");
    admin.ok("ACL SETUSER app -info");
    finds(&own, "", &["+info"]);
    assert!(admin.ok("KEYS job*").list().is_empty());
}

#[test]
fn a_dead_replica_is_found_through_the_sentinels() {
    let mut group = Sentinels::start(&[]);
    let url = format!("{}?sentinel={}", group.sentinels[0].url(), Sentinels::SERVICE);
    assert_eq!(passes(&url, ""), 3);
    group.nodes[2].kill();
    finds(&url, "", &[&format!("unsafe on {}: it can't be checked", address(&group.nodes[2]))]);
}

#[test]
fn a_sentinel_that_has_yet_to_greet_is_not_missing() {
    let (primary, replica) = (Server::start(), Server::start());
    replica.follow(&primary);
    let monitor = format!("sentinel monitor new 127.0.0.1 {} 1", primary.port());
    let _sentinel = Launch { args: vec!["--sentinel".into()], ..Launch::bare(&[&monitor]) }.start();
    let mut admin = primary.connect();
    wait_until("it has connected", || admin.info_int("semaphore_voters") == 1);
    let (status, report) = doctor(&primary.url(), "");
    assert!(status == 0 && report.contains("1 of 1 voters back it"), "{status}: {report}");
}

#[test]
fn a_primary_shows_what_its_lease_rests_on_and_what_it_waits_for() {
    let mut group = Sentinels::start(&["replica-priority 0"]);
    let url = group.nodes[0].url();
    let shows = |texts: &[&str]| {
        wait_until(texts[0], || {
            let (_, report) = doctor(&url, "");
            texts.iter().all(|text| report.contains(text))
        });
    };
    group.nodes[0].connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER a PERSIST BLOCK 0"));
    shows(&["3 of 3 voters back it, 2 of 2 replicas are in sync, and its proof is", "on a volume"]);
    group.nodes[2].kill();
    shows(&["1 of 2 replicas", "one more fault may stop the primary"]);
    group.sentinels.iter_mut().for_each(Server::kill);
    shows(&["0 of 3 voters", "no majority of its Sentinels", "redis-sem endgrace"]);
}

#[test]
fn a_cluster_is_checked_with_the_replicas_that_it_has_given_up() {
    let mut cluster = Cluster::start(&[]);
    let url = cluster.nodes[3].url();
    assert_eq!(passes(&url, NAME), 6);
    cluster.nodes[5].kill();
    let mut node = cluster.nodes[3].connect();
    wait_until("it has failed", || node.ok("CLUSTER NODES").text().contains("slave,fail "));
    finds(&url, "", &[&format!("unsafe on {}: it can't be checked", address(&cluster.nodes[5]))]);
}
