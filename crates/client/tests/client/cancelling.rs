use std::time::Duration;

use testbed::{Proxy, Server, wait_until};

use crate::support::*;

#[tokio::test]
async fn a_dropped_wait_leaves_the_queue() {
    let server = Server::start();
    let semaphore = semaphore(&server.url());
    let holder = semaphore.acquire().await.unwrap();
    let waiter = tokio::spawn(semaphore.acquire());
    tokio::task::yield_now().await;
    wait_for_count(&server, "waiters", 1);
    waiter.abort();
    waiter.await.unwrap_err();
    wait_for_count(&server, "waiters", 0);
    holder.release().await.unwrap();
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn a_wait_cancelled_as_it_is_granted_holds_nothing() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let (holder, client) = (ok(semaphore(&server.url()).acquire()), client(&proxy.url()));
    let waiter = start(client.semaphore(NAME).limit(1).ttl(LONG_TTL).acquire());
    wait_for_count(&server, "waiters", 1);
    proxy.hold_replies();
    ok(holder.release());
    assert_eq!(status(&server)["holders"], 1);
    drop(waiter);
    // The grant's reply never arrives.
    proxy.sever();
    proxy.resume();
    finish(client.idle());
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn cancelling_at_any_moment_leaks_nothing() {
    let server = Server::start();
    let client = client(&server.url());
    let semaphore = client.semaphore(NAME).limit(2).ttl(LONG_TTL);
    for round in 0..200 {
        let mut calls: Vec<_> = (0..4).map(|_| start(semaphore.acquire())).collect();
        // Even rounds race the sending of the acquires, and odd ones the hand-off to the waiters.
        if round % 2 == 0 {
            std::thread::sleep(Duration::from_micros(round * 10));
        } else {
            wait_until("one is granted", || calls.iter_mut().any(Started::is_done));
        }
        drop(calls);
        finish(client.idle());
        let status = status(&server);
        assert_eq!((status["holders"].int(), status["waiters"].int()), (0, 0), "round {round}");
    }
}

#[test]
fn a_timeout_whose_reply_never_came_is_taken_back() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let client = client(&proxy.url());
    let semaphore = client.semaphore(NAME).limit(1).ttl(LONG_TTL);
    ok(ok(semaphore.acquire()).release());
    proxy.hold_replies();
    let error = finish(semaphore.acquire_timeout(Duration::from_millis(100))).unwrap_err();
    assert!(error.is_transient(), "{error}");
    assert_eq!(server.connect().info_int("semaphore_granted"), 2);
    proxy.resume();
    finish(client.idle());
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn cancelling_a_new_owner_spares_the_lease_that_had_the_id() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let holder = ok(semaphore(&server.url()).request().owner("me").acquire());
    let client = client(&proxy.url());
    let semaphore = client.semaphore(NAME).limit(1);
    assert!(ok(semaphore.try_acquire()).is_none());
    proxy.hold_replies();
    let twin = start(semaphore.request().new_owner("me").acquire());
    wait_until("the server has refused", || errors(&server, "SEMHELD") == 1);
    drop(twin);
    proxy.resume();
    finish(client.idle());
    ok(holder.release());
}

#[test]
fn a_cancelled_new_owner_leaves_the_queue() {
    let server = Server::start();
    let semaphore = semaphore(&server.url());
    let _holder = ok(semaphore.acquire());
    let waiter = start(semaphore.request().new_owner("me").acquire());
    wait_for_count(&server, "waiters", 1);
    drop(waiter);
    wait_for_count(&server, "waiters", 0);
}

#[test]
fn a_new_owner_whose_place_was_lost_spares_whoever_has_taken_its_id_since() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let (direct, client) = (semaphore(&server.url()), client(&proxy.url()));
    let holder = ok(direct.acquire());
    let first = start(client.semaphore(NAME).limit(1).request().new_owner("job").acquire());
    wait_for_count(&server, "waiters", 1);
    proxy.hang();
    proxy.sever();
    wait_for_count(&server, "waiters", 0);
    ok(holder.release());
    let second = ok(direct.request().new_owner("job").acquire());
    proxy.resume();
    assert_eq!(first.finish().unwrap_err().code(), Some("SEMHELD"));
    finish(client.idle());
    ok(second.release());
}
