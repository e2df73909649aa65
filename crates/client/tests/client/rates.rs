//! The rate limiter, alone and in one wait with a semaphore.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use redis_semaphore_client::{Client, Concern, Error, Options};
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
    // A token is the server's time of the grant in microseconds, and windows go by whole ms.
    let mut times = shares.map(|share| share.token() / 1000);
    times.sort_unstable();
    assert!(times.windows(6).all(|six| six[5] - six[0] >= 49), "{times:?}");
}

#[test]
fn a_rates_window_ends_under_a_held_permit_and_that_is_no_loss() {
    let server = Server::start();
    let client = client(&server.url());
    let rate = client.rate_limiter(NAME, 2, Duration::from_millis(300));
    let calls = client.semaphore(OTHER).limit(1).ttl(SHORT_TTL);
    let permit = ok(rate.request().permits(2).and(calls).acquire());
    wait_until("the window is over", || used(&server) == [0, 1]);
    wait_for_refresh(&permit);
    assert_eq!((ok(permit.refund(1)), errors(&server, "ERR")), (0, 0));
    ok(permit.release());
}

#[test]
fn a_release_or_a_drop_leaves_the_rates_count_for_a_later_refund() {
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
    ok(rate.semaphore().reset());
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
        rate.request().bind(),
        rate.request().new_owner("call-1"),
        client.rate_limiter(NAME, 5, Duration::ZERO).request(),
    ] {
        assert!(matches!(finish(request.acquire()), Err(Error::Invalid(_))));
    }
    let named = || {
        finish(
            client
                .semaphore(OTHER)
                .limit(2)
                .request()
                .new_owner("call-1")
                .bind()
                .and(&rate)
                .acquire(),
        )
    };
    let _held = named().unwrap();
    assert_eq!(named().unwrap_err().code(), Some("SEMHELD"));
    assert_eq!(used(&server), [1, 1]);
}

#[test]
fn a_true_cost_is_counted_whether_it_is_lower_or_higher() {
    let server = Server::start();
    let rate = client(&server.url()).rate_limiter(NAME, 1000, LONG_TTL);
    let (other, call) =
        (ok(rate.acquire(50)), ok(rate.request().group("acme").permits(100).acquire()));
    let counted = || (used(&server)[0], ok(rate.semaphore().group("acme").status()).used);
    assert_eq!((ok(call.settle(40)), counted()), (40, (90, 40)));
    assert_eq!((ok(call.resize(900)), counted()), (900, (950, 900)));
    assert_eq!((ok(call.refund(-300)), counted()), (1200, (1250, 1200)));
    // The excess counts from its own time, so none of it comes out of what another call has counted.
    assert_eq!((ok(call.settle(0)), counted()), (0, (1210, 1160)));
    drop(other.settle(10));
    wait_for_count(&server, "used", 1170);
    let lease = ok(client(&server.url()).semaphore(OTHER).limit(5).acquire());
    assert!(
        [lease.settle(1), lease.refund(-1)]
            .map(finish)
            .iter()
            .all(|it| matches!(it, Err(Error::Invalid(_))))
    );
}

#[test]
fn a_cost_of_0_passes_a_full_rate_and_can_be_settled() {
    let server = Server::start();
    let client = client(&server.url());
    let (rate, calls) = (client.rate_limiter(OTHER, 1, LONG_TTL), client.semaphore(NAME).limit(1));
    ok(rate.acquire(1));
    let free = ok(rate.try_acquire(0)).unwrap();
    let permit = ok(rate.request().permits(0).and(&calls).try_acquire()).unwrap();
    assert_eq!((ok(free.settle(7)), used(&server)), (7, [1, 8]));
    ok(permit.release());
    assert_eq!(used(&server), [0, 8]);
}

#[test]
fn a_refund_whose_reply_is_lost_is_not_sent_again_and_fails_nobody() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let (warnings, warned) = mpsc::channel();
    let options =
        Options::default().on_warning(move |warning| drop(warnings.send(warning.clone())));
    let client = Client::open_with(&proxy.url(), options).unwrap();
    let rate = client.rate_limiter(NAME, 100, LONG_TTL);
    let [call, _] = [(); 2].map(|()| ok(rate.acquire(30)));
    proxy.hold_replies();
    let refund = start(call.refund(20));
    wait_for_count(&server, "used", 40);
    proxy.sever();
    proxy.resume();
    assert_eq!(refund.finish(), Ok(10));
    finish(client.idle());
    assert_eq!(used(&server)[0], 40);
    assert!(
        warned
            .try_iter()
            .any(|it| it.concern == Concern::GivenUp && it.text.contains("settlement failed"))
    );
}

#[test]
fn grants_that_lay_behind_a_stalled_caller_do_not_start_in_a_burst() {
    let server = Server::start();
    let rate = client(&server.url()).rate_limiter(NAME, 5, Duration::from_secs(1));
    let mut calls = Vec::from_iter((0..15).map(|_| start(rate.acquire(1))));
    // Nothing looks at them until all have been granted, five in each second.
    let mut observer = server.connect();
    wait_until("all are granted", || observer.info_int("semaphore_granted") >= 15);
    let_age(&server, 200);
    let mut starts = Vec::new();
    wait_until("all have started", || {
        calls.retain_mut(|call| {
            !call.is_done() || {
                starts.push(Instant::now());
                false
            }
        });
        calls.is_empty()
    });
    assert!(
        starts.windows(6).all(|six| six[5] - six[0] > Duration::from_millis(500)),
        "{starts:?}"
    );
}

#[test]
fn a_shortened_window_applies_at_once() {
    let server = Server::start();
    let client = client(&server.url());
    ok(client.rate_limiter(NAME, 1, Duration::from_secs(3600)).acquire(1));
    ok(client.rate_limiter(NAME, 1, Duration::from_millis(100)).acquire(1));
}
