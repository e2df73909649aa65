//! `MODULE UNLOAD` and `MODULE LOAD`, which replace the module under live leases.

use std::fs;
use std::path::Path;

use tempfile::TempDir;
use testbed::{Connection, Launch, Server, paths, wait_until};

use crate::support::*;

/// A refusal can be brief: the last waiter's timer may not have gone yet.
pub fn unload(client: &mut Connection) {
    wait_until("the module unloads", || client.call("MODULE UNLOAD semaphore") == "OK");
}

fn load(client: &mut Connection, library: &Path) {
    client.ok(format!("MODULE LOAD {}", library.display()));
}

#[test]
fn an_upgrade_runs_the_new_file_and_keeps_every_lease() {
    let folder = TempDir::new().unwrap();
    let (installed, staged) = (folder.path().join("semaphore.so"), folder.path().join("new"));
    let mut library = fs::read(paths::module()).unwrap();
    fs::copy(paths::module(), &installed).unwrap();
    let server = Launch { module: Some(installed.clone()), ..Launch::bare(&[]) }.start();
    let mut client = server.connect();
    hold(&mut client, "first");
    let mut holder = server.park(wait_as("holder") + " SLOT BIND");
    client.ok(format!("SEM.RELEASE {NAME} first"));
    let token = holder.receive()["token"].int();
    client.ok(format!("SEM.SETLIMIT {NAME} 2"));
    let before = client.ok(format!("SEM.STATUS {NAME} FULL"));

    // The new version differs by a word in its help, and takes the old file's place.
    let (old_words, new_words) = (b"Takes permits from a", b"Gains permits from a");
    let at = library.windows(old_words.len()).position(|words| words == old_words).unwrap();
    library[at..][..new_words.len()].copy_from_slice(new_words);
    // The copy is for the file's mode: a module must be executable.
    fs::copy(&installed, &staged).unwrap();
    fs::write(&staged, library).unwrap();
    fs::rename(&staged, &installed).unwrap();
    unload(&mut client);
    load(&mut client, &installed);

    let docs = client.ok("COMMAND DOCS sem.acquire");
    assert!(docs["sem.acquire"]["summary"].text().starts_with("Gains"), "{docs:?}");
    assert_no_grace(&mut client);
    assert_eq!(client.ok(format!("SEM.STATUS {NAME} FULL")), before);
    let next = client.ok(format!("SEM.ACQUIRE {NAME} SLOT"));
    assert!(next["slot"] == 1 && next["token"].int() > token, "{next:?}");
    let mut waiter = server.park(wait_as("waiter"));
    client.ok(format!("SEM.REFRESH {NAME} holder TTL 20"));
    assert_eq!(waiter.receive()["owner"], "waiter");
}

/// Some servers abort if the command in a rule goes away.
#[test]
fn unload_is_refused_while_an_acl_rule_names_a_command() {
    for rules in ["+SEM.ACQUIRE", "+@all -sem.reset", "(~jobs* +sem.status)"] {
        let server = Server::start();
        let mut client = server.connect();
        client.ok(format!("ACL SETUSER app ~sem.* {rules}"));
        assert_eq!(client.call("MODULE UNLOAD semaphore").code(), Some("ERR"), "{rules}");
        client.ok("ACL SETUSER app clearselectors +@all");
        unload(&mut client);
    }
}

#[test]
fn unload_is_refused_during_a_grace_period() {
    let (_primary, replica) = pair(&[LONG_GRACE]);
    let mut client = replica.connect();
    client.ok("REPLICAOF NO ONE");
    wait_until("the module itself refuses", || {
        assert_eq!(client.call("MODULE UNLOAD semaphore").code(), Some("ERR"));
        replica.log().contains("not unloaded: a grace period is running")
    });
    assert_in_grace(&mut client, "promotion");
    client.ok("SEM.ENDGRACE");
    unload(&mut client);
}

#[test]
fn a_crash_during_or_after_an_upgrade_is_noticed() {
    for is_loaded_again in [false, true] {
        let mut server = Server::with(&[LONG_GRACE]);
        let mut client = server.connect();
        hold(&mut client, "holder");
        unload(&mut client);
        if is_loaded_again {
            load(&mut client, &paths::module());
        }
        server.kill();
        server.restart();
        assert_in_grace(&mut server.connect(), "restart");
    }
}

#[test]
fn a_reloaded_module_still_sees_promotions() {
    let (_primary, replica) = pair(&[]);
    let mut client = replica.connect();
    unload(&mut client);
    load(&mut client, &paths::module());
    client.ok("REPLICAOF NO ONE");
    assert_in_grace(&mut client, "promotion");
}

#[test]
fn a_start_after_an_idle_module_was_unloaded_has_no_grace_period() {
    let mut server = Server::with(&[LONG_GRACE]);
    // The search for live leases has little time, and assumes one if that runs out.
    wait_until("an unload records that nothing is held", || {
        let mut client = server.connect();
        client.ok("SEM.ENDGRACE");
        hold(&mut client, "holder");
        client.ok(format!("SEM.RELEASE {NAME} holder"));
        unload(&mut client);
        server.kill();
        server.restart();
        status(&mut server.connect())["grace"] == 0
    });
}

#[test]
fn a_library_whose_thread_has_run_is_unmapped_by_the_unload() {
    let server = Server::start();
    let mut client = server.connect();
    hold(&mut client, "holder");
    let is_mapped = || {
        fs::read_to_string(format!("/proc/{}/maps", server.pid()))
            .unwrap()
            .contains("libredis_semaphore")
    };
    assert!(client.info_int("semaphore_long_leases") == 1 && is_mapped());
    unload(&mut client);
    assert!(!is_mapped());
}

#[test]
fn load_is_refused_if_a_command_that_it_needs_was_renamed() {
    for command in ["ZADD", "SMOVE"] {
        let server = Launch::bare(&[&format!("rename-command {command} \"\"")]).start();
        let refusal = server.connect().call(format!("MODULE LOAD {}", paths::module().display()));
        assert_eq!(refusal.code(), Some("ERR"));
        assert!(server.log().contains(&format!("needs the command \"{command}\"")));
    }
}
