//! Leases that no grace period would outlast.

use std::io::Write;
use std::net::TcpStream;

use testbed::{Proxy, Server, wait_until};

use crate::support::*;

#[test]
fn one_survives_a_crash_or_an_unsaved_stop_under_any_persistence() {
    for persistence in ["", "save 3600 1", "appendonly yes"] {
        for is_crash in [true, false] {
            let mut server = Server::with(&[BRIEF_GRACE, persistence]);
            let mut client = server.connect();
            client.pipeline(["SELECT 3", "SAVE"]);
            let token = persist(&mut client);
            let mut client =
                if is_crash { crash(&mut server) } else { stop_and_start(&mut server, "NOSAVE") };
            client.ok("SELECT 3");
            assert_persists(&mut client, token);
        }
    }
}

#[test]
fn one_survives_crash_after_crash_and_an_early_endgrace() {
    let mut server = Server::with(&[LONG_GRACE]);
    let token = persist(&mut server.connect());
    for _ in 0..3 {
        crash(&mut server).ok("SEM.ENDGRACE");
    }
    assert_persists(&mut server.connect(), token);
}

#[test]
fn one_that_a_refresh_or_a_hand_off_made_long_survives_too() {
    let mut server = Server::with(&[BRIEF_GRACE]);
    let mut client = server.connect();
    client.pipeline([
        "SEM.ACQUIRE refreshed LIMIT 1 OWNER a TTL 200",
        "SEM.REFRESH refreshed a PERSIST",
    ]);
    client.ok("SEM.ACQUIRE handed LIMIT 1 TTL 20");
    let slot =
        client.ok(format!("SEM.ACQUIRE handed LIMIT 1 TTL {LONG} SLOT BLOCK 0"))["slot"].clone();
    let mut client = crash(&mut server);
    assert!(client.ok("SEM.ACQUIRE refreshed LIMIT 1 BLOCK 400").is_nil());
    assert_eq!(client.ok("SEM.STATUS handed FULL")["leases"].list()[0]["slot"], slot);
}

#[test]
fn one_that_has_ended_does_not_come_back_even_from_an_older_snapshot() {
    for ending in [
        "SEM.RELEASE $ long",
        "SEM.RESET $",
        "SEM.REFRESH $ long TTL 1",
        "FLUSHALL",
        "DEL $:owners",
    ] {
        let mut server = Server::with(&[BRIEF_GRACE]);
        let mut client = server.connect();
        persist(&mut client);
        if ending.starts_with("SEM.RE") && !ending.contains("TTL") {
            client.ok("SAVE");
        }
        client.ok(ending.replace('$', NAME));
        wait_until("it is forgotten", || client.info_int("semaphore_long_leases") == 0);
        assert_eq!(hold(&mut crash(&mut server), "next")["used"], 1, "{ending}");
    }
}

#[test]
fn it_is_answered_only_once_the_replica_has_it() {
    let (primary, replica) = (Server::with(&[BRIEF_GRACE]), Server::with(&[BRIEF_GRACE]));
    let link = Proxy::to(primary.port());
    replica.connect().ok(format!("REPLICAOF 127.0.0.1 {}", link.port()));
    replica.wait_in_sync(&primary);
    let mut client = primary.connect();
    // A machine so busy that the primary gives up on its replica meanwhile gets another try.
    let token = testbed::wait_for("a grant waits for the replica", || {
        client.ok(format!("SEM.RESET {NAME}"));
        replica.catch_up(&primary);
        link.hang();
        let mut holder =
            primary.park(format!("SEM.ACQUIRE {NAME} LIMIT 3 OWNER long PERMITS 3 PERSIST"));
        let is_answered = client.ok("SEM.ACQUIRE ordinary LIMIT 9 TTL 1 BLOCK 0")["limit"] == 9;
        client.ok("BLPOP time-for-the-disk 0.05");
        let is_held = client.info_int("blocked_clients") == 1;
        link.resume();
        holder.receive().get("token").map(|token| token.int()).filter(|_| is_answered && is_held)
    });
    drop(primary);
    let mut promoted = replica.connect();
    promoted.ok("REPLICAOF NO ONE");
    assert_persists(&mut promoted, token);
}

#[test]
fn a_replica_that_dies_or_freezes_or_a_backup_tool_holds_it_up_only_briefly() {
    for fate in ["dies", "freezes", "is a backup tool"] {
        let (primary, mut replica) = pair(&[BRIEF_GRACE]);
        let mut tool = primary.connect();
        match fate {
            "dies" => replica.kill(),
            "freezes" => replica.freeze(),
            _ => {
                tool.send("SYNC");
                let mut client = primary.connect();
                wait_until("the tool is online", || {
                    client.ok("INFO replication").text().contains("port=0,state=online")
                });
            }
        }
        let mut client = primary.connect();
        let token = persist(&mut client);
        assert_persists(&mut client, token);
    }
}

#[test]
fn a_promoted_replica_takes_it_into_its_own_file() {
    let (primary, mut replica) = pair(&[BRIEF_GRACE]);
    let token = persist(&mut primary.connect());
    let mut promoted = replica.connect();
    promoted.ok("REPLICAOF NO ONE");
    wait_until("it is adopted", || promoted.info_int("semaphore_long_leases") == 1);
    assert_persists(&mut crash(&mut replica), token);
}

#[test]
fn one_that_was_released_before_a_clean_stop_does_not_come_back_from_an_older_snapshot() {
    let mut server = Server::with(&[BRIEF_GRACE]);
    let mut client = server.connect();
    persist(&mut client);
    client.pipeline(["SAVE", &format!("SEM.RELEASE {NAME} long")]);
    assert_eq!(hold(&mut stop_and_start(&mut server, ""), "next")["used"], 1);
}

#[test]
fn releases_that_a_client_sends_as_it_exits_all_take_effect() {
    let server = Server::start();
    let mut client = server.connect();
    client.pipeline(
        (0..20).map(|owner| format!("SEM.ACQUIRE {NAME} LIMIT 20 OWNER {owner} PERSIST")),
    );
    assert_eq!(status(&mut client)["holders"], 20);
    let releases: String = (0..20).map(|owner| format!("SEM.RELEASE {NAME} {owner}\r\n")).collect();
    TcpStream::connect(("127.0.0.1", server.port()))
        .unwrap()
        .write_all(releases.as_bytes())
        .unwrap();
    wait_until("all are released", || status(&mut client)["holders"] == 0);
}
