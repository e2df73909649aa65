//! A server whose wall clock steps.

use std::time::Instant;

use testbed::{Launch, Server, wait_until};

use crate::support::*;

const HOUR_MS: i64 = 3_600_000;

fn stepping(config: &[&str]) -> Server {
    Launch::shimmed(config).start()
}

#[test]
fn tokens_rise_across_steps_even_when_the_keys_are_lost() {
    let server = stepping(&["semaphore.failover-grace 0"]);
    let (mut client, mut last) = (server.connect(), 0);
    for hours in [0, -1, 3, -5] {
        server.step_clock(hours * HOUR_MS);
        let grant = hold(&mut client, "holder");
        assert!((grant["expires_at"].int() - client.now_ms() - LONG).abs() < LONG);
        assert!(grant["token"].int() > last);
        last = grant["token"].int();
        client.ok("FLUSHALL");
    }
}

#[test]
fn tokens_rise_across_a_restart_on_a_clock_that_is_behind() {
    let mut server = stepping(&[]);
    let token = hold(&mut server.connect(), "holder")["token"].int();
    server.step_clock(-HOUR_MS);
    server.shut_down("SAVE");
    server.restart();
    assert!(hold(&mut server.connect(), "holder")["token"].int() > token);
}

#[test]
fn a_lease_that_a_step_forward_ends_is_waited_out() {
    // The keys outlive the first step, and not the second.
    for (step_ms, ttl_ms) in [(900, 1200), (HOUR_MS, 1200)] {
        let server = stepping(&["semaphore.failover-grace 1200"]);
        let began = Instant::now();
        let first = server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 TTL {ttl_ms}"));
        let mut waiter = server.park(wait_as("waiter"));
        server.step_clock(step_ms);
        let grant = waiter.receive();
        assert!(began.elapsed().as_millis() >= ttl_ms - 1, "{step_ms}");
        assert!(grant["token"].int() > first["token"].int());
        assert!(grant["waited"].int() < LONG, "the step counted as waiting: {grant:?}");
        assert_eq!(server.log().contains("after a forward step of the clock"), step_ms > 1000);
    }
}

#[test]
fn a_long_lease_outlasts_a_step_forward_with_its_weight() {
    let server = stepping(&["semaphore.failover-grace 100"]);
    let mut client = server.connect();
    let lease = client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 3 OWNER long PERMITS 3 TTL {LONG}"));
    server.step_clock(HOUR_MS);
    wait_until("the step is noticed", || server.log().contains("grace period over"));
    assert!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 3")).is_nil());
    let kept = &client.ok(format!("SEM.STATUS {NAME} OWNER long"))["lease"];
    assert_eq!(kept["token"], lease["token"]);
    assert!(
        (kept["expires_at"].int() - lease["expires_at"].int() - HOUR_MS).abs() <= 10,
        "{kept:?}"
    );
}

#[test]
fn after_a_step_back_waiters_still_notice_lapses_and_foreign_releases() {
    let server = stepping(&[]);
    let mut client = server.connect();
    hold(&mut client, "holder");
    let [mut first, mut second] = ["a", "b"].map(|owner| server.park(wait_as(owner)));
    server.step_clock(-HOUR_MS);
    client.ok(format!("ZREM {NAME}:owners holder"));
    assert_eq!(first.receive()["owner"], "a");
    server.step_clock(-HOUR_MS);
    client.ok(format!("SEM.REFRESH {NAME} a TTL 50"));
    assert_eq!(second.receive()["owner"], "b");
}

#[test]
fn a_step_neither_shortens_nor_prolongs_a_wait() {
    let server = stepping(&[]);
    server.connect().ok(format!("SEM.SETLIMIT {NAME} 0"));
    for hours in [1, -1] {
        let began = Instant::now();
        let mut waiter = server.park(format!("SEM.ACQUIRE {NAME} BLOCK 700"));
        server.step_clock(hours * HOUR_MS);
        assert!(waiter.receive().is_nil());
        assert!(began.elapsed().as_millis() >= 700);
    }
}

#[test]
fn a_step_neither_shortens_nor_prolongs_a_grace_period() {
    for hours in [1, -1] {
        let mut server = stepping(&["semaphore.failover-grace 1000"]);
        server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 TTL 1000"));
        server.kill();
        let began = Instant::now();
        server.restart();
        let mut waiter = server.park(wait_as("waiter"));
        server.step_clock(hours * HOUR_MS);
        assert_eq!(waiter.receive()["owner"], "waiter");
        assert!(began.elapsed().as_millis() >= 1000);
    }
}
