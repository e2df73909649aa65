//! A refusal says why, and a server that is down or silent holds nobody up for long.
//!
//! The simulation checks the deadlines to the millisecond. Here the server stays down for good, so a call that
//! returns at all has not waited for it.

use std::time::Duration;

use redis_semaphore_client::{Busy, Error, Reason, Refusal, Request};
use testbed::{Disk, Launch, Proxy, Server, wait_until};

use crate::support::*;

fn why(request: Request, timeout: Duration) -> Busy {
    match ok(request.acquire_or_refusal(timeout)) {
        Err(Refusal::Busy(busy)) => busy,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_try_and_a_timeout_name_what_is_in_the_way() {
    for (protocol, timeout) in [(2, Duration::ZERO), (3, Duration::from_millis(20))] {
        let server = Server::start();
        let client = client(&format!("{}?protocol={protocol}", server.url()));
        let (calls, rate) =
            (client.semaphore(NAME).limit(2), client.rate_limiter(OTHER, 10, LONG_TTL));
        let _held = ok(calls.request().group("acme").and(&rate).permits(10).acquire());

        let busy = why(calls.request().and(&rate), timeout);
        assert_eq!(
            (&busy.name[..], busy.reason, busy.used),
            (OTHER.as_bytes(), Reason::Limit, Some(10))
        );
        assert!(busy.retry_after > Some(LONG_TTL / 2), "{busy}");
        let busy = why(calls.request().group("acme").group_limit(1), timeout);
        assert_eq!(
            (busy.reason, busy.retry_after, busy.limit),
            (Reason::GroupLimit, None, Some(1))
        );

        assert!(ok(calls.group("bolt").pause(LONG_TTL)) > LONG_TTL / 2);
        assert_eq!(why(calls.request().group("bolt"), timeout).reason, Reason::Paused);
        ok(calls.group("bolt").resume());
        ok(calls.pause(LONG_TTL));
        assert!(ok(calls.status()).paused > LONG_TTL / 2);
        ok(calls.resume());
        assert!(ok(calls.request().group("bolt").try_acquire()).is_some());
    }
}

#[test]
fn a_full_queue_refuses_a_newcomer_but_not_a_waiter_that_comes_back() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let (holder, semaphore) = (ok(semaphore(&server.url()).acquire()), semaphore(&proxy.url()));
    let (queued, is_queued) = std::sync::mpsc::channel();
    let request = semaphore.request().max_waiters(1).on_queued(move || queued.send(()).unwrap());
    let mut waiter = start(request.acquire());
    wait_until("it knows that it waits", || !waiter.is_done() && is_queued.try_recv().is_ok());
    let _rival = server.park(format!("SEM.ACQUIRE {NAME} LIMIT 1 PRIORITY -1 BLOCK 0"));
    let error = finish(semaphore.request().max_waiters(2).acquire()).unwrap_err();
    assert!(matches!(&error, Error::Busy(busy) if busy.reason == Reason::MaxWaiters), "{error}");
    let connection = || status(&server)["queue"].list()[0]["client_id"].int();
    let before = connection();
    proxy.sever();
    wait_until("it is back", || status(&server)["waiters"] == 2 && connection() != before);
    ok(holder.release());
    ok(waiter.finish().unwrap().release());
}

#[test]
fn a_weighted_group_gets_its_share_of_a_backlog() {
    let server = Server::start();
    let semaphore = semaphore(&server.url()).limit(8);
    ok(semaphore.pause(LONG_TTL));
    let call = |(id, weight)| start(semaphore.request().group(id).group_weight(weight).acquire());
    let _backlog =
        Vec::from_iter([("free", 1), ("paying", 3)].into_iter().cycle().take(20).map(call));
    wait_for_count(&server, "waiters", 20);
    ok(semaphore.resume());
    assert_eq!(["free", "paying"].map(|id| ok(semaphore.group(id).status()).used), [2, 6]);
}

#[test]
fn a_try_fails_while_the_server_is_down_or_frozen_and_works_once_it_is_back() {
    let mut server = Server::with(&["semaphore.confirm all"]);
    let semaphore = semaphore(&server.url());
    ok(ok(semaphore.acquire()).release());
    server.freeze();
    let error = finish(semaphore.try_acquire()).unwrap_err();
    assert!(error.to_string().ends_with("no reply in time"), "{error}");
    server.thaw();
    wait_for_count(&server, "holders", 0);
    server.shut_down("");
    assert!(matches!(finish(semaphore.try_acquire()), Err(Error::Unreachable { .. })));
    server.restart();
    assert!(ok(client(&server.url()).mutex(OTHER).try_lock()).is_some());
}

#[test]
fn socket_timeout_lets_a_try_bear_with_a_distant_server() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    proxy.delay(Duration::from_millis(1500));
    assert!(matches!(
        finish(semaphore(&proxy.url()).try_acquire()),
        Err(Error::Unreachable { .. })
    ));
    assert!(ok(semaphore(&(proxy.url() + "?socket_timeout=30")).try_acquire()).is_some());
}

#[test]
fn a_try_waits_for_its_grant_to_be_confirmed() {
    let server = Launch::shimmed(&[]).start();
    let semaphore = semaphore(&(server.url() + "?socket_timeout=0.3"));
    wait_until("it has connected", || finish(semaphore.status()).is_ok());
    server.set_disk(Disk::Full);
    let mut attempt = start(semaphore.try_acquire());
    let mut observer = server.connect();
    wait_until("it is being confirmed", || observer.info_int("semaphore_waiters") == 1);
    let_age(&server, 600);
    assert!(!attempt.is_done());
    server.set_disk(Disk::Healthy);
    assert!(attempt.finish().unwrap().is_some());
}
