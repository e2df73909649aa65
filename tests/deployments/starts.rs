//! Starts that have no record of a clean stop, or not the data that it saved.

use std::fs;

use testbed::{Launch, Server};

use crate::support::*;

fn reachable(config: &[&str]) -> Server {
    Launch { seems_reachable: true, ..Launch::with_module(&[&[LONG_GRACE], config].concat()) }
        .start()
}

#[test]
fn a_first_start_or_a_lost_folder_has_a_grace_period_if_other_machines_can_connect() {
    let mut server = reachable(&[]);
    for _ in 0..2 {
        let mut client = server.connect();
        assert_in_grace(&mut client, "no record of a clean stop (SEM.ENDGRACE");
        assert_eq!(client.info("semaphore_grace_reason"), "unknown_start");
        assert!(status(&mut client)["grace_reason"].text().contains("no record"));
        assert!(server.log().contains("no record of a clean stop (SEM.ENDGRACE"));
        client.ok("SEM.ENDGRACE");
        assert_eq!(status(&mut client).get("grace_reason"), None);
        assert_no_grace(&mut stop_and_start(&mut server, "SAVE"));
        server.shut_down("");
        server.lose_folder();
        server.restart();
    }
}

#[test]
fn protected_mode_keeps_other_machines_out_only_without_a_password() {
    let mut server = reachable(&[]);
    server.kill();
    server.lose_folder();
    server.restart_with(&["--protected-mode", "yes"]);
    assert_no_grace(&mut server.connect());
    server.kill();
    server.lose_folder();
    server.restart_with(&["--protected-mode", "yes", "--requirepass", "secret"]);
    let mut client = server.connect();
    client.ok("AUTH secret");
    assert_in_grace(&mut client, "no record");
}

#[test]
fn a_restored_copy_of_the_folder_is_no_record_of_a_clean_stop() {
    let mut server = reachable(&[]);
    server.connect().ok("SEM.ENDGRACE");
    server.shut_down("SAVE");
    let backup = tempfile::tempdir().unwrap();
    run(std::process::Command::new("cp").arg("-a").arg(server.dir().join(".")).arg(backup.path()));
    server.restart();
    hold(&mut server.connect(), "holder");
    server.kill();
    server.lose_folder();
    run(std::process::Command::new("cp").arg("-an").arg(backup.path().join(".")).arg(server.dir()));
    server.restart();
    assert_in_grace(&mut server.connect(), "no record");
}

#[test]
fn a_backup_that_is_put_beside_an_idle_servers_clean_stop_has_a_grace_period() {
    let old = Server::start();
    old.connect().ok("SAVE");
    for (file, appends) in [("dump.rdb", "no"), ("appendonly.aof", "yes")] {
        let mut new = reachable(&[]);
        new.connect().ok("SEM.ENDGRACE");
        assert_no_grace(&mut stop_and_start(&mut new, "SAVE"));
        new.shut_down("SAVE");
        fs::copy(old.dir().join("dump.rdb"), new.dir().join(file)).unwrap();
        new.restart_with(&["--appendonly", appends]);
        assert_in_grace(&mut new.connect(), "no record");
    }
}

#[test]
fn a_clean_stop_whose_data_is_not_loaded_counts_as_a_loss() {
    for mishap in
        ["appendonly newly on", "appendonly newly off", "an older snapshot", "no snapshot"]
    {
        let has_log = mishap == "appendonly newly off";
        let mut server =
            Server::with(&[LONG_GRACE, if has_log { "appendonly yes" } else { "save 3600 1" }]);
        let (mut client, snapshot) = (server.connect(), server.dir().join("dump.rdb"));
        client.ok("SAVE");
        let older = fs::read(&snapshot).unwrap();
        let token = persist(&mut client);
        server.shut_down("");
        match mishap {
            "an older snapshot" => fs::write(&snapshot, older).unwrap(),
            "no snapshot" => fs::remove_file(&snapshot).unwrap(),
            _ => {}
        }
        server.restart_with(&[
            "--appendonly",
            if mishap == "appendonly newly on" { "yes" } else { "no" },
        ]);
        let mut client = server.connect();
        assert_in_grace(&mut client, "did not load the data");
        client.ok("SEM.ENDGRACE");
        assert_persists(&mut client, token);
    }
}

#[test]
fn clean_restarts_in_a_row_have_none_whether_or_not_anything_is_written_between() {
    for persistence in ["save 3600 1", "appendonly yes"] {
        let mut server = reachable(&[persistence]);
        let mut client = server.connect();
        client.ok("SEM.ENDGRACE");
        hold(&mut client, "holder");
        for call in ["PING", "SET other 1", "SEM.SETLIMIT other-semaphore 1", "PING"] {
            let mut client = stop_and_start(&mut server, "");
            assert_eq!(client.info_int("semaphore_grace_ms"), 0, "{persistence}, before {call}");
            client.ok(call);
        }
        assert!(markers(server.dir()) <= 2);
    }
}

#[test]
fn a_start_leaves_an_applications_large_sorted_set_alone() {
    let mut server = Server::start();
    let mut client = server.connect();
    persist(&mut client);
    client.pipeline((0..1500).map(|score| format!("ZADD pets:owners {score} pet{score}")));
    client.ok("EXPIRE pets:owners 900");
    let mut client = stop_and_start(&mut server, "SAVE");
    assert!(
        client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 3 BLOCK 300")).is_nil(),
        "time for the search"
    );
    assert_eq!(client.ok("ZCARD pets:owners"), 1500);
}

#[test]
fn a_lease_that_another_program_wrote_after_the_last_save_makes_a_stop_a_loss() {
    let mut server = Server::with(&[LONG_GRACE]);
    server.connect().pipeline([
        "SEM.SETLIMIT other 1",
        "SAVE",
        &format!("ZADD {NAME}:owners inf foreign"),
    ]);
    assert_in_grace(&mut stop_and_start(&mut server, ""), "restart");
}

#[test]
fn a_crash_is_followed_by_the_grace_period_that_was_in_force_though_no_file_set_it() {
    let mut server = Server::with(&[BRIEF_GRACE]);
    let mut client = server.connect();
    client.ok(format!("CONFIG SET {LONG_GRACE}"));
    hold(&mut client, "holder");
    let mut client = crash(&mut server);
    assert!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 BLOCK 500")).is_nil());
    assert_in_grace(&mut client, "restart");
}
