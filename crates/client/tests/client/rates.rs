//! The rate limiter, alone and in one wait with a semaphore.

use std::time::Duration;

use redis_semaphore_client::Error;
use testbed::{Proxy, Server, wait_until};

use crate::support::*;

#[test]
fn calls_count_for_their_cost_and_a_refund_gives_some_or_all_back() {
    let server = Server::start();
    let client = client(&server.url());
    let rate = client.rate_limiter(NAME, 100, LONG_TTL);
    let [first, second] = [60, 40].map(|cost| ok(rate.acquire(cost)));
    finish(client.idle());
    assert!(ok(rate.try_acquire(1)).is_none());
    assert!(ok(rate.acquire_timeout(1, Duration::from_millis(20))).is_none());
    let waiter = start(rate.acquire(25));
    wait_for_count(&server, "waiters", 1);
    assert_eq!(ok(first.refund(25)), 35);
    waiter.finish().unwrap();
    assert_eq!(ok(second.refund(1000)), 0);
    assert_eq!(ok(rate.semaphore().status()).used, 60);
    assert_eq!(finish(rate.acquire(101)).unwrap_err().code(), Some("SEMLIMIT"));
}

#[test]
fn no_window_has_more_than_the_limit() {
    let server = Server::start();
    let rate = client(&server.url()).rate_limiter(NAME, 5, Duration::from_millis(50));
    let calls = [(); 40].map(|()| start(rate.acquire(1)));
    let shares = calls.map(|call| call.finish().unwrap());
    // A token is the server's time of the grant in microseconds, and leases go by whole ms.
    let mut times = shares.map(|share| share.token() / 1000);
    times.sort_unstable();
    assert!(times.windows(6).all(|six| six[5] - six[0] >= 49), "{times:?}");
}

#[test]
fn a_rates_lease_lapses_under_a_held_permit_and_that_is_no_loss() {
    let server = Server::start();
    let client = client(&server.url());
    let rate = client.rate_limiter(NAME, 2, Duration::from_millis(300));
    let calls = client.semaphore(OTHER).limit(1).ttl(SHORT_TTL);
    let permit = ok(rate.request().permits(2).and(calls).acquire());
    wait_until("the window is over", || used(&server) == [0, 1]);
    wait_for_refresh(&permit);
    assert_eq!(ok(permit.refund(1)), 0);
    ok(permit.release());
}

#[test]
fn a_release_or_a_drop_leaves_the_rates_lease_for_a_later_refund() {
    let server = Server::start();
    let client = client(&server.url());
    let rate = client.rate_limiter(OTHER, 100, LONG_TTL);
    let call = || ok(client.semaphore(NAME).limit(1).request().and(&rate).permits(10).acquire());
    let permit = call();
    let cost = permit.share(OTHER).unwrap().clone();
    ok(permit.release());
    drop(call());
    ok(call().release_after(Duration::from_millis(1)));
    finish(client.idle());
    wait_for_count(&server, "used", 0);
    assert_eq!(used(&server), [0, 30]);
    assert_eq!((ok(cost.refund(4)), used(&server)), (6, [0, 26]));
}

#[test]
fn a_reset_of_the_rate_does_not_stop_the_work() {
    let server = Server::start();
    let client = client(&server.url());
    let rate = client.rate_limiter(OTHER, 1, LONG_TTL);
    let permit = ok(client.semaphore(NAME).limit(1).ttl(SHORT_TTL).request().and(&rate).acquire());
    assert_eq!(ok(rate.semaphore().reset()), 1);
    wait_for_refresh(&permit);
    ok(permit.release());
}

#[test]
fn a_wait_cancelled_as_it_is_granted_costs_nothing() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let client = client(&proxy.url());
    let rate = client.rate_limiter(OTHER, 100, LONG_TTL);
    let request = || client.semaphore(NAME).limit(1).ttl(LONG_TTL).request().and(&rate);
    ok(ok(request().acquire()).release());
    proxy.hold_replies();
    let call = start(request().acquire());
    wait_until("it is granted", || used(&server) == [1, 2]);
    drop(call);
    proxy.resume();
    finish(client.idle());
    assert_eq!(used(&server), [0, 1]);
}

#[test]
fn options_that_would_miscount_are_refused() {
    let server = Server::start();
    let client = client(&server.url());
    let rate = client.rate_limiter(NAME, 5, LONG_TTL);
    for request in [
        rate.request().owner("worker-1"),
        rate.request().persist(),
        client.semaphore(OTHER).limit(1).request().bind().and(&rate),
        client.rate_limiter(NAME, 5, Duration::ZERO).request(),
    ] {
        assert!(matches!(finish(request.acquire()), Err(Error::Invalid(_))));
    }
    let named = || finish(rate.request().new_owner("call-1").acquire());
    assert_eq!(named().unwrap().deadline(), None);
    assert_eq!(named().unwrap_err().code(), Some("SEMHELD"));
    assert_eq!(used(&server), [1, 0]);
}
