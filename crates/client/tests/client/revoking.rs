//! A holder is told that it must leave. No lease here is refreshed while its test lasts.

use std::time::Duration;

use redis_semaphore_client::{Error, Loss};
use testbed::{Proxy, Server};

use crate::support::*;

#[test]
fn a_revoked_holder_is_told_and_nobody_gets_in_until_it_releases() {
    let server = Server::start();
    let operator = semaphore(&server.url());
    let holder = ok(semaphore(&server.url()).acquire());
    let mut waiter = start(operator.acquire());
    wait_for_count(&server, "waiters", 1);
    assert!(!ok(operator.revoke("nobody")));
    assert!(ok(operator.revoke(holder.owner())));
    assert_eq!(finish(holder.lost()), Loss::Revoked);

    let details = ok(operator.details(10));
    assert!(details.leases[0].revoked && !waiter.is_done());
    assert_eq!(details.queue[0].limit, Some(1));
    assert_eq!(finish(holder.release()), Err(Error::Lost(Loss::Revoked)));
    assert_eq!(status(&server)["waiters"], 0);
    ok(waiter.finish().unwrap().release());
}

#[test]
fn only_the_evicted_holder_is_told_whether_it_waited_or_not() {
    let server = Server::start();
    let (operator, semaphore) = (semaphore(&server.url()), semaphore(&server.url()).limit(2));
    let [evicted, spared] = [(); 2].map(|()| ok(semaphore.acquire()));
    let waiter = start(semaphore.acquire());
    wait_for_count(&server, "waiters", 1);
    assert!(ok(operator.force_release(evicted.owner())));
    assert_eq!(finish(evicted.lost()), Loss::Ended);
    let successor = waiter.finish().unwrap();
    assert_eq!((spared.loss(), successor.loss()), (None, None));

    ok(operator.reset());
    assert_eq!([spared, successor].map(|permit| finish(permit.lost())), [Loss::Ended, Loss::Ended]);
}

#[test]
fn a_notice_for_an_earlier_grant_does_not_end_the_next() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let semaphore = semaphore(&proxy.url());
    let first = ok(semaphore.request().owner("me").acquire());
    proxy.hold_replies();
    server.connect().ok(format!("SEM.RELEASE {NAME} me"));
    let second = start(semaphore.request().owner("me").acquire());
    wait_for_count(&server, "holders", 1);
    proxy.resume();
    assert_eq!(finish(first.lost()), Loss::Ended);
    ok(second.finish().unwrap().release());
}

#[test]
fn after_a_reconnect_the_next_refresh_tells_of_a_revocation() {
    let server = Server::start();
    let holder = ok(semaphore(&server.url()).ttl(SHORT_TTL * 2).acquire());
    let mut operator = server.connect();
    operator.ok("CLIENT KILL TYPE normal");
    wait_for_refresh(&holder);
    operator.ok(format!("SEM.REVOKE {NAME} {}", holder.owner()));
    assert!(matches!(finish(holder.lost()), Loss::Ended | Loss::Revoked));
}

#[test]
fn an_eviction_revokes_and_returns_once_the_holder_has_left() {
    let server = Server::start();
    let operator = semaphore(&server.url());
    let holder = ok(semaphore(&server.url()).acquire());
    assert!(!ok(operator.evict("nobody")));
    assert_eq!(
        finish(operator.evict_timeout(holder.owner(), Duration::ZERO)),
        Err(Error::StillHeld)
    );
    let mut eviction = start(operator.evict(holder.owner()));
    assert_eq!(finish(holder.lost()), Loss::Revoked);
    assert!(ok(operator.try_acquire()).is_none() && !eviction.is_done());
    drop(holder);
    assert_eq!(eviction.finish(), Ok(true));
}

#[test]
fn a_retry_gets_past_the_revoked_lease_of_an_attempt_whose_reply_was_lost() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let semaphore = semaphore(&proxy.url());
    ok(ok(semaphore.acquire()).release());
    proxy.hold_replies();
    let request = semaphore.request();
    let (owner, acquire) = (request.owner_id().to_owned(), start(request.acquire()));
    wait_for_count(&server, "holders", 1);
    server.connect().ok(format!("SEM.REVOKE {NAME} {owner}"));
    proxy.sever();
    proxy.resume();
    ok(acquire.finish().unwrap().release());
}

#[test]
fn an_eviction_doesnt_take_a_forgotten_holder_for_gone_and_keeps_to_its_timeout() {
    let mut server = Server::with(&["semaphore.failover-grace 600000"]);
    let (semaphore, brief) = (semaphore(&server.url()), std::time::Duration::from_millis(100));
    let permit = ok(semaphore.acquire());
    server.kill();
    let outage = finish(semaphore.evict_timeout(permit.owner(), brief));
    assert!(matches!(outage, Err(Error::Unreachable { .. })), "{outage:?}");
    server.restart();
    testbed::wait_until("it meets the grace period", || {
        let outcome = finish(semaphore.evict_timeout(permit.owner(), brief));
        matches!(outcome.unwrap_err(), Error::Grace { .. })
    });
}
