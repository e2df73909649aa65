//! A server whose wall clock steps.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use tempfile::TempDir;
use testbed::{Launch, Server, wait_until};

use crate::support::*;

const HOUR_S: i64 = 3600;

struct Stepping {
    server: Server,
    offset: File,
    offset_s: i64,
    _folder: TempDir,
}

impl Stepping {
    fn start(config: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("offset");
        let offset = File::create(&path).unwrap();
        offset.set_len(8).unwrap();
        let shim = compile_shim("stepped_clock.c", folder.path());
        let env = vec![("LD_PRELOAD".into(), shim.into()), ("CLOCK_OFFSET".into(), path.into())];
        let server = Launch { env, ..Launch::with_module(config) }.start();
        Self { server, offset, offset_s: 0, _folder: folder }
    }

    fn step(&mut self, seconds: i64) {
        let mut client = self.server.connect();
        let before = client.now_ms();
        self.offset_s += seconds;
        self.offset.write_all_at(&self.offset_s.to_ne_bytes(), 0).unwrap();
        // Valkey reads the wall clock only once a millisecond.
        wait_until("the clock steps", || (client.now_ms() - before - seconds * 1000).abs() < LONG);
    }
}

#[test]
fn tokens_rise_across_steps_even_when_the_keys_are_lost() {
    let mut clock = Stepping::start(&[]);
    let (mut client, mut last) = (clock.server.connect(), 0);
    for hours in [0, -1, 3, -5] {
        clock.step(hours * HOUR_S);
        let grant = hold(&mut client, "holder");
        assert!((grant["expires_at"].int() - client.now_ms() - LONG).abs() < LONG);
        assert!(grant["token"].int() > last);
        last = grant["token"].int();
        client.ok("FLUSHALL");
    }
}

#[test]
fn tokens_rise_across_a_restart_on_a_clock_that_is_behind() {
    let mut clock = Stepping::start(&[]);
    let token = hold(&mut clock.server.connect(), "holder")["token"].int();
    clock.step(-HOUR_S);
    clock.server.shut_down("SAVE");
    clock.server.restart();
    assert!(hold(&mut clock.server.connect(), "holder")["token"].int() > token);
}

#[test]
fn a_step_forward_past_a_lease_hands_its_permit_on() {
    let mut clock = Stepping::start(&[]);
    let token = hold(&mut clock.server.connect(), "holder")["token"].int();
    let mut waiter = clock.server.park(wait_as("waiter"));
    clock.step(HOUR_S);
    let grant = waiter.receive();
    assert!(grant["token"].int() > token);
    assert!(grant["waited"].int() < LONG, "the step counted as waiting: {grant:?}");
}

#[test]
fn after_a_step_back_waiters_still_notice_lapses_and_foreign_releases() {
    let mut clock = Stepping::start(&[]);
    let mut client = clock.server.connect();
    hold(&mut client, "holder");
    let [mut first, mut second] = ["a", "b"].map(|owner| clock.server.park(wait_as(owner)));
    clock.step(-HOUR_S);
    client.ok(format!("ZREM {NAME}:owners holder"));
    assert_eq!(first.receive()["owner"], "a");
    clock.step(-HOUR_S);
    client.ok(format!("SEM.REFRESH {NAME} a TTL 50"));
    assert_eq!(second.receive()["owner"], "b");
}

#[test]
fn a_step_neither_shortens_nor_prolongs_a_wait() {
    let mut clock = Stepping::start(&[]);
    clock.server.connect().ok(format!("SEM.SETLIMIT {NAME} 0"));
    for hours in [1, -1] {
        let began = Instant::now();
        let mut waiter = clock.server.park(format!("SEM.ACQUIRE {NAME} BLOCK 700"));
        clock.step(hours * HOUR_S);
        assert!(waiter.receive().is_nil());
        assert!(began.elapsed().as_millis() >= 700);
    }
}

#[test]
fn a_step_neither_shortens_nor_prolongs_a_grace_period() {
    for hours in [1, -1] {
        let mut clock = Stepping::start(&["semaphore.failover-grace 1000"]);
        hold(&mut clock.server.connect(), "holder");
        clock.server.kill();
        let began = Instant::now();
        clock.server.restart();
        let mut waiter = clock.server.park(wait_as("waiter"));
        clock.step(hours * HOUR_S);
        assert_eq!(waiter.receive()["owner"], "waiter");
        assert!(began.elapsed().as_millis() >= 1000);
    }
}
