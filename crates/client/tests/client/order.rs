//! A waiter keeps its place. Failovers and slot moves are in `failover`.

use std::time::{Duration, Instant};

use testbed::{Proxy, Server, wait_until};

use crate::support::*;

#[test]
fn a_burst_of_waiters_keeps_its_order_and_its_place_across_a_reconnect() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let (holder, semaphore) = (ok(semaphore(&server.url()).acquire()), semaphore(&proxy.url()));
    let mut owners = Vec::from_iter((0..300).map(|place| place.to_string()));
    let _waiters =
        Vec::from_iter(owners.iter().map(|id| start(semaphore.request().owner(id).acquire())));
    wait_for_count(&server, "waiters", 300);
    let_age(&server, 1000);
    let _rival = server.park(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER rival BLOCK 0"));
    owners.push("rival".into());
    assert_eq!(queue(&server), owners);

    let before = status(&server)["queue"].list()[0]["client_id"].clone();
    proxy.sever();
    wait_until("they are back", || {
        let status = status(&server);
        status["waiters"] == 301 && status["queue"].list()[0]["client_id"] != before
    });
    assert_eq!(queue(&server), owners);
    ok(holder.release());
    assert_eq!(status(&server)["leases"].list()[0]["owner"], "0");
}

#[test]
fn a_permit_that_came_free_during_an_outage_goes_to_the_first_in_line() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let (holder, semaphore) = (ok(semaphore(&server.url()).acquire()), semaphore(&proxy.url()));
    let mut waiters = Vec::from_iter((0..100).map(|_| start(semaphore.acquire())));
    wait_for_count(&server, "waiters", 100);
    proxy.hang();
    server.connect().ok("CLIENT KILL TYPE normal");
    wait_for_count(&server, "waiters", 0);
    ok(holder.release());
    proxy.sever();
    proxy.resume();
    wait_until("one is granted", || waiters.iter_mut().any(Started::is_done));
    assert!(waiters[0].is_done());
}

#[test]
fn a_job_that_comes_back_with_its_seniority_is_ahead_of_later_callers() {
    let server = Server::start();
    let semaphore = semaphore(&server.url());
    let holder = ok(semaphore.acquire());
    let first_try = Instant::now();
    assert!(ok(semaphore.acquire_timeout(Duration::from_secs(1))).is_none());
    let _rival = server.park(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER rival BLOCK 0"));
    let job = start(semaphore.request().owner("job").seniority(first_try.elapsed()).acquire());
    wait_for_count(&server, "waiters", 2);
    assert_eq!(queue(&server), ["job", "rival"]);
    ok(holder.release());
    ok(job.finish().unwrap().release());
}

#[test]
fn seniority_does_not_lengthen_the_lease() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let (holder, semaphore) = (ok(semaphore(&server.url()).acquire()), semaphore(&proxy.url()));
    let waiter = start(semaphore.request().seniority(Duration::MAX).acquire());
    wait_for_count(&server, "waiters", 1);
    proxy.hold_replies();
    ok(holder.release());
    let granted_by = Instant::now();
    let_age(&server, 100);
    proxy.resume();
    assert!(waiter.finish().unwrap().deadline().unwrap() <= granted_by + LONG_TTL * 9 / 10);
}
