//! `acquire` and `refresh`.

use std::fs::File;

use testbed::Server;

use crate::support::*;

fn time_left(server: &Server) -> i64 {
    expiry(server) - server.connect().now_ms()
}

#[test]
fn a_lease_passes_from_step_to_step() {
    let server = Server::start();
    let url = server.url();
    let mut acquire = sem(&url, &format!("acquire {NAME} --ttl 10m --label"));
    let printed = Process::start(acquire.arg(r"deploy C:\app")).succeeds();
    let owner = printed.strip_suffix('\n').unwrap();
    assert_eq!(status(&server)["leases"].list()[0]["owner"].text(), owner);
    assert!((540_000..=600_000).contains(&time_left(&server)));
    run(&url, "--no-wait", "true").fails(75, "busy");

    let step = |line: &str| Process::start(sem(&url, line).args([NAME, owner]));
    assert_eq!(step("refresh --ttl 1h").succeeds(), "");
    let before = expiry(&server);
    step("refresh").succeeds();
    assert!(expiry(&server) > before && time_left(&server) > 3_500_000);
    step("release").succeeds();
    step("refresh").fails(76, "lost");
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn acquire_waits_as_run_does_and_can_be_repeated_under_an_own_id() {
    let server = Server::start();
    let url = server.url();
    occupy(&server);
    Process::start(&mut sem(&url, &format!("acquire {NAME}"))).fails(64, "--ttl");
    let line = format!("acquire {NAME} --ttl 10m --owner build-7 --slot");
    Process::start(sem(&url, &line).args(["--no-wait", "-E", "3"])).fails(3, "busy");
    let mut waiter = Process::start(&mut sem(&url, &line));
    wait_for_waiters(&server, 1);
    vacate(&server);
    assert_eq!(waiter.succeeds(), "build-7\n");
    let again = json_of(&server, &line);
    assert_eq!(again["token"], status(&server)["leases"].list()[0]["token"].int());
    assert_eq!(again["slot"], 0);
    output(&url, &format!("revoke {NAME} build-7"));
    Process::start(&mut sem(&url, &format!("refresh {NAME} build-7"))).fails(76, "lost");
}

#[test]
fn a_lease_whose_owner_cannot_be_printed_is_given_back() {
    let server = Server::start();
    let mut command = sem(&server.url(), &format!("acquire {NAME} --ttl 10m"));
    let full = File::create("/dev/full").unwrap();
    assert_eq!(command.stdout(full).output().unwrap().status.code(), Some(70));
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn a_release_outlasts_a_short_outage() {
    let server = Server::start();
    let proxy = testbed::Proxy::to(server.port());
    output(&server.url(), &format!("acquire {NAME} --ttl 30m --owner job"));
    let mut admin = server.connect();
    admin.ok("CONFIG SET maxclients 1");
    let mut release = Process::start(&mut sem(&proxy.url(), &format!("release {NAME} job")));
    testbed::wait_until("it has retried", || admin.info_int("rejected_connections") > 3);
    admin.ok("CONFIG SET maxclients 100");
    release.succeeds();
    assert_eq!(status(&server)["holders"], 0);
}
