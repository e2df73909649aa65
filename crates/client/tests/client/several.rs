//! Several semaphores in one wait.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use redis_semaphore_client::{Client, Error, Loss, Semaphore, Share};
use testbed::{Cluster, Proxy, Server, wait_until};

use crate::support::*;

fn pair(client: &Client) -> [Semaphore; 2] {
    [NAME, OTHER].map(|name| client.semaphore(name).limit(1).ttl(LONG_TTL))
}

#[test]
fn each_name_has_its_own_options_and_one_release_ends_all() {
    for protocol in [2, 3] {
        let server = Server::start();
        let client = client(&format!("{}?protocol={protocol}", server.url()));
        let [gpus, memory] = pair(&client);
        let (gpus, memory) = (gpus.limit(4), memory.limit(64).ttl(LONG_TTL * 2));
        let permit = ok(gpus.request().permits(2).slot().and(&memory).permits(48).acquire());
        let [first, second] = permit.shares() else { panic!("{permit:?}") };
        assert_eq!((first.name(), second.name()), (gpus.name(), memory.name()));
        assert_eq!((first.slots(), second.slots()), (&[0, 1][..], &[][..]));
        assert_eq!((first.limit(), second.limit()), (Some(4), Some(64)));
        assert_eq!((first.ttl(), second.ttl()), (Some(LONG_TTL), Some(LONG_TTL * 2)));
        assert_eq!(permit.share(OTHER).map(Share::permits), Some(48));
        assert!(ok(memory.check(permit.owner(), second.token())));
        assert_eq!(used(&server), [2, 48]);
        ok(permit.release());
        assert_eq!(used(&server), [0, 0]);
    }
}

#[test]
fn several_slots_are_the_lowest_free_ones() {
    let server = Server::start();
    let gpus = semaphore(&server.url()).limit(4);
    let [first, _second] = [(); 2].map(|()| ok(gpus.request().slot().acquire()));
    ok(first.release());
    let permit = ok(gpus.request().permits(2).slot().acquire());
    assert_eq!((permit.slot(), permit.slots()), (Some(0), &[0, 2][..]));
    assert_eq!(ok(gpus.standing(permit.owner())).lease.unwrap().slots, [0, 2]);
}

#[test]
fn a_waiter_holds_nothing_until_it_has_everything_in_a_cluster_too() {
    let cluster = Cluster::start(&[]);
    let primary = &cluster.nodes[cluster.primary_of(NAME)];
    let client = client(&cluster.nodes[0].url());
    let [first, second] = pair(&client);
    let holder = ok(second.acquire());
    assert!(ok(first.request().and(&second).try_acquire()).is_none());
    let waiter = start(first.request().and(&second).acquire());
    wait_for_count(primary, "waiters", 1);
    assert_eq!(used(primary), [0, 1]);
    ok(holder.release());
    let _permit = waiter.finish().unwrap();
    assert_eq!(used(primary), [1, 1]);

    let elsewhere = client.semaphore("{elsewhere}").limit(1);
    let error = finish(first.request().and(elsewhere).acquire()).unwrap_err();
    assert_eq!(error.code(), Some("CROSSSLOT"));
}

#[test]
fn opposite_orders_exclude_each_other_and_do_not_deadlock() {
    let (server, is_inside) = (Server::start(), AtomicBool::new(false));
    let work = |order: [usize; 2]| {
        let both = pair(&client(&server.url())).map(|one| one.ttl(Duration::from_secs(30)));
        for _ in 0..25 {
            let permit = ok(both[order[0]].request().and(&both[order[1]]).acquire());
            assert!(!is_inside.swap(true, SeqCst));
            assert_eq!(used(&server), [1, 1]);
            is_inside.store(false, SeqCst);
            ok(permit.release());
        }
    };
    thread::scope(|scope| {
        for order in [[0, 1], [1, 0], [0, 1], [1, 0]] {
            scope.spawn(move || work(order));
        }
    });
}

#[test]
fn every_lease_is_refreshed_and_the_earliest_deadline_counts() {
    let server = Server::start();
    let [long, short] = pair(&client(&server.url()));
    let permit = ok(long.request().and(short.clone().ttl(SHORT_TTL)).acquire());
    assert!(permit.deadline().unwrap() < std::time::Instant::now() + SHORT_TTL);
    let_age(&server, SHORT_TTL.as_millis() as i64);
    assert_eq!((permit.loss(), used(&server)), (None, [1, 1]));

    // Only a refresh can tell of this.
    server.connect().ok(format!("ZREM {OTHER}:owners {}", permit.owner()));
    assert_eq!(finish(permit.lost()), Loss::Ended);
}

#[test]
fn a_notice_about_any_name_loses_the_permit_and_the_release_frees_the_rest() {
    let server = Server::start();
    let client = client(&server.url());
    let both = pair(&client);
    for name in &both {
        let permit = ok(both[0].request().and(&both[1]).acquire());
        assert!(ok(name.revoke(permit.owner())));
        assert_eq!(finish(permit.lost()), Loss::Revoked);
        assert_eq!(used(&server), [1, 1]);
        assert_eq!(finish(permit.release()), Err(Error::Lost(Loss::Revoked)));
        assert_eq!(used(&server), [0, 0]);

        let permit = ok(both[0].request().and(&both[1]).acquire());
        assert!(ok(name.force_release(permit.owner())));
        assert_eq!(finish(permit.lost()), Loss::Ended);
        drop(permit);
        finish(client.idle());
        assert_eq!(used(&server), [0, 0]);
    }
}

#[test]
fn a_release_tells_of_a_loss_that_nobody_had_noticed() {
    let server = Server::start();
    let [first, second] = pair(&client(&server.url()));
    let permit = ok(first.request().and(second).acquire());
    server.connect().ok(format!("ZREM {OTHER}:owners {}", permit.owner()));
    assert_eq!(finish(permit.release()), Err(Error::Lost(Loss::Ended)));
    assert_eq!(used(&server), [0, 0]);
}

#[test]
fn a_lost_reply_makes_no_second_lease() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let [first, second] = pair(&client(&proxy.url()));
    ok(ok(first.acquire()).release());
    proxy.hold_replies();
    let call = start(first.request().and(&second).acquire());
    wait_until("it is granted", || used(&server) == [1, 1]);
    proxy.sever();
    proxy.resume();
    ok(call.finish().unwrap().release());
    assert_eq!(used(&server), [0, 0]);
}

#[test]
fn a_wait_comes_back_after_a_reconnect_and_leaves_every_queue_when_dropped() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let client = client(&proxy.url());
    let [first, second] = pair(&client);
    let _holder = ok(semaphore(&server.url()).acquire());
    let waiter = start(second.request().and(&first).acquire());
    wait_for_count(&server, "waiters", 1);
    let connection = || status(&server)["queue"].list().first().map(|it| it["client_id"].int());
    let before = connection();
    let_age(&server, 50);
    proxy.sever();
    wait_until("it waits again", || connection().is_some_and(|id| Some(id) != before));
    drop(waiter);
    finish(client.idle());
    assert_eq!([first, second].map(|one| ok(one.status()).waiters), [Some(0); 2]);
}

#[test]
fn cancelling_at_any_moment_leaks_neither_name() {
    let server = Server::start();
    let client = client(&server.url());
    let [first, second] = pair(&client).map(|one| one.ttl(Duration::from_secs(30)));
    for round in 0..100 {
        let calls = [(); 3].map(|()| start(first.request().and(&second).acquire()));
        thread::sleep(Duration::from_micros(round * 20));
        drop(calls);
        finish(client.idle());
        assert_eq!(used(&server), [0, 0], "round {round}");
    }
}

#[test]
fn a_grant_that_lapsed_on_its_way_is_taken_again_whole() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let [long, short] = pair(&client(&proxy.url()));
    ok(ok(long.acquire()).release());
    proxy.hold_replies();
    let call = start(long.request().and(short.ttl(SHORT_TTL / 2)).acquire());
    wait_until("one has lapsed", || used(&server) == [1, 0]);
    let rival = ok(pair(&client(&server.url()))[1].acquire());
    proxy.resume();
    wait_for_count(&server, "waiters", 1);
    assert_eq!(used(&server), [0, 1]);
    ok(rival.release());
    ok(call.finish().unwrap().release());
}

#[test]
fn a_lease_that_a_retry_kept_is_timed_from_the_final_grant() {
    let server = Server::start();
    let [first, second] = pair(&client(&server.url()));
    let rival = ok(second.acquire());
    // This is what a lost reply leaves once the second lease has lapsed.
    server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER me TTL 60000"));
    let call = start(first.request().owner("me").and(&second).acquire());
    wait_until("it waits", || ok(second.status()).waiters == Some(1));
    let_age(&server, 50);
    let freed = server.connect().now_ms();
    ok(rival.release());
    let permit = call.finish().unwrap();
    assert!(expiry(&server, &permit) >= freed + LONG_TTL.as_millis() as i64);
    ok(permit.release());
    assert_eq!(used(&server), [0, 0]);
}

#[test]
fn names_of_two_clients_or_one_name_twice_are_refused() {
    let server = Server::start();
    let ([first, _], [_, foreign]) = (pair(&client(&server.url())), pair(&client(&server.url())));
    let error = finish(first.request().and(foreign).acquire()).unwrap_err();
    assert!(error.to_string().contains("one client"), "{error}");
    let error = finish(first.request().and(&first).acquire()).unwrap_err();
    assert!(error.to_string().contains("given twice"), "{error}");
    assert_eq!(used(&server), [0, 0]);
}
