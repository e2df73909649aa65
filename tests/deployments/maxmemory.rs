//! A full server, with and without eviction.

use testbed::{Connection, Server, wait_until};

use crate::support::*;

#[test]
fn above_maxmemory_only_new_acquires_fail() {
    let server = Server::start();
    let mut client = server.connect();
    let token = hold(&mut client, "holder")["token"].int();
    let [mut first, mut second] = ["first", "second"].map(|owner| server.park(wait_as(owner)));
    client.ok("CONFIG SET maxmemory 1");
    assert_eq!(client.call("SEM.ACQUIRE other LIMIT 1").code(), Some("OOM"));

    assert!(!client.ok(format!("SEM.REFRESH {NAME} holder")).is_nil());
    assert_eq!(client.ok(format!("SEM.CHECK {NAME} holder {token}")), 1);
    assert_eq!(status(&mut client)["waiters"], 2);
    assert_eq!(client.ok(format!("SEM.RELEASE {NAME} holder")), 1);
    assert_eq!(first.receive()["owner"], "first");
    client.ok(format!("SEM.REFRESH {NAME} first TTL 20"));
    assert_eq!(second.receive()["owner"], "second");
}

/// Has the server evict just these of [`NAME`]'s keys, by leaving no others with a TTL.
pub fn evict(client: &mut Connection, suffixes: &[&str]) {
    for key in client.ok("KEYS *").list() {
        client.ok(format!("PERSIST {}", key.text()));
    }
    let keys = suffixes.iter().map(|suffix| format!("{NAME}{suffix}")).collect::<Vec<_>>();
    for key in &keys {
        assert_eq!(client.ok(format!("PEXPIRE {key} {LONG}")), 1);
    }
    client.ok("CONFIG SET maxmemory-policy volatile-random maxmemory 1");
    wait_until("they are evicted", || client.ok(format!("EXISTS {}", keys.join(" "))) == 0);
    client.ok("CONFIG SET maxmemory 0");
}

#[test]
fn the_eviction_of_any_key_under_a_live_lease_pauses_that_semaphore_alone() {
    let all = ["", ":owners", ":fencing"];
    for suffixes in all.chunks(1).chain(all.windows(2)).chain([&all[..]]) {
        let server = Server::with(&[LONG_GRACE]);
        let mut client = server.connect();
        client.ok("SELECT 2");
        let token = hold(&mut client, "holder")["token"].int();
        evict(&mut client, suffixes);
        assert_in_grace(&mut client, "eviction");
        assert!(status(&mut client)["grace"].int() > 0);
        assert!(client.info_int("semaphore_grace_ms") > 0);
        assert!(server.log().contains("grace period for '{jobs}' after the eviction"));

        assert_eq!(client.ok("SEM.ACQUIRE other LIMIT 1")["used"], 1);
        assert_eq!(hold(&mut server.connect(), "in-database-0")["used"], 1);
        assert_eq!(client.ok("SEM.ENDGRACE"), 1);
        assert!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 2"))["token"].int() > token);
    }
}

#[test]
fn a_holder_that_outlived_one_eviction_is_covered_at_the_next() {
    let server = Server::with(&[LONG_GRACE]);
    let mut client = server.connect();
    hold(&mut client, "holder");
    evict(&mut client, &[""]);
    assert!(!client.ok(format!("SEM.REFRESH {NAME} holder TTL {LONG}")).is_nil());
    client.ok("SEM.ENDGRACE");
    evict(&mut client, &[":owners"]);
    assert_in_grace(&mut client, "eviction");
}

#[test]
fn a_lease_whose_weight_or_slot_was_evicted_is_lost() {
    for option in ["PERMITS 3", "SLOT"] {
        let server = Server::with(&[LONG_GRACE]);
        let mut client = server.connect();
        client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 3 OWNER holder TTL {LONG} {option}"));
        evict(&mut client, &[":fencing"]);
        assert!(!client.ok(format!("SEM.REFRESH {NAME} holder")).is_nil());
        evict(&mut client, &[""]);
        assert!(client.ok(format!("SEM.REFRESH {NAME} holder")).is_nil(), "{option}");
    }
}

#[test]
fn a_waiter_gets_an_evicted_holders_permit_only_after_the_grace_period() {
    let server = Server::with(&["semaphore.failover-grace 800"]);
    let mut client = server.connect();
    client.ok(format!("SEM.SETLIMIT {NAME} 1"));
    client.ok(format!("ZADD {NAME}:owners inf holder"));
    client.ok(format!("HSET {NAME} o:holder 1"));
    let mut waiter = server.park(wait_as("waiter"));
    let before = client.now_ms();
    evict(&mut client, &[":owners"]);
    assert!(waiter.receive()["expires_at"].int() - LONG >= before + 800);
}

#[test]
fn a_long_lease_is_put_back_after_the_eviction_of_any_of_its_keys() {
    for suffixes in [&[":owners"][..], &[""], &["", ":owners", ":fencing"]] {
        let server = Server::with(&["semaphore.failover-grace 100"]);
        let mut client = server.connect();
        let ask = format!("SEM.ACQUIRE {NAME} LIMIT 3 OWNER long PERMITS 3 PERSIST");
        let token = client.ok(ask)["token"].int();
        evict(&mut client, suffixes);
        assert!(
            client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 3 BLOCK 300")).is_nil(),
            "{suffixes:?}"
        );
        assert_eq!(client.ok(format!("SEM.REFRESH {NAME} long TOKEN {token}")), -1);
    }
}

#[test]
fn a_weight_from_before_a_restart_is_not_refreshed_as_one_permit() {
    for restarts_before_eviction in [true, false] {
        let mut server = Server::with(&[LONG_GRACE]);
        let restart = |server: &mut Server| {
            server.shut_down("SAVE");
            server.restart();
        };
        server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 3 OWNER heavy PERMITS 3 TTL {LONG}"));
        if restarts_before_eviction {
            restart(&mut server);
        }
        evict(&mut server.connect(), &[""]);
        if !restarts_before_eviction {
            restart(&mut server);
        }
        assert!(server.connect().ok(format!("SEM.REFRESH {NAME} heavy")).is_nil());
    }
}

#[test]
fn the_eviction_of_an_idle_semaphore_starts_no_grace_period() {
    let server = Server::start();
    let mut client = server.connect();
    let token = hold(&mut client, "holder")["token"].int();
    client.ok(format!("SEM.RELEASE {NAME} holder"));
    evict(&mut client, &["", ":fencing"]);
    assert!(client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 1"))["token"].int() > token);
}

#[test]
fn cache_traffic_that_evicts_a_lease_lets_no_second_holder_in() {
    for policy in ["volatile-lru", "allkeys-lru", "allkeys-random"] {
        let policy = format!("maxmemory-policy {policy}");
        let server = Server::with(&[LONG_GRACE, &policy, "lazyfree-lazy-eviction yes"]);
        let mut client = server.connect();
        hold(&mut client, "holder");
        let full = client.info_int("used_memory") + 500_000;
        client.ok(format!("CONFIG SET maxmemory {full}"));
        let (mut keys, value) = (0.., "x".repeat(1000));
        wait_until("the owners are evicted", || {
            client.pipeline(keys.by_ref().take(200).map(|n| format!("SETEX {n} 900 {value}")));
            client.ok(format!("EXISTS {NAME}:owners")) == 0
        });
        client.ok("CONFIG SET maxmemory 0");
        assert_in_grace(&mut client, "eviction");
    }
}

#[test]
fn a_clean_stop_during_an_evictions_grace_period_is_followed_by_one() {
    let mut server = Server::with(&[LONG_GRACE]);
    let mut client = server.connect();
    hold(&mut client, "holder");
    evict(&mut client, &[":owners"]);
    server.shut_down("SAVE");
    server.restart();
    assert_in_grace(&mut server.connect(), "restart");
}
