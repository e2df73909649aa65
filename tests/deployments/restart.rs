//! Which stops are followed by a grace period, under each kind of persistence.

use std::fs;
use std::time::Instant;

use testbed::{Launch, Server, paths, wait_for, wait_until};

use crate::support::*;

const RDB: &str = "save 3600 1";
const AOF: &str = "appendonly yes";
const MAY_SET_DIR: &str = "enable-protected-configs yes";

/// A server on which `holder` has the only permit, and that lease.
fn holding(config: &[&str]) -> (Server, testbed::Reply) {
    let server = Server::with(&[&[LONG_GRACE], config].concat());
    let lease = hold(&mut server.connect(), "holder");
    (server, lease)
}

/// Crashes the server, and checks the grace period, the leases that survive and the next token.
#[track_caller]
fn assert_crash_is_noticed(server: &mut Server, holders: i64, last_token: i64) {
    let mut client = crash(server);
    assert_in_grace(&mut client, "restart");
    assert!(server.log().contains("grace period after a restart"));
    assert_eq!(status(&mut client)["holders"], holders);
    assert_eq!(client.ok(format!("SEM.REFRESH {NAME} holder")).is_nil(), holders == 0);
    client.ok("SEM.ENDGRACE");
    assert!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 9"))["token"].int() > last_token);
}

#[test]
fn a_first_start_has_no_grace_period() {
    for persistence in ["", RDB, AOF] {
        assert_no_grace(&mut Server::with(&[persistence]).connect());
    }
}

#[test]
fn a_crash_without_persistence_has_one() {
    let (mut server, lease) = holding(&[]);
    assert_crash_is_noticed(&mut server, 0, lease["token"].int());
}

#[test]
fn a_crash_after_a_snapshot_has_one() {
    let (mut server, _) = holding(&[RDB]);
    let mut client = server.connect();
    client.ok("SAVE");
    let unsaved = client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 2"));
    assert_crash_is_noticed(&mut server, 1, unsaved["token"].int());
}

#[test]
fn a_crash_with_an_append_only_file_has_one() {
    for fsync in ["appendfsync everysec", "appendfsync always"] {
        let (mut server, lease) = holding(&[AOF, fsync]);
        let mut client = server.connect();
        wait_until("the log is written", || client.info_int("aof_buffer_length") == 0);
        assert_crash_is_noticed(&mut server, 1, lease["token"].int());
    }
}

#[test]
fn a_crash_after_a_rewrite_keeps_the_leases_from_before_and_after_it() {
    for preamble in ["aof-use-rdb-preamble yes", "aof-use-rdb-preamble no"] {
        let (mut server, _) = holding(&[AOF, "appendfsync always", preamble]);
        let mut client = server.connect();
        client.ok("BGREWRITEAOF");
        wait_until("the rewrite ends", || {
            client.info_int("aof_rewrites") == 1 && client.info_int("aof_rewrite_in_progress") == 0
        });
        let later = client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 4 PERMITS 3 TTL {LONG}"));
        assert_crash_is_noticed(&mut server, 2, later["token"].int());
        assert_eq!(status(&mut server.connect())["used"], 5);
    }
}

#[test]
fn a_handed_off_grant_is_on_disk_before_its_reply() {
    let (mut server, _) = holding(&[AOF, "appendfsync always"]);
    let mut waiter = server.park(wait_as("waiter"));
    server.connect().ok(format!("SEM.REFRESH {NAME} holder TTL 20"));
    let token = waiter.receive()["token"].int();
    assert_eq!(crash(&mut server).ok(format!("SEM.CHECK {NAME} waiter {token}")), 1);
}

#[test]
fn nobody_gets_in_before_the_lease_of_a_forgotten_holder_ends() {
    let mut server = Server::with(&["semaphore.default-ttl 1500"]);
    let first = server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1"));
    let second = hold(&mut crash(&mut server), "second");
    assert!(second["expires_at"].int() - LONG >= first["expires_at"].int());
    assert!(second["token"].int() > first["token"].int());
}

#[test]
fn a_stop_that_saved_the_leases_has_none_and_they_still_count() {
    for (persistence, options) in [(RDB, ""), (AOF, ""), (AOF, "NOSAVE"), ("", "SAVE")] {
        let (mut server, lease) = holding(&[persistence]);
        let mut client = stop_and_start(&mut server, options);
        assert_no_grace(&mut client);
        assert!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 1")).is_nil());
        assert_eq!(client.ok(format!("SEM.CHECK {NAME} holder {}", lease["token"].int())), 1);
    }
}

#[test]
fn a_stop_that_saved_nothing_under_live_leases_has_one() {
    for (persistence, options) in [("", ""), (RDB, "NOSAVE")] {
        let mut server = Server::with(&[LONG_GRACE, persistence]);
        let mut client = server.connect();
        client.ok("SELECT 9");
        client.ok("SEM.SETLIMIT other 1");
        client.ok("SAVE");
        hold(&mut client, "holder");
        assert_in_grace(&mut stop_and_start(&mut server, options), "restart");
    }
}

#[test]
fn a_stop_before_the_first_append_only_file_is_written_has_one() {
    let (mut server, _) = holding(&["rdb-key-save-delay 60000000"]);
    server.connect().ok("CONFIG SET appendonly yes");
    let config = server.dir().join("redis.conf");
    fs::write(&config, fs::read_to_string(&config).unwrap() + AOF).unwrap();
    let mut client = stop_and_start(&mut server, "FORCE");
    assert_eq!(status(&mut client)["holders"], 0);
    assert_in_grace(&mut client, "restart");
}

#[test]
fn a_stop_during_a_background_save_has_one_unless_it_saves_itself() {
    for (options, is_saved) in [("NOSAVE", false), ("SAVE", true)] {
        let (mut server, _) = holding(&["rdb-key-save-delay 60000000"]);
        let mut client = server.connect();
        client.ok("BGSAVE");
        client.ok("CONFIG SET rdb-key-save-delay 0");
        let status = status(&mut stop_and_start(&mut server, options));
        assert_eq!((status["holders"] == 1, status["grace"] == 0), (is_saved, is_saved));
    }
}

#[test]
fn a_stop_that_saved_nothing_has_none_if_no_lease_was_live() {
    let (mut server, _) = holding(&[]);
    let mut client = server.connect();
    client.ok(format!("SEM.RELEASE {NAME} holder"));
    let lapsed = client.ok("SEM.ACQUIRE other LIMIT 1 TTL 1");
    wait_for_clock(&mut client, lapsed["expires_at"].int());
    assert_no_grace(&mut stop_and_start(&mut server, ""));
}

#[test]
fn a_stop_during_grace_has_one_and_a_stop_after_it_has_none() {
    let (mut server, _) = holding(&[AOF]);
    crash(&mut server);
    assert_in_grace(&mut stop_and_start(&mut server, ""), "restart");
    let mut client = crash(&mut server);
    assert_in_grace(&mut client, "restart");
    client.ok("SEM.ENDGRACE");
    assert_no_grace(&mut stop_and_start(&mut server, ""));
}

#[test]
fn a_stop_during_the_grace_of_a_promotion_has_one() {
    let (_primary, mut replica) = pair(&[LONG_GRACE, RDB]);
    replica.connect().ok("REPLICAOF NO ONE");
    assert_in_grace(&mut stop_and_start(&mut replica, ""), "restart");
}

#[test]
fn a_replica_that_restarts_as_a_primary_has_one() {
    let (_primary, mut replica) = pair(&[LONG_GRACE, RDB]);
    assert_in_grace(&mut stop_and_start(&mut replica, ""), "restart");
}

#[test]
fn the_grace_period_begins_when_loading_ends() {
    // Ten keys of 200 ms each, between which the server answers clients.
    let slow = ["key-load-delay 200000", "loading-process-events-interval-bytes 1024"];
    let (mut server, _) = holding(&[&slow[..], &["rdbcompression no"]].concat());
    let mut client = server.connect();
    client.ok("DEBUG POPULATE 10 filler 2000");
    client.ok("SAVE");
    let began = Instant::now();
    let mut client = crash(&mut server);
    let passed = wait_for("it runs", || {
        Some(LONG - assert_in_grace(&mut client, "restart")).filter(|&passed| passed > 0)
    });
    assert!(passed + 2000 <= began.elapsed().as_millis() as i64, "{passed}");
}

#[test]
fn the_data_loads_without_the_module() {
    let (mut server, _) = holding(&[AOF, "aof-use-rdb-preamble no"]);
    let config = server.dir().join("redis.conf");
    let text = fs::read_to_string(&config).unwrap();
    let kept = |line: &&str| !line.starts_with("loadmodule") && !line.starts_with("semaphore.");
    fs::write(&config, text.lines().filter(kept).collect::<Vec<_>>().join("\n")).unwrap();
    let mut client = stop_and_start(&mut server, "");
    assert_eq!(client.call(format!("SEM.STATUS {NAME}")).code(), Some("ERR"));
    assert_eq!(client.ok(format!("ZCARD {NAME}:owners")), 1);
}

#[test]
fn a_module_load_soon_after_a_crash_serves_the_rest_of_its_grace_period() {
    let mut server = Launch::bare(&[]).start();
    let load = format!("MODULE LOAD {} failover-grace {LONG}", paths::module().display());
    let mut client = server.connect();
    client.ok(&load);
    assert_no_grace(&mut client);
    let mut client = crash(&mut server);
    wait_until("some of it has passed", || client.info_int("uptime_in_seconds") >= 2);
    client.ok(&load);
    assert!(assert_in_grace(&mut client, "restart") <= LONG - 1000);
}

#[test]
fn an_operator_can_ask_for_one_with_a_marker() {
    let mut server = Server::with(&[LONG_GRACE]);
    fs::write(server.dir().join("semaphore-restore.marker"), "").unwrap();
    let mut client = stop_and_start(&mut server, "");
    assert_in_grace(&mut client, "restart");
    client.ok("SEM.ENDGRACE");
    wait_until("only this run's file is left", || markers(server.dir()) == 1);
    assert!(!server.dir().join("semaphore-restore.marker").exists());
}

#[test]
fn the_marker_follows_a_change_of_dir() {
    let (server, _) = holding(&[MAY_SET_DIR]);
    let new_dir = server.dir().join("new");
    fs::create_dir(&new_dir).unwrap();
    assert_eq!(markers(server.dir()), 1);
    server.connect().ok(format!("CONFIG SET dir {}", new_dir.display()));
    wait_until("the file has moved", || (markers(server.dir()), markers(&new_dir)) == (0, 1));
}

#[test]
fn info_shows_whether_a_crash_would_be_noticed() {
    let server = Server::with(&[MAY_SET_DIR]);
    let (mut client, gone) = (server.connect(), server.dir().join("gone"));
    assert_eq!(client.info_int("semaphore_crash_detection"), 1);
    // Permissions would not stop root.
    fs::create_dir(&gone).unwrap();
    client.ok(format!("CONFIG SET dir {}", gone.display()));
    wait_until("the file has moved", || markers(server.dir()) == 0);
    fs::remove_dir_all(&gone).unwrap();
    persist(&mut client);
    wait_until("it notices", || server.log().contains("can't write to dir"));
    assert_eq!(client.info_int("semaphore_crash_detection"), 0);

    client.ok(format!("CONFIG SET dir {}", server.dir().display()));
    wait_until("it recovers", || client.info_int("semaphore_crash_detection") == 1);
    assert_eq!(markers(server.dir()), 1);
}

fn neighbour_of(server: &Server, args: &[&str]) -> Server {
    let dir = ["--dir", server.dir().to_str().unwrap()];
    let args = dir.iter().chain(args).map(|word| word.to_string()).collect();
    Launch { args, ..Launch::with_module(&[LONG_GRACE]) }.start()
}

#[test]
fn a_running_neighbour_in_the_same_folder_is_not_taken_for_a_crash() {
    let (server, _) = holding(&[]);
    assert_no_grace(&mut neighbour_of(&server, &[]).connect());
}

#[test]
fn a_replica_in_the_same_folder_leaves_the_sign_of_its_primarys_crash() {
    let (mut primary, _) = holding(&[]);
    primary.kill();
    let replica =
        neighbour_of(&primary, &["--replicaof", "127.0.0.1", &primary.port().to_string()]);
    let mut client = replica.connect();
    let later = client.now_ms() + 300;
    wait_for_clock(&mut client, later);
    primary.restart();
    assert_in_grace(&mut primary.connect(), "restart");
}
