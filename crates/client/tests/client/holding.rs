use std::fs::{self, File};
use std::time::Duration;

use testbed::{Proxy, Server, wait_until};

use crate::support::*;

#[tokio::test(flavor = "current_thread")]
async fn a_lease_outlives_an_application_that_blocks_its_runtime() {
    let server = Server::start();
    let permit = semaphore(&server.url()).ttl(SHORT_TTL).acquire().await.unwrap();
    wait_past(&server, expiry(&server, &permit) + 500);
    assert_eq!(permit.loss(), None);
    permit.release().await.unwrap();
}

#[test]
fn many_waiters_on_the_same_client_do_not_starve_the_holder() {
    let server = Server::start();
    let semaphore = semaphore(&server.url());
    let holder = ok(semaphore.clone().ttl(SHORT_TTL).acquire());
    let waiters: Vec<_> = (0..150).map(|_| start(semaphore.acquire())).collect();
    wait_for_count(&server, "waiters", 150);
    wait_past(&server, expiry(&server, &holder));
    ok(holder.release());
    assert_eq!(status(&server)["waiters"], 149);
    drop(waiters);
}

#[test]
fn a_wait_longer_than_the_ttl_gives_a_whole_lease() {
    let server = Server::start();
    server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 TTL 4000"));
    let permit = ok(semaphore(&server.url()).ttl(SHORT_TTL).acquire());
    assert_eq!(permit.loss(), None);
    assert_eq!(server.connect().info_int("semaphore_granted"), 2);
}

#[test]
fn dropping_a_permit_releases_it() {
    let server = Server::start();
    let client = client(&server.url());
    let permit = ok(client.mutex(NAME).ttl(LONG_TTL).lock());
    let mut idle = start(client.idle());
    assert!(!idle.is_done());
    drop(permit);
    idle.finish();
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn release_after_leaves_the_lease_to_lapse() {
    let server = Server::start();
    let permit = ok(semaphore(&server.url()).acquire());
    let before = server.connect().now_ms();
    ok(permit.release_after(Duration::from_secs(100)));
    let expires_at = status(&server)["leases"].list()[0]["expires_at"].int();
    assert!((before..=server.connect().now_ms()).contains(&(expires_at - 100_000)));
}

#[test]
fn transient_errors_are_retried() {
    let server = Server::start();
    let permit = ok(semaphore(&server.url()).ttl(SHORT_TTL * 2).acquire());
    let mut admin = server.connect();
    admin.ok("CLIENT KILL TYPE normal");
    admin.ok("CONFIG SET min-replicas-to-write 1");
    wait_until("refreshes are refused", || errors(&server, "NOREPLICAS") >= 2);
    admin.ok("CONFIG SET min-replicas-to-write 0");
    wait_for_refresh(&permit);
    ok(permit.release());
}

#[test]
fn selecting_a_database_during_a_slow_script_fails_transiently() {
    let server = Server::with(&["busy-reply-threshold 1"]);
    let (mut script, mut observer) = (server.connect(), server.connect());
    script.send("EVAL repeat(function()end)()until(false) 0");
    wait_until("the server is busy", || observer.call("PING").code() == Some("BUSY"));
    let url = format!("redis://127.0.0.1:{}/1", server.port());
    let error = finish(semaphore(&url).status()).unwrap_err();
    assert_eq!((error.code(), error.is_transient()), (Some("BUSY"), true));
}

#[test]
fn a_refresh_in_flight_at_the_release_is_no_loss() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let client = client(&proxy.url());
    let permit = ok(client.mutex(NAME).ttl(SHORT_TTL * 4).lock());
    let (mut lost, first_expiry) = (start(permit.lost()), expiry(&server, &permit));
    proxy.hold_replies();
    wait_until("a refresh is in flight", || expiry(&server, &permit) > first_expiry);
    let release = start(permit.release());
    wait_for_count(&server, "holders", 0);
    proxy.resume();
    release.finish().unwrap();
    finish(client.idle());
    assert!(!lost.is_done());
}

#[test]
fn a_release_whose_reply_is_lost_is_no_loss() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let permit = ok(semaphore(&proxy.url()).acquire());
    proxy.hold_replies();
    let release = start(permit.release());
    wait_for_count(&server, "holders", 0);
    proxy.sever();
    proxy.resume();
    release.finish().unwrap();
}

#[test]
fn a_lease_is_traced() {
    let server = Server::start();
    let path = server.dir().join("trace.log");
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    subscriber.with_writer(File::create(&path).unwrap()).init();
    let semaphore = client(&server.url()).semaphore("traced\n").limit(1).ttl(SHORT_TTL);
    let permit = ok(semaphore.acquire());
    wait_for_refresh(&permit);
    ok(semaphore.reset());
    finish(permit.lost());
    let log = fs::read_to_string(&path).unwrap();
    for event in ["acquired", "refreshed", "lease lost"] {
        let is_it = |line: &str| line.contains(r#"name="traced\n""#) && line.contains(event);
        assert!(log.lines().any(is_it), "no {event} in {log}");
    }
}

#[tokio::test]
async fn the_example_runs() {
    let server = Server::start();
    crate::example::run(&server.url()).await.unwrap();
    assert_eq!(server.connect().info_int("semaphore_released"), 5);
}
